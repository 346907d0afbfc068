"""Traces an architecture in a child process, so that neither the API nor a client has to load torch."""

import subprocess
import sys
import threading

from pydantic import TypeAdapter

from normlab.errors import Fault, Invalid
from normlab.pretrained.description import ModelOptions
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
            check=True,
        )
    if isinstance(outcome := OUTCOME.validate_json(child.stdout), list):
        raise Invalid(outcome)
    return outcome
