"""Checks a file of weights against an architecture, from its header and without torch."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from safetensors import SafetensorError, safe_open

from normlab.errors import Fault, Invalid
from normlab.spec.architecture import Architecture, is_under
from normlab.spec.base import show_shape
from normlab.spec.short_names import shorten

_KEYS_NAMED = 5
_COUNTER = ".num_batches_tracked"
_READABLE = ("F64", "F32", "F16", "BF16", "I64", "I32")

Header = dict[str, dict[str, Any]]


def check_format(path: Path) -> None:
    try:
        with safe_open(path, framework="numpy"):
            pass
    except SafetensorError as error:
        raise Invalid.at(
            "file",
            f"is damaged, or is not in the safetensors format ({error}). A .pt or .pth file can run code, so "
            "convert it first: safetensors.torch.save_file(torch.load('mine.pt'), 'mine.safetensors')",
        ) from None


def check_fit(path: Path, architecture: Architecture) -> None:
    """The head may have any size or be absent, and so may the batch norms' counters."""
    header = _below_heads(path, architecture)
    if faults := [Fault(place="file", message=misfit) for misfit in _misfits(header, architecture)]:
        raise Invalid(faults)


def count_misfits(path: Path, architecture: Architecture) -> int:
    """The keys that are missing, unknown or of another shape."""
    found = {key: tuple(entry["shape"]) for key, entry in _below_heads(path, architecture).items()}
    keys = (key for key in found | architecture.tensors if key in found or not key.endswith(_COUNTER))
    return sum(found.get(key) != architecture.tensors.get(key) for key in keys)


def has_trained_statistics(path: Path) -> bool:
    """Whether any running mean has left 0."""
    with path.open("rb") as file:
        header, data = _read_header(file), file.tell()
        for start, stop in (
            entry["data_offsets"] for key, entry in header.items() if key.endswith(".running_mean")
        ):
            file.seek(data + start)
            if any(file.read(stop - start)):
                return True
    return False


def _below_heads(path: Path, architecture: Architecture) -> Header:
    with path.open("rb") as file:
        return {
            key: entry for key, entry in _read_header(file).items() if not is_under(key, architecture.heads)
        }


def _read_header(file: BinaryIO) -> Header:
    """Of a file that has passed `check_format`. The library reads no bfloat16 without torch."""
    header: Header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    header.pop("__metadata__", None)
    return header


def _misfits(header: Header, architecture: Architecture) -> Iterator[str]:
    wanted, name = architecture.tensors, architecture.name
    missing = [key for key in wanted if key not in header and not key.endswith(_COUNTER)]
    if missing:
        prefix = next(
            (key.removesuffix(missing[0]) for key in header if key.endswith(f".{missing[0]}")), None
        )
        advice = f"; remove the prefix '{shorten(prefix)}' from its keys" if prefix else ""
        yield f"lacks keys of {name}: {_some(missing)}{advice}"
    if unknown := [key for key in header if key not in wanted]:
        yield f"has keys that {name} has not: {_some(unknown)}"
    shared = {key: tuple(header[key]["shape"]) for key in wanted if key in header}
    if reshaped := [
        f"{key} is {show_shape(shape)} and not {show_shape(wanted[key])}"
        for key, shape in shared.items()
        if shape != wanted[key]
    ]:
        yield f"has other shapes than {name}: {_some(reshaped)}"
    if quantized := [key for key in shared if header[key]["dtype"] not in _READABLE]:
        yield f"has quantized values, which cannot be trained: {_some(quantized)}"


def _some(items: Sequence[str]) -> str:
    more = f" and {len(items) - _KEYS_NAMED:,} more" if len(items) > _KEYS_NAMED else ""
    return ", ".join(shorten(item, 150) for item in items[:_KEYS_NAMED]) + more
