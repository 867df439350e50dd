"""Tokens chosen on the shards of the vocabulary, against those chosen from whole rows."""

import jax.numpy as jnp
import pytest

from tests.kernels.product_cases import check_sharded_choice
from tpullm import Engine, SamplingParams
from tpullm.params import StructuredOutputsParams


@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "vocab_size", "num_valid_ids"),
    [
        (4, 1501, 1100),
        pytest.param(8, 20, 17, marks=pytest.mark.thorough),
        pytest.param(2, 512, 512, marks=pytest.mark.thorough),
    ],
)
def test_a_seed_gives_the_tokens_of_whole_rows(devices, vocab_size, num_valid_ids):
    check_sharded_choice(devices, vocab_size, num_valid_ids)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
@pytest.mark.thorough
def test_every_kind_of_request_on_a_split_model(tiny_llama, mode):
    def processor(_, logits):
        assert logits.shape == (389,)
        return logits[::-1]

    kinds = [
        {"top_p": 0.8, "top_k": 50, "record_choices": True},
        {"logit_bias": {7: 4.0, 300: 5.0}, "repetition_penalty": 1.5, "temperature": 0},
        {"structured_outputs": StructuredOutputsParams(regex="[a-z]{9}")},
        {"logits_processors": [processor], "prompt_logprobs": 2},
        {"logits_transform": lambda logits, position: jnp.roll(logits, 100)},
    ]
    params = [
        SamplingParams(max_tokens=3, seed=i, logprobs=3, entropy=True, **k) for i, k in enumerate(kinds)
    ]
    options = {"kernels": "xla", "max_num_batched_tokens": 16, "max_num_seqs": 5, "logprobs_mode": mode}
    alone, split = (
        [
            r.outputs[0]
            for r in Engine(tiny_llama, tensor_parallel_size=n, **options).generate([[5, 6, 7]] * 5, params)
        ]
        for n in (1, 4)
    )
    for ours, theirs in zip(split, alone, strict=True):
        assert ours.token_ids == theirs.token_ids and len(ours.token_ids) == 3
        assert [list(top) for top in ours.logprobs] == [list(top) for top in theirs.logprobs]
        assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=1e-4)
        assert ours.entropies == pytest.approx(theirs.entropies, abs=1e-4)
    assert split[0].choices.permitted == alone[0].choices.permitted != {}
