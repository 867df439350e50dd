"""The shape that every text model has, and its forward pass: an embedding, layers, a norm and a head."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import ClassVar, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from tpullm.batch.interventions import EMBED, FINAL_NORM, RESID_POST, RESID_PRE, site_name
from tpullm.errors import ConfigError
from tpullm.kernels.contract import AttentionSpec
from tpullm.kernels.indexing import IndexedSpec
from tpullm.layers.attention import Attend, Attention
from tpullm.layers.context import CacheSpec, Context, LayerEmbedding, SharedKV, SiteHooks
from tpullm.layers.embedding import Tables
from tpullm.layers.loader import BackendUser, Loader
from tpullm.layers.mlp import MLP, GatedMLP
from tpullm.layers.norms import Norm, can_fuse
from tpullm.layers.rope import MRope, Positional
from tpullm.layers.vision import Tower

Residual = Float[Array, "tokens hidden"]
"""The residual stream is float32, whatever the weights are."""
Tokenwise = Callable[[Residual], Residual]
"""A module such as a norm, an MLP or a mixture of experts."""
After = Tokenwise | None
"""What a half of a layer applies to its result, before that joins the stream."""
LogitsIndices = Int[Array, "logits_rows"]
Result = TypeVar("Result")


class EncoderFeatures(NamedTuple):
    """Image features or `prompt_embeds`. They are zeros at the tokens outside `mask`."""

    mask: Bool[np.ndarray | Array, "tokens"]
    embeddings: Float[np.ndarray | Array, "tokens hidden"]
    """They take the place of the tokens' own."""
    deepstack: Sequence[Float[np.ndarray | Array, "tokens hidden"]]
    """Further levels, which are added to the outputs of the first layers."""


class Tokens(NamedTuple):
    """The input of a forward pass. The tokens of many texts lie one after another."""

    token_ids: Int[Array, "tokens"]
    positions: Int[Array, "tokens"]
    logits_indices: LogitsIndices
    """The tokens whose logits are wanted. An index past the last token is padding."""
    features: EncoderFeatures | None = None


class LayerExtras(NamedTuple):
    """What only some layers are given."""

    embedding: LayerEmbedding | None
    logits_indices: LogitsIndices | None
    """The last layer's. Its output need be right only at these tokens."""


class Multiplier(BackendUser):
    """An `after` that scales a half's result."""

    def __init__(self, loader: Loader, factor: float) -> None:
        self.factor = factor
        self.use(loader.backend)

    def __call__(self, x: Residual) -> Residual:
        return x * self.factor


def add_to_stream(x: Residual, y: Residual, after: After) -> Residual:
    """Compute `x + after(y)`."""
    if type(after) is Multiplier:
        return after.backend.add(x, y, after.factor)
    return x + (y if after is None else after(y))


class Mixer(nnx.Module):
    """The half of a layer in which tokens see each other."""

    def __init__(
        self, norm: Norm, attention: Attention, rope: Positional | None, after: After = None
    ) -> None:
        self.norm, self.attention, self.rope, self.after = norm, attention, rope, after

    @property
    def cache_spec(self) -> CacheSpec:
        return self.attention.spec

    def attend_in(self, ctx: Context) -> Attend:
        spec = self.attention.spec
        if isinstance(spec, IndexedSpec):
            return partial(ctx.attend_indexed, spec)
        return partial(ctx.attend, spec)

    def __call__(self, x: Residual, ctx: Context) -> Residual:
        rotation = ctx.rotation(self.rope) if self.rope else None
        attend = self.attend_in(ctx)
        if self.after is None and can_fuse(self.norm) and type(self.attention).__call__ is Attention.__call__:
            return self.attention(x, rotation, attend, norm=self.norm.normalization, residual=x)
        return add_to_stream(x, self.attention(self.norm(x), rotation, attend), self.after)


class NoMixer(Mixer):
    """Stands in a layer that is only a feed-forward."""

    rope = None

    def __init__(self) -> None:
        pass

    @property
    def cache_spec(self) -> None:
        return None

    def __call__(self, x: Residual, ctx: Context) -> Residual:
        return x


class FeedForward(nnx.Module):
    """The half of a layer that treats each token alone."""

    def __init__(self, norm: Norm, mlp: Tokenwise, after: After = None) -> None:
        self.norm, self.mlp, self.after = norm, mlp, after

    def __call__(self, x: Residual) -> Residual:
        if self.after is None and can_fuse(self.norm) and type(self.mlp) in (MLP, GatedMLP):
            return self.mlp(x, norm=self.norm.normalization, residual=x)  # type: ignore[call-arg]
        return add_to_stream(x, self.mlp(self.norm(x)), self.after)


class NoFeedForward(FeedForward):
    """Stands in a layer that is only a mixer."""

    def __init__(self) -> None:
        pass

    def __call__(self, x: Residual) -> Residual:
        return x


class Layer(nnx.Module):
    """A layer declares the cache that it keeps between steps, and reaches it only through its context."""

    def __init__(self, mixer: Mixer, feed_forward: FeedForward) -> None:
        self.mixer, self.feed_forward = mixer, feed_forward

    @property
    def cache_spec(self) -> CacheSpec:
        return self.mixer.cache_spec

    def __call__(self, x: Residual, ctx: Context) -> Residual:
        return self.feed_forward(self.mixer(x, ctx))


class ParallelLayer(Layer):
    """Both halves read the layer's input. With `shares_norm`, the MLP goes through the mixer's norm."""

    def __init__(self, mixer: Mixer, feed_forward: FeedForward, *, shares_norm: bool = False) -> None:
        super().__init__(mixer, feed_forward)
        self.shares_norm = shares_norm

    def __call__(self, x: Residual, ctx: Context) -> Residual:
        norm = self.mixer.norm if self.shares_norm else self.feed_forward.norm
        return self.mixer(x, ctx) + self.feed_forward.mlp(norm(x))


class Ends(nnx.Module):
    """The embedding, the final norm and the LM head: what comes before the layers and after them."""

    score: nnx.Param
    """A classifier's last matrix, which the host applies."""

    def __init__(
        self,
        tables: Tables,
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

    def embed(self, token_ids: Int[Array, "tokens"]) -> Residual:
        return self.embedding.embed(token_ids) * self.gain

    def layer_inputs(self, x: Residual, tokens: Tokens) -> tuple[Residual, Sequence[LayerEmbedding]]:
        """Turn what `embed` gave into the first layer's input, and any embeddings for each layer."""
        if tokens.features:
            x = jnp.where(tokens.features.mask[:, None], tokens.features.embeddings, x)
        if self.positions is not None:
            x = x + self.positions[...][tokens.positions].astype(jnp.float32)
        return x, ()

    def final_norm(self, x: Residual) -> Residual:
        return self.norm(x).astype(jnp.float32)

    def logits(self, x: Float[Array, "logits_rows hidden"]) -> Float[Array, "logits_rows vocab"]:
        """Apply the LM head to hidden states that have passed the final norm."""
        logits = (self.embedding if self.head is None else self.head).logits(x)
        return logits if self.soft_cap is None else self.soft_cap * jnp.tanh(logits / self.soft_cap)


class ForwardContext:
    """Decides how a pass runs each part of a model: traced inline, or as a program of its own."""

    hooks: SiteHooks

    def run_ends(self, method: Callable[..., Result], ends: Ends, *inputs: object) -> Result:
        return method(ends, *inputs)

    def run_layer(self, index: int, layer: Layer, x: Residual, extras: LayerExtras) -> Residual:
        """Return `layer(x, context)`."""
        raise NotImplementedError


class Decoder(nnx.Module):
    """A family subclasses this, with `__init__(self, config: ModelConfig, loader: Loader)`."""

    position_axes: ClassVar[int] = 1
    """It is 3 for M-RoPE, where a token has a time, a row and a column."""

    def __init__(self, ends: Ends, layers: Sequence[Layer], max_length: int) -> None:
        self.ends, self.layers, self.max_length = ends, nnx.List(layers), max_length

    def __call__(self, tokens: Tokens, ctx: ForwardContext) -> Float[Array, "logits_rows hidden"]:
        """Return the final hidden states of the tokens whose logits are wanted, for `ends.logits`."""
        ends, methods = self.ends, type(self.ends)
        x = ctx.hooks(EMBED, ctx.run_ends(methods.embed, ends, tokens.token_ids))
        x, embeddings = ctx.run_ends(methods.layer_inputs, ends, x, tokens)
        deepstack = tokens.features.deepstack if tokens.features else ()

        for index, layer in enumerate(islice(self.layers, ctx.hooks.depth)):
            # No token attends to the last layer's output, so its feed-forward runs at the logits rows alone.
            rows = tokens.logits_indices if index == len(self.layers) - 1 else None
            x = ctx.hooks(site_name(index, RESID_PRE), x)
            x = ctx.run_layer(index, layer, x, LayerExtras(embeddings[index] if embeddings else None, rows))
            x = ctx.hooks(site_name(index, RESID_POST), x)
            if index < len(deepstack):
                x = x + deepstack[index]

        x = ctx.hooks(FINAL_NORM, ctx.run_ends(methods.final_norm, ends, x))
        return jnp.take(x, tokens.logits_indices, axis=0, fill_value=0)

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
            if needed != self.position_axes and isinstance(layer.cache_spec, AttentionSpec | SharedKV):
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
