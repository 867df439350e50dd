"""Compiling for a TPU that is only described."""
