"""Rotary embeddings and their scalings: what a token's position does to its queries and keys."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tpullm.errors import CheckpointError
from tpullm.kernels.backend import Heads, rotated
from tpullm.weights.config import ModelConfig, is_by_layer_type

Frequencies = Float[np.ndarray, "pairs"]
ROPE_KEYS = "rope_theta rope_parameters rope_scaling partial_rotary_factor"
"""A model leaves these keys unread if none of its layers has RoPE."""
# Each of these is read by the types of RoPE, and the families, on which it has an effect.
_SETTINGS = """
    rope_type type rope_theta partial_rotary_factor max_position_embeddings original_max_position_embeddings
    low_freq_factor high_freq_factor beta_fast beta_slow truncate mscale mscale_all_dim attention_factor
    short_factor long_factor mrope_section mrope_interleaved finetuned
"""
_TRAINED_LENGTH = "original_max_position_embeddings"
REQUESTED_LENGTH = "tpullm_max_model_len"
"""Under this key, the config that a family is given has the engine's `max_model_len`."""


class Rotation(Protocol):
    """A pytree of arrays, made once a step and shared by the layers."""

    def apply(self, q: Heads, k: Heads) -> tuple[Heads, Heads]: ...


Positional = Callable[[Int[Array, "tokens"]], Rotation]
"""A function from positions to a rotation. It is hashable, so that equal ones share the result."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Angles:
    cos_sin: Float[Array, "2 tokens pairs"]

    def apply(self, q: Heads, k: Heads) -> tuple[Heads, Heads]:
        return rotated(q, self.cos_sin), rotated(k, self.cos_sin)


@dataclass(frozen=True)
class Rope:
    """Rotary embeddings. Dimension i of a head is paired with dimension i + len(frequencies)."""

    frequencies: tuple[float, ...]
    gain: float = 1.0

    @classmethod
    def plain(cls, head_dim: int, theta: float = 10_000) -> "Rope":
        """Make unscaled RoPE, for a model with no config."""
        return cls._of_size(ModelConfig({}), head_dim, theta)

    @classmethod
    def of(cls, config: ModelConfig, head_dim: int, theta: float = 10_000) -> "Rope":
        """Read either spelling: `rope_parameters`, or the older `rope_theta` with `rope_scaling`."""
        _settings(config).require("mrope_section")
        _settings(config).require("llama_4_scaling_beta", 0)
        for source in _sources(config):
            source.require("partial_rotary_factor", 1)
        return cls._of_size(config, head_dim, theta)

    @classmethod
    def partial(cls, config: ModelConfig, head_dim: int, share: float, theta: float = 10_000) -> "Rope":
        """Rotate the first `share` of each head, unless the config has a `partial_rotary_factor`."""
        for source in _sources(config):
            share = source.number("partial_rotary_factor", share)
        if not 0 < (size := int(head_dim * share)) <= head_dim or size % 2:
            raise CheckpointError(f"{config.origin} puts RoPE on {size} of a head's {head_dim} dimensions")
        return cls._of_size(config, size, theta)

    @classmethod
    def proportional(cls, settings: ModelConfig, head_dim: int) -> "Rope":
        """Take the pairs and frequencies of the whole head, but rotate only the first pairs."""
        pairs = np.arange(head_dim // 2)
        num_rotated = settings.number("partial_rotary_factor", 1) * head_dim // 2
        base = 1 / np.float32(settings.number("rope_theta")) ** (2 * pairs.astype(np.float32) / head_dim)
        return cls(tuple(np.where(pairs < num_rotated, base / settings.number("factor", 1), 0).tolist()))

    @classmethod
    def _of_size(cls, config: ModelConfig, head_dim: int, theta: float) -> "Rope":
        settings, theta = _settings(config), rope_theta(config, theta)
        if is_by_layer_type(settings):
            raise CheckpointError(
                f"{settings.origin} has a section for each type of layer, and this family has one RoPE for "
                "all its layers; give those settings without sections"
            )
        base = 1 / np.float32(theta) ** (np.arange(0, head_dim, 2, dtype=np.float32) / head_dim)
        gain = 1.0
        match _kind(settings):
            case "linear":
                base = base / settings.number("factor")
            case "llama3":
                base = _llama3(base, settings, _trained_length(config))
            case "yarn":
                base, gain = _yarn(base, theta, settings, config)
            case "longrope":
                base, gain = _longrope(base, settings, config)
        return cls(tuple(base.tolist()), gain)

    def __call__(self, positions: Int[Array, "tokens"]) -> Rotation:
        return self.rotation_by(positions[:, None])

    def rotation_by(self, positions: Int[Array, "tokens _"]) -> Rotation:
        """Rotate by one position for all of a token's pairs, or by one for each pair."""
        angles = positions.astype(jnp.float32) * np.array(self.frequencies, np.float32)
        return Angles(jnp.stack([jnp.cos(angles), jnp.sin(angles)]) * self.gain)


@dataclass(frozen=True)
class MRope:
    """Rotary embeddings for positions of several axes. Each pair of dimensions follows one of them."""

    rope: Rope
    axes: tuple[int, ...]

    @classmethod
    def interleaved(
        cls, config: ModelConfig, head_dim: int, theta: float, sections: Sequence[int], share: float = 1
    ) -> "MRope":
        """Give pairs to time, row and column in rotation, until the last two have had their sections."""
        rope = Rope.partial(config, head_dim, share, theta)
        settings = _settings(config)
        settings.require("mrope_interleaved", True)
        counts = settings.integers("mrope_section") or sections
        if len(counts) != 3:
            raise CheckpointError(f"{settings.name('mrope_section')} is {list(counts)}, and needs 3 numbers")
        axes = tuple(pair % 3 if pair // 3 < counts[pair % 3] else 0 for pair in range(len(rope.frequencies)))
        return cls(rope, axes)

    @classmethod
    def sectioned(
        cls, config: ModelConfig, head_dim: int, theta: float, default_sections: Sequence[int]
    ) -> "MRope":
        """Give time, row and column each a run of consecutive pairs."""
        rope, settings = Rope.partial(config, head_dim, 1, theta), _settings(config)
        settings.require("mrope_interleaved", False)
        counts = settings.integers("mrope_section") or default_sections
        if len(counts) != 3 or sum(counts) != len(rope.frequencies):
            raise CheckpointError(
                f"{settings.name('mrope_section')} is {list(counts)}, and needs 3 numbers that add up to "
                f"{len(rope.frequencies)}"
            )
        return cls(rope, tuple(axis for axis, count in enumerate(counts) for _ in range(count)))

    @classmethod
    def axial(cls, config: ModelConfig, head_dim: int) -> "MRope":
        """Make a vision tower's RoPE. Each half of the pairs has all the frequencies, for one axis."""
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
        return self.rope.rotation_by(positions[np.array(self.axes)].T)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _QueryGains:
    gains: Float[Array, "tokens"]
    rotation: Rotation | None = None

    def apply(self, q: Heads, k: Heads) -> tuple[Heads, Heads]:
        if self.rotation is not None:
            q, k = self.rotation.apply(q, k)
        return q * self.gains[:, None, None], k


@dataclass(frozen=True)
class TemperatureTuning:
    """This stands in for RoPE. It sharpens attention every `period` positions, for long contexts."""

    period: float
    strength: float

    def __call__(self, positions: Int[Array, "tokens"]) -> Rotation:
        return _QueryGains(1 + self.strength * jnp.log1p((positions + 1) // self.period))


@dataclass(frozen=True)
class TunedRope:
    """RoPE that also sharpens attention every `period` positions."""

    rope: Rope
    period: int
    strength: float

    @classmethod
    def of(cls, config: ModelConfig, head_dim: int, theta: float) -> Positional:
        """Read `llama_4_scaling_beta`. Without one, this is plain RoPE."""
        settings = _settings(config)
        untuned = {**settings.values, "llama_4_scaling_beta": None}
        rope = Rope.of(config.overriding({_settings_key(config): untuned}), head_dim, theta)
        if not (strength := settings.number("llama_4_scaling_beta", 0)):
            return rope
        return cls(rope, _trained_length(config), strength)

    def __call__(self, positions: Int[Array, "tokens"]) -> Rotation:
        return _QueryGains(1 + self.strength * jnp.log1p(positions // self.period), self.rope(positions))


def for_full_attention(config: ModelConfig) -> ModelConfig:
    """Return the config as a full-attention layer's RoPE reads it, in a family with two types of layer.

    Settings in no section are these layers' alone, be they in `rope_scaling` or in `rope_parameters`.
    """
    parameters = config.section("rope_parameters")
    if not is_by_layer_type(parameters):
        return config
    parameters.skip(*_SETTINGS.split(), "factor")
    full = parameters.section("full_attention")
    if _kind(parameters) != "default" and parameters.values.get("factor") != full.values.get("factor"):
        # transformers writes this when it saves a flat config again, having ignored the flat keys.
        raise CheckpointError(
            f"{parameters.origin} names a {_kind(parameters)} scaling that its full_attention section lacks; "
            "move those keys into that section, or delete them if the model was trained without them"
        )
    return config.overriding({"rope_parameters": full.values, _TRAINED_LENGTH: None})


def for_sliding_attention(config: ModelConfig, theta: float) -> ModelConfig:
    """Return the config as a sliding layer's RoPE reads it: unscaled, unless its own section says so."""
    sliding = config.section("rope_parameters").section("sliding_attention")
    unscaled = {"rope_scaling": None, "rope_theta": theta, _TRAINED_LENGTH: None}
    return config.overriding({"rope_parameters": sliding.values, **unscaled})


def rope_theta(config: ModelConfig, default: float) -> float:
    for source in _sources(config):
        default = source.number("rope_theta", default)
    return default


def max_positions(config: ModelConfig) -> int:
    """Qwen's recipe for long contexts adds YaRN, and leaves `max_position_embeddings` as it is."""
    config = for_full_attention(config)
    longest, settings = config.integer("max_position_embeddings"), _settings(config)
    if settings.values.get("rope_type") == "proportional":  # only Gemma 4 gets this far with it
        return longest
    if _kind(settings) == "longrope" and not _is_long(config):
        return _trained_length(config)
    if _kind(settings) != "yarn":
        return longest
    original, factor = _stretch(settings, config)
    return max(longest, int(min(original * factor, np.iinfo(np.int32).max)))


def yarn_sharpening(config: ModelConfig) -> float:
    """Return what DeepSeek multiplies whole scores by, besides the gain of the rotated dimensions."""
    settings = _settings(config)
    if _kind(settings) == "default" or not (strength := settings.number("mscale_all_dim", 0)):
        return 1.0
    return _yarn_gain(_stretch(settings, config)[1], strength) ** 2


def _yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _kind(settings: ModelConfig) -> str:
    kinds = ["default", "linear", "llama3", "longrope", "yarn"]
    key = "rope_type" if "rope_type" in settings else "type"
    if "long_factor" in settings:
        settings.choice(key, ["longrope", "su", "yarn"])  # it has gone by three names
        return "longrope"
    if settings.values.get(key) == "mrope":  # Qwen2-VL's name for sections with no scaling
        return "default"
    return settings.choice(key, kinds, "default")


def _stretch(settings: ModelConfig, config: ModelConfig) -> tuple[int, float]:
    """Return the length that the model was trained on, and YaRN's factor."""
    longest = config.integer("max_position_embeddings")
    original = _trained_length(config, longest)
    return original, settings.number("factor", longest / original)


def _settings(config: ModelConfig) -> ModelConfig:
    key = _settings_key(config)
    settings = config.section(key)
    settings.skip(*_SETTINGS.split())
    config.skip(_TRAINED_LENGTH)
    if key == "rope_scaling":  # it replaces the scaling of the other spelling
        config.section("rope_parameters").skip(*_SETTINGS.split(), "factor", "llama_4_scaling_beta")
    # A factor with no type of scaling is likely a slip.
    if settings.values.get("rope_type", settings.values.get("type", "default")) != "default":
        settings.skip("factor")
    return settings


def _settings_key(config: ModelConfig) -> str:
    return "rope_scaling" if config.values.get("rope_scaling", {}) != {} else "rope_parameters"


def _sources(config: ModelConfig) -> tuple[ModelConfig, ...]:
    """List the places where a setting may be. The last that has it counts."""
    return config.section("rope_parameters"), config, _settings(config)


def _trained_length(config: ModelConfig, default: int | None = None) -> int:
    """As in transformers, the key outside RoPE's settings goes before the one among them."""
    return (config if _TRAINED_LENGTH in config else _settings(config)).integer(_TRAINED_LENGTH, default)


def _is_long(config: ModelConfig) -> bool:
    """Cached keys cannot change their frequencies as a text grows, so the engine's own limit chooses."""
    return config.integer(REQUESTED_LENGTH, 1) > _trained_length(config)


def _longrope(base: Frequencies, settings: ModelConfig, config: ModelConfig) -> tuple[Frequencies, float]:
    """Divide each frequency by its factor, from one set for the trained length and another for more."""
    key, trained = "long_factor" if _is_long(config) else "short_factor", _trained_length(config)
    factors = np.array(settings.numbers(key), np.float32)
    if factors.shape != base.shape or not factors.all():
        raise CheckpointError(f"{settings.name(key)} must be {len(base)} positive numbers")
    stretch = settings.number("factor", config.integer("max_position_embeddings") / trained)
    gain = math.sqrt(1 + math.log(max(stretch, 1), max(trained, 2)))
    return base / factors, settings.number("attention_factor", gain)


def _llama3(base: Frequencies, settings: ModelConfig, trained: int) -> Frequencies:
    """Slow the frequencies that rotate few times in the original context, with a ramp in between."""
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    rotations = trained * base / (2 * np.pi)
    kept = np.clip((rotations - low) / (high - low), 0, 1) if high > low else rotations >= low
    return np.where(kept == 1, base, kept * base + (1 - kept) * base / settings.number("factor"))


def _yarn(
    base: Frequencies, theta: float, settings: ModelConfig, config: ModelConfig
) -> tuple[Frequencies, float]:
    """Slow the low frequencies along a ramp over the pairs, with a gain that grows with the stretch."""
    original, factor = _stretch(settings, config)

    def pair_that_rotates(times: float) -> float:
        return len(base) * math.log(original / (2 * math.pi * times), theta)

    first = pair_that_rotates(settings.number("beta_fast", 0) or 32)
    last = pair_that_rotates(settings.number("beta_slow", 0) or 1)
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(base) - 1)
    slowed = np.clip((np.arange(len(base), dtype=np.float32) - first) / (last - first or 1e-3), 0, 1)
    above, below = settings.number("mscale", 0), settings.number("mscale_all_dim", 0)
    gain = _yarn_gain(factor, above) / _yarn_gain(factor, below) if above and below else _yarn_gain(factor, 1)
    gain *= settings.number("attn_factor", 1)  # as in vLLM; transformers ignores it
    return base / factor * slowed + base * (1 - slowed), settings.number("attention_factor", gain)
