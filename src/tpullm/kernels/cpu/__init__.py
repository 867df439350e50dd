"""The compiled kernels for CPUs. docs/cpu.md describes them."""
