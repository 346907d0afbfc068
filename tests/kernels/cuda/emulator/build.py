"""Compiles the emulator's runtime and the kernels with g++, and keeps the libraries between runs."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from normlab_kernels.cuda import catalog
from normlab_kernels.cuda.launch import SOURCE_FOLDER

HERE = Path(__file__).parent
CACHE = HERE.parents[3] / ".emulator_cache"

COMMON_FLAGS = ["-std=c++20", "-shared", "-fPIC", "-pipe", "-fno-exceptions", "-fcf-protection=none"]
# Kernels call the runtime at every access, so those calls take the shortest way.
COMMON_FLAGS += ["-fno-plt", "-fno-semantic-interposition", "-Wl,-Bsymbolic"]
RUNTIME_FLAGS = ["-O2"]
# Unoptimized code compiles soonest, and performs every access that the source spells out. Even -Og drops
# some, and the checks then judge another program.
KERNEL_FLAGS = [
    "-O0",
    "-fsanitize=thread,alignment",
    "--param=tsan-instrument-func-entry-exit=0",
    "-nostdlib",
    "-Wall",
    "-Wno-unknown-pragmas",
    "-Werror",
]


@functools.cache
def load_runtime():
    source = "".join(f'#include "{file.name}"\n' for file in sorted(HERE.glob("*.cpp")))
    # PyDLL keeps the GIL, so that two threads never share the one set of fibers.
    runtime = ctypes.PyDLL(_compile(source, RUNTIME_FLAGS, [HERE]), ctypes.RTLD_GLOBAL)
    runtime.run.restype = ctypes.c_char_p
    return runtime


class LoadedKernel(NamedTuple):
    address: int
    parameters: list[str]  # their C++ types


@functools.cache
def load_kernel(kernel, folder):
    # g++ takes several times as long over a file's first instantiation as over each further one.
    batch = [kernel]
    if folder == SOURCE_FOLDER and kernel in catalog.all_kernels():
        batch = [each for each in catalog.all_kernels() if _batch_of(each) == _batch_of(kernel)]
    exports = [f"EXPORT_KERNEL({number}, {each.expression})" for number, each in enumerate(batch)]
    source = "\n".join(['#include "device.h"', f'#include "{kernel.file}"', *exports, ""])
    load_runtime()
    library, number = (
        ctypes.PyDLL(_compile(source, KERNEL_FLAGS, [HERE / "include", folder])),
        batch.index(kernel),
    )
    signature = library[f"signature_{number}"]
    signature.restype = ctypes.c_char_p
    return LoadedKernel(
        ctypes.cast(library[f"invoke_{number}"], ctypes.c_void_p).value,
        re.search(r"Parameter = \{(.*)\}", signature().decode())[1].split(", "),
    )


def _batch_of(kernel):
    """Its file, and its element type if it is a template."""
    return kernel.file, re.findall(r"<(\w+)", kernel.expression)


def _compile(source, flags, folders):
    key = hashlib.sha256(repr([source, COMMON_FLAGS, flags, *map(_digest, folders)]).encode()).hexdigest()
    library = CACHE / f"{key[:32]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            built = Path(scratch) / library.name
            includes = [f"-I{folder}" for folder in folders]
            command = ["g++", *COMMON_FLAGS, *flags, *includes, "-o", built, "-x", "c++", "-"]
            result = subprocess.run(command, input=source, text=True, capture_output=True)
            assert result.returncode == 0, result.stderr
            built.replace(library)
    return os.fspath(library)


@functools.cache
def _digest(folder):
    files = sorted(path for path in folder.iterdir() if path.suffix in {".cu", ".cuh", ".h", ".cpp"})
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
