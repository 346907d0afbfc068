"""The launcher for a real GPU: cuda-core, on torch's current stream."""

import functools

import torch
from cuda.bindings import driver
from cuda.core import LEGACY_DEFAULT_STREAM, Device, LaunchConfig, ObjectCode, Stream, launch
from cuda.core import Kernel as LoadedKernel
from torch import Tensor

from normlab_kernels.cuda.compiler import cached_kernel
from normlab_kernels.cuda.launch import Argument, Card, Grid, Kernel


class DriverLauncher:
    def __init__(self, index: int) -> None:
        device = Device(index)
        limits = device.properties
        self.card = Card(device.name, limits.multiprocessor_count, limits.max_shared_memory_per_block_optin)
        self._index = index
        self._architecture = f"sm_{device.arch}"
        self._loaded = functools.cache(self._load)
        self._stream = functools.cache(_borrow_stream)

    def __call__(self, kernel: Kernel, grid: Grid, *arguments: Argument) -> None:
        words = [
            word.data_ptr() if isinstance(word, Tensor) else 0 if word is None else word for word in arguments
        ]
        with torch.cuda.device(self._index):
            # Autograd's threads can get here before any call has bound the device's context to them.
            Device(self._index).set_current()
            # torch.cuda.current_stream() builds an object, which takes about as long as the launch.
            stream = self._stream(torch._C._cuda_getCurrentRawStream(self._index))
            launch(stream, _config(grid), self._loaded(kernel), *words)

    def _load(self, kernel: Kernel) -> LoadedKernel:
        symbol, cubin = cached_kernel(kernel, self._architecture)
        loaded = ObjectCode.from_cubin(cubin).get_kernel(symbol)
        # A block gets more than 48 KiB of shared memory only if its kernel has asked.
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        (status,) = driver.cuKernelSetAttribute(limit, self.card.shared_bytes, loaded.handle, self._index)
        if status != driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(
                f"{self.card.name} refused shared memory to {kernel.expression}: {status.name}"
            )
        return loaded


def _borrow_stream(handle: int) -> Stream:
    # To torch, 0 is the legacy default stream. To cuda-core it depends on an environment variable.
    return Stream.from_handle(handle) if handle else LEGACY_DEFAULT_STREAM


@functools.lru_cache(maxsize=1024)
def _config(grid: Grid) -> LaunchConfig:
    return LaunchConfig(grid=grid.blocks, block=grid.threads, shmem_size=grid.shared_bytes)
