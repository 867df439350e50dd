"""What XLA's GPU compiler and ptxas make of whole steps and of each kernel, for described cards."""

import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from tests.models.published import PUBLISHED
from tests.tools.compile.test_steps import folder_of as published_folder
from tpullm import ConfigError
from tpullm.batch.inputs import Ragged
from tpullm.kernels import checks
from tpullm.kernels.backend import Backend
from tpullm.kernels.contract import AttentionParams, AttentionSpec
from tpullm.kernels.cuda.backend import CudaBackend
from tpullm.kernels.cuda.cards import GPUS
from tpullm.kernels.operands import DeviceMatrix
from tpullm.tools.cli import main
from tpullm.tools.compile import job
from tpullm.tools.compile.gpu import kernel_uses

pytestmark = pytest.mark.gpu_compiler
THOROUGH = pytest.mark.thorough
FLOAT32, FP8, UINT8 = map(jnp.dtype, ("float32", "float8_e4m3fn", "uint8"))
CARDS = [
    "t4",
    "a100",
    "l4",
    "h100",
    pytest.param("4090", marks=THOROUGH),
    pytest.param("b200", marks=THOROUGH),
]


def sized(layers, hidden, inner, heads, kv_heads):
    names = (
        "num_hidden_layers",
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_key_value_heads",
    )
    return dict(zip(names, (layers, hidden, inner, heads, kv_heads), strict=True))


QWEN3 = PUBLISHED["Qwen3-32B"]
MODELS = {
    "Llama-3.1-8B": PUBLISHED["Llama-3.3-70B"] | sized(32, 4096, 14336, 32, 8),
    "Qwen3-0.6B": QWEN3 | sized(28, 1024, 3072, 16, 8) | {"tie_word_embeddings": True},
    "Qwen3-30B-A3B": QWEN3
    | sized(48, 2048, 6144, 32, 4)
    | {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "gpt-oss-20b": PUBLISHED["gpt-oss-120b"]
    | {
        "num_hidden_layers": 24,
        "num_local_experts": 32,
        "layer_types": ["sliding_attention", "full_attention"] * 12,
    },
    "Qwen3.5-4B": PUBLISHED["Qwen3.5-35B-A3B"]["text_config"]
    | sized(32, 2560, 9216, 16, 4)
    | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
}
MIXTURES = ("Qwen3-30B-A3B", "gpt-oss-20b")
LARGER_CARDS = ("a100", "l4", "h100")
DENSE_CASES = [("t4", "Qwen3-0.6B", None)]
DENSE_CASES += [(gpu, model, None) for gpu in LARGER_CARDS for model in ("Llama-3.1-8B", "Qwen3.5-4B")]
MIXTURE_CASES = [(gpu, "gpt-oss-20b", None) for gpu in LARGER_CARDS]
MIXTURE_CASES += [("h100", "Qwen3-30B-A3B", None), ("a100", "Qwen3-30B-A3B", "int4")]
MORE_CASES = [
    ("t4", "Llama-3.1-8B", "int4"),
    ("4090", "Llama-3.1-8B", "int8"),
    ("b200", "Llama-3.1-8B", "fp8"),
]
# A mixture's layers are all alike, and take long to compile, so CI has six of them.
STEPS = [(*case, None) for case in DENSE_CASES] + [(*case, 6) for case in MIXTURE_CASES]
STEPS += [pytest.param(*case, None, marks=THOROUGH) for case in MIXTURE_CASES + MORE_CASES]


@pytest.fixture(autouse=True)
def no_persistent_cache():
    """As in the command's own process. A program for a described card cannot be loaded again."""
    reset_cache()
    jax.config.update("jax_enable_compilation_cache", False)
    yield
    jax.config.update("jax_enable_compilation_cache", True)
    reset_cache()


def folder_of(model, folder, **changes):
    (folder / "config.json").write_text(json.dumps(MODELS[model] | changes))
    return str(folder)


def assert_kernels_fit(uses, card):
    assert uses and [use for use in uses if use.local_bytes or use.shared_bytes > card.shared_bytes] == []


@pytest.mark.parametrize(("gpu", "model", "quantization", "layers"), STEPS)
def test_a_decode_step_is_lean(gpu, model, quantization, layers, tmp_path):
    depth = {"num_hidden_layers": layers} if layers else {}
    options = {"quantization": quantization, "max_num_batched_tokens": 16}
    report = job.run("gpu", gpu, folder_of(model, tmp_path, **depth), options)
    print(report)
    step = report.decode
    assert report.kernels.startswith("cuda") and report.dtype == ("float16" if gpu == "t4" else "bfloat16")
    assert (step.rows, step.host_waits, step.pool_copies, step.widened_matrices) == (16, 0, 0, 0)
    assert step.least_bytes < step.moved_bytes <= 1.15 * step.least_bytes
    assert model in MIXTURES or step.launches <= 14 * step.num_layers
    assert report.weight_bytes + report.pool_bytes + report.scratch_bytes <= report.memory_bytes
    assert_kernels_fit(report.kernel_uses, GPUS[gpu].card)


@THOROUGH
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (
            "Kimi-K2",
            {"hf_overrides": {"quantization_config": None, "q_lora_rank": None, "n_routed_experts": 16}},
        ),
        ("Llama-4-Scout", {"quantization": "fp8"}),
        ("Gemma-4-31B", {"kv_cache_dtype": "fp8"}),
        ("Qwen3.5-35B-A3B", {"max_loras": 2}),
    ],
)
def test_other_families_wait_for_nothing_and_copy_nothing(model, options, tmp_path):
    folder = str(published_folder(model, tmp_path, layers=6 if "Gemma" in model else 4))
    options = options | {"max_num_batched_tokens": 16, "max_model_len": 4096, "language_model_only": True}
    report = job.run("gpu", "h100", folder, options)
    assert (report.decode.host_waits, report.decode.pool_copies, report.decode.widened_matrices) == (0, 0, 0)
    assert report.decode.moved_bytes < 1.15 * report.decode.least_bytes
    assert_kernels_fit(report.kernel_uses, GPUS["h100"].card)


def test_the_counts_show_what_xla_alone_would_do(tmp_path):
    folder = folder_of("Qwen3-0.6B", tmp_path, num_hidden_layers=1, vocab_size=1000)
    options = {"kernels": "xla", "dtype": "bfloat16", "max_num_batched_tokens": 16}
    report = job.run("gpu", "t4", folder, options)
    assert report.decode.host_waits >= 3 and report.decode.widened_matrices >= 4 and not report.kernel_uses


def test_a_copy_of_the_pool_is_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "tpullm.executor.programs.Compiler.jit", lambda self, function, donate=(): jax.jit(function)
    )
    folder = folder_of("Qwen3-0.6B", tmp_path, num_hidden_layers=2, vocab_size=1000)
    step = job.run("gpu", "t4", folder, {"max_num_batched_tokens": 16, "num_blocks": 4096}).decode
    assert step.pool_copies == 2 and step.moved_bytes > 2 * step.least_bytes


def test_the_command(tmp_path, capsys):
    folder = folder_of("Qwen3-0.6B", tmp_path, num_hidden_layers=2)
    options = ["--tensor-parallel-size", "2", "--quantization", "int4", "--num-scheduler-steps", "2"]
    assert main(["compile", folder, "--gpu", "l4", *options]) == 0
    text = capsys.readouterr().out
    assert "for 2 x l4; nothing was run" in text and "forward[2048]" in text and "  matmul  " in text


def test_what_cannot_be_compiled_is_refused(tmp_path):
    folder = folder_of("Llama-3.1-8B", tmp_path)
    for gpu, options, message in [
        ("t4", {}, "the weights take 15.0 GiB"),
        ("v100", {}, "gpu must be .*'h100'"),
        (
            "l4",
            {"kernels": "pallas"},
            r"kernels='pallas' is for TPUs, and this engine runs on a GPU \(NVIDIA L4\)",
        ),
        ("l4", {"deterministic": True}, "deterministic=True has not been verified"),
    ]:
        with pytest.raises(ConfigError, match=message):
            job.run("gpu", gpu, folder, options)


def attention_jaxpr(backend, spec, dtype, kv_dtype):
    paging = checks.AttentionCase(spec, dtype, kv_dtype, 16).paging
    metadata = backend.attention.prepare(
        Ragged.of([0], [1], np.zeros((1, 1), np.int32), 16), 16, spec, paging
    )
    q, k = (np.zeros((16, heads, spec.head_dim), dtype) for heads in (spec.num_heads, spec.num_kv_heads))
    attend = partial(backend.attention.attend, spec=spec, paging=paging, params=AttentionParams())
    return jax.make_jaxpr(attend)(
        backend.attention.cache_type(spec, paging), q, k, k[..., : spec.value_dim], metadata
    )


def matmul_jaxpr(backend: Backend, case, rows):
    form, *arrays = case.matrix(np.random.default_rng(0), jax.devices()[0])
    counts = np.zeros(3, np.int32) if case.stacked else None
    x = np.zeros((rows, case.in_size), np.float32)
    return jax.make_jaxpr(lambda: backend.matmul(x, DeviceMatrix(form, *arrays), counts))()


@pytest.mark.parametrize("gpu", CARDS)
@pytest.mark.parametrize("wide", [False, pytest.param(True, marks=THOROUGH)], ids=["16 bits", "float32"])
def test_the_largest_tiles_spill_nothing(gpu, wide):
    """A decode step has the smallest. These are the widest heads, and each format's prefill."""
    card = GPUS[gpu].card
    backend, dtype = (
        CudaBackend.of(card),
        jnp.dtype("float32" if wide else "bfloat16" if card.has_bfloat16 else "float16"),
    )
    heads = [(AttentionSpec(2, 1, 256, 1, soft_cap=30.0), dtype), (AttentionSpec(4, 1, 256, 1), FP8)]
    heads += [] if wide else [(AttentionSpec(16, 1, 576, 1, latent=512), dtype)]
    formats = [
        checks.MatmulCase(dtype, 1024, np.dtype(np.int8), 8, FLOAT32),
        checks.MatmulCase(dtype, 1024, FP8, 8, FLOAT32, 128),
        checks.MatmulCase(dtype, 1024, UINT8, 4, FLOAT32, 128, has_zeros=True),
        checks.MatmulCase(dtype, 2880, UINT8, 4, UINT8, 32, stacked=True),
        checks.MatmulCase(dtype, 768, dtype, stacked=True),
    ]
    jaxprs = [attention_jaxpr(backend, spec, dtype, kv_dtype) for spec, kv_dtype in heads]
    jaxprs += [matmul_jaxpr(backend, case, 512) for case in formats]
    uses = kernel_uses([closed.jaxpr for closed in jaxprs], card)
    widens = {"dequantize"} if card.has_group_products and not wide else set()
    assert {use.name for use in uses} == {"attention", "merge_attention", "matmul"} | widens
    assert_kernels_fit(uses, card)
