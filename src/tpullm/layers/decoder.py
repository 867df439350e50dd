"""The shape that every text model has: an embedding, layers of two halves, and a head."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from tpullm.errors import ConfigError
from tpullm.kernels.recurrent import DeltaSpec
from tpullm.layers.attention import Attend, Attention
from tpullm.layers.context import Cache, Context, OwnEmbedding
from tpullm.layers.embedding import TokenTable
from tpullm.layers.mlp import MLP, GatedMLP
from tpullm.layers.norms import Norm, can_fuse
from tpullm.layers.rope import MRope, Positional, Rotation
from tpullm.layers.vision import Tower

Residual = Float[Array, "tokens hidden"]
"""The residual stream is float32, whatever the weights are."""
Tokenwise = Callable[[Residual], Residual]
"""A module such as a norm, an MLP or a mixture of experts."""


class Mixer(nnx.Module):
    """The half of a layer in which tokens see each other."""

    def __init__(
        self, norm: Norm, attention: Attention, rope: Positional | None, after: Tokenwise | None = None
    ) -> None:
        self.norm, self.attention, self.rope, self.after = norm, attention, rope, after

    def __call__(self, x: Residual, rotation: Rotation | None, attend: Attend) -> Residual:
        if self.after is None and can_fuse(self.norm) and type(self.attention).__call__ is Attention.__call__:
            return self.attention(x, rotation, attend, norm=self.norm.normalization, residual=x)
        y = self.attention(self.norm(x), rotation, attend)
        return x + (y if self.after is None else self.after(y))


class FeedForward(nnx.Module):
    """The half that treats each token alone. The last layer's runs only where logits are needed."""

    def __init__(self, norm: Norm, mlp: Tokenwise, after: Tokenwise | None = None) -> None:
        self.norm, self.mlp, self.after = norm, mlp, after

    def __call__(self, x: Residual) -> Residual:
        if self.after is None and can_fuse(self.norm) and type(self.mlp) in (MLP, GatedMLP):
            return self.mlp(x, norm=self.norm.normalization, residual=x)  # type: ignore[call-arg]
        y = self.mlp(self.norm(x))
        return x + (y if self.after is None else self.after(y))


class Layer(nnx.Module):
    """It declares what it keeps between steps, and reaches that only through its context."""

    def __init__(self, mixer: Mixer, feed_forward: FeedForward) -> None:
        self.mixer, self.feed_forward = mixer, feed_forward

    @property
    def cache(self) -> Cache:
        return self.mixer.attention.spec

    def __call__(self, x: Residual, ctx: Context) -> Residual:
        return self.feed(self.mix(x, ctx), ctx)

    def mix(self, x: Residual, ctx: Context) -> Residual:
        rotation = ctx.rotation(self.mixer.rope) if self.mixer.rope else None
        return self.mixer(x, rotation, partial(ctx.attend, self.mixer.attention.spec))

    def feed(self, x: Residual, ctx: Context) -> Residual:
        return ctx.hook("resid_post", self.feed_forward(x))


class ParallelLayer(Layer):
    """Both halves read the layer's input. With `shares_norm`, the MLP goes through the mixer's norm."""

    def __init__(self, mixer: Mixer, feed_forward: FeedForward, *, shares_norm: bool = False) -> None:
        super().__init__(mixer, feed_forward)
        self.shares_norm = shares_norm

    def mix(self, x: Residual, ctx: Context) -> Residual:
        norm = self.mixer.norm if self.shares_norm else self.feed_forward.norm
        return super().mix(x, ctx) + self.feed_forward.mlp(norm(x))

    def feed(self, x: Residual, ctx: Context) -> Residual:
        return ctx.hook("resid_post", x)


class Ends(nnx.Module):
    """What comes before the first layer and after the last."""

    score: nnx.Param
    """Only a classifier has it. The host applies it."""

    def __init__(
        self,
        tables: tuple[TokenTable, TokenTable | None],
        norm: Norm,
        positions: nnx.Param | None = None,
        *,
        gain: float = 1,
        soft_cap: float | None = None,
    ) -> None:
        """`gain` multiplies the embeddings, and `soft_cap` bounds the logits."""
        self.embedding, self.head = tables
        self.gain, self.soft_cap = gain, soft_cap
        self.norm, self.positions = norm, positions

    def embed(self, token_ids: Int[Array, "tokens"], positions: Int[Array, "tokens"]) -> Residual:
        return self.positioned(self.embedding.embed(token_ids) * self.gain, positions)

    def own_embeddings(self, token_ids: Int[Array, "tokens"], x: Residual) -> Sequence[OwnEmbedding]:
        """One for each layer, or none. `x` is what `embed` gave."""
        return ()

    def positioned(self, x: Residual, positions: Int[Array, "tokens"]) -> Residual:
        return x if self.positions is None else x + self.positions[...][positions].astype(jnp.float32)

    def logits(self, x: Float[Array, "draws hidden"]) -> Float[Array, "draws vocab"]:
        logits = (self.embedding if self.head is None else self.head).logits(self.norm(x))
        return logits if self.soft_cap is None else self.soft_cap * jnp.tanh(logits / self.soft_cap)


class Decoder(nnx.Module):
    """A family subclasses this, with `__init__(self, config: ModelConfig, loader: Loader)`."""

    position_axes: ClassVar[int] = 1
    """3 for M-RoPE, where a token has a time, a row and a column."""

    def __init__(self, ends: Ends, layers: Sequence[Layer], max_length: int) -> None:
        self.ends, self.layers, self.max_length = ends, nnx.List(layers), max_length

    @property
    def vocab_size(self) -> int:
        return self.ends.embedding.vocab_size

    @property
    def hidden_size(self) -> int:
        return self.ends.embedding.rows.form.in_size

    def check_parts(self) -> None:
        """Refuse a model that lacks a part for what its type declares, before any request can need it."""
        for index, layer in enumerate(self.layers):
            needed = 3 if isinstance(layer.mixer.rope, MRope) else 1
            if needed != self.position_axes and not isinstance(layer.cache, DeltaSpec):
                raise ConfigError(
                    f"{type(self).__name__} declares position_axes={self.position_axes}, but its layer "
                    f"{index} has {'' if needed == 3 else 'no '}M-RoPE; 3 needs an MRope in every layer, "
                    "and 1 in none"
                )


class VisionDecoder(Decoder):
    """A model that reads images too. Its `__init__` sets `tower`."""

    tower: Tower

    def check_parts(self) -> None:
        super().check_parts()
        if not isinstance(vars(self).get("tower"), Tower):
            raise ConfigError(f"{type(self).__name__} is a VisionDecoder, but its __init__ sets no tower")
