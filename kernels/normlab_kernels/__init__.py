"""Normalization layers for PyTorch, on fused CPU and CUDA kernels."""
