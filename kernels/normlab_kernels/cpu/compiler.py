"""Numba's options, and the folder in which it keeps what it has compiled."""

import functools
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.compiler_lock import global_compiler_lock

_Function = TypeVar("_Function", bound=Callable[..., Any])

OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
PIECE_OPTIONS: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

numba_settings: Any = numba.config  # its attributes are made at run time


def inlined(function: _Function) -> _Function:
    """A piece of a pass."""
    return cast(_Function, numba.njit(**OPTIONS, **PIECE_OPTIONS)(function))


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
