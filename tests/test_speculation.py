import pytest

from tests.helpers import finals, greedy, run
from tpullm import Engine, SamplingParams, StructuredOutputsParams, TpullmError
from tpullm.sampling.drafters import DraftContext, NgramDrafter
from tpullm.testing import ToyModel

MODEL = ToyModel(vocab_size=12, eos_token_id=11, letters=True)


def engine_with(speculation, **options):
    return Engine(
        MODEL, speculative_config=speculation, **{"check_invariants": True, "num_blocks": 64, **options}
    )


class Fixed:
    def __init__(self, answer):
        self.answer = answer

    def propose(self, contexts):
        return self.answer(contexts)


@pytest.mark.parametrize(
    ("token_ids", "expected"),
    [
        ((1, 2, 3, 4, 5, 9, 2, 3, 7, 1, 2, 3), (4, 5, 9)),
        ((2, 3, 4, 2, 3, 0xD800, 6, 7, 2, 3), (0xD800, 6, 7)),
        ((5, 6, 5, 6), (5, 6, 5)),
        ((1, 2, 3, 4, 3), ()),
    ],
)
def test_ngram_lookup_prefers_the_longest_and_then_the_latest_match(token_ids, expected):
    assert NgramDrafter(2, 3).propose([DraftContext(token_ids, 3, None, ())]) == [expected]


def test_a_perfect_draft_model_is_always_accepted_through_chunks_hits_and_preemption():
    params = SamplingParams(n=3, seed=5, max_tokens=20, ignore_eos=True, logprobs=1)
    engine = engine_with(
        {"model": "toy", "num_speculative_tokens": 3}, block_size=2, num_blocks=24, max_num_batched_tokens=7
    )
    (output,) = engine.generate([1, 2, 3, 4, 5] * 3, params)
    assert output.outputs == engine_with(None).generate([1, 2, 3, 4, 5] * 3, params)[0].outputs
    stats = engine.stats()
    assert stats.num_preemptions and stats.num_cached_tokens and stats.draft_acceptance_rate == 1
    assert (
        output.metrics.num_accepted_tokens == output.metrics.num_draft_tokens == stats.num_draft_tokens > 20
    )


def test_a_stop_among_accepted_drafts_cuts_ids_text_and_logprobs():
    plain = engine_with(None).generate([1], greedy(9, ignore_eos=True))[0].outputs[0]
    params = greedy(9, ignore_eos=True, stop=plain.text[1:3], logprobs=0)
    engine = engine_with({"model": "toy", "num_speculative_tokens": 6})
    engine.add_request([1], params)
    steps = run(engine)
    assert [row.num_drafts for step in steps for row in step.plan.rows] == [0, 6]
    (cut,) = finals(steps)["0"].outputs
    assert (cut.text, cut.token_ids, len(cut.logprobs)) == (plain.text[:1], plain.token_ids[:3], 3)


def test_text_that_a_grammar_forces_is_drafted():
    engine = engine_with({"method": "ngram", "num_speculative_tokens": 8})
    engine.add_request([1], greedy(20, structured_outputs=StructuredOutputsParams(regex="[ab]cdefghi[ab]")))
    steps = run(engine)
    assert finals(steps)["0"].outputs[0].text[1:-1] == "cdefghi"
    assert len(steps) == 3 and engine.stats().num_accepted_tokens == 7


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (lambda _: None, TpullmError),
        (lambda _: [], TpullmError),
        (lambda _: [5], TpullmError),
        (lambda _: 1 / 0, ZeroDivisionError),
    ],
)
def test_a_broken_drafter_raises_and_loses_nothing(answer, error):
    drafter = Fixed(answer)
    engine = engine_with({"method": drafter})
    engine.add_request([1, 2], greedy(6))
    with pytest.raises(error):
        engine.step()
    drafter.answer = lambda contexts: [["x", 1.5, None]] * len(contexts)
    assert finals(run(engine))["0"].outputs == engine_with(None).generate([1, 2], greedy(6))[0].outputs


def test_a_failure_after_accepted_drafts_keeps_their_hidden_states():
    dead_end = {"allowed_token_ids": [3], "structured_outputs": StructuredOutputsParams(regex="ddda")}
    params = greedy(8, hidden_states=[0], **dead_end)
    (alone,) = engine_with(None).generate([1, 2], params)
    (drafted,) = engine_with({"method": Fixed(lambda contexts: [[3, 3, 3]])}).generate([1, 2], params)
    assert (drafted.outputs[0].token_ids, drafted.outputs[0].finish_reason) == ([3, 3, 3], "error")
    assert drafted.hidden_states[0].tolist() == alone.hidden_states[0].tolist()
    assert len(drafted.hidden_states[0]) == 4
