"""A mixture of experts. Work follows the experts that tokens chose, and no token is dropped."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from tpullm.errors import CheckpointError
from tpullm.kernels.operands import ACTIVATIONS
from tpullm.layers.decoder import Residual, Tokenwise
from tpullm.layers.linear import Linear, SkipsPadding
from tpullm.layers.loader import Loader
from tpullm.layers.mlp import GATED, GatedMLP
from tpullm.layers.norms import Norm
from tpullm.layers.sharding import TENSOR, summed
from tpullm.weights.config import ModelConfig
from tpullm.weights.matrices import Matrix, read_matrix, read_stack
from tpullm.weights.weight_map import ExpertStack

Inner = Float[Array, "rows size"]
Scores = Float[Array, "tokens experts"]
Gating = Callable[..., Inner]
"""It takes the gate, if the experts have one, and then the values."""
Stack = Iterable[Matrix]
"""One matrix of each expert, in one piece or several. A lazy one is read when its turn comes."""
Routing = tuple[Int[Array, "tokens k"], Float[Array, "tokens k"]]
"""Each token's experts, and their weights."""
Scoring = Literal["softmax", "softmax_of_chosen", "sigmoid"]

_SMALLEST_TILE, _LARGEST_TILE = 16, 256


@dataclass(frozen=True)
class UngatedActivation:
    activation: str

    def __call__(self, up: Inner) -> Inner:
        return ACTIVATIONS[self.activation](up)


@dataclass(frozen=True)
class GatedActivation:
    activation: str

    def __call__(self, gate: Inner, up: Inner) -> Inner:
        return ACTIVATIONS[self.activation](gate) * up


@dataclass(frozen=True)
class ClampedSwiGLU:
    alpha: float
    limit: float

    def __call__(self, gate: Inner, up: Inner) -> Inner:
        gate = jnp.minimum(gate, self.limit)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (jnp.clip(up, -self.limit, self.limit) + 1)


class Experts(nnx.Module):
    """MLPs, with or without gates. A device holds a run of whole experts."""

    def __init__(self, loader: Loader, gate: Stack | None, up: Stack, down: Stack, gating: Gating) -> None:
        self.gate = None if gate is None else Linear(loader, list(gate), ("experts", None))
        self.up = Linear(loader, list(up), ("experts", None))
        self.down = Linear(loader, list(down), ("experts", None), outliers=True)
        self.gating, self.num_shards = gating, loader.num_shards

    @classmethod
    def load(
        cls,
        loader: Loader,
        count: int,
        hidden_size: int,
        size: int,
        activation: str,
        *,
        transposed: bool = False,
        names: Sequence[str] = GATED,
        stacks: tuple[str, str] | None = None,
    ) -> "Experts":
        """Load a module for each expert, or two fused tensors, which are [in, out] if `transposed`.

        `names` are those of one expert's matrices. With two, as in `UNGATED`, the experts have no gates.
        `stacks` names the fused tensors, where a checkpoint spells them otherwise than transformers.
        """

        def fused(name: str, out_size: int, in_size: int) -> Matrix:
            if name.endswith(".weight"):  # it is a module's, which may be quantized
                return read_stack(loader / name.removesuffix(".weight"), count, out_size, in_size)
            if transposed:
                return Matrix(loader.read(name, count, in_size, out_size).swapaxes(1, 2))
            return Matrix(loader.read(name, count, out_size, in_size))

        def separate(name: str, out_size: int, in_size: int) -> Stack:
            return (read_matrix(loader / i / name, out_size, in_size)[None] for i in range(count))

        is_gated, prefix = len(names) == 3, loader.prefix
        first, last = stacks or ("gate_up_proj" if is_gated else "up_proj", "down_proj")
        width = 2 * size if is_gated else size
        loader.record_experts(
            ExpertStack(f"{prefix}{first}", tuple(names[:-1]), (count, width, hidden_size), transposed),
            ExpertStack(f"{prefix}{last}", (names[-1],), (count, hidden_size, size), transposed),
        )
        gating = GatedActivation(activation) if is_gated else UngatedActivation(activation)
        if stacks or loader.has(first):
            both, down = fused(first, width, hidden_size), fused(last, hidden_size, size)
            return cls(loader, [both[:, :size]] if is_gated else None, [both[:, -size:]], [down], gating)
        gate = separate(names[0], size, hidden_size) if is_gated else None
        up = separate(names[-2], size, hidden_size)
        return cls(loader, gate, up, separate(names[-1], hidden_size, size), gating)

    def __call__(
        self, x: Float[Array, "rows hidden"], expert: Int[Array, "..."] | None
    ) -> Float[Array, "rows hidden"]:
        """`Backend.run_experts` calls this, and its `matmul` knows what `expert` means."""
        return self.down(self.gating(*self.project(x, expert)), expert)

    def project(self, x: Float[Array, "rows hidden"], expert: Int[Array, "..."] | None) -> list[Inner]:
        """Return the arguments of `gating`."""
        return [linear(x, expert) for linear in (self.gate, self.up) if linear is not None]


class Router(nnx.Module):
    def __init__(
        self, at: Loader, hidden_size: int, count: int, top_k: int, scoring: Scoring, *, bias: bool = False
    ) -> None:
        if top_k > count:
            raise CheckpointError(f"num_experts_per_tok is {top_k}, but there are only {count} experts")
        matrix = read_matrix(at, count, hidden_size, bias=bias, seldom_quantized=True)
        # It is tiny, and a rounding error here would change which expert runs.
        self.scores = Linear(at.unquantized(), [matrix], (None,))
        self.count, self.top_k, self.scoring = count, top_k, scoring

    def __call__(self, x: Residual) -> Routing:
        scores = self.scores(x)
        chosen = self.choose(scores)
        return chosen, self.weigh(scores, jnp.take_along_axis(scores, chosen, axis=1))

    def choose(self, scores: Scores) -> Int[Array, "tokens k"]:
        return jax.lax.top_k(scores, self.top_k)[1]

    def weigh(self, scores: Scores, best: Float[Array, "tokens k"]) -> Float[Array, "tokens k"]:
        if self.scoring == "sigmoid":
            return jax.nn.sigmoid(best)
        among = scores if self.scoring == "softmax" else best
        return jnp.exp(best - self.scores.backend.logsumexp(among))


GROUPED_KEYS = """
    n_routed_experts n_shared_experts num_experts_per_tok n_group topk_group norm_topk_prob scoring_func
    topk_method routed_scaling_factor
"""
"""A model with a `GroupedRouter` leaves these keys unread if all its layers are dense."""


class GroupedRouter(Router):
    """Keeps the groups whose best two experts are best, and chooses among their experts."""

    def __init__(
        self,
        loader: Loader,
        hidden_size: int,
        count: int,
        top_k: int,
        *,
        groups: int = 1,
        top_groups: int = 1,
        normalized: bool = True,
        gain: float = 1.0,
        balance_at: Loader | None = None,
    ) -> None:
        """`balance_at` holds the bias that balances the load, if that does not lie beside the matrix."""
        super().__init__(loader, hidden_size, count, top_k, "sigmoid")
        if count % groups or top_groups > groups or count // groups * top_groups < top_k:
            raise CheckpointError(
                f"{top_k} of {count} experts cannot be chosen from topk_group={top_groups} of "
                f"n_group={groups} equal groups"
            )
        # Neighbouring biases differ by less than bfloat16 resolves.
        balance = (balance_at or loader).read("e_score_correction_bias", count)
        self.balance = loader.place([balance], (None,), 0, np.float32)
        self.groups, self.top_groups, self.normalized, self.gain = groups, top_groups, normalized, gain

    @classmethod
    def of(cls, config: ModelConfig, at: Loader) -> "GroupedRouter":
        """Read DeepSeek's keys. A family that spells them otherwise gives `config.with_aliases(...)`."""
        # transformers ignores these, but the code that comes with the checkpoints does not.
        config.require("scoring_func", "sigmoid")
        config.require("topk_method", "noaux_tc")
        return cls(
            at,
            config.integer("hidden_size"),
            config.with_aliases({"n_routed_experts": "num_local_experts"}).integer("n_routed_experts"),
            config.integer("num_experts_per_tok"),
            groups=config.integer("n_group", 1),
            top_groups=config.integer("topk_group", 1),
            normalized=config.flag("norm_topk_prob", False),
            gain=config.number("routed_scaling_factor"),
        )

    def choose(self, scores: Scores) -> Int[Array, "tokens k"]:
        """The bias that balances the load sways the choice, and not the weights."""
        merits = (jax.nn.sigmoid(scores) + self.balance[...]).reshape(len(scores), self.groups, -1)
        if self.top_groups < self.groups:
            best_two, _ = jax.lax.top_k(merits, min(2, merits.shape[2]))
            _, kept = jax.lax.top_k(best_two.sum(axis=2), self.top_groups)
            is_kept = (kept[:, None] == jnp.arange(self.groups)[:, None]).any(2, keepdims=True)
            merits = jnp.where(is_kept, merits, -jnp.inf)
        return super().choose(merits.reshape(scores.shape))

    def weigh(self, scores: Scores, best: Float[Array, "tokens k"]) -> Float[Array, "tokens k"]:
        weights = jax.nn.sigmoid(best)
        if self.normalized:
            weights /= weights.sum(axis=1, keepdims=True) + 1e-20
        return weights * self.gain


class MixtureOfExperts(SkipsPadding):
    run_adapted: Callable[..., Float[Array, "rows hidden"]] | None = None
    """`Backend.run_experts` with adapters. It is also told each row's token."""

    def __init__(
        self,
        router: Router,
        experts: Experts,
        shared: Tokenwise | None = None,
        *,
        weigh_inputs: bool = False,
        interleaved: bool = False,
    ) -> None:
        """`shared` runs for every token. With `weigh_inputs`, the weights apply before the experts.

        Adapters go by `interleaved`, which says that the checkpoint alternates the rows of gate and up.
        """
        self.router, self.experts, self.shared = router, experts, shared
        self.weigh_inputs, self.interleaved, self.num_shards = weigh_inputs, interleaved, experts.num_shards

    @classmethod
    def grouped(
        cls, config: ModelConfig, at: Loader, activation: str, names: Sequence[str] = GATED
    ) -> "MixtureOfExperts":
        """Load DeepSeek's mixture: a `GroupedRouter`, experts with these `names`, and shared experts."""
        hidden, size = config.integer("hidden_size"), config.integer("moe_intermediate_size")
        router = GroupedRouter.of(config, at / "gate")
        experts = Experts.load(at / "experts", router.count, hidden, size, activation, names=names)
        shared_size = size * config.integer("n_shared_experts", 0, low=0)
        shared = GatedMLP(at / "shared_experts", hidden, shared_size, activation) if shared_size else None
        return cls(router, experts, shared)

    def __call__(self, x: Residual, routing: Routing | None = None) -> Residual:
        """`routing` is for a family whose router reads another input than its experts do."""
        chosen, weights = routing or self.router(x)
        backend, tile = self.experts.down.backend, self._tile(len(x))
        num_local = self.router.count // self.num_shards
        local = chosen if self.num_shards == 1 else chosen - jax.lax.axis_index(TENSOR) * num_local
        runs_here = (local >= 0) & (local < num_local)
        if self.num_live_rows is not None:
            runs_here &= jnp.arange(len(x))[:, None] < self.num_live_rows

        def run(rows: Array, counts: Int[Array, "experts"], tokens: Int[Array, "rows"]) -> Array:
            if self.run_adapted is None:
                return backend.run_experts(self.experts, rows, counts, tile)
            return self.run_adapted(rows, counts, tile, tokens)

        experts = jnp.where(runs_here, local, num_local)
        results = backend.dispatch(run, x, experts, num_local, weights if self.weigh_inputs else None)
        if not self.weigh_inputs:
            results *= weights[..., None]
        # A select and not a product: a row that was not run may hold another token's NaN.
        results = jnp.where(runs_here[..., None], results, 0)
        # Added in turn: the order of XLA's own sum may depend on the number of tokens.
        y = summed(reduce(jnp.add, jnp.unstack(results, axis=1)), self.num_shards)
        return y if self.shared is None else y + self.shared(x)

    def _tile(self, num_tokens: int) -> int:
        """Choose somewhat more rows than an expert's average, so that most read their weights once."""
        mean = num_tokens * self.router.top_k // self.router.count
        return min(max(1 << mean.bit_length(), _SMALLEST_TILE), _LARGEST_TILE, num_tokens)


class ExpertsBeside(nnx.Module):
    """An MLP and a mixture of experts, each between norms of its own."""

    def __init__(
        self, at: Loader, mlp: Tokenwise, mixture: MixtureOfExperts, norms: list[Norm], width: int
    ) -> None:
        self.mlp, self.mixture = mlp, mixture
        self.before_mlp, self.after_mlp, self.before_experts, self.after_experts = norms
        self.router_gain = at.param("router.scale", width)
        self.expert_gains = at.param("router.per_expert_scale", mixture.router.count)

    def __call__(self, x: Residual) -> Residual:
        norm = self.before_mlp.normalization._replace(gain=self.router_gain[...])
        chosen, weights = self.mixture.router(self.before_mlp.backend.norm(x, norm) * x.shape[1] ** -0.5)
        routed = self.mixture(self.before_experts(x), (chosen, weights * self.expert_gains[...][chosen]))
        return self.after_mlp(self.mlp(self.before_mlp(x))) + self.after_experts(routed)


class LatentExperts(nnx.Module):
    """Experts that work on a narrower projection of the input. The router and `shared` take it whole."""

    def __init__(self, into: Linear, mixture: MixtureOfExperts, back: Linear, shared: Tokenwise) -> None:
        self.into, self.mixture, self.back, self.shared = into, mixture, back, shared

    def __call__(self, x: Residual) -> Residual:
        return self.back(self.mixture(self.into(x), self.mixture.router(x)), residual=self.shared(x))
