"""Rotary position embeddings."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tpullm.checkpoints.config import ModelConfig
from tpullm.errors import CheckpointError

Frequencies = Float[np.ndarray, "pairs"]
Rotation = Float[Array, "2 tokens pairs"]
"""The cosines and the sines."""


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]

    @classmethod
    def of(cls, config: ModelConfig, head_dim: int) -> "Rope":
        """Reads both spellings: `rope_parameters`, and the older `rope_theta` with `rope_scaling`."""
        settings = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
        theta = settings.number(
            "rope_theta",
            config.number("rope_theta", config.section("rope_parameters").number("rope_theta", 10_000)),
        )
        kind = settings.choice("rope_type" if "rope_type" in settings else "type", list(_SCALINGS), "default")
        if settings.number("partial_rotary_factor", config.number("partial_rotary_factor", 1)) != 1:
            raise CheckpointError("config.json sets partial_rotary_factor, and only 1 is supported")
        base = 1 / np.float32(theta) ** (np.arange(0, head_dim, 2, dtype=np.float32) / head_dim)
        return cls(tuple(_SCALINGS[kind](base, settings).tolist()))

    def __call__(self, positions: Int[Array, "tokens"]) -> Rotation:
        angles = positions[:, None].astype(jnp.float32) * np.array(self.frequencies, np.float32)
        return jnp.stack([jnp.cos(angles), jnp.sin(angles)])


def rotate(
    x: Float[Array, "tokens heads head_dim"], rotation: Rotation
) -> Float[Array, "tokens heads head_dim"]:
    cos, sin = rotation[:, :, None]
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _llama3(base: Frequencies, settings: ModelConfig) -> Frequencies:
    """Slows the frequencies that turn few times in the original context, with a ramp in between."""
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    turns = settings.integer("original_max_position_embeddings") * base / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    return np.where(kept == 1, base, kept * base + (1 - kept) * base / settings.number("factor"))


_SCALINGS: dict[str, Callable[[Frequencies, ModelConfig], Frequencies]] = {
    "default": lambda base, settings: base,
    "linear": lambda base, settings: base / settings.number("factor"),
    "llama3": _llama3,
}
