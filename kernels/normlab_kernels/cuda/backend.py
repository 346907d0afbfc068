"""The back end of a device."""

import functools

import torch

from normlab_kernels.backend import Backend
from normlab_kernels.cuda.channel_norms import ChannelNorms
from normlab_kernels.cuda.row_norms import RowNorms
from normlab_kernels.cuda.tiling import Planner
from normlab_kernels.cuda.vector_norms import VectorNorms


class CudaBackend(ChannelNorms, RowNorms, VectorNorms):
    name = "cuda"


def backend_for(device: torch.device) -> Backend:
    return _backend_of(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _backend_of(index: int) -> Backend:
    # Imported here, so that a missing or mismatched cuda-core is something that the self-check can report.
    from normlab_kernels.cuda.driver import DriverLauncher

    launcher = DriverLauncher(index)
    return CudaBackend(launcher, Planner.of(launcher.card))
