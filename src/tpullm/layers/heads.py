"""Small networks that draft from a model's hidden states. Most borrow its embedding and LM head."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from tpullm.layers.context import Context
from tpullm.layers.decoder import Ends, Layer, Residual
from tpullm.layers.embedding import TokenTable
from tpullm.layers.linear import Linear
from tpullm.layers.norms import Norm

HiddenStates = Float[Array, "tokens layers*hidden"]
"""The outputs of the model's layers that a head reads, side by side."""
Contexts = Sequence[Context]
"""One for each of the head's layers."""
TokenIds = Int[Array, "tokens"]
Logits = Float[Array, "tokens vocab"]


class DraftHead(nnx.Module):
    # Where these are None, it uses the model's.
    embedding: TokenTable | None = None
    lm_head: TokenTable | None = None
    offsets: nnx.Param | None = None
    """What to add to each id of its LM head, which may know only some tokens, to get the model's id."""
    embedding_gain: float = 1
    logit_scale: float = 1
    soft_cap: float | None = None

    def __init__(
        self, hidden_layers: Sequence[int], layers: Sequence[Layer], norm: Norm, max_length: int
    ) -> None:
        self.hidden_layers, self.max_length = tuple(hidden_layers), max_length
        self.layers, self.norm = nnx.List(layers), norm

    def check_parts(self) -> None:
        """Do nothing, since a head has no part that could be missing."""

    def absorb(self, ends: Ends, hidden: HiddenStates, next_ids: TokenIds, contexts: Contexts) -> Residual:
        """Write the KV of tokens that the model has computed."""
        raise NotImplementedError

    def embed(self, ends: Ends, token_ids: TokenIds) -> Residual:
        return (self.embedding or ends.embedding).embed(token_ids) * self.embedding_gain

    def logits(self, ends: Ends, normed: Residual) -> Logits:
        logits = (self.lm_head or ends.head or ends.embedding).logits(normed)
        if self.soft_cap is not None:
            logits = self.soft_cap * jnp.tanh(logits / self.soft_cap)
        logits *= self.logit_scale
        if self.offsets is None:
            return logits
        # Sampling's noise goes by a token's id, so each must be where the model has it.
        whole = jnp.full((len(normed), ends.embedding.vocab_size), -jnp.inf, logits.dtype)
        return whole.at[:, self.offsets[...] + jnp.arange(logits.shape[1])].set(logits)


class ChainHead(DraftHead):
    """A head of one layer, which predicts a token from the one before and the features before that."""

    def absorb(self, ends: Ends, hidden: HiddenStates, next_ids: TokenIds, contexts: Contexts) -> Residual:
        return self.attend(ends, self.features(ends, hidden), next_ids, contexts[0])

    def features(self, ends: Ends, hidden: HiddenStates) -> Residual:
        raise NotImplementedError

    def attend(self, ends: Ends, features: Residual, next_ids: TokenIds, ctx: Context) -> Residual:
        """Run its layer as far as the feed-forward, which only the tokens that lead to drafts need."""
        raise NotImplementedError

    def finish(self, ends: Ends, x: Residual) -> tuple[Residual, Logits]:
        """Turn what `attend` gave into a guess of the next position's features, and the logits."""
        raise NotImplementedError


class MtpHead(ChainHead):
    """A multi-token prediction head. It reads the output of the model's final norm, and then of its own."""

    def __init__(self, last: int, norms: Sequence[Norm], join: Linear, layer: Layer, max_length: int) -> None:
        """`norms` are the embedding's and the features', which `join` takes in that order, and the last."""
        self.token_norm, self.feature_norm, last_norm = norms
        super().__init__([last], [layer], last_norm, max_length)
        self.join = join

    def features(self, ends: Ends, hidden: HiddenStates) -> Residual:
        return ends.norm(hidden)

    def attend(self, ends: Ends, features: Residual, next_ids: TokenIds, ctx: Context) -> Residual:
        both = [self.token_norm(self.embed(ends, next_ids)), self.feature_norm(features)]
        return self.layers[0].mixer(self.join(jnp.concatenate(both, axis=1)), ctx)

    def finish(self, ends: Ends, x: Residual) -> tuple[Residual, Logits]:
        normed = self.norm(self.layers[0].feed_forward(x))
        return normed, self.logits(ends, normed)


class Eagle3Head(ChainHead):
    """An EAGLE-3 head, whose attention reads the embedding beside the features."""

    input_norm: Norm
    """It normalizes all the layers' outputs together."""
    layer_norms: nnx.List[Norm]
    fuse: Linear
    feature_norm: Norm
    norm_before_residual: bool
    norm_output: bool
    """Whether the features that it hands itself have passed its last norm."""

    def features(self, ends: Ends, hidden: HiddenStates) -> Residual:
        outputs = jnp.split(self.input_norm(hidden), len(self.hidden_layers), axis=1)
        return self.fuse(jnp.hstack([norm(x) for norm, x in zip(self.layer_norms, outputs, strict=True)]))

    def attend(self, ends: Ends, features: Residual, next_ids: TokenIds, ctx: Context) -> Residual:
        normed = self.feature_norm(features)
        both = jnp.concatenate([self.layers[0].mixer.norm(self.embed(ends, next_ids)), normed], axis=1)
        return (normed if self.norm_before_residual else features) + _attended(self.layers[0], both, ctx)

    def finish(self, ends: Ends, x: Residual) -> tuple[Residual, Logits]:
        x = self.layers[0].feed_forward(x)
        normed = self.norm(x)
        return normed if self.norm_output else x, self.logits(ends, normed)


class BlockHead(DraftHead):
    """A DFlash head. The last token and some masks after it attend to the model's features, in one pass."""

    fuse: Linear
    feature_norm: Norm
    mask_token_id: int

    def absorb(self, ends: Ends, hidden: HiddenStates, next_ids: TokenIds, contexts: Contexts) -> Residual:
        features = self.feature_norm(self.fuse(hidden))
        for layer, ctx in zip(self.layers, contexts, strict=True):
            _attended(layer, features, ctx)  # only its keys and values count
        return features

    def fill(self, ends: Ends, token_ids: TokenIds, contexts: Contexts) -> Logits:
        """Return the logits of each position's own token, where other heads give those of the next."""
        x = self.embed(ends, token_ids)
        for layer, ctx in zip(self.layers, contexts, strict=True):
            x = layer(x, ctx)
        return self.logits(ends, self.norm(x))


def _attended(layer: Layer, inputs: Float[Array, "tokens in"], ctx: Context) -> Residual:
    """Run a layer's attention alone, with no norm before it and no residual."""
    mixer = layer.mixer
    return mixer.attention(inputs, ctx.rotation(mixer.rope) if mixer.rope else None, mixer.attend_in(ctx))
