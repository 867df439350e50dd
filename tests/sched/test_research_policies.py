"""`grant` and `drop_blocks`, through the examples."""

import inspect
import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from examples.policies import AdmissionControl, DecodeFirst, InOrder, StreamingLLM
from tests.helpers import events, finals, greedy, or_when_thorough, rows, run
from tests.tiny_models import dense_logprobs
from tpullm import ConfigError, Engine, PolicyError, RequestError
from tpullm.batch.media import EncoderInput, Layout, Span
from tpullm.testing import CacheGroup, ToyModel, check_engine, replay, toy_engine
from tpullm.text.prompts import ParsedPrompt

EXAMPLES = [AdmissionControl(), DecodeFirst(chunk=2), StreamingLLM(sinks=1, window=1)]


def engine_with(policy, **options):
    options = {"block_size": 4, "num_blocks": 16, "check_invariants": True, "record": True, **options}
    return toy_engine(scheduling_policy=policy, **options)


def answering(**answers):
    return type("Mine", (InOrder,), {name: lambda *_, a=a: a for name, a in answers.items()})()


@pytest.mark.slow
@pytest.mark.parametrize("policy", EXAMPLES, ids=lambda policy: type(policy).__name__)
@or_when_thorough("examples", 10, 100)
def test_the_examples_under_the_harness(policy, examples):
    assert len(inspect.getsource(type(policy)).splitlines()) < 25
    check_engine(scheduling_policy=policy, max_examples=examples)


def test_a_sample_that_ended_early_gets_the_prompts_captures_once_the_first_has_them():
    class FirstSampleLast(InOrder):
        def grant(self, request, state, wanted):
            return wanted if request.sample_index or len(state.running) + len(state.waiting) == 1 else 0

    engine, site = engine_with(FirstSampleLast()), "layers.0.resid_post"
    engine.add_request([1, 2, 3], greedy(1, n=2, capture=site))
    (early,) = engine.step()
    assert early.outputs[1].finish_reason and np.isnan(early.outputs[1].captured[site][:2]).all()
    first, second = finals(run(engine))["0"].outputs
    assert second.captured[site].tolist() == first.captured[site].tolist()


def test_admission_control_never_preempts():
    def preemptions(policy):
        engine = engine_with(policy)
        engine.generate([[i] * 5 for i in range(6)], greedy(20))
        assert replay(engine).state() == engine.state()
        return engine.stats().num_preemptions

    assert preemptions(AdmissionControl()) == 0 < preemptions(InOrder())


def test_decode_first_bounds_the_steps_that_decode():
    engine = engine_with(DecodeFirst(chunk=3))
    engine.add_request([1], greedy(9), request_id="a")
    engine.step()
    for name, token in (("b", 2), ("c", 3)):
        engine.add_request([token] * 5, greedy(2), request_id=name)
    assert [rows(engine.step())[1:] for _ in range(3)] == [
        [("b", 0, 3)],
        [("b", 3, 2)],
        [("b", 5, 1), ("c", 0, 3)],
    ]


def test_a_sample_that_is_held_back_can_be_preempted():
    class SecondOnly(InOrder):
        def grant(self, request, state, wanted):
            return 0 if request.id == "0" and len(state.running) == 2 else wanted

    engine = engine_with(SecondOnly(), num_blocks=4)
    for token in (1, 2):
        engine.add_request([token] * 7, greedy(5))
    assert events(run(engine), "preempted")[0] == "0"


def test_a_grant_never_cuts_a_picture_whose_tokens_see_each_other():
    span = Span(1, EncoderInput.of(np.ones((1, 3, 3), np.uint8), 3), bidirectional=True)
    prompt, model = ParsedPrompt(Layout((1,) * 6, (span,))), ToyModel(image_token_id=1)
    engine = Engine(model, scheduling_policy=answering(grant=1), check_invariants=True)
    engine.add_request(prompt, greedy(1))
    assert [step.plan.num_tokens for step in run(engine)] == [1, 3, 1, 1]
    with pytest.raises(RequestError, match="drop_blocks"):
        Engine(model, scheduling_policy=StreamingLLM()).add_request(prompt)


def test_streaming_publishes_nothing_after_a_drop_and_replays():
    engine, prompt = engine_with(StreamingLLM(1, 2), num_blocks=9), list(range(50))
    engine.add_request(prompt, greedy(30))
    steps = run(engine)
    assert max(len(step.plan.rows[0].tables[0].held) for step in steps) == 4 and events(steps, "dropped")
    assert replay(engine, check_invariants=True).state() == engine.state()

    roomy = engine_with(StreamingLLM(1, 2), num_blocks=99, max_num_batched_tokens=3)
    first, second = (roomy.generate(prompt, greedy(30))[0] for _ in range(2))
    assert roomy.state().num_cached_blocks == 4 and second.num_cached_tokens == 16
    assert first.outputs == second.outputs == finals(steps)["0"].outputs


def test_a_sample_that_drops_too_little_ends_alone():
    engine = engine_with(answering(drop_blocks=()), num_blocks=3)
    outputs = engine.generate([[1] * 5, [2] * 20, [3]], [greedy(30), greedy(), greedy()])
    found = [(len(o.outputs[0].token_ids), o.outputs[0].stop_reason) for o in outputs]
    assert found == [(8, "kv_capacity"), (0, "kv_capacity"), (4, None)]
    assert replay(engine).state() == engine.state()


@pytest.mark.parametrize(
    "answer",
    [{"grant": a} for a in (0, -1, 99, 1.0, True, None)]
    + [{"drop_blocks": a} for a in ([1], [-1], [0.0], None, itertools.repeat(0))],
    ids=str,
)
def test_nonsense_changes_nothing(answer):
    engine = engine_with(answering(**answer))
    engine.add_request([1] * 6, greedy())
    with pytest.raises(PolicyError, match=f"Mine.{next(iter(answer))}"):
        for _ in range(2):
            before = engine.state()
            engine.step()
    assert engine.state() == before


class WithoutGaps(ToyModel):
    def load(self, config):
        model = super().load(config)
        return replace(model, limits=replace(model.limits, windows_span_gaps=False))


@pytest.mark.parametrize(
    ("model", "options", "name"),
    [
        (WithoutGaps(groups=(CacheGroup(window=3),)), {}, "windows"),
        (ToyModel(), {"deterministic": True}, "deterministic"),
    ],
)
def test_what_cannot_drop_blocks_is_refused(model, options, name):
    with pytest.raises(ConfigError, match=f"drop_blocks cannot be used with .*{name}"):
        Engine(model, scheduling_policy=StreamingLLM(), **options)


def streamed(model, sinks, window, size, prompt, **options):
    """The tokens, their logprobs, and which keys each query should have seen."""
    policy, pool = StreamingLLM(sinks, window), sinks + window + 1
    engine = Engine(
        model, scheduling_policy=policy, block_size=size, num_blocks=pool, dtype="float32", **options
    )
    (output,) = engine.generate(prompt, greedy(3 * size, ignore_eos=True, logprobs=0, prompt_logprobs=0))
    ids, entries = output.prompt_token_ids + output.outputs[0].token_ids, output.prompt_logprobs[1:]
    logprobs = [
        entry[t].logprob for t, entry in zip(ids[1:], entries + output.outputs[0].logprobs, strict=True)
    ]
    query, key = np.indices((len(ids), len(ids)))
    return ids, logprobs, (key <= query) & ((key // size < sinks) | (key // size >= query // size - window))


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"kernels": "xla"}, marks=[pytest.mark.slow, pytest.mark.thorough]),
        pytest.param(None, marks=pytest.mark.slow),
    ],
    ids=["auto", "xla", "draft model"],
)
def test_streaming_agrees_with_dense_masked_attention(tiny_llama, options):
    options = {"speculative_config": {"model": tiny_llama}} if options is None else options
    ids, logprobs, visible = streamed(tiny_llama, 1, 2, 4, list(range(5, 35)), **options)
    masked, whole = (
        dense_logprobs(tiny_llama, ids, mask)[range(len(ids) - 1), ids[1:]] for mask in (visible, None)
    )
    np.testing.assert_allclose(logprobs, masked, atol=1e-3)
    assert np.abs(whole - masked).max() > 0.1


@pytest.mark.oracle
@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.thorough),
    ],
)
def test_streaming_agrees_with_transformers_under_a_mask(name):
    import torch
    import transformers

    text = (Path(__file__).parents[2] / "README.md").read_text("utf-8")[:400]
    ids, logprobs, visible = streamed(name, 1, 2, 8, text)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        mask = torch.tensor(np.where(visible, 0, -1e30), dtype=torch.float32)[None, None]
        theirs = model(torch.tensor([ids]), attention_mask=mask).logits[0].log_softmax(-1).numpy()
    assert len(ids) > 3 * 32
    np.testing.assert_allclose(logprobs, theirs[range(len(ids) - 1), ids[1:]], atol=1e-3)
