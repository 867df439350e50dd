"""Each rule is broken by hand, to show that its check can fail."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import greedy
from tpullm import Engine, InvariantViolation
from tpullm.executor import Batch
from tpullm.plan import BlockTable
from tpullm.sched.planner import Decision
from tpullm.testing import CacheGroup, ToyModel


def change_limits(core, **changes):
    decision = core.scheduler.plan(0)
    core.scheduler.plan = lambda _: decision
    core.scheduler.limits = replace(core.scheduler.limits, **changes)


def change_batch(patch, spoil):
    def of(rows, block_size, real=Batch.of):
        batch = real(rows, block_size)
        spoil(batch)
        return batch

    patch.setattr(Batch, "of", of)


def share_last_block(core, a, b):
    core.scheduler.pool.release(b.tables[0][-1:])
    core.scheduler.pool.hold(a.tables[0][-1:])
    b.tables = (BlockTable((*b.tables[0][:-1], a.tables[0][-1])), b.tables[1])


BREAKS = {
    "reference_counts": lambda core, a, b, patch: core.scheduler.pool.hold(a.tables[0][:1]),
    "block_conservation": lambda core, a, b, patch: core.scheduler.pool.free.popitem(),
    "prefix_index": lambda core, a, b, patch: core.scheduler.pool.block_of.popitem(),
    "hash_chain": lambda core, a, b, patch: a.block_hashes.reverse(),
    "exclusive_writes": lambda core, a, b, patch: share_last_block(core, a, b),
    "windows": lambda core, a, b, patch: change_limits(core, groups=(CacheGroup(), CacheGroup(window=99))),
    "queues": lambda core, a, b, patch: core.scheduler.waiting.add(a),
    "ids_in_range": lambda core, a, b, patch: a.output_ids.append(-1),
    "token_budget": lambda core, a, b, patch: change_limits(core, max_num_batched_tokens=1),
    "row_budget": lambda core, a, b, patch: change_limits(core, max_num_seqs=1),
    "encoder_budget": lambda core, a, b, patch: change_limits(core, encoder_budget=1),
    "encoder_cache": lambda core, a, b, patch: core.scheduler.encoded.keep({b"": np.zeros((1, 99, 1))}),
    "adapter_budget": lambda core, a, b, patch: change_limits(core, max_loras=0),
    "unique_slots": lambda core, a, b, patch: change_batch(
        patch, lambda batch: batch.groups[0].slots.fill(3)
    ),
    "arrays_match_rows": lambda core, a, b, patch: change_batch(patch, lambda batch: batch.token_ids.fill(0)),
    "ends_once": lambda core, a, b, patch: (core.scheduler.remove(a), core.ledger.live.pop("a")),
    "progress": lambda core, a, b, patch: patch.setattr(core.scheduler, "plan", lambda _: Decision()),
}


@pytest.mark.parametrize("rule", BREAKS)
def test_a_broken_rule_is_named(rule, monkeypatch):
    model = ToyModel(groups=(CacheGroup(), CacheGroup(window=3)), image_token_id=7)
    engine = Engine(model, block_size=4, num_blocks=20, max_loras=1, check_invariants=True)
    engine.add_lora("mine", 1)
    for name, token in (("a", 1), ("b", 2)):
        engine.add_request([token] * 9, greedy(), request_id=name, lora="mine")
    engine.step()
    engine.add_request({"prompt_token_ids": [7], "multi_modal_data": {"image": np.ones((1, 2, 3))}})
    BREAKS[rule](engine._core, *engine._core.scheduler.running, monkeypatch)
    with pytest.raises(InvariantViolation, match=f"{rule} broken at step 2") as caught:
        engine.step()
    assert caught.value.rule == rule
    assert caught.value.request_ids or caught.value.block_ids or rule == "encoder_cache"  # nobody needs them
    assert isinstance(caught.value, AssertionError)


def test_the_docs_list_exactly_the_rules_that_are_checked():
    root = Path(__file__).parents[2]
    source = "".join(path.read_text() for path in root.glob("src/tpullm/**/*.py"))
    documented = re.findall(r"^\| `(\w+)`", (root / "docs/invariants.md").read_text(), re.MULTILINE)
    assert set(re.findall(r'Breach\(\s*"(\w+)"', source)) == set(documented) == set(BREAKS)
