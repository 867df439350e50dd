"""Crashes that each ended every request in another engine."""

import numpy as np
import pytest

from tests.helpers import events, faulty_engine, finals, greedy, run, tokens
from tpullm import Engine, ExecutorError, RequestError, StructuredOutputsParams
from tpullm.batch.inputs import Batch
from tpullm.testing import InjectedFault, ToyModel, toy_engine

PROMPTS = {"a": [1, 2, 3], "b": [4, 5, 6, 7], "c": [8]}


def three_running():
    engine, executor = faulty_engine()
    for name, prompt in PROMPTS.items():
        engine.add_request(prompt, greedy(), request_id=name)
    engine.step()
    return engine, executor


def assert_equal_solo(ended, names):
    for name in names:
        assert ended[name].outputs[0].token_ids == tokens(toy_engine(num_blocks=8), PROMPTS[name], greedy())


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("raise_in_forward", InjectedFault, "raise_in_forward"),
        ("raise_in_select", InjectedFault, "raise_in_select"),
        ("too_few", ExecutorError, r"none for row 2 \(request 'c'\)"),
        ("too_many", ExecutorError, r"ending with row 2 \(request 'c'\)"),
        ("reordered", ExecutorError, r"out of order, first at row 0 \(request 'a'\)"),
    ],
)
def test_crash_1_an_executors_failure_surfaces_as_itself(fault, error, message):
    engine, executor = three_running()
    before = engine.state().running
    executor.inject(fault)
    with pytest.raises(error, match=message):
        engine.step()
    assert engine.state().running == before
    assert_equal_solo(finals(run(engine)), "abc")


def test_crash_2_an_image_sent_to_a_text_model_is_refused():
    engine, _ = three_running()
    with pytest.raises(RequestError, match="reads text only"):
        engine.add_request({"prompt_token_ids": [1], "multi_modal_data": {"image": np.zeros((2, 2, 3))}})
    assert_equal_solo(finals(run(engine)), "abc")


def test_crash_3_a_chunk_a_decode_and_drafts_come_back_as_one_type():
    class Drafter:
        def propose(self, contexts):
            return [np.array([9, 9]) if context.row.request_id == "b" else [] for context in contexts]

    engine, executor = faulty_engine(max_num_batched_tokens=8, speculative_config={"method": Drafter()})
    for name in "ab":
        engine.add_request(PROMPTS[name], greedy(), request_id=name)
    engine.step()
    engine.add_request([3] * 20, greedy(), request_id="chunked")
    assert [(row.num_tokens, row.num_drafts) for row in engine.plan().rows] == [(1, 0), (3, 2), (4, 0)]
    executor.inject("lists")
    with pytest.raises(ExecutorError, match="token_ids must be a NumPy array of int32.*got list"):
        engine.step()
    ended = finals(run(engine))
    assert {type(id_) for output in ended.values() for id_ in output.outputs[0].token_ids} == {int}
    assert_equal_solo(ended, "ab")


@pytest.mark.parametrize("backend", ["reference", "xla", "pallas", "auto"])
def test_crash_4_every_back_end_prepares_int32_slots_on_the_cpu(backend):
    import jax

    from tpullm.kernels.contract import AttentionSpec, Paging
    from tpullm.kernels.selector import choose_backend

    engine = toy_engine(block_size=4, num_blocks=8)
    engine.generate([1] * 5, greedy(1))
    for prompt in ([1] * 6, [2] * 5):
        engine.add_request(prompt, greedy())
    plan = engine.plan()
    (ragged,) = Batch.of(plan.rows, 4).groups
    expected = [row.block_ids[p // 4] * 4 + p % 4 for row in plan.rows for p in range(row.start, row.end)]
    assert ragged.slots.tolist() == expected and len(set(expected)) == 7
    paging = Paging(8, 4, np.dtype("float32"), 4, 8)
    device = jax.devices()[0]
    prepared = choose_backend("auto", backend, device).attention.prepare(
        ragged, 8, AttentionSpec(2, 1, 8, 1.0), paging
    )
    assert {(type(array), array.dtype.name) for array in (ragged.slots, *prepared)} == {(np.ndarray, "int32")}


@pytest.mark.parametrize(
    ("fault", "message"), [("negative_id", "-1"), ("huge_id", "token 256"), ("nan", "NaN")]
)
def test_crash_5_a_bad_id_ends_its_request_alone(fault, message):
    engine, executor = three_running()
    executor.inject(fault, row=1)
    ended = finals(run(engine))
    (failed,) = ended["b"].outputs
    assert (failed.finish_reason, len(failed.token_ids)) == ("error", 1) and message in failed.error
    assert_equal_solo(ended, "ac")


def test_crash_6_a_hash_chain_survives_the_eviction_of_an_equal_prompt():
    engine = toy_engine(block_size=4, num_blocks=6, check_invariants=True)
    engine.add_request([1, 2, 3], greedy(6), request_id="ends")
    engine.add_request([1, 2, 3], greedy(14), request_id="goes on")
    steps = [engine.step() for _ in range(6)]
    engine.add_request([9] * 12, greedy(1), request_id="evicts")
    steps += run(engine)
    assert "evicts" in events(steps, "evicted")
    assert finals(steps)["goes on"].outputs[0].token_ids == tokens(toy_engine(), [1, 2, 3], greedy(14))


def test_crash_7_a_grammar_moves_only_when_its_row_is_scheduled():
    model = ToyModel(vocab_size=8, eos_token_id=7, letters=True)
    params = greedy(30, structured_outputs=StructuredOutputsParams(regex="([a-c]d){6}"))
    engine = Engine(model, max_num_batched_tokens=8192, scheduling_policy="priority", check_invariants=True)
    for i in range(7):
        engine.add_request([i], params, request_id=str(i), priority=2 * (i >= 4))
    engine.step()
    engine.add_request([5] * 16_380, greedy(1), priority=1)
    steps = [engine.step()]
    assert len(engine.state().running) == 8 and [row.num_tokens for row in engine.plan().rows] == [
        1,
        1,
        1,
        1,
        8188,
    ]
    ended = finals(steps + run(engine))
    for i in range(7):
        assert ended[str(i)].outputs == Engine(model, num_blocks=8).generate([i], params)[0].outputs
        assert ended[str(i)].outputs[0].finish_reason == "stop"
