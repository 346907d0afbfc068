"""A worker of `normlab serve`. Its arguments: its name, its device, and its share of the machine as `0/2`."""

import os
import signal
import sys
import threading
from typing import cast

from normlab.errors import CannotStart
from normlab.settings import DeviceChoice, Settings
from normlab_workers.supervisor.capacity import Share
from normlab_workers.supervisor.worker import NoGpu, run_worker


def stop_when_input_closes() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


name, device, share = sys.argv[1:]
threading.Thread(target=stop_when_input_closes, daemon=True).start()
try:
    run_worker(Settings(), cast(DeviceChoice, device), name=name, share=Share(*map(int, share.split("/"))))
except NoGpu as error:
    print(error, file=sys.stderr)
    sys.exit(os.EX_UNAVAILABLE)
except CannotStart as error:
    sys.exit(str(error))
