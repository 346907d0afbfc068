"""Notes how a process leaves each of its groups. As a script, it runs a module with that in place."""

import os
import runpy
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from torch.distributed import ProcessGroup


@contextmanager
def recording(folder):
    """In a file for this process, as lines such as `abort 4`, with the group's size."""

    def noting(name):
        leave = getattr(ProcessGroup, name)

        def note(group):
            with Path(folder, str(os.getpid())).open("a") as file:
                print(name, group.size(), file=file)
            leave(group)

        return note

    with patch.multiple(ProcessGroup, abort=noting("abort"), shutdown=noting("shutdown")):
        yield


if __name__ == "__main__":
    folder, module = sys.argv[1:]
    del sys.path[0]  # This folder's modules are not for the module to import.
    with recording(folder):
        runpy.run_module(module, run_name="__main__", alter_sys=True)
