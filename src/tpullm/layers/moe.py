"""A mixture of experts. Work follows the experts that tokens chose, and no token is dropped."""

from dataclasses import replace
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from tpullm.errors import CheckpointError
from tpullm.layers.experts import Experts
from tpullm.layers.grouped import run_experts
from tpullm.layers.linear import Linear
from tpullm.layers.loader import Loader
from tpullm.layers.matrices import read_matrix
from tpullm.layers.mlp import GatedMLP
from tpullm.layers.sharding import TENSOR, summed

Scoring = Literal["softmax", "softmax_of_chosen", "sigmoid"]

_SMALLEST_TILE, _LARGEST_TILE = 16, 256


class Router(nnx.Module):
    def __init__(
        self,
        loader: Loader,
        hidden_size: int,
        count: int,
        top_k: int,
        scoring: Scoring,
        *,
        bias: bool = False,
    ) -> None:
        if top_k > count:
            raise CheckpointError(f"num_experts_per_tok is {top_k}, but there are only {count} experts")
        matrix = read_matrix(loader, count, hidden_size, seldom_quantized=True)
        matrix = replace(matrix, bias=loader.read("bias", count) if bias else None)
        # It is tiny, and a rounding error here would change which expert runs.
        self.scores = Linear(replace(loader, quantization=None), [matrix], (None,))
        self.count, self.top_k, self.scoring = count, top_k, scoring

    def __call__(
        self, x: Float[Array, "tokens hidden"]
    ) -> tuple[Int[Array, "tokens k"], Float[Array, "tokens k"]]:
        """Each token's experts, and their weights."""
        scores = self.scores(x)
        best, chosen = jax.lax.top_k(scores, self.top_k)
        if self.scoring == "sigmoid":
            return chosen, jax.nn.sigmoid(best)
        among = scores if self.scoring == "softmax" else best
        return chosen, jnp.exp(best - jax.nn.logsumexp(among, axis=1, keepdims=True))


class MixtureOfExperts(nnx.Module):
    def __init__(
        self,
        loader: Loader,
        router: Router,
        experts: Experts,
        shared: GatedMLP | None = None,
        *,
        weigh_inputs: bool = False,
    ) -> None:
        """`shared` runs for every token. With `weigh_inputs`, the weights apply before the experts."""
        self.router, self.experts, self.shared = router, experts, shared
        self.weigh_inputs, self.num_shards = weigh_inputs, loader.num_shards

    def __call__(self, x: Float[Array, "tokens hidden"]) -> Float[Array, "tokens hidden"]:
        chosen, weights = self.router(x)
        held = self.router.count // self.num_shards
        local = chosen if self.num_shards == 1 else chosen - jax.lax.axis_index(TENSOR) * held
        ours = (local >= 0) & (local < held)
        groups = jnp.where(ours, local, held).ravel()  # other devices' rows sort last, and are not run
        order = jnp.argsort(groups)
        rows = x[order // self.router.top_k]
        if self.weigh_inputs:
            rows *= weights.ravel()[order, None]
        counts = (groups[:, None] == jnp.arange(held)).sum(axis=0)
        results = run_experts(self.experts, rows, counts, self._tile(len(x)))
        results = results[jnp.argsort(order)].reshape(*chosen.shape, -1)
        if not self.weigh_inputs:
            results *= weights[..., None]
        # A select and not a product: a row that was not run may hold another token's NaN.
        y = summed(jnp.where(ours[..., None], results, 0).sum(axis=1), self.num_shards)
        return y if self.shared is None else y + self.shared(x)

    def _tile(self, num_tokens: int) -> int:
        """Somewhat more rows than an expert gets on average, so that most read their weights once."""
        mean = num_tokens * self.router.top_k // self.router.count
        return min(max(1 << mean.bit_length(), _SMALLEST_TILE), _LARGEST_TILE, num_tokens)
