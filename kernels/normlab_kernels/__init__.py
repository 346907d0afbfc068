"""Normalization layers for PyTorch, on fused CPU and CUDA kernels."""

from normlab_kernels.batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d
from normlab_kernels.conversion import convert, revert
from normlab_kernels.dispatch import backend_name, threading_layer, use_backend
from normlab_kernels.fusion import fusion_report
from normlab_kernels.group_norm import GroupNorm, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from normlab_kernels.online_batch_norm import OnlineBatchNorm
from normlab_kernels.row_norm import DynamicTanh, LayerNorm, RMSNorm
from normlab_kernels.swapping import swap_norms
from normlab_kernels.vector_norm import L2Norm, NormalizeScale

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "DynamicTanh",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "L2Norm",
    "LayerNorm",
    "NormalizeScale",
    "OnlineBatchNorm",
    "RMSNorm",
    "backend_name",
    "convert",
    "fusion_report",
    "revert",
    "swap_norms",
    "threading_layer",
    "use_backend",
]
