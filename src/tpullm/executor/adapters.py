"""The device's slots for LoRA adapters. Their shapes never change, so no step compiles for one adapter."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tpullm.base.arguments import Checks, config_check
from tpullm.batch.adapters import Adapter
from tpullm.errors import CheckpointError, ConfigError, ExecutorError
from tpullm.executor.programs import Compiler
from tpullm.executor.saved_adapters import read_saved
from tpullm.layers.decoder import Decoder
from tpullm.layers.lora import Deltas, Factors, LoraGroup, LoraSite, PartFactors, lora_sites, parts_of
from tpullm.layers.lora_targets import Targets

Groups = frozenset[LoraGroup]
USUAL: Groups = frozenset({"projections"})
"""These slots always exist, and every step computes them."""
Stacks = Mapping[LoraGroup, list[Deltas]]


class _HostWeights(NamedTuple):
    parts: Sequence[PartFactors]
    groups: Groups


@dataclass(frozen=True)
class _Contents:
    """The slots are replaced in one assignment and nothing is donated, so an interrupt cannot tear them."""

    stacks: Stacks
    """A group that no resident adapter has takes no memory."""
    slots: Mapping[bytes, int]
    """By adapter key, the least recently used first."""
    groups: Mapping[int, Groups]
    """What each slot in use has."""
    joined: dict[Groups, list[Deltas]]
    """What `deltas` has made of these stacks."""


class AdapterSlots:
    def __init__(self, model: Decoder, compiler: Compiler, count: int, max_rank: int) -> None:
        self._count, self._max_rank, self._compiler = count, max_rank, compiler
        self._all_sites = [lora_sites(part) for part in parts_of(model)]
        self._writer = cache(lambda sharding: jax.jit(_with_slot, out_shardings=sharding))
        self._abstract = isinstance(jax.tree.leaves(model)[0], jax.ShapeDtypeStruct)
        self.clear()

    def clear(self) -> None:
        """Empty every slot."""
        self._contents = _Contents({group: self._empty(group) for group in USUAL}, {}, {}, {})

    def groups_in(self, slots: Sequence[int]) -> Groups:
        return USUAL.union(*(self._contents.groups[slot] for slot in slots))

    def deltas(self, groups: Groups = USUAL) -> list[Deltas]:
        """Return the deltas of each layer, and then of the ends. Only a change makes a new list."""
        stacks, joined = self._contents.stacks, self._contents.joined
        if groups not in joined:
            parts = zip(*(stacks[group] for group in groups), strict=True)
            joined[groups] = [{key: delta for some in part for key, delta in some.items()} for part in parts]
        return joined[groups]

    def read(self, source: object, model: Decoder, targets: Targets) -> Adapter:
        """Read an adapter from a PEFT folder or a pytree. It holds copies, and the device is left alone."""
        check, changes_tower = config_check, False
        if isinstance(source, (str, os.PathLike)):
            folder, check = Path(os.path.expanduser(source)), Checks(CheckpointError)
            source, changes_tower = read_saved(folder, model, targets, self._compiler)
        factors, groups, digest = targets.match(source, check), USUAL, hashlib.sha256()
        for label in sorted(factors):
            with np.errstate(over="ignore"):
                a, b = (np.array(matrix, np.float32, order="C") for matrix in factors[label])
            site, rank = targets.by_label[label].site, factors[label].rank
            if rank > self._rank(site):
                raise ConfigError(
                    f"the adapter has rank {rank / site.stored_together:g} at {label!r}, "
                    f"above max_lora_rank={self._max_rank}; raise that in Engine(...)"
                )
            if not (np.isfinite(a).all() and np.isfinite(b).all()):
                raise check.error(f"the adapter's {label!r} holds NaN or infinity")
            for piece in (f"{label} {rank} ".encode(), a.data, b.data):
                digest.update(piece)
            factors[label], groups = Factors(a, b), groups | {site.group}
        weights = _HostWeights(targets.by_part(factors), groups)
        return Adapter(digest.digest(), weights, changes_tower=changes_tower)

    def load(self, adapters: Sequence[Adapter]) -> list[int]:
        """Return each adapter's slot. One that is not resident takes that of the least recently used."""
        wanted = {adapter.key: adapter for adapter in adapters}
        if len(wanted) > self._count:
            raise ExecutorError(f"a step has {len(wanted)} adapters, and max_loras is {self._count}")
        contents, resident = self._contents, self._contents.slots
        others = {key: slot for key, slot in resident.items() if key not in wanted}
        free = [slot for slot in range(self._count) if slot not in resident.values()]
        slots = {}
        for key, adapter in wanted.items():
            if key in resident:
                slots[key] = resident[key]
            else:
                slots[key] = free.pop(0) if free else others.pop(next(iter(others)))
                contents = self._written(contents, slots[key], cast(_HostWeights, adapter.weights))
        self._contents = _Contents(contents.stacks, others | slots, contents.groups, contents.joined)
        return [slots[adapter.key] for adapter in adapters]

    def warmup(self) -> None:
        self._written(self._contents, 0, _HostWeights([{}] * len(self._all_sites), USUAL))

    def _rank(self, site: LoraSite) -> int:
        return self._max_rank * site.stored_together

    def _sites(self, group: LoraGroup) -> list[dict[str, LoraSite]]:
        return [{k: site for k, site in part.items() if site.group == group} for part in self._all_sites]

    def _empty(self, group: LoraGroup) -> list[Deltas]:
        mesh = self._compiler.mesh
        types = jax.tree.map(lambda s: s.delta_types(self._count, self._rank(s), mesh), self._sites(group))
        if self._abstract:
            return types
        return jax.tree.map(lambda t: jnp.zeros_like(t, device=t.sharding), types)

    def _written(self, contents: _Contents, slot: int, weights: _HostWeights) -> _Contents:
        def write(stack: Array, values: np.ndarray) -> Array:
            return self._writer(stack.sharding)(stack, values, np.int32(slot))

        def write_part(stacks: Deltas, sites: dict[str, LoraSite], factors: PartFactors) -> Deltas:
            values = {}
            for key, site in sites.items():
                values[key] = site.fused(factors.get(key, {}), self._rank(site), np)
            return jax.tree.map(write, stacks, values)

        groups, stacks = {**contents.groups, slot: weights.groups}, {}
        changed = weights.groups | contents.groups.get(slot, USUAL)  # what the last adapter had is cleared
        for group in sorted(USUAL.union(*groups.values())):
            stacks[group] = contents.stacks.get(group) or self._empty(group)
            if group in changed:
                stacks[group] = list(map(write_part, stacks[group], self._sites(group), weights.parts))
        # A failure on the device must come before the result is kept.
        return _Contents(jax.block_until_ready(stacks), contents.slots, groups, {})


def _with_slot(stack: Float[Array, "..."], values: Float[Array, "..."], slot: Int[Array, ""]) -> Array:
    """The axis of slots is the only one along which `values` can be shorter."""
    starts = [slot if short < long else 0 for short, long in zip(values.shape, stack.shape, strict=True)]
    return jax.lax.dynamic_update_slice(stack, values, starts)
