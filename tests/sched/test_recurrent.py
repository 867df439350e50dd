"""Recurrent states, on the toy. Its state depends on every token so far."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import finals, greedy, rows, run, tokens
from tests.models.tiny import FAMILIES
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


def cached_in_lockstep(engine, num_conversations, *, rewritten=False):
    """Return the tokens that each conversation found cached in its third turn."""
    rng = np.random.default_rng(0)
    prompts = rng.integers(3, 100, (num_conversations, 10)).tolist()
    for _ in range(3):
        outputs = engine.generate(prompts, greedy(5, ignore_eos=True))
        replies = [[0] * rewritten + output.outputs[0].token_ids for output in outputs]
        prompts = [[*prompt, *reply, 1, 2, 3] for prompt, reply in zip(prompts, replies, strict=True)]
    return [output.num_cached_tokens for output in outputs]


@pytest.mark.parametrize(("rewritten", "whole"), [(False, 20), (True, 16)])
def test_two_snapshots_a_conversation_are_enough_and_fewer_serve_some(rewritten, whole):
    def found(snapshots):
        engine = Engine(ToyModel(snapshots=snapshots), block_size=4, max_num_seqs=2, num_blocks=400)
        return cached_in_lockstep(engine, 16, rewritten=rewritten)

    assert found(2 * 16) == [whole] * 16
    assert found(16).count(whole) >= 7


def test_a_stem_that_many_share_outlives_their_own_snapshots():
    engine = hybrid(max_num_seqs=1, num_blocks=100)
    outputs = [engine.generate(PROMPT[:13] + [99 + i] * 9, greedy(2))[0] for i in range(20)]
    assert [output.num_cached_tokens for output in outputs[2:]] == [12] * 18


@pytest.mark.slow
def test_by_default_qwen3_5_finds_what_llama_does_in_128_conversations(tmp_path):
    found = []
    for family in ("llama", "qwen3_5_text"):
        config = FAMILIES[family] | {"model_type": family, "max_position_embeddings": 1024}
        (tmp_path / "config.json").write_text(json.dumps(config))
        found.append(cached_in_lockstep(Engine(tmp_path, load_format="dummy", skip_tokenizer_init=True), 128))
    assert found == [[16] * 128] * 2


def test_a_stored_trace_replays_with_the_evictions_that_it_had():
    engine = replay(Path(__file__).with_name("trace-v1-recurrent.jsonl"), check_invariants=True)
    assert engine.stats().num_computed_tokens == 4 * 3 + 4 * 5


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
