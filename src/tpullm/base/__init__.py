"""Argument checks, files, displays and the process's resources, which know nothing of engines."""
