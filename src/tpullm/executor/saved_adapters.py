"""Turns what PEFT saved into the pytree that fits a model. PEFT's layouts depend on its version."""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from tpullm.base.arguments import Checks
from tpullm.errors import CheckpointError
from tpullm.executor.programs import WHOLE, Compiler, Flat
from tpullm.layers.decoder import Decoder
from tpullm.layers.embedding import TokenTable
from tpullm.layers.lora_targets import LoraTarget, Targets, checked_factors
from tpullm.weights.names import EMBEDDING, HEAD
from tpullm.weights.peft import MERGE, Pair, read_peft

_TOWER = re.compile(r"(?:model\.)?(?:vision_tower|vision_model|visual|multi_modal_projector|connector)\.")
_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d{1,9})\.(gate_proj|up_proj|down_proj|w1|w3|w2)")
_ROWS_AT_ONCE = 4096
_ROUNDING = 1 / 128
"""The share of a row's largest value by which a table in bfloat16 or int8 may differ from the saved one."""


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
    # gpt-oss alone has square experts that are published, and every version reads those the same way.
    if target.site.in_size == target.out_size and not target.site.interleaved:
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
    same = _same_bias if name.endswith(".bias") else _same_rows
    if not same(saved, table, compiler):
        raise CheckpointError(
            f"the adapter holds a {name} of shape {saved.shape} that is not this model's, as when "
            f"tokens were added or trained. {MERGE}"
        )


def _same_rows(saved: np.ndarray, table: TokenTable, compiler: Compiler) -> bool:
    scale = table.rows.form.scale_type
    if saved.shape != (table.vocab_size, table.rows.form.in_size) or (scale and scale.ndim > 1):
        return False
    flat = Flat(table)
    rows_at = compiler.stage("rows", TokenTable.embed, flat, [WHOLE])
    size = min(_ROWS_AT_ONCE, len(saved))
    for start in range(0, len(saved), size):
        ids = np.arange(start, start + size, dtype=np.int32) % len(saved)
        if not _close(rows_at(flat.leaves, ids), saved[ids]):
            return False
    return True


def _same_bias(saved: np.ndarray, table: TokenTable, compiler: Compiler) -> bool:
    flat, nothing = Flat(table), np.zeros((1, table.rows.form.in_size), np.float32)
    bias = compiler.stage("bias", TokenTable.logits, flat, [WHOLE])(flat.leaves, nothing)
    return saved.shape == (table.vocab_size,) and _close(bias, saved)


def _close(live: ArrayLike, saved: np.ndarray) -> bool:
    rows = np.asarray(live)
    tolerance = _ROUNDING * abs(rows).max(axis=1, keepdims=True)
    return bool((abs(rows - saved.astype(np.float32)) <= tolerance).all())
