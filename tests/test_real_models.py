"""Published checkpoints, by their hub names."""

import json

import jsonschema
import numpy as np
import pydantic
import pytest

from tests.helpers import greedy
from tpullm import ConfigError, Engine, SamplingParams, StructuredOutputsParams
from tpullm.testing import check_parity

pytestmark = pytest.mark.hub
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
SHARED = "Rivers carry water from the hills down to the sea, and along the way they shape the land, so that "
PROMPTS = [SHARED + "the oldest towns", SHARED + "every map of", "def fibonacci(n):"]
ROOMY = {"dtype": "float32", "max_model_len": 128, "num_blocks": 64, "max_num_batched_tokens": 8}
TIGHT = {**ROOMY, "max_num_batched_tokens": 7, "block_size": 4, "num_blocks": 13}


@pytest.fixture(scope="module", params=[SMOL, GPT2])
def oracle(request):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(request.param, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(request.param)
    expected = []
    for prompt in PROMPTS:
        ids = model.generate(**tokenizer(prompt, return_tensors="pt"), do_sample=False, max_new_tokens=16)
        with torch.no_grad():
            expected.append((ids[0].tolist(), model(ids).logits[0].log_softmax(-1).numpy()))
    return request.param, model, tokenizer, expected


def assert_equals_oracle(outputs, tokenizer, expected):
    for output, (ids, logprobs) in zip(outputs, expected, strict=True):
        (completion,) = output.outputs
        assert output.prompt_token_ids + completion.token_ids == ids
        assert completion.text == tokenizer.decode(completion.token_ids, skip_special_tokens=True)
        entries = (output.prompt_logprobs or [None])[1:] + completion.logprobs
        for row, entry in zip(logprobs[-1 - len(entries) : -1], entries, strict=True):
            np.testing.assert_allclose(
                [score.logprob for score in entry.values()], row[list(entry)], atol=2e-3
            )


@pytest.mark.oracle
@pytest.mark.parametrize(
    "options",
    [
        pytest.param(ROOMY, marks=pytest.mark.thorough),
        TIGHT,
        pytest.param({**ROOMY, "attention_backend": "pallas"}, marks=pytest.mark.thorough),
    ],
    ids=["roomy", "tight", "pallas"],
)
def test_float32_gives_transformers_tokens_and_logprobs(oracle, options):
    name, _, tokenizer, expected = oracle
    with Engine(name, check_invariants=True, **options) as engine:
        assert_equals_oracle(
            engine.generate(PROMPTS, greedy(16, logprobs=3, prompt_logprobs=3)), tokenizer, expected
        )
        engine.generate(PROMPTS[0], greedy(1))
        warm = engine.generate(PROMPTS, greedy(16, logprobs=3))
        assert_equals_oracle(warm, tokenizer, expected)
        assert warm[0].num_cached_tokens >= 16
        assert bool(engine.stats().num_preemptions) == (options is TIGHT)


@pytest.mark.oracle
def test_beam_search_equals_transformers(oracle):
    name, model, tokenizer, _ = oracle
    # The beams of this prompt end at different lengths.
    chat = "<|im_start|>user\nSay hello.<|im_end|>\n<|im_start|>assistant\n"
    with Engine(name, **ROOMY) as engine:
        for prompt, penalty in ((PROMPTS[0], 1.0), (chat, 1.0), (chat, 0.0)):
            inputs = tokenizer(prompt, return_tensors="pt")
            options = {
                "num_beams": 3,
                "num_return_sequences": 3,
                "max_new_tokens": 12,
                "length_penalty": penalty,
            }
            expected = model.generate(**inputs, **options, return_dict_in_generate=True, output_scores=True)
            (beams,) = engine.beam_search(prompt, beam_width=3, max_tokens=12, length_penalty=penalty)
            rows = expected.sequences[:, inputs.input_ids.shape[1] :].tolist()
            assert [beam.token_ids for beam in beams] == [
                row[: len(b.token_ids)] for row, b in zip(rows, beams, strict=True)
            ]
            np.testing.assert_allclose([beam.score for beam in beams], expected.sequences_scores, atol=2e-3)
        assert engine.stats().cache_hit_rate > 0.5


@pytest.mark.oracle
@pytest.mark.thorough
def test_phi():
    check_parity("microsoft/phi-1_5", prompt_lengths=(12,))


@pytest.mark.oracle
@pytest.mark.thorough
def test_smollm3():
    """It takes 12 GB in float32, so the two sides take turns."""
    import torch
    from transformers import AutoModelForCausalLM

    name = "HuggingFaceTB/SmolLM3-3B"
    with Engine(name, dtype="float32", max_model_len=64, num_blocks=8) as engine:
        (output,) = engine.generate("The three laws of motion are", greedy(8, logprobs=0))
    (sample,), start = output.outputs, len(output.prompt_token_ids) - 1
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        logits = model(torch.tensor([output.prompt_token_ids + sample.token_ids])).logits
    best = logits[0, start:-1].log_softmax(-1).max(-1)
    assert sample.token_ids == best.indices.tolist()
    ours = [entry[token].logprob for entry, token in zip(sample.logprobs, sample.token_ids, strict=True)]
    np.testing.assert_allclose(ours, best.values, atol=2e-3)


@pytest.mark.oracle
@pytest.mark.thorough
def test_pythia():
    """Its logits pass 1,000, where transformers' own float32 is 1e-3 off. So the oracle is float64."""
    import torch
    import transformers

    name = "EleutherAI/pythia-70m"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = model.generate(**tokenizer(PROMPTS[0], return_tensors="pt"), do_sample=False, max_new_tokens=8)
    expected = [(ids[0].tolist(), model(ids).logits[0].log_softmax(-1).detach().numpy())]
    outputs = Engine(name, **ROOMY).generate(PROMPTS[0], greedy(8, logprobs=3, prompt_logprobs=3))
    assert_equals_oracle(outputs, tokenizer, expected)


@pytest.fixture(scope="module")
def smol():
    with Engine(
        SMOL, max_num_batched_tokens=8, num_blocks=128, speculative_config={"method": "ngram"}
    ) as engine:
        yield engine


def test_a_batch_of_chats(smol):
    chats = [[{"role": "user", "content": f"What is the capital of {land}?"}] for land in ("France", "Japan")]
    first, second = (output.outputs[0] for output in smol.chat(chats, greedy(64)))
    assert "Paris" in first.text and "Tokyo" in second.text and first.finish_reason == "stop"


def test_json_from_a_pydantic_class_with_forced_drafts(smol):
    class City(pydantic.BaseModel, extra="forbid"):
        name_of_the_city: str = pydantic.Field(max_length=20)
        population: int = pydantic.Field(ge=0, le=10**8)

    params = SamplingParams(n=3, seed=0, max_tokens=64, structured_outputs=StructuredOutputsParams(json=City))
    (output,) = smol.chat([{"role": "user", "content": "Describe a city in JSON."}], params)
    for completion in output.outputs:
        assert completion.finish_reason == "stop"
        jsonschema.validate(json.loads(completion.text), City.model_json_schema())
    assert output.metrics.num_accepted_tokens > 10


def test_a_draft_model_with_another_vocabulary_is_refused():
    with pytest.raises(ConfigError, match="same vocabulary"):
        Engine(SMOL, speculative_config={"model": GPT2})
