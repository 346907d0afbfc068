"""The back end made of stock operators: the oracle, the export path, and every other device."""

from normlab_kernels.reference.batch_norm import (
    batch_norm_backward,
    batch_norm_forward,
    channel_moments,
    gradient_sums,
)
from normlab_kernels.reference.online_batch_norm import online_backward, online_forward
from normlab_kernels.reference.row_norm import row_norm_backward, row_norm_forward
from normlab_kernels.reference.vector_norm import vector_norm_backward, vector_norm_forward

name = "reference"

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
