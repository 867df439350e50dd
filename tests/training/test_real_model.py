"""The sampler and the trainer on a published model."""

import numpy as np
import pytest

from tpullm import Engine, SamplingParams

pytestmark = pytest.mark.hub


def test_their_logprobs_agree_in_float32():
    options = {"max_model_len": 128, "num_blocks": 64, "max_num_batched_tokens": 8}
    engine = Engine(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", logprobs_mode="processed_logprobs", **options
    )
    sampling = SamplingParams(temperature=0.7, max_tokens=20, logprobs=0, ignore_eos=True)
    (output,) = engine.generate("Rivers carry water from the hills", sampling)
    (sample,) = output.outputs
    ids = np.array([[0, 0, *output.prompt_token_ids, *sample.token_ids]])
    trained = engine.model.logprobs(engine.params, ids, [np.arange(ids.size) >= 2], 0.7)
    sampled = [entry[token].logprob for entry, token in zip(sample.logprobs, sample.token_ids, strict=True)]
    np.testing.assert_allclose(trained[0, -20:], sampled, atol=2e-3)
