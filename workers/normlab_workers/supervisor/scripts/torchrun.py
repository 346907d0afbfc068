"""`torchrun`, as a script's environment has it. It runs by its path.

Its arguments are the store's host and port, this node's rank, and then torchrun's own.
Left to itself, torchrun's store would listen on every interface, and a script's exit status would become 1.
"""

import os
import signal
import socket
import sys

from torch.distributed import TCPStore, run  # type: ignore[attr-defined]
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

if __name__ == "__main__":
    host, port, rank, *arguments = sys.argv[1:]
    if rank == "0":  # torchrun shares a store that its process has on that port already.
        listener = socket.create_server((host, int(port)), backlog=socket.SOMAXCONN).detach()
        store = TCPStore(
            host, int(port), None, True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener
        )
    try:
        run.run(
            run.parse_args(
                [f"--master-addr={host}", f"--master-port={port}", f"--node-rank={rank}", *arguments]
            )
        )
    except SignalException:
        sys.exit(1)
    except ChildFailedError as error:
        statuses = [failure.exitcode for failure in error.failures.values()]
        # It ends the other ranks with SIGTERM once one has failed.
        if any(status < 0 and status != -signal.SIGTERM for status in statuses):
            os.kill(os.getpid(), signal.SIGKILL)
        sys.exit(max(*statuses, 1))
