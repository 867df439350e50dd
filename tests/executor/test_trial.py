"""An accelerator's kernels are tried before they are trusted. A CPU stands in for one."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import pytest

from tests.helpers import greedy
from tests.models.published import PUBLISHED
from tests.tpus import abstract_mesh
from tpullm import ConfigError, Engine
from tpullm.config import EngineConfig
from tpullm.executor import trial
from tpullm.executor.build import ModelSetup
from tpullm.kernels import checks, selector
from tpullm.kernels.backend import GPU_XLA
from tpullm.kernels.contract import AttentionSpec
from tpullm.kernels.cpu.backend import CpuBackend
from tpullm.kernels.cuda.backend import CudaBackend
from tpullm.kernels.cuda.cards import GPUS
from tpullm.weights.config import ModelConfig

OPTIONS = {"max_num_batched_tokens": 2, "max_num_seqs": 1, "num_blocks": 4}


@dataclass(frozen=True, kw_only=True)
class SwapsKeysAndValues(CpuBackend):
    name: str = "faulty"
    kernels: frozenset[str] = frozenset({"split_heads"})

    def split_heads(self, *arguments):
        q, k, v = super().split_heads(*arguments)
        return q, v, k


@pytest.fixture
def offer(monkeypatch):
    """Make a backend the first choice, as a card's is."""
    monkeypatch.setattr(trial, "is_accelerator", lambda mesh: True)
    selector._warn_once.cache_clear()

    def offer(backend):
        monkeypatch.setattr(selector, "_defaults", lambda device: [backend, CpuBackend()])
        monkeypatch.setattr(CudaBackend, "emulated", lambda: backend)

    return offer


@pytest.mark.cpu_only
def test_a_wrong_kernel_gives_way_to_xla_or_is_refused(tiny_llama, offer):
    offer(SwapsKeysAndValues())
    fault = "its kernel for norms and RoPE in float32 is wrong on this device: 200 of 200 results differ"
    with pytest.warns(RuntimeWarning, match=f"runs on xla, which is slower than faulty, because {fault}"):
        engine = Engine(tiny_llama, **OPTIONS)
    found, expected = (
        one.generate([[5, 6]], greedy(3))[0].outputs[0].token_ids
        for one in (engine, Engine(tiny_llama, kernels="xla", **OPTIONS))
    )
    assert engine.kernels == "xla" and found == expected
    with pytest.raises(ConfigError, match=f"cannot run on faulty, because {fault}"):
        Engine(tiny_llama, kernels="cuda", **OPTIONS)


@pytest.mark.cpu_only
def test_a_kernel_that_cannot_be_built_gives_way(tiny_llama, offer):
    offer(CudaBackend.of(GPUS["t4"].card))  # there is no NVRTC here, or else no card
    with pytest.warns(
        RuntimeWarning, match="because (NVRTC cannot be loaded|its kernel .* could not be built)"
    ):
        assert Engine(tiny_llama, **OPTIONS).kernels == "xla"


def test_a_kernel_that_is_right_is_kept(tiny_llama, offer):
    offer(CpuBackend(name="right", kernels=frozenset({"split_heads"})))
    assert Engine(tiny_llama, **OPTIONS).kernels == "right"


def test_every_kind_of_layer_is_tried(monkeypatch):
    tried = []
    monkeypatch.setattr(selector, "fault_in", lambda backend, case, device: tried.append(str(case)))
    text = PUBLISHED["Qwen3.5-35B-A3B"]["text_config"] | {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 4,
    }
    config = EngineConfig(quantization="int4", kv_cache_dtype="fp8", max_loras=1)
    setup = ModelSetup(ModelConfig(text), config, abstract_mesh("v6e", 1))
    assert "quantized matmuls" in setup.backend.name and len(tried) == len(set(tried))
    assert set(tried) >= {
        "delta rule, keys of 128 and values of 128",
        "attention in bfloat16, 16/2 heads of 256, float8_e4m3fn KV",
        "experts in bfloat16, 512 inputs, int4 in groups of 32",
        "matmul in bfloat16, 2048 inputs, int8",
        "adapters of rank 16",
    }


def test_a_tpu_keeps_its_attention_where_another_kernel_refuses_the_model():
    text = PUBLISHED["Qwen3.5-35B-A3B"]["text_config"] | {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 4,
    }
    model, mesh = ModelConfig(text | {"linear_key_head_dim": 64}), abstract_mesh("v6e", 1)
    with pytest.warns(RuntimeWarning, match="because the Pallas delta rule takes heads of 128"):
        assert ModelSetup(model, EngineConfig(), mesh).backend.name == "pallas (attention) and xla"
    with pytest.raises(ConfigError, match="the Pallas delta rule takes heads of 128"):
        ModelSetup(model, EngineConfig(kernels="pallas"), mesh)


@pytest.mark.slow
def test_xla_with_a_gpus_tiles():
    case = checks.AttentionCase(AttentionSpec(2, 1, 8, 0.3, window=290), jnp.dtype("f4"), jnp.dtype("f4"), 16)
    assert case.difference(GPU_XLA, jax.devices()[0]) is None
