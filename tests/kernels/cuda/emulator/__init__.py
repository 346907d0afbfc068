"""Runs the CUDA source on the CPU, and objects to what would go wrong on a GPU."""

from tests.kernels.cuda.emulator.launcher import H100, Emulator, KernelFault

__all__ = ["H100", "Emulator", "KernelFault"]
