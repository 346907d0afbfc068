"""What a user's arguments, machine and exceptions become on their way to the service."""

import operator
import traceback
from datetime import UTC, datetime
from typing import Any, SupportsFloat

import torch
from pydantic import ValidationError
from torch import Tensor

from normlab.client.provenance import describe_provenance
from normlab.client.redaction import Redactor
from normlab.errors import Invalid
from normlab.records import ErrorCode, RunError
from normlab.schema.events import LARGEST_STEP, Ended, Started, TrackingRequest
from normlab.tracking.parameters import storable_parameters
from normlab.version import __version__

LONGEST_ERROR = 4000


def make_request(redactor: Redactor, *, parameters: Any, seed: int | None, **fields: Any) -> TrackingRequest:
    stated = storable_parameters(parameters, redactor)
    # Left among the parameters, a seed would make each run a variant of its own.
    if isinstance(stated_seed := stated.get("seed"), int) and seed in (None, stated_seed):
        seed = stated_seed
        del stated["seed"]
    try:
        request = TrackingRequest(parameters=stated, seed=seed or 0, started_at=datetime.now(UTC), **fields)
    except ValidationError as error:
        raise Invalid.from_validation(error.errors()) from None
    return redactor.request(request)


def checked_step(step: int) -> int:
    try:
        if 0 <= (whole := operator.index(step)) <= LARGEST_STEP:
            return whole
    except TypeError:
        pass
    raise Invalid.at("step", f"must be a whole number from 0 on, not {step!r}")


def checked_value(name: str, value: SupportsFloat | Tensor) -> float | Tensor:
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise Invalid.at(
                name, f"must be one number, not a tensor of shape {tuple(value.shape)}. Log its mean."
            )
        return value.detach()
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError):
        raise Invalid.at(name, f"must be one number, not {value!r:.60}") from None


def describe_start(device: torch.device, redactor: Redactor) -> Started:
    versions = {"normlab": __version__, "torch": str(torch.__version__)}
    return Started(device=str(device), versions=versions, provenance=describe_provenance(redactor))


def describe_ending(error: BaseException | None, at: datetime, redactor: Redactor) -> Ended:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return Ended(status="succeeded", at=at)
    if isinstance(error, KeyboardInterrupt):
        return Ended(status="cancelled", at=at)
    code: ErrorCode = (
        "out_of_memory" if isinstance(error, MemoryError | torch.OutOfMemoryError) else "crashed"
    )
    message = redactor.text("".join(traceback.format_exception_only(error)).strip())[:LONGEST_ERROR]
    return Ended(
        status="failed", error=RunError(code=code, message=message.encode(errors="replace").decode()), at=at
    )
