"""Compiles each pass on first use, once for each dtype, and keeps it on disk.

A pass is a C function of a job and a tile. Passes meet only through their addresses, so each is compiled
once, whichever layers it serves.
"""

import functools
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
import torch
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from normlab_kernels.cpu.jobs import JobType

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Called as (job, first channel, end channel, first part, end part).
Pass: TypeAlias = Callable[[Any, int, int, int, int], None]

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_PIECE_OPTIONS: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

numba_settings: Any = numba.config  # its attributes are made at run time


def inlined(function: _Function) -> _Function:
    """A piece of a pass."""
    return cast(_Function, numba.njit(**_OPTIONS, **_PIECE_OPTIONS)(function))


@functools.cache
def address_of(function: Pass, job_class: type, dtype: torch.dtype) -> int:
    return int(compiled(function, job_class, dtype).address)


@functools.cache
def compiled(function: Pass, job_class: type, dtype: torch.dtype) -> Any:
    name = str(dtype).removeprefix("torch.")
    signature = types.void(JobType(job_class, name), *[types.int64] * 4)
    # A folder for each dtype: processes that add different signatures to one index can mix up their files.
    with disk_cache(name) as cache:
        return numba.cfunc(signature, cache=cache, **_OPTIONS)(function)


@contextmanager
def disk_cache(name: str) -> Iterator[bool]:
    """Point Numba's cache at our own folder while functions are declared; yield whether it is writable."""
    folder = _cache_root() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        writable = False
    else:
        writable = True
    with global_compiler_lock:
        previous, numba_settings.CACHE_DIR = numba_settings.CACHE_DIR, str(folder)
        try:
            yield writable
        finally:
            numba_settings.CACHE_DIR = previous


@functools.cache
def _cache_root() -> Path:
    # Numba notices edits to a function's own file only, so the folder is named after every source.
    sources = sorted(resources.files("normlab_kernels.cpu").iterdir(), key=lambda source: source.name)
    digest = hashlib.sha256(
        b"".join(source.read_bytes() for source in sources if source.name.endswith(".py"))
    )
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache, "normlab", "cpu", digest.hexdigest()[:16])
