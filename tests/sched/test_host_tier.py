"""The tier in the host's memory."""

import itertools
import random

import pytest

from tests.helpers import faulty_engine, finals, greedy, run, tokens
from tpullm import ConfigError, Engine
from tpullm.bench import Simulator
from tpullm.testing import CacheGroup, ToyModel, replay, toy_engine
from tpullm.testing.faults import Interrupt, interrupted

PAGE = 2 * 4 * 8
"""The bytes of a toy's block of four tokens."""
A, B, C = ([first, *range(16)] for first in (20, 21, 22))
MODELS = {
    "full": ToyModel(),
    "windows": ToyModel(groups=(CacheGroup(), CacheGroup(window=5, pool=1))),
    "recurrent": ToyModel(snapshots=0),
}


def tiered(model=MODELS["full"], pages=64, **options):
    options = {"block_size": 4, "num_blocks": 6, "max_num_seqs": 1, "record": True, **options}
    return Engine(model, kv_offload_bytes=pages * PAGE, check_invariants=True, **options)


def hit(engine, prompt, **options):
    (output,) = engine.generate([prompt], greedy(), **options)
    return output.num_cached_tokens


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("eviction", ["lru", "lfu"])
def test_an_evicted_prefix_comes_back_and_gives_the_same_tokens(model, eviction):
    engine = tiered(MODELS[model], prefix_eviction=eviction)
    first = [tokens(engine, prompt, greedy()) for prompt in (A, B, C)]
    engine.add_request(A, greedy(), request_id="again")
    assert engine.state().waiting[0].num_cached_tokens == 16
    loads = [transfer for transfer in engine.plan().transfers if transfer.kind == "load"]
    assert any(transfer.is_state for transfer in loads) == (model == "recurrent")
    output = finals(run(engine))["again"]
    assert (output.num_cached_tokens, output.outputs[0].token_ids) == (16, first[0])
    assert engine.stats().num_loaded_bytes == sum(transfer.num_bytes for transfer in loads) > 0
    assert replay(engine, check_invariants=True).state() == engine.state()


def test_the_invariants_follow_the_transfers_of_a_step_that_is_interrupted():
    for line in itertools.count(0, 150):
        engine = tiered(MODELS["recurrent"], record=False)
        engine.update_weights(engine.params)  # so that blocks have a version to be checked
        hit(engine, A)
        engine.add_request(B, greedy())
        assert engine.plan().transfers
        try:
            interrupted(engine.step, line)
            break
        except Interrupt:
            run(engine)
        assert hit(engine, A) in (0, 16)


def test_a_pool_and_a_tier_hit_as_one_pool_of_their_joint_size():
    rng = random.Random(0)
    prompts = [[rng.randrange(12)] * rng.choice([5, 9, 17]) for _ in range(200)]
    engines = tiered(pages=14), tiered(pages=0, num_blocks=20), tiered(pages=0)
    with_tier, large, small = (
        [e.generate([p], greedy(1))[0].num_cached_tokens for p in prompts] for e in engines
    )
    assert with_tier == large and sum(large) > 2 * sum(small)
    assert engines[0].state().num_offloaded_bytes <= 14 * PAGE


def test_a_preempted_sample_resumes_from_the_tier():
    def work(pages):
        engine = tiered(pages=pages, num_blocks=12, max_num_seqs=2)
        outputs = engine.generate([A, B], greedy(30))
        assert engine.stats().num_preemptions == 1
        return [output.outputs[0].token_ids for output in outputs], engine.stats().num_computed_tokens

    (with_tier, computed), (without, recomputed) = work(64), work(0)
    assert with_tier == without and computed == 2 * (17 + 29) <= recomputed - 24


@pytest.mark.parametrize("change", ["weights", "kept KV", "adapter", "reset", "released pool"])
def test_it_never_serves_what_is_out_of_date(change):
    engine = tiered(max_loras=1)
    engine.add_lora("tuned", 1)
    assert [hit(engine, prompt, lora="tuned") for prompt in (A, B, A, B)] == [0, 0, 16, 16]
    if change == "adapter":
        engine.add_lora("tuned", 2)
    elif change == "reset":
        engine.reset_prefix_cache()
    elif change == "released pool":
        with engine.released_pool():
            assert not engine.state().num_offloaded_bytes
    else:
        engine.update_weights(1, keep_kv=change == "kept KV")
    assert hit(engine, A, lora="tuned") == 0


def test_a_transfer_that_fails_loses_no_request(monkeypatch):
    engine, executor = faulty_engine(block_size=4, num_blocks=6, kv_offload_bytes=64 * PAGE)
    expected, _ = tokens(engine, A, greedy()), tokens(engine, B, greedy())
    engine.add_request(A, greedy(), request_id="again")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(executor, "write_pages", lambda *_: 1 / 0)
        engine.step()
    assert finals(run(engine))["again"].outputs[0].token_ids == expected


def test_what_a_sample_with_nan_could_have_read_is_dropped():
    engine, executor = faulty_engine(
        MODELS["recurrent"], block_size=4, num_blocks=6, max_num_seqs=1, kv_offload_bytes=64 * PAGE
    )
    assert [hit(engine, prompt) for prompt in (A, B, C)] == [0, 0, 0]
    executor.inject("nan")
    assert engine.generate([A], greedy())[0].outputs[0].finish_reason == "error"
    assert [hit(engine, prompt) for prompt in (B, A)] == [16, 0]


def test_a_tier_that_could_do_nothing_is_refused():
    for options, message in [
        ({"kv_offload_bytes": -1}, "kv_offload_bytes"),
        ({"kv_offload_bytes": 4}, "holds no hit: one block's takes 256 bytes"),
        ({"kv_offload_bytes": 2**20, "enable_prefix_caching": False}, "would do nothing"),
    ]:
        with pytest.raises(ConfigError, match=message):
            toy_engine(**options)


def test_the_simulator_charges_for_each_transfer():
    options = {"block_size": 4, "num_blocks": 5, "kv_offload_bytes": 4000}
    simulator = Simulator(
        lambda plan: 1, kv_bytes_per_token=100, transfer_time=lambda t: t.num_bytes, **options
    )
    assert [simulator.generate([p], greedy(1))[0].num_cached_tokens for p in (A, B, A)] == [0, 0, 16]
    assert simulator.clock() == 3 + (4 + 4 + 4) * 400
    with pytest.raises(ConfigError, match="kv_bytes_per_token"):
        Simulator(lambda plan: 1, **options)
