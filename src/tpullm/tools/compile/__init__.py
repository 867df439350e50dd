"""Compiling for an accelerator that is only described."""
