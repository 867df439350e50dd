from dataclasses import replace

import numpy as np
import pytest

from tests.helpers import finals, greedy, run
from tpullm import ConfigError, DraftContext, Engine, SamplingParams, StructuredOutputsParams, TpullmError
from tpullm.batch.executor import DraftCosts
from tpullm.config import CacheGroup
from tpullm.engine.speculation import NgramDrafter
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


def test_a_drafter_is_given_the_hidden_states_that_it_names():
    seen = {}

    def answer(contexts):
        (context,) = contexts
        seen.update(enumerate(context.hidden_states[1], context.row.start))
        return [[alone.outputs[0].token_ids[min(7, len(context.token_ids) - 5)], 0]]

    (alone,) = engine_with(None).generate([1, 2, 3, 4, 5], greedy(8, ignore_eos=True, hidden_states=[1]))
    drafter = Fixed(answer)
    drafter.hidden_layers = [1]
    engine = engine_with({"method": drafter}, max_num_batched_tokens=3)
    (output,) = engine.generate([1, 2, 3, 4, 5], greedy(8, ignore_eos=True))
    assert 0 < engine.stats().draft_acceptance_rate < 1 and output.hidden_states is None
    np.testing.assert_array_equal([seen[position] for position in range(len(seen))], alone.hidden_states[1])
    drafter.hidden_layers = [99]
    with pytest.raises(ConfigError, match="hidden_layers"):
        engine_with({"method": drafter})


def test_a_draft_model_goes_back_only_for_the_tokens_that_it_lacks():
    engine = engine_with({"model": "toy"}, block_size=2, max_num_batched_tokens=5)
    draft, counts = engine.core.model.draft.executor, []
    forward, prompt = draft.forward, list(range(10)) * 2
    draft.forward = lambda batch: counts.append(len(batch.token_ids)) or forward(batch)
    engine.generate(prompt, greedy(1))
    assert not counts
    for most in (30, 10):
        counts.clear()
        engine.generate(prompt, greedy(6, ignore_eos=True))
        assert most - 20 < sum(counts) < most and engine.stats().draft_acceptance_rate == 1


def test_windows_are_freed_beside_a_draft_model():
    model = replace(MODEL, groups=(CacheGroup(), CacheGroup(window=4, pool=1)))
    engine = Engine(
        model, speculative_config={"model": "toy"}, block_size=2, num_blocks=32, check_invariants=True
    )
    engine.add_request([1] * 9, greedy(30, ignore_eos=True))
    *_, last = steps = run(engine)
    assert len(last.plan.rows[0].tables[1].held) <= 6 and engine.stats().num_draft_tokens
    assert (
        finals(steps)["0"].outputs == Engine(model).generate([1] * 9, greedy(30, ignore_eos=True))[0].outputs
    )


class Weighed:
    def __init__(self, costs):
        self.costs = costs

    def load(self, config):
        return replace(ToyModel(8).load(config), draft_costs=self.costs)


def relative_cost(costs, chances, length=300):
    """Of a run whose requests have each draft right by these chances, over that of one without drafts."""
    rng, prompts = np.random.default_rng(0), [[i % 8, i // 8] for i in range(len(chances))]
    truth = [output.outputs[0].token_ids for output in Engine(ToyModel(8)).generate(prompts, greedy(length))]

    def guess(context):
        index = int(context.row.request_id)
        ahead = truth[index][len(context.token_ids) - 2 :][: context.max_drafts]
        return [token ^ int(rng.random() >= chances[index]) for token in ahead]

    engine = Engine(Weighed(costs), speculative_config={"method": Fixed(lambda each: list(map(guess, each)))})
    for prompt in prompts:
        engine.add_request(prompt, greedy(length))
    total, steps = 0, run(engine)
    for step in steps:
        drafts = [row.num_drafts for row in step.plan.rows]
        total += (
            1 + costs.token * step.plan.num_tokens + costs.drafter * (max(drafts) + costs.token * sum(drafts))
        )
    drafted = [finals(steps)[str(i)].metrics.num_draft_tokens for i in range(len(chances))]
    return total / (length * (1 + costs.token * len(chances))), drafted


@pytest.mark.parametrize(
    "costs", [DraftCosts(), DraftCosts(drafter=0.12), DraftCosts(1 / 200, 0.05)], ids=str
)
@pytest.mark.parametrize(("rows", "chance"), [(1, 0), (1, 0.2), (4, 0), (12, 0.4)])
def test_drafts_that_do_not_pay_cost_under_a_twentieth(costs, rows, chance):
    assert relative_cost(costs, [chance] * rows)[0] < 1.05


def test_each_request_gets_as_many_drafts_as_pay_for_it():
    _, (good, bad) = relative_cost(DraftCosts(drafter=0.05), [0.95, 0.0])
    assert good > 200 and bad < good / 2
    assert relative_cost(DraftCosts(drafter=0.1), [0.9])[0] < 0.55
    assert not any(relative_cost(DraftCosts(drafter=0.2), [0.7] * 64, length=5)[1])
