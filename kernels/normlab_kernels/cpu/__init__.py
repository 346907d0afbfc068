"""The CPU back end, compiled by Numba.

| Files | Role |
| --- | --- |
| batch_norm, online_batch_norm, row_norm, vector_norm | The interface: allocate, fill in a job, run passes |
| plan, strips | Reductions over channels: the walk |
| forward, backward, channel_groups, scans, pooling | Their passes |
| rows | Reductions over rows: layer norm and RMS norm |
| bundles; norms | Reductions over vectors: the walk, and the passes |
| simd, memory, halves, powers | The vector operations that passes are written in |
| jobs, variants, compiler | A pass's arguments, its compilation for their flags, and the cache |
| allocation, threads, tuning | Room for results, the launch, and the constants |
"""

from normlab_kernels.cpu.batch_norm import (
    batch_norm_backward,
    batch_norm_forward,
    channel_moments,
    gradient_sums,
)
from normlab_kernels.cpu.online_batch_norm import online_backward, online_forward
from normlab_kernels.cpu.row_norm import row_norm_backward, row_norm_forward
from normlab_kernels.cpu.vector_norm import vector_norm_backward, vector_norm_forward

name = "cpu"

__all__ = [
    "batch_norm_backward",
    "batch_norm_forward",
    "channel_moments",
    "gradient_sums",
    "name",
    "online_backward",
    "online_forward",
    "row_norm_backward",
    "row_norm_forward",
    "vector_norm_backward",
    "vector_norm_forward",
]
