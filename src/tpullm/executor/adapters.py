"""Reads LoRA adapters into the device's slots, whose shapes are fixed so that no adapter compiles a step."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from operator import or_
from pathlib import Path
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from tpullm.base.arguments import Checks, config_check
from tpullm.batch.inputs import Adapter
from tpullm.errors import CheckpointError, ConfigError, ExecutorError
from tpullm.executor.programs import WHOLE, Compiler, Packed, on_host_together
from tpullm.layers.decoder import Decoder
from tpullm.layers.embedding import TokenTable
from tpullm.layers.lora import Deltas, Factors, LoraGroup, LoraSite, PartFactors, lora_sites, parts_of
from tpullm.layers.lora_targets import LoraTarget, Targets, checked_factors
from tpullm.weights.names import EMBEDDING, HEAD
from tpullm.weights.peft import MERGE, Pair, read_peft

LoraGroups = frozenset[LoraGroup]
DEFAULT_LORA_GROUPS: LoraGroups = frozenset({"projections"})
"""These slots always exist, and every step computes them."""

_TOWER = re.compile(r"(?:model\.)?(?:vision_tower|vision_model|visual|multi_modal_projector|connector)\.")
_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d{1,9})\.(gate_proj|up_proj|down_proj|w1|w3|w2)")
_ROWS_AT_ONCE = 4096
_ROUNDING = 1 / 128
"""The share of a row's largest value by which a table in bfloat16 or int8 may differ from the saved one."""


class _HostWeights(NamedTuple):
    parts: Sequence[PartFactors]
    lora_groups: LoraGroups
    by_label: Mapping[str, Factors]
    """The same arrays as in `parts`."""


@dataclass(frozen=True)
class _Contents:
    """The slots are replaced in one assignment and nothing is donated, so an interrupt cannot tear them."""

    stacks: Mapping[LoraGroup, list[Deltas]]
    """A group that no resident adapter has takes no memory."""
    slots: Mapping[bytes, int]
    """By adapter key, the least recently used first."""
    lora_groups: Mapping[int, LoraGroups]
    """What each slot in use has."""
    joined: dict[LoraGroups, list[Deltas]]
    """What `deltas` has made of these stacks."""


class AdapterSlots:
    def __init__(self, model: Decoder, compiler: Compiler, count: int, max_rank: int) -> None:
        self._count, self._max_rank, self._compiler = count, max_rank, compiler
        self._all_sites = [lora_sites(part) for part in parts_of(model)]
        self._writer = cache(lambda shardings: jax.jit(_with_slots, out_shardings=shardings))
        self._abstract = isinstance(jax.tree.leaves(model)[0], jax.ShapeDtypeStruct)
        self.clear()

    def clear(self) -> None:
        """Empty every slot."""
        self._contents = _Contents({group: self._empty(group) for group in DEFAULT_LORA_GROUPS}, {}, {}, {})

    def lora_groups_in(self, slots: Sequence[int]) -> LoraGroups:
        return DEFAULT_LORA_GROUPS.union(*(self._contents.lora_groups[slot] for slot in slots))

    def deltas(self, lora_groups: LoraGroups = DEFAULT_LORA_GROUPS) -> list[Deltas]:
        """Return the deltas of each layer, and then of the ends. Only a change makes a new list."""
        stacks, joined = self._contents.stacks, self._contents.joined
        if lora_groups not in joined:
            parts = zip(*(stacks[group] for group in lora_groups), strict=True)
            joined[lora_groups] = [reduce(or_, part) for part in parts]
        return joined[lora_groups]

    def read(self, source: object, model: Decoder, targets: Targets) -> Adapter:
        """Read an adapter from a PEFT folder or a pytree. It holds copies, and the device is left alone."""
        check, changes_tower = config_check, False
        if isinstance(source, (str, os.PathLike)):
            folder, check = Path(os.path.expanduser(source)), Checks(CheckpointError)
            source, changes_tower = read_saved(folder, model, targets, self._compiler)
        factors, lora_groups, digest = targets.match(source, check), DEFAULT_LORA_GROUPS, hashlib.sha256()
        factors = on_host_together(factors)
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
            factors[label], lora_groups = Factors(a, b), lora_groups | {site.group}
        weights = _HostWeights(targets.by_part(factors), lora_groups, factors)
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
        self._contents = _Contents(contents.stacks, others | slots, contents.lora_groups, contents.joined)
        return [slots[adapter.key] for adapter in adapters]

    def warmup(self) -> None:
        self._written(self._contents, 0, _HostWeights([{}] * len(self._all_sites), DEFAULT_LORA_GROUPS, {}))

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
        def write_part(stacks: Deltas, sites: dict[str, LoraSite], factors: PartFactors) -> Deltas:
            values = {}
            for key, site in sites.items():
                values[key] = site.fused(factors.get(key, {}), self._rank(site), np)
            arrays, structure = jax.tree.flatten(stacks)
            write = self._writer(tuple(array.sharding for array in arrays))
            packed = Packed.of((jax.tree.leaves(values), np.array(slot, np.int32)))
            return jax.tree.unflatten(structure, write(arrays, packed))

        lora_groups, stacks = {**contents.lora_groups, slot: weights.lora_groups}, {}
        # What the last adapter had is cleared.
        changed = weights.lora_groups | contents.lora_groups.get(slot, DEFAULT_LORA_GROUPS)
        for group in sorted(DEFAULT_LORA_GROUPS.union(*lora_groups.values())):
            stacks[group] = contents.stacks.get(group) or self._empty(group)
            if group in changed:
                stacks[group] = list(map(write_part, stacks[group], self._sites(group), weights.parts))
        # A failure on the device must come before the result is kept.
        return _Contents(jax.block_until_ready(stacks), contents.slots, lora_groups, {})


def _with_slots(stacks: Sequence[Array], packed: Packed) -> tuple[Array, ...]:
    values, slot = packed.unpack()
    return tuple(_with_slot(*pair, slot) for pair in zip(stacks, values, strict=True))


def _with_slot(stack: Float[Array, "..."], values: Float[Array, "..."], slot: Int[Array, ""]) -> Array:
    """The axis of slots is the only one along which `values` can be shorter."""
    starts = [slot if short < long else 0 for short, long in zip(values.shape, stack.shape, strict=True)]
    return jax.lax.dynamic_update_slice(stack, values, starts)


def pairs_to_export(adapter: Adapter) -> dict[str, Pair]:
    """Return the whole of an adapter by label, in float32."""
    if adapter.changes_tower:
        raise ConfigError(
            "this adapter also changes the vision tower, and tpullm did not keep that part, so an export "
            "would lack it; use the PEFT folder that it came from"
        )
    by_label = cast(_HostWeights, adapter.weights).by_label
    return {label: {"A": np.asarray(a), "B": np.asarray(b)} for label, (a, b) in by_label.items()}


# What PEFT saves. Its layouts depend on its version.


def is_ambiguous_in_peft(target: LoraTarget) -> bool:
    """gpt-oss alone has square experts that are published, and every version reads those the same way."""
    return bool(target.site.stack) and target.site.in_size == target.out_size and not target.site.interleaved


def read_saved(
    folder: Path, model: Decoder, targets: Targets, compiler: Compiler
) -> tuple[dict[str, Pair], bool]:
    """Return the adapter in a PEFT folder, and whether it also changes a vision tower."""
    saved, changes_tower = read_peft(folder), False
    for name, table in saved.tables.items():
        _check_table(name, table, targets.find(name.rpartition(".")[0]), model, compiler)
    lora: dict[str, Pair] = {}
    by_stack: dict[str, list[_ExpertPair]] = {}
    for name, pair in saved.pairs.items():
        if _TOWER.match(name):
            # Training on text alone leaves the tower's adapter at zero.
            changes_tower |= bool(pair["A"].any() and pair["B"].any())
        elif expert_pair := _of_one_expert(name, pair, targets):
            by_stack.setdefault(expert_pair.stack, []).append(expert_pair)
        else:
            lora[name] = _oriented(name, pair, targets.find(name))
    lora |= {label: _stacked(pairs, targets.by_label[label]) for label, pairs in by_stack.items()}
    if not lora:
        raise CheckpointError(f"{folder} adapts only a vision tower, and nothing that tpullm would run")
    return lora, changes_tower


class _ExpertPair(NamedTuple):
    stack: str
    expert: int
    is_up: bool
    pair: Pair


def _of_one_expert(name: str, pair: Pair, targets: Targets) -> _ExpertPair | None:
    """Find the place of an adapter on one expert, which before transformers 5 was a module of its own."""
    if not (match := _ONE_EXPERT.fullmatch(name)):
        return None
    experts, expert, projection = match.groups()
    stack = targets.find(f"{experts}.{'down' if projection in ('down_proj', 'w2') else 'gate_up'}_proj")
    if stack is None or stack.site.interleaved or int(expert) >= stack.site.stack[0]:
        return None
    size = stack.out_size // stack.site.stored_together
    alone = stack._replace(site=replace(stack.site, stack=()), out_size=size)
    checked_factors(name, pair, alone, Checks(CheckpointError))
    return _ExpertPair(stack.label, int(expert), projection in ("up_proj", "w3"), pair)


def _stacked(pairs: list[_ExpertPair], target: LoraTarget) -> Pair:
    """Stack experts' adapters. A gate and its up projection get ranks and rows of their own."""
    rank, together = max(len(one.pair["A"]) for one in pairs), target.site.stored_together
    a = np.zeros((*target.site.stack, together * rank, target.site.in_size), np.float32)
    b = np.zeros((*target.site.stack, target.out_size, together * rank), np.float32)
    for _, expert, is_up, pair in pairs:
        size, used = pair["B"].shape
        ranks = slice(is_up * rank, is_up * rank + used)
        a[expert, ranks] = pair["A"]
        b[expert, is_up * size : (is_up + 1) * size, ranks] = pair["B"]
    return {"A": a, "B": b}


def _oriented(name: str, pair: Pair, target: LoraTarget | None) -> Pair:
    """For some families and versions, PEFT takes the experts' outputs for their inputs."""
    if target is None or not target.site.stack or pair["A"].ndim != 3:
        return pair
    if is_ambiguous_in_peft(target):
        raise CheckpointError(
            f"{name!r} is square, and versions of PEFT disagree on which of its sides are inputs. {MERGE}"
        )
    if pair["A"].shape[2] == target.site.in_size:
        return pair
    return {"A": pair["B"].swapaxes(1, 2), "B": pair["A"].swapaxes(1, 2)}


def _check_table(
    name: str, saved: np.ndarray, target: LoraTarget | None, model: Decoder, compiler: Compiler
) -> None:
    """PEFT saves the tables beside an adapter on them, and loads them over the model's own."""
    if target is None or target.name not in (EMBEDDING, HEAD):
        raise CheckpointError(f"the adapter holds the whole of {name}, and tpullm applies only LoRA. {MERGE}")
    table = model.ends.head if target.name == HEAD and model.ends.head else model.ends.embedding
    is_same = _same_bias if name.endswith(".bias") else _same_rows
    if not is_same(saved, table, compiler):
        raise CheckpointError(
            f"the adapter holds a {name} of shape {saved.shape} that is not this model's, as when "
            f"tokens were added or trained. {MERGE}"
        )


def _same_rows(saved: np.ndarray, table: TokenTable, compiler: Compiler) -> bool:
    scale = table.rows.form.scale_type
    if saved.shape != (table.vocab_size, table.rows.form.in_size) or (scale and scale.ndim > 1):
        return False
    rows_at = compiler.stage("rows", TokenTable.embed, table, [WHOLE])
    offsets = np.arange(min(_ROWS_AT_ONCE, len(saved)), dtype=np.int32)
    pieces = ((start + offsets) % len(saved) for start in range(0, len(saved), len(offsets)))
    return all(_close(rows_at(jax.tree.leaves(table), ids), saved[ids]) for ids in pieces)


def _same_bias(saved: np.ndarray, table: TokenTable, compiler: Compiler) -> bool:
    zeros = np.zeros((1, table.rows.form.in_size), np.float32)
    bias = compiler.stage("bias", TokenTable.logits, table, [WHOLE])(jax.tree.leaves(table), zeros)
    return saved.shape == (table.vocab_size,) and _close(bias, saved)


def _close(live: ArrayLike, saved: np.ndarray) -> bool:
    rows = np.asarray(live)
    tolerance = _ROUNDING * abs(rows).max(axis=1, keepdims=True)
    return bool((abs(rows - saved.astype(np.float32)) <= tolerance).all())
