"""Kinds of cache together: dropped blocks beside each of the others, and forks that inherit."""

from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from examples.policies import InOrder
from tests.helpers import faulty_engine, finals, greedy, rows, run, tokens
from tests.models import tiny
from tests.testing.checkpoints import write_checkpoint
from tpullm import Engine, RequestError
from tpullm.testing import CacheGroup, DropOddBlocks, InjectedFault, Scenario, ToyModel, load_trace, replay

PROMPT = [1, 3, 2, 4, 5, 6, 1, 3, 4, 5, 6, 2, 2, 9, 8, 1, 10, 3, 5]
TOYS = {
    "full": ToyModel(),
    "window": ToyModel(groups=(CacheGroup(window=11),)),
    "pools": ToyModel(groups=(CacheGroup(), CacheGroup(window=10, pool=1), CacheGroup(chunk=14, pool=1))),
    "recurrent": ToyModel(snapshots=2),
}
UNCACHED = {"no caching": {"enable_prefix_caching": False}, "drops": {"scheduling_policy": DropOddBlocks()}}
OPTIONS = {"block_size": 4, "num_blocks": 64, "max_num_seqs": 4, "check_invariants": True, "record": True}


def started(model=TOYS["full"], num_tokens=4, **options):
    engine = Engine(model, **OPTIONS | options)
    engine.add_request(PROMPT, greedy(20), request_id="a")
    while sum(view.num_output_tokens for view in engine.state().running) < num_tokens:
        engine.step()
    return engine


def text_of(output, index=0):
    return output.prompt_token_ids + output.outputs[index].token_ids


@pytest.mark.parametrize("toy", TOYS)
@pytest.mark.parametrize("case", UNCACHED)
@pytest.mark.parametrize("num_tokens", [2, 4], ids=["at an edge", "in mid-block"])
def test_a_fork_goes_on_exactly_as_its_parent_would_have(toy, case, num_tokens):
    """The weights change first, so KV that was computed again would differ."""
    alone, engine = (started(TOYS[toy], num_tokens, **UNCACHED[case]) for _ in range(2))
    for either in (alone, engine):
        either.update_weights(1, keep_kv=True)
    first = engine.fork("a", sampling_params=greedy(8, n=2))
    second = engine.fork(first, sampling_params=greedy(8))
    engine.abort_request("a")
    steps, start = run(engine), len(PROMPT) + num_tokens - 1
    assert rows(steps[0]) == [(first, start, 1), (first, start, 1), (second, start, 1)]
    assert len(steps[0].plan.copies) == (3 * len(TOYS[toy].groups) if start % 4 else 0)
    ended, expected = finals(steps), text_of(finals(run(alone))["a"])[: start + 9]
    assert text_of(ended[first]) == text_of(ended[first], 1) == text_of(ended[second]) == expected
    assert replay(engine).state() == engine.state()


@pytest.mark.parametrize("toy", ["full", "recurrent"])
def test_a_draft_models_kv_is_inherited_too(toy):
    """The toy drafts for itself, so only wrong KV could make it miss."""
    drafts = {"model": "itself", "num_speculative_tokens": 1, "adaptive": False}
    engine = started(TOYS[toy], 1, speculative_config=drafts, enable_prefix_caching=False)
    name = engine.fork("a", sampling_params=greedy(12))
    steps = run(engine)
    metrics = finals(steps)[name].metrics
    assert steps[0].plan.copies and metrics.num_accepted_tokens == metrics.num_draft_tokens > 0


def test_a_step_that_fails_copies_again():
    engine, executor = faulty_engine(**OPTIONS, enable_prefix_caching=False)
    engine.add_request(PROMPT, greedy(9), request_id="a")
    engine.step()
    name = engine.fork("a", sampling_params=greedy(8))
    copies = engine.plan().copies
    executor.inject("raise_in_forward")
    with pytest.raises(InjectedFault):
        engine.step()
    engine.abort_request("a")
    assert engine.plan().copies == copies != ()
    assert text_of(finals(run(engine))[name]) == PROMPT + tokens(Engine(ToyModel()), PROMPT, greedy(9))


@pytest.mark.parametrize("toy", ["full", "recurrent"])
def test_a_waiting_fork_holds_nothing_and_computes_again_what_was_overwritten(toy):
    engine = started(TOYS[toy], num_blocks=10, max_num_seqs=1, enable_prefix_caching=False)
    engine.add_request([7] * 38, greedy(1))
    name = engine.fork("a", sampling_params=greedy(5))
    engine.abort_request("a")
    assert engine.state().num_free_blocks == 10
    fork = finals(run(engine))[name]
    assert fork.num_cached_tokens == 0
    assert text_of(fork) == PROMPT + tokens(Engine(TOYS[toy]), PROMPT, greedy(9))


def test_a_fork_with_no_room_for_its_copy_still_runs():
    engine = started(num_blocks=6, enable_prefix_caching=False)
    name = engine.fork("a", sampling_params=greedy(1))
    engine.abort_request("a")
    assert text_of(finals(run(engine))[name]) == PROMPT + tokens(Engine(ToyModel()), PROMPT, greedy(5))


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize(
    ("block_size", "num_steps", "start"), [(1, 2, 4), (4, 5, 15)], ids=["at an edge", "in mid-block"]
)
def test_a_fork_in_a_prompt_that_outgrows_the_pool_starts_where_its_parent_stands(
    caching, block_size, num_steps, start
):
    prompt = PROMPT[:8] * block_size
    options = {"block_size": block_size, "scheduling_policy": DropOddBlocks()}
    tight = {"num_blocks": 7, "max_num_batched_tokens": 3, "enable_prefix_caching": caching}
    engine = Engine(ToyModel(), **OPTIONS | options | tight)
    engine.add_request(prompt, greedy(3), request_id="a")
    for _ in range(num_steps):
        engine.step()
    name = engine.fork("a")
    steps = run(engine)
    assert next(row.start for step in steps for row in step.plan.rows if row.request_id == name) == start
    assert text_of(finals(steps)[name]) == prompt + tokens(Engine(ToyModel(), **options), prompt, greedy(3))


def test_a_fork_waits_for_room_to_copy_rather_than_compute_again():
    engine = started(num_blocks=7, enable_prefix_caching=False)
    engine.add_request([7], greedy(3))
    name = engine.fork("a", sampling_params=greedy(1))
    engine.abort_request("a")
    assert finals(run(engine))[name].num_cached_tokens == len(PROMPT) + 3


def test_a_fork_is_not_given_the_free_blocks_that_it_copies():
    """The pool is full until both parents end, so the blocks to copy are the first in line to be reused."""
    toy = ToyModel(groups=(CacheGroup(), CacheGroup(window=40)))
    engine = Engine(toy, **OPTIONS | {"num_blocks": 20}, enable_prefix_caching=False)
    parents = [engine.add_request(prompt, greedy(9)) for prompt in (PROMPT, PROMPT[::-1])]
    engine.step()
    name, _ = (engine.fork(parent, sampling_params=greedy(8)) for parent in parents)
    for parent in parents:
        engine.abort_request(parent)
    sources, targets = zip(*engine.plan().copies, strict=True)
    assert set(sources).isdisjoint(targets)
    assert text_of(finals(run(engine))[name]) == PROMPT + tokens(Engine(toy), PROMPT, greedy(9))


def test_a_fork_of_a_sample_that_has_filled_the_pool_ends_as_its_parent_does():
    class DropsNothing(InOrder):
        def drop_blocks(self, request, state):
            return []

    options = {"num_blocks": 6, "enable_prefix_caching": False, "scheduling_policy": DropsNothing()}
    engine = started(num_tokens=6, **options)
    name = engine.fork("a", sampling_params=greedy(5))
    ended = finals(run(engine))
    assert ended["a"].outputs[0].stop_reason == ended[name].outputs[0].stop_reason == "kv_capacity"
    assert replay(engine).state() == engine.state()


def test_a_fork_that_needs_a_copy_is_refused_where_none_can_be_made():
    class CannotCopy(ToyModel):
        def load(self, config):
            model = super().load(config)
            return replace(model, limits=replace(model.limits, copies_blocks=False))

    started(CannotCopy()).fork("a")
    with pytest.raises(RequestError, match="attention_backend"):
        started(CannotCopy(), enable_prefix_caching=False).fork("a")


@pytest.mark.parametrize("toy", TOYS)
def test_dropped_blocks_let_a_text_outgrow_the_pool_and_reach_no_other_request(toy):
    prompt, policy = PROMPT * 4, DropOddBlocks()
    expected = tokens(Engine(TOYS[toy], scheduling_policy=policy, block_size=4), prompt, greedy(12))
    engine = Engine(
        TOYS[toy], **OPTIONS | {"num_blocks": 14, "max_num_batched_tokens": 3}, scheduling_policy=policy
    )
    outputs = [engine.generate([prompt], greedy(12))[0] for _ in range(2)]
    assert [output.outputs[0].token_ids for output in outputs] == [expected] * 2
    assert outputs[1].num_cached_tokens <= 12, "the first block goes when three are full"
    assert expected != tokens(Engine(TOYS[toy]), prompt, greedy(12))


def test_a_state_that_followed_a_drop_is_no_snapshot():
    class DropsForTheFirst(DropOddBlocks):
        def drop_blocks(self, request, state):
            return super().drop_blocks(request, state) if request.arrival == 0 else ()

    engine = Engine(ToyModel(snapshots=8), **OPTIONS, scheduling_policy=DropsForTheFirst())
    _, whole, from_a_hit = (engine.generate([PROMPT], greedy(1))[0] for _ in range(3))
    assert from_a_hit.num_cached_tokens == 16 and from_a_hit.outputs == whole.outputs


def test_a_block_that_is_behind_every_window_is_not_dropped():
    class DropsTheFirst(InOrder):
        def drop_blocks(self, request, state):
            return [0] if request.num_computed_tokens >= 16 else []

    engine = started(TOYS["window"], scheduling_policy=DropsTheFirst())
    assert not any(row.dropped for step in run(engine) for row in step.plan.rows)


@pytest.mark.parametrize("caching", [True, False])
def test_several_steps_with_a_recurrent_state_leave_true_snapshots(caching):
    """A row that stops early has a state that ran on, and a second turn must not start from that."""
    toy, options = TOYS["recurrent"], OPTIONS | {"block_size": 8, "enable_prefix_caching": caching}
    truth = tokens(Engine(toy), PROMPT, greedy(24))
    for length in range(1, 16):
        engine = Engine(toy, **options, num_scheduler_steps=5)
        engine.add_request(PROMPT, greedy(24, stop_token_ids=[truth[length - 1]]))
        steps = run(engine)
        answer = finals(steps)["0"].outputs[0].token_ids
        assert answer == truth[: truth.index(truth[length - 1]) + 1]
        assert max(step.plan.rows[0].num_steps for step in steps) == 5
        (turn,) = engine.generate([PROMPT + truth[:20]], greedy(4))
        assert turn.outputs[0].token_ids == truth[20:]
        assert turn.num_cached_tokens == caching * ((len(PROMPT) + len(answer) - 1) // 8 * 8)


def test_a_blocks_hash_names_its_weights():
    def hashes(num_updates):
        engine = Engine(ToyModel(), **OPTIONS)
        for _ in range(num_updates):
            engine.update_weights(1)
        engine.generate([PROMPT], greedy())
        return set(engine.core.schedulers[0].pool.block_of)

    assert hashes(0) == hashes(0) and hashes(0).isdisjoint(hashes(1))


@pytest.mark.parametrize("kind", ["windows", "drop_blocks", "recurrent-forks", "steps"])
def test_a_stored_trace_with_forks_replays_to_the_same_plans(kind):
    trace = load_trace(Path(__file__).with_name(f"trace-v1-{kind}.jsonl"))
    assert any("forked_from" in record for record in trace.records)
    assert replay(trace, check_invariants=True).state().num_steps == trace.num_steps


# Real models

SIZE = 3


class DropsRecent(InOrder):
    """Leaves gaps inside a window of 7, which spans three blocks."""

    def drop_blocks(self, request, state):
        return range(1, request.num_computed_tokens // SIZE, 2)

    def grant(self, request, state, wanted):
        # A row runs on until the next block is due to go.
        return min(wanted, 2 * SIZE - request.num_computed_tokens % (2 * SIZE))


def run_with_a_fork(folder, **options):
    """Return the tokens, the logprobs of all but the first, and which keys each query should have seen."""
    options = {
        "block_size": SIZE,
        "num_blocks": 24,
        "max_num_batched_tokens": 8,
        "max_model_len": 40,
        **options,
    }
    engine = Engine(
        folder, dtype="float32", scheduling_policy=DropsRecent(), check_invariants=True, **options
    )
    params = greedy(12, ignore_eos=True, logprobs=0)
    engine.add_request(PROMPT, replace(params, prompt_logprobs=0), request_id="a")
    while (
        not (views := engine.state().running)
        or not views[0].num_output_tokens
        or not views[0].num_computed_tokens % SIZE
    ):
        engine.step()
    name, num_tokens = engine.fork("a", sampling_params=params), views[0].num_output_tokens
    steps = run(engine)
    assert steps[0].plan.copies
    parent, fork = finals(steps)["a"], finals(steps)[name]
    ids = text_of(parent)
    assert text_of(fork)[: len(ids)] == ids
    entries = parent.prompt_logprobs[1:] + parent.outputs[0].logprobs[:num_tokens] + fork.outputs[0].logprobs
    query, key = np.indices((len(ids), len(ids)))
    is_dropped = (key // SIZE % 2 == 1) & (key // SIZE < query // SIZE)
    return engine, ids, [entry[t].logprob for t, entry in zip(ids[1:], entries, strict=False)], ~is_dropped


def assert_as_masked(logprobs, ids, logits_under):
    """`logits_under(masked)` gives a reference's logits, with or without the dropped blocks hidden."""

    def reference(masked):
        logits = np.asarray(logits_under(masked), np.float64)
        return (logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))[range(len(ids) - 1), ids[1:]]

    np.testing.assert_allclose(logprobs, reference(True), atol=1e-3)
    assert np.abs(reference(False) - logprobs).max() > 0.02


thorough = [pytest.mark.slow, pytest.mark.thorough]


@pytest.mark.parametrize(
    ("family", "head", "options"),
    [
        pytest.param("gemma4_text", None, {}, marks=pytest.mark.slow),
        pytest.param("qwen3_5_text", "mtp", {}, marks=pytest.mark.slow),
        pytest.param("gpt_oss", None, {}, marks=thorough),
        pytest.param("gpt_oss", None, {"kernels": "xla"}, marks=thorough),
        pytest.param("gpt_oss", None, {"attention_backend": "reference"}, marks=thorough),
        pytest.param("gpt_oss", None, {"tensor_parallel_size": 2}, marks=thorough),
        pytest.param("qwen3_5_text", None, {"kernels": "xla"}, marks=thorough),
        pytest.param("llama", "eagle3", {}, marks=thorough),
        pytest.param("llama", "dflash", {}, marks=thorough),
    ],
)
def test_dropped_blocks_and_forks_agree_with_a_dense_masked_pass(tmp_path, family, head, options):
    folder, heads = write_checkpoint(tmp_path, family)
    always_two = {"num_speculative_tokens": 2, "adaptive": False}
    config = next((config | always_two for config in heads if config["method"] == head), None)
    engine, ids, logprobs, visible = run_with_a_fork(folder, speculative_config=config, **options)
    assert bool(engine.stats().num_draft_tokens) == bool(head)

    def hide_dropped(pattern):  # a sink keeps its share, so the weights need not add up to 1
        return jnp.where(visible, pattern, 0) / (1 - jnp.where(visible, 0, pattern).sum(-1, keepdims=True))

    def logits_under(masked):
        edit = {"layers.*.pattern": hide_dropped} if masked else None
        logits, _ = engine.model.apply(engine.params, np.array([ids]), edit=edit)
        return logits[0]

    assert_as_masked(logprobs, ids, logits_under)


@pytest.mark.oracle
@pytest.mark.thorough
@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "llama4_text"])
def test_dropped_blocks_and_forks_agree_with_transformers_under_a_mask(tmp_path, family):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path, family), attn_implementation="eager")
    _, ids, logprobs, visible = run_with_a_fork(tmp_path, skip_tokenizer_init=True)
    query, key = np.indices(visible.shape)
    reaches = {
        "full_attention": key <= query,
        "sliding_attention": (key <= query) & (query - key < 7),
        "chunked_attention": (key <= query) & (query // 11 == key // 11),
    }

    def logits_under(masked):
        seen = {kind: reach & visible if masked else reach for kind, reach in reaches.items()}
        masks = {kind: torch.where(torch.tensor(seen[kind]), 0.0, -1e30)[None, None] for kind in seen}
        with torch.no_grad():
            return model(torch.tensor([ids]), attention_mask=masks).logits[0]

    assert_as_masked(logprobs, ids, logits_under)


def test_preempting_a_fork_frees_the_block_that_a_failed_step_did_not_copy():
    class LongestFirst:
        def order(self, requests, state):
            return sorted(requests, key=lambda request: -request.num_prompt_tokens)

        def victim(self, running, state):
            return running[-1]

        def grant(self, request, state, wanted):
            return 1 if state.num_steps < 3 else wanted

    s = Scenario(block_size=2, num_blocks=4, enable_prefix_caching=False, scheduling_policy=LongestFirst())
    s.add([1], "parent", max_tokens=5, ignore_eos=True)
    s.add([3] * 7, "long", max_tokens=2, ignore_eos=True)
    s.step()
    s.fork("parent", max_tokens=2)
    s.abort("parent")
    s.fail("raise_in_forward")
    s.fail("raise_in_forward")
    assert [(row.request_id, row.end) for row in s.engine.plan().rows] == [("long", 7)]
    s.drain()


def test_dropping_a_block_that_no_token_sees_changes_nothing():
    """With caching, the last token starts a chunk and needs no hit, so no block is ever dropped."""
    toy = ToyModel(groups=(CacheGroup(chunk=4),))
    options = {"block_size": 1, "num_blocks": 16, "scheduling_policy": DropOddBlocks()}
    cached, uncached = (Engine(toy, enable_prefix_caching=on, **options) for on in (True, False))
    assert tokens(cached, [0] * 5, greedy(3)) == tokens(uncached, [0] * 5, greedy(3))
