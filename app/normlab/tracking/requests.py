"""What a user's arguments, machine and exceptions become on their way to the service."""

import traceback
from argparse import Namespace
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import torch
from pydantic import ValidationError
from pydantic_core import from_json, to_json

from normlab.errors import Invalid
from normlab.events import Ended, Started, TrackingRequest
from normlab.records import ErrorCode, RunError

LONGEST_ERROR = 4000


def make_request(*, parameters: Any, seed: int | None, **fields: Any) -> TrackingRequest:
    stated = _as_json(parameters)
    # Left among the parameters, a seed would make each run a variant of its own.
    if isinstance(stated.get("seed"), int) and seed in (None, stated["seed"]):
        seed = stated.pop("seed")
    try:
        return TrackingRequest(parameters=stated, seed=seed or 0, started_at=datetime.now(UTC), **fields)
    except ValidationError as error:
        raise Invalid.from_validation(error.errors()) from None


def describe_start(device: torch.device) -> Started:
    return Started(
        device=str(device), versions={"normlab": version("normlab"), "torch": str(torch.__version__)}
    )


def describe_ending(error: BaseException | None, at: datetime) -> Ended:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return Ended(status="succeeded", at=at)
    if isinstance(error, KeyboardInterrupt):
        return Ended(status="cancelled", at=at)
    code: ErrorCode = (
        "out_of_memory" if isinstance(error, MemoryError | torch.OutOfMemoryError) else "crashed"
    )
    message = "".join(traceback.format_exception_only(error)).strip()[:LONGEST_ERROR]
    return Ended(
        status="failed", error=RunError(code=code, message=message.encode(errors="replace").decode()), at=at
    )


def _as_json(parameters: Any) -> dict[str, Any]:
    """A path, a dtype or any other object becomes its text."""
    written = to_json({} if parameters is None else parameters, inf_nan_mode="strings", fallback=_plain)
    if not isinstance(stated := from_json(written), dict):
        raise Invalid.at("parameters", 'must map names to values, as in {"lr": 0.1}')
    return stated


def _plain(value: Any) -> object:
    if isinstance(value, Namespace):
        return vars(value)
    if isinstance(value, Mapping):
        return dict(value)
    # A function's or a class's text has its address, which would differ from seed to seed.
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    return value.tolist() if hasattr(value, "tolist") else str(value)
