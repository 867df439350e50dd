"""KV compression among other requests: on the toy, and on a tiny model against dense attention."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from examples.policies import StreamingLLM as DroppingPolicy
from tests.helpers import finals, greedy, run, tokens
from tests.tiny_models import dense_logprobs
from tpullm import Engine, RequestError, SamplingParams
from tpullm.bench import Simulator
from tpullm.compression import H2O, TOVA, KeyNorm, KVCompression, SnapKV, StreamingLLM
from tpullm.testing import CacheGroup, Restless, Scenario, ToyModel, replay, toy_engine

PROMPT = [3 + i * i % 11 for i in range(30)]
METHODS = [
    StreamingLLM(budget=5, every=3),
    SnapKV(budget=5, every=1, window=3),
    H2O(budget=4, start=6, every=2),
    TOVA(budget=3),
    KeyNorm(budget=5, start=13),
]


def small(**options):
    return toy_engine(**{"block_size": 4, "check_invariants": True, "record": True, **options})


@dataclass(frozen=True, kw_only=True)
class Answers(KVCompression):
    answer: object = field(compare=False)

    def keep(self, kv):
        return self.answer(kv)


def test_the_blocks_that_it_frees_let_another_request_in():
    def second_step(method):
        engine = small(num_blocks=11)
        for name in "ab":
            engine.add_request([ord(name), *PROMPT], greedy(4, kv_compression=method), request_id=name)
        dropped = [(e.reason, len(e.block_ids)) for e in engine.step().events if e.kind == "dropped"]
        return dropped, [row.request_id for row in engine.step().plan.rows]

    assert second_step(None) == ([], ["a"])
    assert second_step(TOVA(budget=6)) == ([("compressed", 6)], ["a", "b"])


def test_a_text_may_be_longer_than_the_pool():
    params = greedy(200, kv_compression=H2O(budget=8, start=12, every=4))
    assert tokens(small(num_blocks=4), PROMPT, params) == tokens(toy_engine(), PROMPT, params)
    with pytest.raises(RequestError, match="does not fit the KV pool"):
        small(num_blocks=4).add_request(PROMPT, greedy(kv_compression=H2O(budget=8)))


def test_its_kv_reaches_no_other_request():
    engine, compressed = small(kv_offload_bytes=2**20), greedy(8, kv_compression=KeyNorm(budget=5))
    plain = tokens(toy_engine(), PROMPT, greedy(8))
    outputs = [engine.generate([PROMPT], params)[0] for params in (compressed, greedy(8)) * 2]
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 0, 28]
    assert [output.outputs[0].token_ids == plain for output in outputs] == [False, True, False, True]


@pytest.mark.parametrize("method", METHODS, ids=lambda method: type(method).__name__)
@pytest.mark.parametrize("options", [{}, {"drafts": "good"}, {"num_scheduler_steps": 3}], ids=str)
def test_chunks_preemption_forks_and_failures_change_no_token(method, options):
    s = Scenario(block_size=2, num_blocks=13, max_num_batched_tokens=5, **options)
    s.add([0, 1, 3], max_tokens=20, ignore_eos=True)
    s.add([1, 3, 4, 5, 6, 1, 3, 0], "a", n=2, max_tokens=14, ignore_eos=True, kv_compression=method)
    s.step(5)
    s.fork("a", max_tokens=3, kv_compression=method)
    s.fork("a", max_tokens=3)
    s.fail("raise_in_select", 0)
    s.drain()
    assert s.checked["kv_compression"] == 2 and s.engine.stats().num_preemptions


def test_a_fork_goes_on_as_its_parent_does():
    engine = small()
    engine.add_request(PROMPT, greedy(12, kv_compression=H2O(budget=6, every=5)), request_id="a")
    for _ in range(4):
        engine.step()
    fork = engine.fork("a")
    outputs = finals(run(engine))
    assert outputs[fork].outputs[0].token_ids[:8] == outputs["a"].outputs[0].token_ids[4:]


@pytest.mark.parametrize("answer", [lambda kv: 1 / 0, lambda kv: [[0, 0]], lambda kv: None])
def test_a_method_that_fails_ends_only_its_own_request(answer):
    engine = small()
    params = [greedy(kv_compression=Answers(budget=2, answer=answer)), greedy()]
    failed, other = (output.outputs[0] for output in engine.generate([PROMPT] * 2, params))
    assert failed.finish_reason == "error" and "Answers.keep" in failed.error
    assert other.token_ids == tokens(toy_engine(), PROMPT, greedy())
    assert replay(engine, check_invariants=True).state() == engine.state()


def test_the_simulator_frees_the_blocks_too():
    simulator = Simulator(lambda plan: 1.0, block_size=4, num_blocks=20)
    simulator.add_request(PROMPT, greedy(kv_compression=SnapKV(budget=6, window=2)))
    simulator.step()
    assert simulator.state().num_free_blocks == 18


def test_what_cannot_be_compressed_is_refused():
    params = greedy(kv_compression=TOVA(budget=4))
    for engine, message in [
        (Engine(ToyModel(groups=(CacheGroup(window=5),))), "sliding windows"),
        (small(scheduling_policy=DroppingPolicy()), "drop_blocks"),
        (small(speculative_config={"model": "itself"}), "a draft model"),
    ]:
        with pytest.raises(RequestError, match=f"kv_compression cannot be used with .*{message}"):
            engine.add_request(PROMPT, params)
    with pytest.raises(RequestError, match="stops before the last layer"):
        small().add_request(PROMPT, replace(params, max_tokens=0, hidden_states=[0]))
    with pytest.raises(RequestError, match="record_choices cannot"):
        replace(params, record_choices=True)
    with pytest.raises(RequestError, match="kv_compression"):
        SamplingParams(kv_compression=TOVA)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_streaming_agrees_with_dense_masked_attention(tiny_llama, kernels):
    method = StreamingLLM(budget=9, sinks=2, start=20, every=7)
    options = {"num_blocks": 8, "max_num_batched_tokens": 16, "max_model_len": 64, "kernels": kernels}
    with Engine(tiny_llama, dtype="float32", skip_tokenizer_init=True, **options) as engine:
        params = greedy(20, logprobs=0, ignore_eos=True)
        outputs = engine.generate([PROMPT] * 2, [replace(params, kv_compression=method), params])
    query, key = np.indices((50, 50))
    point = np.where(query < 20, 0, query - (query - 20) % 7)
    for output, hidden in zip(outputs, [(key >= 2) & (key < point - 7), key < 0], strict=True):
        (sample,) = output.outputs
        dense = dense_logprobs(tiny_llama, PROMPT + sample.token_ids, (key <= query) & ~hidden)
        logprobs = [
            step[token].logprob for step, token in zip(sample.logprobs, sample.token_ids, strict=True)
        ]
        assert logprobs == pytest.approx(dense[np.arange(29, 49), sample.token_ids], abs=1e-4)


def test_a_scenarios_script_runs_with_a_method_and_the_drawn_policies():
    s, names = Scenario(prefix_eviction=Restless()), {}
    s.add([1, 3, 4, 5], kv_compression=TOVA(budget=2))
    s.drain()
    exec(s.script(), names)
    assert names["s"].checked["kv_compression"] == 1
