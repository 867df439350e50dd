"""Recurrent states, on the toy. Its state depends on every token so far."""

from dataclasses import replace

import pytest

from tests.helpers import finals, greedy, rows, run, tokens
from tpullm import Engine
from tpullm.testing import ToyModel, check_engine, replay
from tpullm.testing.scenario import SMALL_TOY

TOY = ToyModel(snapshots=8)
PROMPT = list(range(1, 23))


def hybrid(**options):
    return Engine(TOY, **{"block_size": 4, "max_num_seqs": 8, "check_invariants": True, **options})


def alone(prompt, max_tokens):
    return tokens(hybrid(enable_prefix_caching=False), prompt, greedy(max_tokens))


def cached_tokens(engine, prompt):
    (output,) = engine.generate([prompt], greedy(2))
    assert output.outputs[0].token_ids == alone(prompt, 2)
    return output.num_cached_tokens


def test_the_state_changes_the_output():
    assert alone(PROMPT, 8) != tokens(Engine(ToyModel()), PROMPT, greedy(8))


def test_a_prompt_is_cut_at_its_last_block_edge_only_for_the_prefix_cache():
    for caching, wanted in ((True, [[("0", 0, 20)], [("0", 20, 2)]]), (False, [[("0", 0, 22)]])):
        engine = hybrid(enable_prefix_caching=caching)
        engine.add_request(PROMPT, greedy(1))
        assert list(map(rows, run(engine))) == wanted


@pytest.mark.parametrize("budget", [7, 64])
def test_eight_samples_share_one_prefill(budget):
    engine = hybrid(max_num_batched_tokens=budget)
    (output,) = engine.generate([PROMPT], greedy(1, n=8))
    assert engine.stats().num_computed_tokens == 20 + 8 * 2
    assert [sample.token_ids for sample in output.outputs] == [alone(PROMPT, 1)] * 8


def test_a_second_turn_hits_the_last_full_block_of_the_first():
    engine = hybrid()
    answer = tokens(engine, PROMPT, greedy(40))
    assert cached_tokens(engine, [*PROMPT, *answer, 5, 6]) == 60
    assert cached_tokens(engine, PROMPT) == 20, "ten later edges must not push the prompt's own out"


def test_a_hit_needs_a_state_and_leaves_one_where_prompts_part():
    engine = hybrid()
    found = [cached_tokens(engine, PROMPT[:13] + [99 + i] * 9) for i in range(3)]
    assert found == [0, 0, 12]


def test_prompts_that_arrive_together_compute_their_stem_at_most_twice():
    engine = hybrid()
    engine.generate(
        [PROMPT[:12] + [99 + i] * 3 for i in range(2)] + [[*PROMPT, i] for i in range(6)], greedy(1)
    )
    assert engine.stats().num_computed_tokens == 12 + 2 * 3 + 8 + 6 * 3


def test_accepted_drafts_enter_the_state_in_the_next_step():
    truth = alone(PROMPT, 12)

    class HalfRight:
        def propose(self, contexts):
            made = [len(context.token_ids) - len(PROMPT) for context in contexts]
            return [[*truth[n : n + 2], 0, 0] for n in made]

    engine = hybrid(speculative_config={"method": HalfRight()}, enable_prefix_caching=False, record=True)
    engine.add_request(PROMPT, greedy(12))
    steps = run(engine)
    assert [rows(step)[0][1:] for step in steps[:3]] == [(0, 22), (22, 1 + 4), (23, 3 + 4)]
    assert finals(steps)["0"].outputs[0].token_ids == truth
    assert replay(engine.trace).state() == engine.state()


def test_a_recurrent_model_drafts_for_itself_without_a_miss():
    engine = hybrid(speculative_config={"model": "itself"})
    assert tokens(engine, PROMPT, greedy(30)) == alone(PROMPT, 30)
    assert engine.stats().draft_acceptance_rate == 1 and engine.stats().num_draft_tokens > 20


@pytest.mark.slow
def test_the_harness_finds_nothing():
    check_engine(replace(SMALL_TOY, snapshots=1), max_examples=40)
