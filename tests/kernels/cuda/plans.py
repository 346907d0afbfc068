"""Planners that force each kind of plan on tensors small enough to emulate."""

from normlab_kernels.cuda.backend import CudaBackend
from normlab_kernels.cuda.tiling import Planner
from tests.kernels.cuda.emulator import H100, Emulator

PLANNERS = {
    # Small tensors fit on chip whole.
    "h100": Planner.of(H100),
    # Little shared memory: tiles are as wide as they may be, and longer slices are only partly on chip.
    "cramped": Planner(multiprocessors=1, stash_bytes=8 * 1024),
    # Nothing fits on chip, and blocks split whatever is longer than one block.
    "streaming": Planner(multiprocessors=132, stash_bytes=0, packs_per_thread=1),
}


def emulated(plan="h100", emulator=None):
    return CudaBackend(emulator or Emulator(), PLANNERS[plan])
