"""Each rule is broken by hand, to show that its check can fail."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import greedy
from tpullm import Engine, InvariantViolation
from tpullm.batch.inputs import Batch
from tpullm.batch.plan import BlockTable
from tpullm.compression import KeyNorm
from tpullm.sched.planner import Decision
from tpullm.sched.request import KVIdentity
from tpullm.testing import CacheGroup, ToyModel, toy_engine


def change_limits(core, **changes):
    decision = core.schedulers[0].plan(0)
    core.schedulers[0].plan = lambda _: decision
    core.schedulers[0].limits = replace(core.schedulers[0].limits, **changes)


def change_batch(patch, spoil):
    def of(rows, block_size, real=Batch.of):
        batch = real(rows, block_size)
        spoil(batch)
        return batch

    patch.setattr(Batch, "of", of)


def share_last_block(core, a, b):
    core.schedulers[0].pool.release(b.tables[0][-1:])
    core.schedulers[0].pool.hold(a.tables[0][-1:])
    b.tables = (BlockTable((*b.tables[0][:-1], a.tables[0][-1])), b.tables[1])


def swap_states(a, b):
    a.state, b.state = b.state, a.state


def offer_old_blocks(core, a, patch):
    patch.setattr(type(a), "use_newest_weights", lambda *_: None)
    core.update_weights(1, keep_kv=True)
    request = core.new_request(a.request.spec)
    request.samples[0].kv_versions = a.kv_versions
    core.add(request)


def compress_cached_blocks(a):
    a.rules = replace(a.rules, params=greedy(kv_compression=KeyNorm(budget=99)))


BREAKS = {
    "reference_counts": lambda core, a, b, patch: core.schedulers[0].pool.hold(a.tables[0][:1]),
    "block_conservation": lambda core, a, b, patch: core.schedulers[0].pool.free_in[0].popitem(),
    "prefix_index": lambda core, a, b, patch: core.schedulers[0].pool.block_of.popitem(),
    "hash_chain": lambda core, a, b, patch: a.block_hashes.reverse(),
    "exclusive_writes": lambda core, a, b, patch: share_last_block(core, a, b),
    "windows": lambda core, a, b, patch: change_limits(core, groups=(CacheGroup(), CacheGroup(window=99))),
    "queues": lambda core, a, b, patch: core.schedulers[0].waiting.add(a),
    "ids_in_range": lambda core, a, b, patch: a.output_ids.append(-1),
    "token_budget": lambda core, a, b, patch: change_limits(core, max_num_batched_tokens=1),
    "row_budget": lambda core, a, b, patch: change_limits(core, max_num_seqs=1),
    "encoder_budget": lambda core, a, b, patch: change_limits(core, encoder_budget=1),
    "encoder_cache": lambda core, a, b, patch: core.schedulers[0].encoded.keep(
        {b"": np.zeros((1, 99, 1), "f4")}
    ),
    "adapter_budget": lambda core, a, b, patch: change_limits(core, max_loras=0),
    "unique_slots": lambda core, a, b, patch: change_batch(
        patch, lambda batch: batch.groups[0].slots.fill(3)
    ),
    "arrays_match_rows": lambda core, a, b, patch: change_batch(patch, lambda batch: batch.token_ids.fill(0)),
    "state_slots": lambda core, a, b, patch: core.schedulers[0].caches.states.slots.hold(a.state[:1]),
    "recurrent_state": lambda core, a, b, patch: swap_states(a, b),
    "kept_kv": lambda core, a, b, patch: offer_old_blocks(core, a, patch),
    "host_tier": lambda core, a, b, patch: patch.setattr(core.schedulers[0].caches.tier, "num_bytes", -1),
    "compression": lambda core, a, b, patch: compress_cached_blocks(a),
    "steps": lambda core, a, b, patch: patch.setattr(type(a), "steps_alone", lambda *_: 9),
    "ends_once": lambda core, a, b, patch: (core.schedulers[0].remove(a), core.ledger.live.pop("a")),
    "progress": lambda core, a, b, patch: patch.setattr(core.schedulers[0], "plan", lambda _: Decision()),
}


@pytest.mark.parametrize("rule", BREAKS)
def test_a_broken_rule_is_named(rule, monkeypatch):
    snapshots = 0 if "state" in rule else None
    model = ToyModel(groups=(CacheGroup(), CacheGroup(window=3)), image_token_id=7, snapshots=snapshots)
    options = {"num_scheduler_steps": 2} if rule == "steps" else {}
    engine = Engine(model, block_size=4, num_blocks=20, max_loras=1, check_invariants=True, **options)
    engine.add_lora("mine", 1)
    for name, token in (("a", 1), ("b", 2)):
        engine.add_request([token] * 9, greedy(), request_id=name, lora="mine")
    engine.step()
    engine.add_request({"prompt_token_ids": [7], "multi_modal_data": {"image": np.ones((1, 2, 3))}})
    BREAKS[rule](engine.core, *engine.core.schedulers[0].running, monkeypatch)
    with pytest.raises(InvariantViolation, match=f"{rule} broken at step 2") as caught:
        engine.step()
    assert caught.value.rule == rule
    assert caught.value.request_ids or caught.value.block_ids or rule in ("encoder_cache", "host_tier")
    assert isinstance(caught.value, AssertionError)


def test_the_docs_list_exactly_the_rules_that_are_checked():
    root = Path(__file__).parents[2]
    source = "".join(path.read_text() for path in root.glob("src/tpullm/**/*.py"))
    documented = re.findall(r"^\| `(\w+)`", (root / "docs/invariants.md").read_text(), re.MULTILINE)
    assert set(re.findall(r'Breach\(\s*"(\w+)"', source)) == set(documented) == set(BREAKS)


@pytest.mark.parametrize(
    ("other", "difference"),
    [({"lora": "a"}, "adapter"), ({"salt": "s"}, "salt"), ({"steering": {0: [1.0]}}, "edit")],
)
def test_a_hash_that_leaves_something_out_is_caught_by_the_blocks_contents(monkeypatch, other, difference):
    real = KVIdentity.digest
    monkeypatch.setattr(KVIdentity, "digest", lambda identity: real(identity._replace(**{difference: None})))
    engine = toy_engine(block_size=4, num_blocks=8, max_loras=1)
    engine.add_lora("a", 5)
    engine.generate([1] * 9, greedy(1))
    prompt = {"prompt_token_ids": [1] * 9, "cache_salt": other.get("salt")}
    engine.add_request(prompt, greedy(3, steering=other.get("steering")), lora=other.get("lora"))
    engine.step()
    with pytest.raises(InvariantViolation, match=f"hash_chain.*computed with another {difference}"):
        engine.check_invariants()
