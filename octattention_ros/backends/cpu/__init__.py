"""Inference with numba kernels."""
