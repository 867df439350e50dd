"""`deterministic=True`. Every comparison here is of bits."""

import pytest

from tests.models import tiny
from tpullm import ConfigError, Engine, SamplingParams
from tpullm.runtime.deterministic import VERIFIED_FAMILIES
from tpullm.testing import check_engine

pytestmark = pytest.mark.optimized  # bits depend on the machine code
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = ["bfloat16", "float32"]


def assert_repeats(model, dtype, length):
    prompts = [
        [3 + (i * i + row * (i > length - 5)) % 7 for i in range(length + 3 * row)] for row in range(3)
    ]
    sampling = SamplingParams(seed=1, temperature=0.7, max_tokens=14, logprobs=3, ignore_eos=True)
    options = {
        "dtype": dtype,
        "deterministic": True,
        "skip_tokenizer_init": True,
        "max_model_len": length + 24,
    }
    with Engine(model, enable_prefix_caching=False, **options) as roomy:
        solo = [roomy.generate(prompt, sampling)[0].outputs for prompt in prompts]
        assert [output.outputs for output in roomy.generate(prompts, sampling)] == solo

    class Drafter:
        def propose(self, contexts):
            return [[3, 4]] * len(contexts)

    tight = {"max_num_batched_tokens": 13, "speculative_config": {"method": Drafter()}}
    groups = len(roomy._core.model.limits.groups)
    with Engine(model, num_blocks=groups * -(-(length + 24) // 16), **tight, **options) as engine:
        for _ in range(2):
            assert [output.outputs for output in engine.generate(prompts, sampling)] == solo
        stats = engine.stats()
        assert stats.num_preemptions and stats.num_draft_tokens and stats.num_cached_tokens


@pytest.mark.once
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_machine_on_a_tiny_model(tiny_llama, dtype):
    shape = {"block_size": 4, "num_blocks": 10, "max_num_seqs": 4, "max_num_batched_tokens": 7}
    check_engine(tiny_llama, max_examples=12, deterministic=True, dtype=dtype, **shape)


@pytest.mark.oracle
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", [name for name in VERIFIED_FAMILIES if name != "llama"])
def test_each_verified_family(tmp_path, family, dtype):
    assert_repeats(tiny.save(tmp_path, family), dtype, 25)


@pytest.mark.hub
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.thorough)])
def test_smollm2(dtype):
    assert_repeats(SMOL, dtype, 137)


@pytest.mark.parametrize(
    "option",
    [
        {"tensor_parallel_size": 2},
        {"quantization": "int8"},
        {"attention_backend": "pallas"},
        {"max_loras": 1},
    ],
)
def test_what_has_not_been_verified_is_refused(tiny_llama, option):
    with pytest.raises(ConfigError, match=f"not been verified with {next(iter(option))}"):
        Engine(tiny_llama, deterministic=True, **option)
