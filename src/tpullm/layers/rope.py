"""What a token's position does to its queries and keys."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tpullm.checkpoints.config import ModelConfig
from tpullm.errors import CheckpointError

Frequencies = Float[np.ndarray, "pairs"]
Heads = Float[Array, "tokens _ head_dim"]


class Rotation(Protocol):
    """A pytree of arrays, made once a step and shared by the layers."""

    def apply(self, q: Heads, k: Heads) -> tuple[Heads, Heads]: ...


Positional = Callable[[Int[Array, "tokens"]], Rotation]
"""It must be hashable: layers with equal ones share the result."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Angles:
    cos_sin: Float[Array, "2 tokens pairs"]

    def apply(self, q: Heads, k: Heads) -> tuple[Heads, Heads]:
        return self._rotate(q), self._rotate(k)

    def _rotate(self, x: Heads) -> Heads:
        cos, sin = self.cos_sin[:, :, None, None]
        halves = x.reshape(*x.shape[:2], 2, -1)
        return (halves * cos + halves[:, :, ::-1] * sin * np.array([[-1], [1]], np.float32)).reshape(x.shape)


@dataclass(frozen=True)
class Rope:
    """Rotary embeddings. Dimension i of a head is paired with dimension i + head_dim / 2."""

    frequencies: tuple[float, ...]
    gain: float = 1.0

    @classmethod
    def of(cls, config: ModelConfig, head_dim: int, theta: float = 10_000) -> "Rope":
        """Reads both spellings: `rope_parameters`, and the older `rope_theta` with `rope_scaling`."""
        _settings(config).require("mrope_section")
        return cls.scaled(config, head_dim, theta)

    @classmethod
    def scaled(cls, config: ModelConfig, head_dim: int, theta: float) -> "Rope":
        """The frequencies alone, whichever positions turn them."""
        settings = _settings(config)
        for source in (config.section("rope_parameters"), config, settings):
            theta = source.number("rope_theta", theta)
            source.require("partial_rotary_factor", 1)
        kinds = ["default", "linear", "llama3", "yarn"]
        base = 1 / np.float32(theta) ** (np.arange(0, head_dim, 2, dtype=np.float32) / head_dim)
        gain = 1.0
        match settings.choice("rope_type" if "rope_type" in settings else "type", kinds, "default"):
            case "linear":
                base = base / settings.number("factor")
            case "llama3":
                base = _llama3(base, settings)
            case "yarn":
                base, gain = _yarn(base, theta, settings, config)
        return cls(tuple(base.tolist()), gain)

    def __call__(self, positions: Int[Array, "tokens"]) -> Rotation:
        return self.turned(positions[:, None])

    def turned(self, positions: Int[Array, "tokens _"]) -> Rotation:
        """By one position for all the pairs, or one for each."""
        angles = positions.astype(jnp.float32) * np.array(self.frequencies, np.float32)
        return _Angles(jnp.stack([jnp.cos(angles), jnp.sin(angles)]) * self.gain)


@dataclass(frozen=True)
class MRope:
    """Rotary embeddings for positions of several axes. Each pair of dimensions follows one of them."""

    rope: Rope
    axes: tuple[int, ...]

    @classmethod
    def interleaved(
        cls, config: ModelConfig, head_dim: int, theta: float, sections: tuple[int, int, int]
    ) -> "MRope":
        """Time, row and column take turns until the last two have had their sections."""
        settings = _settings(config)
        settings.require("mrope_interleaved", True)
        counts = settings.integers("mrope_section") or sections
        if len(counts) != 3:
            raise CheckpointError(f"{settings.name('mrope_section')} is {list(counts)}, and needs 3 numbers")
        axes = tuple(pair % 3 if pair // 3 < counts[pair % 3] else 0 for pair in range(head_dim // 2))
        return cls(Rope.scaled(config, head_dim, theta), axes)

    @classmethod
    def axial(cls, config: ModelConfig, head_dim: int) -> "MRope":
        """A vision tower's: each half of the pairs has all the frequencies, for one of two axes."""
        if head_dim % 4:
            raise CheckpointError(f"{config.origin} gives heads of size {head_dim}, not a multiple of 4")
        settings, count = _settings(config), head_dim // 4
        settings.require("rope_type", "default", "axial")
        theta = settings.number("rope_theta", config.number("rope_theta", 10_000))
        half = 1 / np.float32(theta) ** (np.arange(count, dtype=np.float32) / count)
        return cls(Rope(tuple(half.tolist()) * 2), (0,) * count + (1,) * count)

    def __call__(self, positions: Int[Array, "*axes tokens"]) -> Rotation:
        """Text is at the same position on every axis, so one will do."""
        if positions.ndim == 1:
            return self.rope(positions)
        return self.rope.turned(positions[np.array(self.axes)].T)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _QueryGains:
    gains: Float[Array, "tokens"]

    def apply(self, q: Heads, k: Heads) -> tuple[Heads, Heads]:
        return q * self.gains[:, None, None], k


@dataclass(frozen=True)
class TemperatureTuning:
    """In place of RoPE: sharpens attention a step every `period` positions, so a long context keeps focus."""

    period: float
    strength: float

    def __call__(self, positions: Int[Array, "tokens"]) -> Rotation:
        return _QueryGains(1 + self.strength * jnp.log1p((positions + 1) // self.period))


def _settings(config: ModelConfig) -> ModelConfig:
    return config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")


def _llama3(base: Frequencies, settings: ModelConfig) -> Frequencies:
    """Slows the frequencies that turn few times in the original context, with a ramp in between."""
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    turns = settings.integer("original_max_position_embeddings") * base / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    return np.where(kept == 1, base, kept * base + (1 - kept) * base / settings.number("factor"))


def _yarn(
    base: Frequencies, theta: float, settings: ModelConfig, config: ModelConfig
) -> tuple[Frequencies, float]:
    """The same idea, with a ramp over the pairs' indices, and a gain that grows with the stretch."""
    longest = config.integer("max_position_embeddings")
    original = settings.integer("original_max_position_embeddings", longest)
    factor = settings.number("factor", longest / original)

    def pair_that_turns(times: float) -> float:
        return len(base) * math.log(original / (2 * math.pi * times), theta)

    def gain_at(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first = pair_that_turns(settings.number("beta_fast", 0) or 32)
    last = pair_that_turns(settings.number("beta_slow", 0) or 1)
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(base) - 1)
    slowed = np.clip((np.arange(len(base), dtype=np.float32) - first) / (last - first or 1e-3), 0, 1)
    above, below = settings.number("mscale", 0), settings.number("mscale_all_dim", 0)
    gain = gain_at(above) / gain_at(below) if above and below else gain_at(1)
    return base / factor * slowed + base * (1 - slowed), settings.number("attention_factor", gain)
