"""Traces and converts in child processes, so that neither the API nor a client has to load torch."""

import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import TypeAdapter

from normlab.errors import Fault, Invalid
from normlab.pretrained.description import ModelOptions
from normlab.pretrained.weights import count_misfits
from normlab.settings import environment_without_secrets
from normlab.spec.architecture import Architecture

_ONE_AT_A_TIME = threading.Lock()

OUTCOME: TypeAdapter[Architecture | list[Fault]] = TypeAdapter(Architecture | list[Fault])


def trace_in_child(options: ModelOptions) -> Architecture:
    """Raises what `trace_architecture` would."""
    with _ONE_AT_A_TIME:
        child = subprocess.run(
            [sys.executable, "-P", "-m", "normlab.pretrained.tracing"],
            input=options.model_dump_json().encode(),
            stdout=subprocess.PIPE,
            env=environment_without_secrets(),
            check=True,
        )
    if isinstance(outcome := OUTCOME.validate_json(child.stdout), list):
        raise Invalid(outcome)
    return outcome


@contextmanager
def in_timm_layout(path: Path, architecture: Architecture) -> Iterator[Path]:
    """The file itself, unless it fits the architecture better once timm has converted it."""
    if not (misfits := count_misfits(path, architecture)):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        converted = Path(folder, path.name)
        with _ONE_AT_A_TIME:
            # timm's filters fail in many ways on a file of another model, and `check_fit` names its faults.
            child = subprocess.run(
                [sys.executable, "-P", "-m", "normlab.pretrained.converting", path, converted],
                input=architecture.model_dump_json().encode(),
                capture_output=True,
                env=environment_without_secrets(),
                check=False,
            )
        yield converted if not child.returncode and count_misfits(converted, architecture) < misfits else path
