"""Finding a checkpoint and reading its files."""
