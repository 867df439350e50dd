"""Scoring, processed logprobs, new weights, hidden states and steering."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.helpers import events, finals, greedy, run, tokens
from tests.tiny_models import dense_logprobs, write_tiny_llama
from tpullm import ConfigError, Engine, RequestError, SamplingParams, TpullmError

SMALL = {"block_size": 4, "num_blocks": 16, "max_num_batched_tokens": 4, "check_invariants": True}
PROMPT = list(range(20, 31))


@pytest.fixture(scope="module")
def engine(tiny_llama):
    return Engine(tiny_llama, logprobs_mode="processed_logprobs", **SMALL)


def test_loglikelihood_equals_a_dense_model_and_computes_its_context_once(engine, tiny_llama):
    continuations, before = [[5, 6, 7], [8], tokens(engine, PROMPT, greedy(2))], engine.stats()
    scores = engine.loglikelihood(PROMPT, continuations)
    assert engine.stats().num_cached_tokens - before.num_cached_tokens == 3 * 8
    known = engine.tokenizer.vocab_size  # the head's rows past it take no rank
    for score, ids in zip(scores, continuations, strict=True):
        rows = dense_logprobs(tiny_llama, PROMPT + ids)[len(PROMPT) - 1 : -1]
        expected = rows[np.arange(len(ids)), ids]
        assert (score.token_ids, score.ranks) == (ids, (rows[:, :known] >= expected[:, None]).sum(1).tolist())
        np.testing.assert_allclose(score.logprobs, expected, atol=2e-4)
    assert [score.is_greedy for score in scores] == [False, False, True]
    assert engine.loglikelihood("the ", "end") == engine.loglikelihood("the", " end")
    assert engine.loglikelihood("the wor", "ld") == engine.loglikelihood("the", " world")
    assert engine.loglikelihood("the", "")[0].total == 0
    with pytest.raises(RequestError, match="2 contexts and 1 continuations"):
        engine.loglikelihood(["a", "b"], ["c"])


def test_processed_logprobs_are_of_the_distribution_that_was_sampled(engine, tiny_llama):
    params = SamplingParams(temperature=2, top_k=3, logit_bias={9: 20}, logprobs=3, max_tokens=1)
    (entry,) = engine.generate(PROMPT, params)[0].outputs[0].logprobs
    logits = (dense_logprobs(tiny_llama, PROMPT)[-1] + 20 * (np.arange(389) == 9)) / 2
    top = np.argsort(-logits[: engine.tokenizer.vocab_size])[:3]
    expected = dict(zip(top, logits[top] - np.logaddexp.reduce(logits[top]), strict=True))
    assert {id_: score.logprob for id_, score in entry.items()} == pytest.approx(expected, abs=2e-4)


def test_prompt_embeds_equal_their_tokens_and_share_blocks(engine, tiny_llama):
    embeds = load_file(tiny_llama / "model.safetensors")["model.embed_tokens.weight"][PROMPT]
    cold, warm = (engine.generate({"prompt_embeds": embeds}, greedy())[0] for _ in range(2))
    assert cold.outputs[0].token_ids == warm.outputs[0].token_ids == tokens(engine, PROMPT, greedy())
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, 8)


def test_new_weights_take_effect_at_once_and_compile_nothing(tiny_llama, tmp_path):
    engine, other = Engine(tiny_llama, **SMALL), write_tiny_llama(tmp_path, seed=1)
    params, sampling = Engine(other, **SMALL).params, greedy(ignore_eos=True)
    engine.generate(PROMPT, sampling)
    compiled = engine.stats().num_compilations
    engine.add_request(PROMPT, sampling, request_id="live")
    engine.step()
    engine.update_weights(jax.tree.map(lambda x: np.asarray(x, float), params))
    engine.update_weights(params)
    (sample,) = finals(run(engine))["live"].outputs
    assert sample.weight_versions == [0, 2, 2, 2]
    assert sample.token_ids[1:] == dense_logprobs(other, PROMPT + sample.token_ids)[11:-1].argmax(1).tolist()
    assert engine.stats().num_compilations == compiled > 0
    engine.close()
    assert not any(array.is_deleted() for array in jax.tree.leaves(params))


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (np.ones(3), "has shape"),
        (np.full(40, np.nan), "NaN"),
        (np.full(40, 1e99), "too large"),
        ({}, "array"),
    ],
)
def test_bad_weights_are_refused_and_the_old_stay(engine, weight, message):
    before, params = (
        engine.generate(PROMPT, greedy())[0].outputs,
        jax.tree.map(lambda x: 2 * x, engine.params),
    )
    params["ends"]["norm"]["weight"] = weight
    with pytest.raises(ConfigError, match=rf"params\['ends'\]\['norm'\]\['weight'\].*{message}"):
        engine.update_weights(params)
    assert engine.generate(PROMPT, greedy())[0].outputs == before


def test_donated_weights_are_named_and_can_be_replaced(tiny_llama):
    engine = Engine(tiny_llama, **SMALL)
    before = tokens(engine, PROMPT, greedy())
    params = jax.jit(lambda params: jax.tree.map(lambda x: x + 0, params), donate_argnums=0)(engine.params)
    with pytest.raises(TpullmError, match="donated"):
        tokens(engine, PROMPT, greedy())
    engine.update_weights(params)
    assert tokens(engine, PROMPT, greedy()) == before


def test_steering_enters_the_block_hash(engine):
    engine.reset_prefix_cache()
    steerings = [None, {0: np.ones(40)}, {0: -np.ones(40)}, {1: np.ones(40)}, {0: np.ones(40)}]
    outputs = [engine.generate(PROMPT, greedy(steering=steering))[0] for steering in steerings]
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 0, 0, 8]
    for fields, message in (({"hidden_states": [2]}, "has 2"), ({"steering": {0: [1]}}, "hidden size is 40")):
        with pytest.raises(RequestError, match=message):
            engine.add_request(PROMPT, greedy(**fields))


@pytest.mark.oracle
@pytest.mark.parametrize(("family", "devices"), [("gpt2", 1), ("gemma3_text", 1), ("llama", 2)])
def test_hidden_states_and_steering_equal_transformers_with_hooks(tmp_path, family, devices):
    import torch
    from transformers import AutoModelForCausalLM

    from tests.models import tiny

    model = AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path, family), attn_implementation="eager")
    layers = model.transformer.h if family == "gpt2" else model.model.layers
    options = SMALL | {"num_blocks": 12 if family == "gemma3_text" else 8, "tensor_parallel_size": devices}
    engine, vectors = Engine(tmp_path, skip_tokenizer_init=True, **options), np.eye(36, dtype="f4")
    engine.generate(PROMPT, greedy())  # so that the cache has blocks with no hidden states
    steerings = [{}, {0: 3 * vectors[0], 1: 2 * vectors[1]}, {1: vectors[2]}]
    for i, steering in enumerate(steerings):
        params = greedy(12, ignore_eos=True, logprobs=0, hidden_states=[0, 1], steering=steering or None)
        engine.add_request(PROMPT, params, request_id=str(i))
    steps, seen = run(engine), {}
    assert events(steps, "preempted")
    for index, layer in enumerate(layers):

        def hook(module, inputs, output, index=index):
            seen[index] = output + torch.tensor(steering.get(index, 0))
            return seen[index]

        layer.register_forward_hook(hook)
    for i, steering in enumerate(steerings):  # noqa: B007
        output = finals(steps)[str(i)]
        (sample,) = output.outputs
        with torch.no_grad():
            logprobs = model(torch.tensor([PROMPT + sample.token_ids[:-1]])).logits[0, 10:].log_softmax(-1)
        assert sample.cumulative_logprob == pytest.approx(logprobs.max(-1).values.sum().item(), abs=1e-3)
        for index in (0, 1):
            np.testing.assert_allclose(output.hidden_states[index], seen[index][0], atol=5e-4)
