"""From a network's plan to a module."""

from normlab_workers.models.network.builder import (
    INPUT_KEY,
    OUTPUT_KEY,
    build_network,
    norm_parameters,
    uses_own_kernels,
)

__all__ = ["INPUT_KEY", "OUTPUT_KEY", "build_network", "norm_parameters", "uses_own_kernels"]
