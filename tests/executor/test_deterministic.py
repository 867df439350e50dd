"""`deterministic=True`. Every comparison here is of bits."""

import json

import jax
import pytest

from tests.helpers import or_when_thorough
from tests.models import tiny
from tests.testing.checkpoints import PLAIN
from tests.tiny_models import CONFIG
from tpullm import ConfigError, Engine, SamplingParams
from tpullm.executor.deterministic import NATIVE_FAMILIES, XLA_FAMILIES
from tpullm.testing import check_engine

pytestmark = pytest.mark.optimized  # bits depend on the machine code
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNUSUAL = ["embed_tokens", "lm_head", "gate", "gate_up_proj", "experts.down_proj"]
IN_CI = [("gemma3_text", "native"), ("gpt2", "native"), ("gpt_oss", "native"), ("llama", "xla")]


def assert_repeats(model, dtype, length, targets=None, **options):
    prompts = [
        [3 + (i * i + row * (i > length - 5)) % 7 for i in range(length + 3 * row)] for row in range(3)
    ]
    sampling = SamplingParams(seed=1, temperature=0.7, max_tokens=14, logprobs=3, ignore_eos=True)
    options |= {
        "dtype": dtype,
        "deterministic": True,
        "skip_tokenizer_init": True,
        "max_model_len": length + 24,
    }
    names = ["a", None, "b"] if "max_loras" in options else [None] * 3

    def opened(**more):
        engine = Engine(model, **more, **options)
        for seed, name in enumerate(filter(None, names)):
            lora = engine.model.init_lora(3, seed=seed, targets=targets if seed else None)
            engine.add_lora(name, jax.tree.map(lambda x: jax.device_get(x) + 0.05, lora))
        return engine

    with opened(enable_prefix_caching=False) as roomy:
        solo = [
            roomy.generate(p, sampling, lora=name)[0].outputs for p, name in zip(prompts, names, strict=True)
        ]
        assert [output.outputs for output in roomy.generate(prompts, sampling, lora=names)] == solo

    class Drafter:
        def propose(self, contexts):
            return [[3, 4]] * len(contexts)

    tight = {"max_num_batched_tokens": 13, "speculative_config": {"method": Drafter()}}
    groups = max(roomy._core.model.limits.peak_blocks_by_pool(1))  # those of the fullest pool
    # Under different adapters prompts share no block, so a second one needs room to start and be preempted.
    num_blocks = groups * -(-(length + 24) // 16) + (length // 16 + 1 if names[0] else 0)
    with opened(num_blocks=num_blocks, **tight) as engine:
        for _ in range(2):
            assert [output.outputs for output in engine.generate(prompts, sampling, lora=names)] == solo
        stats = engine.stats()
        assert stats.num_preemptions and stats.num_draft_tokens and stats.num_cached_tokens


@pytest.mark.slow
@or_when_thorough("dtype", "bfloat16", "float32")
@or_when_thorough("kernels", "auto", "xla")
def test_the_machine_on_a_tiny_model(tiny_llama, dtype, kernels):
    options = PLAIN | {"max_num_batched_tokens": 7, "dtype": dtype, "kernels": kernels}
    del options["drafts"]  # so they are drawn
    check_engine(tiny_llama, max_examples=12, deterministic=True, **options)


@pytest.mark.oracle
@or_when_thorough("dtype", "bfloat16", "float32")
@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        pytest.param(name, kernels, marks=[] if (name, kernels) in IN_CI else pytest.mark.thorough)
        for kernels, names in {"native": NATIVE_FAMILIES, "xla": XLA_FAMILIES}.items()
        for name in names
    ],
)
def test_each_verified_family(tmp_path, family, kernels, dtype):
    assert_repeats(tiny.save(tmp_path, family), dtype, 25, kernels=kernels)


@pytest.mark.oracle
def test_a_steered_neighbour_changes_no_bit(tmp_path, kernels):
    name, plain = kernels.name.split()[0], SamplingParams(temperature=0, max_tokens=4, logprobs=3)
    engine = Engine(
        tiny.save(tmp_path, "gemma3_text"), kernels=name, deterministic=True, skip_tokenizer_init=True
    )
    steered = SamplingParams(max_tokens=4, steering={0: [1.0] * 36}, hidden_states=[1])
    alone, beside = (engine.generate([[5, 6, 7]] * len(p), p)[0] for p in ([plain], [plain, steered]))
    assert beside.outputs == alone.outputs


@pytest.mark.slow
def test_native_matmuls_with_xlas_attention(installed, tiny_llama):
    assert_repeats(tiny_llama, "bfloat16", 25, attention_backend="xla")


MOE = {"model_type": "qwen3_moe", "num_experts": 40, "num_experts_per_tok": 5, "moe_intermediate_size": 64}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ({}, {"quantization": "int8", "max_loras": 2}),
        (MOE, {"quantization": "int4", "kv_cache_dtype": "fp8", "logprobs_mode": "processed_logprobs"}),
        (MOE | {"quantization_config": {"quant_method": "awq", "group_size": 32}}, {}),
        pytest.param(
            MOE,
            {"quantization": "int8", "max_loras": 2, "targets": UNUSUAL},
            marks=[pytest.mark.slow, pytest.mark.thorough],
        ),
    ],
    ids=["int8-adapters", "int4-experts", "awq-experts", "adapted-experts"],
)
def test_the_native_kernels_cover_experts_quantization_and_adapters(installed, tmp_path, keys, options):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"hidden_size": 64} | keys))
    assert_repeats(tmp_path, "bfloat16", 70, load_format="dummy", kernels="native", **options)


@pytest.mark.hub
@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_smollm2(dtype):
    assert_repeats(SMOL, dtype, 137)


@pytest.mark.parametrize(
    "option",
    [
        {"tensor_parallel_size": 2},
        {"quantization": "int8", "kernels": "xla"},
        {"attention_backend": "pallas"},
        {"max_loras": 1, "attention_backend": "xla"},
    ],
)
def test_what_has_not_been_verified_is_refused(tiny_llama, option):
    with pytest.raises(ConfigError, match=f"not been verified with {next(iter(option))}"):
        Engine(tiny_llama, deterministic=True, **option)
