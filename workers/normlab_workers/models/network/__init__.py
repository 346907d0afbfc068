"""From a network's plan to a module."""

from normlab_workers.models.network.builder import build_network, norm_parameters, uses_own_kernels

__all__ = ["build_network", "norm_parameters", "uses_own_kernels"]
