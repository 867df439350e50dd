"""Low-rank adapters on a model's parts. Each token of a batch may have a different one, or none."""

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from tpullm.kernels.backend import Backend
from tpullm.kernels.xla.matmul import Inputs, Product
from tpullm.layers.decoder import Decoder, Ends, Layer
from tpullm.layers.embedding import TokenTable
from tpullm.layers.latent import Expansion
from tpullm.layers.linear import Linear, Outputs
from tpullm.layers.moe import Experts, MixtureOfExperts
from tpullm.layers.sharding import sharding_for
from tpullm.weights.names import EMBEDDING, HEAD
from tpullm.weights.weight_map import Module, dotted

Slots = Int[Array, "tokens"]
Rows = Float[Array, "rows hidden"]
LoraGroup = Literal["projections", "experts", "ends"]
"""Most adapters have only the first, and should not pay for the others. Routers go with their experts."""

_ADAPTABLE = (Linear, TokenTable, MixtureOfExperts)


class Factors(NamedTuple):
    """An adapter adds `b @ a` to one stored matrix, or to each of a stack of experts."""

    a: Float[Array | np.ndarray, "*experts rank in"]
    b: Float[Array | np.ndarray, "*experts out rank"]

    @property
    def rank(self) -> int:
        return self.b.shape[-1]


class Delta(NamedTuple):
    """Every slot's factors for one site, in float32. The ranks of fused matrices lie side by side."""

    down: Float[Array, "*experts slots ranks in"]
    up: Float[Array, "..."]
    """The axes of `down` but its last, and then those of the product's outputs."""


Deltas = dict[str, Delta]
"""By the keys of `lora_sites`."""
PartFactors = dict[str, dict[int, Factors]]
"""By the keys of `lora_sites`, and then by a matrix's place among those that the site fuses."""


@dataclass(frozen=True)
class LoraSite:
    """A matmul that adapters can add to."""

    outputs: Outputs
    in_size: int
    in_axis: str = "hidden"
    group: LoraGroup = "projections"
    stack: tuple[int, ...] = ()
    """The number of experts, if each has its own factors."""
    stored_together: int = 1
    """How many projections a stored matrix holds. Each brings its own ranks."""
    interleaved: bool = False
    """Whether the checkpoint alternates the rows of gate and up."""

    def delta_types(self, num_slots: int, rank: int, mesh: Mesh) -> Delta:
        def array(shape: tuple[int, ...], axes: tuple[str | None, ...]) -> Array:
            sharding = sharding_for(mesh, (*["experts"] * len(self.stack), None, None, *axes))
            shape = (*self.stack, num_slots, len(self.outputs.sizes) * rank, *shape)
            return jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding)  # type: ignore[return-value]

        down = array((self.in_size,), (self.in_axis,))
        return Delta(down, array(self.outputs.rows.shape, self.outputs.axes))

    def fused(self, factors: Mapping[int, Factors], rank: int, xp: ModuleType) -> Delta:
        """Make one slot's delta, with NumPy or jax.numpy. Lower ranks and missing matrices leave zeros."""
        axis, all_ranks = len(self.stack), len(self.outputs.sizes) * rank
        downs, ups, unpadded = [], [], [(0, 0)] * axis
        for index, size in enumerate(self.outputs.sizes.values()):
            empty = (np.zeros((*self.stack, *shape), "f4") for shape in ((0, self.in_size), (size, 0)))
            a, b = factors.get(index) or empty
            first, used = index * rank, b.shape[-1]
            downs.append(xp.pad(a, (*unpadded, (0, rank - used), (0, 0))))
            ups.append(xp.pad(b, (*unpadded, (0, 0), (first, all_ranks - first - used))))
        up = xp.moveaxis(xp.concatenate(ups, axis)[..., self.outputs.rows, :], -1, axis)
        return Delta(xp.expand_dims(xp.concatenate(downs, axis), axis), xp.expand_dims(up, axis))


def parts_of(model: Decoder) -> list[Layer | Ends]:
    """Return the layers and then the ends. Lists of sites, factors and deltas have an item for each."""
    return [*model.layers, model.ends]


def lora_sites(part: Layer | Ends) -> dict[str, LoraSite]:
    """Return a part's sites by the path of their `Linear`. A token table's go by its two roles."""
    sites = {}
    for path, linear in _nodes(part, Linear):
        if linear.outputs:
            shards = linear.form.in_shards
            in_axis = "mlp" if shards > 1 else "hidden"  # any axis that is split will do
            sites[path] = LoraSite(linear.outputs, linear.form.in_size * shards, in_axis)
    for path, mixture in _nodes(part, MixtureOfExperts):
        sites |= zip(_mixture_keys(path), _mixture_sites(mixture), strict=True)
    if isinstance(part, Ends):
        sites |= _table_sites(part.embedding)
    return sites


def fuse_factors(part: Layer | Ends, factors: PartFactors, mesh: Mesh) -> tuple[Deltas, Deltas]:
    """Return the deltas of one adapter in slot 0, as a differentiable function of it, and their types."""
    deltas, types, sites = {}, {}, lora_sites(part) if factors else {}
    for key, pairs in factors.items():
        rank = max(pair.rank for pair in pairs.values())
        deltas[key] = jax.tree.map(lambda x: x.astype(jnp.float32), sites[key].fused(pairs, rank, jnp))
        types[key] = sites[key].delta_types(1, rank, mesh)
    return deltas, types


def adapted(part: Module, deltas: Deltas | None, slots: Slots | None, prefix: str = "") -> Module:
    """Return a copy of a layer, or of the ends, with these adapters. A token in slot -1 has none."""
    if not deltas or slots is None:
        return part

    def corrected(linear: Linear, key: str) -> Linear:
        if key not in deltas:
            return linear
        linear = copy(linear)
        linear.correction = partial(_correction, linear.backend, deltas[key], slots)
        return linear

    def adapt(path: jax.tree_util.KeyPath, node: object) -> object:
        key = prefix + dotted(path)
        if isinstance(node, Expansion) and key in deltas:
            node = copy(node)
            in_slot = slots[:, None] == jnp.arange(len(deltas[key].down))
            node.adapters = nnx.data((*deltas[key], in_slot))
        elif isinstance(node, Linear):
            node = corrected(node, key)
        elif isinstance(node, TokenTable):  # a tied one keeps its two adapters apart, as in PEFT
            node = copy(node)
            node.rows = corrected(node.rows, HEAD)
            if EMBEDDING in deltas:
                node.correction = partial(_looked_up, node.rows.backend, deltas[EMBEDDING], slots)
        elif isinstance(node, MixtureOfExperts):
            router, gate_up, down = _mixture_keys(key)
            node = copy(node)
            node.router = copy(node.router)
            node.router.scores = corrected(node.router.scores, router)
            if isinstance(node.shared, nnx.Module):
                node.shared = adapted(node.shared, deltas, slots, f"{key}.shared.")
            if gate_up in deltas or down in deltas:
                experts = _AdaptedExperts(node.experts, deltas.get(gate_up), deltas.get(down))
                node.run_adapted = partial(experts.run, slots)
        return node

    return jax.tree.map_with_path(adapt, part, is_leaf=lambda node: isinstance(node, _ADAPTABLE))


def _nodes(part: nnx.Module, kind: type[Module]) -> Iterator[tuple[str, Module]]:
    nodes = jax.tree.leaves_with_path(part, is_leaf=lambda node: isinstance(node, kind))
    return ((dotted(path), node) for path, node in nodes if isinstance(node, kind))


def _table_sites(table: TokenTable) -> dict[str, LoraSite]:
    vocab, hidden, padded = table.vocab_size, table.rows.form.in_size, table.rows.form.weight_type.shape[0]
    logits = Outputs({HEAD: vocab}, ("vocab",), arrange=lambda _, rows: np.resize(rows, padded))
    return {
        EMBEDDING: LoraSite(Outputs({EMBEDDING: hidden}), vocab, group="ends"),
        HEAD: LoraSite(logits, hidden, group="ends"),
    }


def _mixture_keys(path: str) -> tuple[str, str, str]:
    return f"{path}.router.scores", f"{path}.experts.up", f"{path}.experts.down"


def _mixture_sites(mixture: MixtureOfExperts) -> list[LoraSite]:
    """Return the router's site, and the experts' two, which are shaped as transformers' fused tensors."""
    count, experts = mixture.router.count, mixture.experts
    hidden, size = experts.up.form.in_size, experts.down.form.in_size

    def gate_and_up(_: str, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(size, 2).T if mixture.interleaved else rows.reshape(2, size)

    gate_up = Outputs({"gate_up_proj": 2 * size}, (None, None), arrange=gate_and_up)
    stacked = partial(LoraSite, group="experts", stack=(count,), interleaved=mixture.interleaved)
    up = Outputs({"up_proj": size})
    return [
        LoraSite(Outputs({"router": count}), mixture.router.scores.form.in_size, group="experts"),
        stacked(up, hidden) if experts.gate is None else stacked(gate_up, hidden, stored_together=2),
        stacked(Outputs({"down_proj": hidden}), size),
    ]


def _correction(backend: Backend, delta: Delta, slots: Slots, x: Inputs) -> Product:
    y = backend.low_rank(x, delta.down, delta.up.reshape(*delta.up.shape[:2], -1), slots)
    return y.reshape(len(x), *delta.up.shape[2:])


def _looked_up(backend: Backend, delta: Delta, slots: Slots, token_ids: Int[Array, "tokens"]) -> Product:
    """A token's column of `down` stands for the product with its one-hot row."""
    count, rank, _ = delta.down.shape
    same = jnp.broadcast_to(jnp.eye(rank, dtype=jnp.float32), (count, rank, rank))
    return backend.low_rank(delta.down[slots, :, token_ids], same, delta.up, slots)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _AdaptedExperts:
    """Kernels cut the rows into tiles as they like, so each row carries its slot in a last column."""

    experts: Experts
    gate_up: Delta | None
    down: Delta | None

    def __call__(
        self, rows: Float[Array, "rows hidden+1"], expert: Int[Array, "..."] | None
    ) -> Float[Array, "rows hidden+1"]:
        experts, x, slots = self.experts, rows[:, :-1], rows[:, -1].astype(jnp.int32)

        def added(delta: Delta, x: Inputs) -> Product:
            up = delta.up.reshape(*delta.down.shape[:-1], -1)
            return experts.down.backend.low_rank(x, delta.down, up, slots, expert)

        projected = experts.project(x, expert)
        if self.gate_up is not None:
            additions = jnp.split(added(self.gate_up, x), len(projected), axis=1)
            projected = [y + addition for y, addition in zip(projected, additions, strict=True)]
        inner = experts.gating(*projected)
        y = experts.down(inner, expert)
        return jnp.pad(y if self.down is None else y + added(self.down, inner), ((0, 0), (0, 1)))

    def run(
        self, slots: Slots, rows: Rows, counts: Int[Array, "experts"], tile: int, tokens: Int[Array, "rows"]
    ) -> Rows:
        row_slots = jnp.where(jnp.arange(len(rows)) < counts.sum(), slots[tokens], -1)
        rows = jnp.concatenate([rows, row_slots[:, None].astype(jnp.float32)], axis=1)
        return self.experts.down.backend.run_experts(self, rows, counts, tile)[:, :-1]
