"""A launcher that runs kernels on CPU tensors, after the checks that a GPU's driver makes and some more."""

import ctypes
import random
import struct

import torch

from normlab_kernels.cuda.launch import SOURCE_FOLDER, Card
from tests.kernels.cuda.emulator.build import load_kernel, load_runtime

H100 = Card("emulated H100", multiprocessors=132, shared_bytes=227 * 1024)

SCALARS = {"long long int": int, "double": float}
ELEMENTS = {
    "float": torch.float32,
    "double": torch.float64,
    "__half": torch.float16,
    "__nv_bfloat16": torch.bfloat16,
    "long long int": torch.int64,
}


class KernelFault(Exception):
    """The launch would have failed on a GPU, or its result would have been undefined."""


class Emulator:
    def __init__(self, card=H100, source_folder=SOURCE_FOLDER):
        self.card = card
        self.source_folder = source_folder
        self.launched = set()
        self._random = random.Random(0)

    def __call__(self, kernel, grid, *arguments):
        self._check_limits(grid)
        address, parameters = load_kernel(kernel, self.source_folder)
        if len(arguments) != len(parameters):
            raise KernelFault(f"{kernel.expression} takes {len(parameters)} arguments, not {len(arguments)}")
        for position, (parameter, argument) in enumerate(zip(parameters, arguments, strict=True)):
            if not _fits(parameter, argument):
                given = argument.dtype if isinstance(argument, torch.Tensor) else type(argument).__name__
                raise KernelFault(f"{kernel.expression}: argument {position} is {given}, not {parameter}")

        words = _array([_word(argument) for argument in arguments])
        buffers = _array(
            [field for pair in zip(parameters, arguments, strict=True) for field in _buffer(*pair)]
        )
        order = _array(self.block_order(grid.blocks[0] * grid.blocks[1]))
        launch = [
            address,
            ctypes.addressof(words),
            ctypes.addressof(buffers),
            len(arguments),
            *grid.blocks,
            *grid.threads,
            grid.shared_bytes,
            ctypes.addressof(order),
            len(order),
            self._random.getrandbits(31),
        ]
        if fault := load_runtime().run(_array(launch)):
            raise KernelFault(f"{kernel.expression}: {fault.decode()}")
        self.launched.add(kernel)

    def block_order(self, count):
        """Blocks, like warps and their threads, run in another order at every launch."""
        return self._random.sample(range(count), count)

    def _check_limits(self, grid):
        threads = grid.threads[0] * grid.threads[1]
        if not (
            0 < grid.blocks[0] < 2**31
            and 0 < grid.blocks[1] < 2**16
            and 0 < threads <= 1024
            and threads % 32 == 0
            and grid.shared_bytes <= self.card.shared_bytes
        ):
            raise KernelFault(f"{self.card.name} cannot launch {grid}")


def _fits(parameter, argument):
    if not parameter.endswith("*"):
        return type(argument) is SCALARS[parameter]
    if argument is None:
        return True
    # Records of several floats, such as partial results, travel as float32.
    dtype = ELEMENTS.get(parameter.removeprefix("const ").removesuffix("*"), torch.float32)
    return isinstance(argument, torch.Tensor) and argument.dtype == dtype


def _word(argument):
    if isinstance(argument, torch.Tensor):
        return argument.data_ptr()
    if isinstance(argument, float):
        return struct.unpack("q", struct.pack("d", argument))[0]
    return argument or 0


def _buffer(parameter, argument):
    if not isinstance(argument, torch.Tensor):
        return 0, 0, False
    last = sum((size - 1) * stride for size, stride in zip(argument.shape, argument.stride(), strict=True))
    if argument.numel() and last + 1 != argument.numel():
        raise KernelFault(
            f"a tensor of shape {tuple(argument.shape)} has gaps or overlaps: {argument.stride()}"
        )
    return argument.data_ptr(), argument.nbytes, not parameter.startswith("const ")


def _array(values):
    return (ctypes.c_int64 * len(values))(*values)
