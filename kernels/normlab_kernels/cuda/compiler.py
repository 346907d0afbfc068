"""Compiles one kernel at a time with NVRTC, which needs neither a GPU nor the CUDA toolkit."""

import functools
import hashlib
import logging
from typing import NamedTuple, TextIO

from cuda.bindings import nvrtc
from cuda.core import Program, ProgramOptions
from cuda.core.utils import FileStreamProgramCache
from cuda.pathfinder import find_nvidia_header_directory

from normlab_kernels.cuda.launch import SOURCE_FOLDER, Kernel

logger = logging.getLogger(__name__)

# Part of every key in the cache: raise it when the options or the form of an entry change.
CACHE_VERSION = 1


class Binary(NamedTuple):
    symbol: bytes
    cubin: bytes


def compile_kernel(kernel: Kernel, architecture: str, report: TextIO | None = None) -> Binary:
    """Compile for an architecture such as "sm_90", and write the use of registers to `report`."""
    headers = find_nvidia_header_directory("cudart")
    if headers is None:
        raise RuntimeError("cuda_fp16.h was not found: install nvidia-cuda-runtime")
    options = ProgramOptions(
        arch=architecture,
        std="c++20",
        include_path=[str(SOURCE_FOLDER), headers],
        ptxas_options=["--verbose"],
    )
    program = Program(f'#include "{kernel.file}"', "c++", options)
    code = program.compile("cubin", name_expressions=[kernel.expression], logs=report)
    (symbol,) = code.symbol_mapping.values()
    return Binary(symbol, bytes(code.code))


def cached_kernel(kernel: Kernel, architecture: str) -> Binary:
    """Compile, unless some process has already left the result in the user's cache folder."""
    key = repr((CACHE_VERSION, _toolchain_and_source(), *kernel, architecture))
    try:
        with FileStreamProgramCache() as cache:
            if (entry := cache.get(key)) is None:
                entry = cache[key] = b"\0".join(compile_kernel(kernel, architecture))
    except OSError as error:
        logger.warning("Compiling %s without the disk cache: %s", kernel.expression, error)
        return compile_kernel(kernel, architecture)
    return Binary(*entry.split(b"\0", maxsplit=1))


@functools.cache
def _toolchain_and_source() -> str:
    digest = hashlib.sha256(repr(nvrtc.nvrtcVersion()[1:]).encode())
    for path in sorted(SOURCE_FOLDER.glob("*.cu*")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
