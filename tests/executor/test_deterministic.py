"""`deterministic=True`. Every comparison here is of bits."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.helpers import or_when_thorough
from tests.models import tiny
from tests.testing.checkpoints import PLAIN
from tests.tiny_models import CONFIG
from tpullm import ConfigError, Engine, SamplingParams, layers
from tpullm.kernels.xla.sampling_ops import PenaltyStrengths, penalized
from tpullm.layers.norms import WeightlessRMSNorm
from tpullm.models.registry import FAMILIES
from tpullm.testing import check_engine

pytestmark = [pytest.mark.cpu_only, pytest.mark.optimized]  # bits depend on the machine code
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNUSUAL = ["embed_tokens", "lm_head", "gate", "gate_up_proj", "experts.down_proj"]
XLA_FAMILIES = ["gemma3_text", "gemma4_text", "gpt2", "gpt_neox", "llama", "mistral", "phi", "phi3", "qwen2"]
XLA_FAMILIES += ["qwen3", "smollm3"]
NATIVE_FAMILIES = [*XLA_FAMILIES, "gpt_oss", "llama4_text", "mixtral", "qwen3_moe", "qwen3_5_text"]
NATIVE_FAMILIES += ["qwen3_5_moe_text"]
IN_CI = [("gpt2", "native"), ("gpt_oss", "native"), ("llama", "xla")]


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
        engine = (Engine.from_module if callable(model) else Engine)(model, **more, **options)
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
    groups = max(roomy.core.model.limits.peak_blocks_by_pool(1))  # those of the fullest pool
    # Under different adapters prompts share no block, so a second one needs room to start and be preempted.
    num_blocks = groups * -(-(length + 24) // 16) + (length // 16 + 1 if names[0] else 0)
    with opened(num_blocks=num_blocks, **tight) as engine:
        for _ in range(2):
            assert [output.outputs for output in engine.generate(prompts, sampling, lora=names)] == solo
        stats = engine.stats()
        assert stats.num_preemptions and stats.num_draft_tokens and stats.num_cached_tokens


@pytest.mark.parametrize("shape", [(1, 1), (2, 1), (2, 500)])
def test_a_repetition_penalty_rounds_alike_however_many_tokens_share_it(shape):
    logits, penalty = np.random.default_rng(0).normal(size=(2, 500)).astype(np.float32), np.float32(1.7)
    strengths = PenaltyStrengths(np.full(shape, penalty), *np.zeros((2, *shape), np.float32))
    result = jax.jit(penalized)(logits, np.ones_like(logits), strengths)
    np.testing.assert_array_equal(result, np.where(logits > 0, logits / penalty, logits * penalty))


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


class ScaledLayer(layers.Layer):
    """A compiler would like to fuse its last product into the next layer's first sum."""

    def __call__(self, x, ctx):
        return super().__call__(x, ctx) * 0.93


class SharpEnds(layers.Ends):
    """Fresh weights give logits too small for their last bits to reach the logprobs."""

    def logits(self, x):
        return super().logits(x) * 50


def own_model(after):
    """`after` follows attention. Its other parts end in products."""

    def build(loader):
        def load_layer(at):
            attention = layers.Attention.load(at, layers.AttentionSpec(4, 2, 8, 0.3), 32, bias=False)
            mixer = layers.Mixer(layers.RMSNorm(at / "a", 32, 1e-6), attention, layers.Rope.plain(8), after())
            mlp = ScaledMLP(at, 32, 64, "silu")
            return ScaledLayer(mixer, layers.FeedForward(WeightlessRMSNorm(1e-6), mlp))

        tables = layers.load_tables(loader / "embed", loader / "head", 10, 32, tied=False)
        ends = SharpEnds(tables, WeightlessRMSNorm(1e-6), gain=1.7, soft_cap=30)
        return layers.Decoder(ends, [load_layer(loader / i) for i in range(3)], max_length=64)

    return build


class ScaledMLP(layers.GatedMLP):
    def __call__(self, x):
        return super().__call__(x) * 1.3


@pytest.mark.slow
@or_when_thorough("kernels", "native", "xla")
def test_a_model_of_ones_own_repeats(installed, kernels):
    assert_repeats(own_model(lambda: jnp.tanh), "float32", 25, kernels=kernels)


def test_a_registered_family_is_judged_by_its_operations(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "mine", type("Mine", (FAMILIES["llama"],), {}))
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"model_type": "mine"}))
    Engine(tmp_path, load_format="dummy", deterministic=True, skip_tokenizer_init=True).close()


@pytest.mark.slow
def test_interventions_change_no_bit_of_a_neighbour_in_a_model_of_ones_own(installed):
    engine = Engine.from_module(own_model(lambda: jnp.tanh), deterministic=True, enable_prefix_caching=False)
    plain = SamplingParams(temperature=0, max_tokens=4, logprobs=9)
    sites = [site for site in engine.model.sites if not site.endswith(("scores", "pattern"))]
    (alone,) = engine.generate([[5, 6, 7]], plain)
    for asked in ({"steering": {0: [1.0] * 32}}, {"capture": sites}):
        beside, _ = engine.generate([[5, 6, 7]] * 2, [plain, SamplingParams(max_tokens=4, **asked)])
        assert beside.outputs == alone.outputs, list(asked)


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda: lambda y: y - y.mean(axis=1, keepdims=True), "'reduce_sum'"),
        (lambda: nnx.Linear(32, 32, rngs=nnx.Rngs(0)), "'dot_general'"),
        (lambda: jax.jit(lambda y: jnp.cumsum(y, axis=1)), "'cumsum'"),
        (lambda: lambda y: y / jnp.abs(y).max(), "reduce_max works along the token axis"),
        (lambda: lambda y: y / len(y), "another for"),
    ],
    ids=["a mean", "a flax layer", "under jit", "the batch's peak", "the batch's size"],
)
def test_arithmetic_that_cannot_be_vouched_for_is_named(after, message):
    with pytest.raises(ConfigError, match=message):
        Engine.from_module(own_model(after), deterministic=True)


def test_an_operation_that_the_backend_does_not_declare_is_named(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | MOE))
    with pytest.raises(ConfigError, match="'logsumexp', 'run_experts'"):
        Engine(tmp_path, load_format="dummy", kernels="xla", deterministic=True, skip_tokenizer_init=True)
