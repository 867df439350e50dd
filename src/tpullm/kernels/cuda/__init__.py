"""Kernels for NVIDIA cards, in CUDA C++. docs/gpu.md describes them."""
