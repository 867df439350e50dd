"""A LoRA adapter, as the host knows it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Adapter:
    key: bytes
    """A digest of its weights and scale. Equal adapters share a slot and their cached blocks."""
    weights: object = field(default=None, repr=False, compare=False)
    """The factors, in whatever form the executor that read them wants."""
    version: int = field(default=0, compare=False)
    """How many adapters had its name before it."""
    changes_tower: bool = field(default=False, compare=False)
    """Its part for a vision tower is left out, so it serves only requests with no image."""
