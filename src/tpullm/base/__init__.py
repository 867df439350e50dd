"""Argument checks, text files and progress bars, which know nothing of engines."""
