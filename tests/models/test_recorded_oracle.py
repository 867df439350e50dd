"""Every family against what record_oracle.py wrote to the folder that TPULLM_ORACLE names."""

import os
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import greedy
from tests.models import tiny
from tpullm import Engine

pytestmark = pytest.mark.recorded
PREFILLED = 29
ON_CUDA = ("gpt_oss", "deepseek_v3", "qwen3_5_text", "qwen3_moe")
"""Between them, these launch every kernel of a forward pass."""


@pytest.mark.parametrize("kernels", ["native", "xla"])
@pytest.mark.parametrize("family", tiny.families())
def test_family(family, kernels):
    check_family(family, kernels)


@pytest.mark.emulated
@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.thorough] * (name not in ON_CUDA)) for name in tiny.FAMILIES],
)
def test_family_on_the_cuda_kernels(family):
    check_family(family, "cuda")


def check_family(family, kernels):
    folder = Path(os.environ["TPULLM_ORACLE"]) / family
    with np.load(folder / "oracle.npz") as oracle:
        ids, expected = oracle["ids"].tolist(), oracle["logprobs"]

    def follow(made, logits):
        return np.where(np.arange(len(logits)) == ids[PREFILLED + len(made)], 0, -np.inf)

    params = greedy(
        len(ids) - PREFILLED, logprobs=5, prompt_logprobs=5, ignore_eos=True, logits_processors=[follow]
    )
    shape = {"max_num_batched_tokens": 8, "max_num_seqs": 1, "max_model_len": len(ids)}
    with Engine(folder, dtype="float32", kernels=kernels, skip_tokenizer_init=True, **shape) as engine:
        (output,) = engine.generate(ids[:PREFILLED], params)
    for row, entry in zip(
        expected[:-1], output.prompt_logprobs[1:] + output.outputs[0].logprobs, strict=True
    ):
        np.testing.assert_allclose([score.logprob for score in entry.values()], row[list(entry)], atol=1e-3)
