"""A worker of `normlab serve`. Its arguments are its name and its share of the machine, as `0/2`."""

import os
import signal
import sys
import threading

from normlab.errors import CannotStart
from normlab.settings import Settings
from normlab_workers.supervisor.capacity import Share
from normlab_workers.supervisor.worker import run_worker


def stop_when_input_closes() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


name, share = sys.argv[1:]
threading.Thread(target=stop_when_input_closes, daemon=True).start()
try:
    run_worker(Settings(), name=name, share=Share(*map(int, share.split("/"))))
except CannotStart as error:
    sys.exit(str(error))
