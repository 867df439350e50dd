"""Low-rank adapters on a model's parts. Each token of a batch may have a different one, or none."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from tpullm.kernels.backend import Backend
from tpullm.kernels.xla.matmul import Inputs, Product
from tpullm.layers.decoder import Decoder, Ends
from tpullm.layers.embedding import TokenTable
from tpullm.layers.experts import Experts
from tpullm.layers.latent import Adapters, Expansion
from tpullm.layers.linear import Linear, Origin, Outputs
from tpullm.layers.moe import MixtureOfExperts
from tpullm.layers.sharding import sharding_for

Module = TypeVar("Module")
Slots = Int[Array, "tokens"]
Group = Literal["projections", "experts", "ends"]
"""Most adapters have only the first, and should not pay for the others. Routers go with their experts."""

EMBEDDING, HEAD = "embed_tokens", "lm_head"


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
"""By the keys of `sites`."""


@dataclass(frozen=True)
class Site:
    """A product that adapters can add to."""

    origin: Origin
    group: Group = "projections"
    stack: tuple[int, ...] = ()
    """The number of experts, if each has its own factors."""
    stored_together: int = 1
    """How many projections a stored matrix holds. Each brings its own ranks."""
    interleaved: bool = False
    """As in `MixtureOfExperts`."""

    def delta_types(self, count: int, rank: int, mesh: Mesh) -> Delta:
        def array(shape: tuple[int, ...], axes: tuple[str | None, ...]) -> Array:
            sharding = sharding_for(mesh, (*["experts"] * len(self.stack), None, None, *axes))
            shape = (*self.stack, count, len(origin.sizes) * rank, *shape)
            return jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding)  # type: ignore[return-value]

        origin = self.origin
        return Delta(array((origin.in_size,), (origin.in_axis,)), array(origin.out_shape, origin.out_axes))

    def fused(self, factors: Mapping[str, Factors], rank: int, xp: ModuleType) -> Delta:
        """One slot's worth, made with NumPy or jax.numpy. Lower ranks and missing matrices leave zeros."""
        origin, axis = self.origin, len(self.stack)
        downs, ups, ranks, whole = [], [], len(origin.sizes) * rank, [(0, 0)] * axis
        for index, (name, size) in enumerate(origin.sizes):
            nothing = (np.zeros((*self.stack, *shape), "f4") for shape in ((0, origin.in_size), (size, 0)))
            a, b = factors.get(name) or nothing
            own = b.shape[-1]
            downs.append(xp.pad(a, (*whole, (0, rank - own), (0, 0))))
            ups.append(xp.pad(b, (*whole, (0, 0), (index * rank, ranks - index * rank - own))))
        up = xp.moveaxis(xp.concatenate(ups, axis)[..., origin.rows, :], -1, axis)
        return Delta(xp.expand_dims(xp.concatenate(downs, axis), axis), xp.expand_dims(up, axis))


def parts_of(model: Decoder) -> list[object]:
    """Lists of sites, factors and deltas have an item for each of these."""
    return [*model.layers, model.ends]


def sites(part: object) -> dict[str, Site]:
    found = [Site(linear.origin) for linear in _nodes(part, Linear) if linear.origin]
    found += [site for mixture in _nodes(part, MixtureOfExperts) for site in _mixture_sites(mixture)]
    if isinstance(part, Ends):
        found += _table_sites(part.embedding)
    return {site.origin.key: site for site in found}


def adapted(module: Module, deltas: Deltas | None, slots: Slots | None) -> Module:
    """A copy of `module` with these adapters. A token in slot -1 has none."""
    if not deltas or slots is None:
        return module

    def corrected(linear: Linear, key: str | None) -> Linear:
        if key not in deltas:
            return linear
        return linear.corrected(partial(_correction, linear.backend, deltas[key], slots))

    def adapt(node: object) -> object:
        if isinstance(node, Expansion) and node.origin and node.origin.key in deltas:
            delta, node = deltas[node.origin.key], copy(node)
            node.adapters = partial(_with_owners, delta, slots)
        elif isinstance(node, Linear):
            return corrected(node, node.origin.key if node.origin else None)
        if isinstance(node, TokenTable):  # a tied one keeps its two adapters apart, as in PEFT
            node = copy(node)
            node.rows = corrected(node.rows, HEAD)
            if EMBEDDING in deltas:
                node.correction = partial(_looked_up, node.rows.backend, deltas[EMBEDDING], slots)
        elif isinstance(node, MixtureOfExperts):
            router, *stacks = (site.origin.key for site in _mixture_sites(node))
            node = copy(node)
            node.router, node.shared = copy(node.router), adapted(node.shared, deltas, slots)
            node.router.scores = corrected(node.router.scores, router)
            if any(key in deltas for key in stacks):
                node.run_adapted = partial(_run_experts, tuple(map(deltas.get, stacks)), slots)
        return node

    kinds = (Linear, TokenTable, MixtureOfExperts)
    return jax.tree.map(adapt, module, is_leaf=lambda node: isinstance(node, kinds))


def _nodes(part: object, kind: type[Module]) -> list[Module]:
    nodes = jax.tree.leaves(part, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def _origin(outputs: Outputs, in_size: int, out_shape: tuple[int, ...]) -> Origin:
    return Origin(tuple(outputs.sizes.items()), in_size, outputs.axes, "hidden", out_shape, outputs)


def _table_sites(table: TokenTable) -> list[Site]:
    vocab, hidden, padded = table.vocab_size, table.rows.form.in_size, table.rows.form.weight_type.shape[0]
    logits = Outputs({HEAD: vocab}, ("vocab",), arrange=lambda _, rows: np.resize(rows, padded))
    return [
        Site(_origin(Outputs({EMBEDDING: hidden}), vocab, (hidden,)), "ends"),
        Site(_origin(logits, hidden, (padded,)), "ends"),
    ]


def _mixture_sites(mixture: MixtureOfExperts) -> list[Site]:
    """The router's, and those of the experts, under the names of transformers' fused tensors."""
    router = mixture.router
    count, hidden, size = router.count, router.scores.form.in_size, mixture.experts.down.form.in_size
    experts = f"{router.name.rpartition('.')[0]}.experts".removeprefix("router.")  # Gemma 4's is a module

    def gate_and_up(_: str, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(size, 2).T if mixture.interleaved else rows.reshape(2, size)

    both = Outputs({f"{experts}.gate_up_proj": 2 * size}, (None, None), arrange=gate_and_up)
    stacked = partial(Site, group="experts", stack=(count,), interleaved=mixture.interleaved)
    return [
        Site(_origin(Outputs({router.name: count}), hidden, (count,)), "experts"),
        stacked(_origin(both, hidden, (2, size)), stored_together=2),
        stacked(_origin(Outputs({f"{experts}.down_proj": hidden}), size, (hidden,))),
    ]


def _correction(backend: Backend, delta: Delta, slots: Slots, x: Inputs) -> Product:
    y = backend.low_rank(x, delta.down, delta.up.reshape(*delta.up.shape[:2], -1), slots)
    return y.reshape(len(x), *delta.up.shape[2:])


def _with_owners(delta: Delta, slots: Slots) -> Adapters:
    return *delta, slots[:, None] == jnp.arange(len(delta.down))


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

        gate, up = experts.gate(x, expert), experts.up(x, expert)
        if self.gate_up is not None:
            to_gate, to_up = jnp.split(added(self.gate_up, x), 2, axis=1)
            gate, up = gate + to_gate, up + to_up
        inner = experts.gating(gate, up)
        y = experts.down(inner, expert)
        return jnp.pad(y if self.down is None else y + added(self.down, inner), ((0, 0), (0, 1)))


def _run_experts(
    deltas: tuple[Delta | None, ...],
    slots: Slots,
    experts: Experts,
    rows: Float[Array, "rows hidden"],
    counts: Int[Array, "experts"],
    tile: int,
    tokens: Int[Array, "rows"],
) -> Float[Array, "rows hidden"]:
    own = jnp.where(jnp.arange(len(rows)) < counts.sum(), slots[tokens], -1)
    rows = jnp.concatenate([rows, own[:, None].astype(jnp.float32)], axis=1)
    return experts.down.backend.run_experts(_AdaptedExperts(experts, *deltas), rows, counts, tile)[:, :-1]
