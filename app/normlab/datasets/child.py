"""Prepares a dataset in a child process, so that the API stays small and a decoder's crash is not its own."""

import signal
import subprocess
import sys
from pathlib import Path

from pydantic import BaseModel

from normlab.datasets.options import DatasetOptions
from normlab.errors import Fault, Invalid, TooLarge
from normlab.limits import Limits


class Job(BaseModel):
    source: Path
    folder: Path
    options: DatasetOptions
    limits: Limits


class Outcome(BaseModel):
    faults: list[Fault] = []
    too_large: str | None = None
    os_error: tuple[int, str] | None = None


def prepare_in_child(job: Job) -> None:
    """Raises what `prepare_file` would."""
    from normlab.settings import environment_without_secrets  # The child itself needs no settings.

    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=job.model_dump_json().encode(),
        stdout=subprocess.PIPE,
        env=environment_without_secrets(),
        check=False,
    )
    if child.returncode in (-signal.SIGKILL, -signal.SIGABRT):  # Rust aborts when it cannot allocate.
        raise TooLarge("The process that read the file was killed, most likely for lack of memory.")
    child.check_returncode()
    outcome = Outcome.model_validate_json(child.stdout)
    if outcome.faults:
        raise Invalid(outcome.faults)
    if outcome.too_large:
        raise TooLarge(outcome.too_large)
    if outcome.os_error:
        raise OSError(*outcome.os_error)


def _run(job: Job) -> Outcome:
    from PIL import Image

    from normlab.datasets.prepare import prepare_file

    Image.MAX_IMAGE_PIXELS = None  # `max_image_pixels` alone decides.
    try:
        prepare_file(job.source, job.folder, job.options, job.limits)
    except Invalid as error:
        return Outcome(faults=error.faults)
    except TooLarge as error:
        return Outcome(too_large=str(error))
    except MemoryError:
        return Outcome(too_large="The server has too little memory to read this file.")
    except OSError as error:
        return Outcome(os_error=(error.errno or 0, error.strerror or str(error)))
    return Outcome()


if __name__ == "__main__":
    sys.stdout.buffer.write(_run(Job.model_validate_json(sys.stdin.buffer.read())).model_dump_json().encode())
