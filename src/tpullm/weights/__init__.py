"""Checkpoints: the hub, the readers and formats, the weight map, and saving."""
