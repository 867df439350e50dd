"""dtype="float16", against the same model in float64 NumPy."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.helpers import greedy
from tests.models.published import PUBLISHED
from tests.tiny_models import dense_logprobs, write_tiny_llama
from tests.tpus import abstract_mesh
from tpullm import ConfigError, Engine
from tpullm.config import EngineConfig
from tpullm.executor.build import ModelSetup
from tpullm.executor.devices import mesh_of
from tpullm.tools.compile.topology import described_gpus
from tpullm.weights.config import ModelConfig

OPTIONS = {"dtype": "float16", "kernels": "xla", "max_num_seqs": 1, "max_num_batched_tokens": 2}
PROMPT = list(range(3, 12))
ONE_LAYER = ModelConfig(PUBLISHED["Llama-3-8B"] | {"num_hidden_layers": 1})


def scaled_llama(folder, **factors):
    path = write_tiny_llama(folder) / "model.safetensors"
    tensors = load_file(path)
    save_file({name: x * factors.get(name.split(".")[-2], 1) for name, x in tensors.items()}, path)
    return folder


@pytest.mark.parametrize(
    "options", [{"tensor_parallel_size": 2}, pytest.param({"kernels": "pallas"}, marks=pytest.mark.slow)]
)
def test_a_residual_stream_beyond_float16_is_served(tmp_path, options):
    folder = scaled_llama(tmp_path, embed_tokens=30_000, o_proj=30_000, down_proj=30_000)
    engine = Engine(folder, **OPTIONS | options)
    (output,) = engine.generate([PROMPT], greedy(1, prompt_logprobs=0))
    expected = dense_logprobs(folder, PROMPT)[np.arange(len(PROMPT) - 1), PROMPT[1:]]
    ours = [entry[token].logprob for entry, token in zip(output.prompt_logprobs[1:], PROMPT[1:], strict=True)]
    np.testing.assert_allclose(ours, expected, atol=0.02)


def test_what_float16_cannot_hold_is_an_error(tmp_path):
    with pytest.raises(ConfigError, match=r"layers.0.mlp has a weight of .* 65504; use dtype='float32'"):
        Engine(scaled_llama(tmp_path, down_proj=1e6), **OPTIONS)
    engine = Engine(scaled_llama(tmp_path, up_proj=1000, gate_proj=1000), **OPTIONS)
    (output,) = engine.generate([[3, 4]], greedy(1))
    assert "too large for float16" in output.outputs[0].error
    by_name = {"model.norm.weight": np.full(40, 1e6, np.float32)}
    for update in (by_name, jax.tree.map(lambda x: np.full(x.shape, 1e6, np.float32), engine.params)):
        with pytest.raises(ConfigError, match="float16"):
            engine.update_weights(update)


def test_an_export_holds_the_rounded_weights(tiny_llama, tmp_path):
    Engine(tiny_llama, **OPTIONS).export_safetensors(tmp_path / "out")
    exported = load_file(next((tmp_path / "out").glob("*.safetensors")))
    for name, tensor in load_file(tiny_llama / "model.safetensors").items():
        np.testing.assert_array_equal(exported[name], tensor.astype(np.float16), strict=True)


def test_the_native_kernels_and_tpus_refuse_it(tiny_llama, installed):
    for options in ({"kernels": "auto"}, {"attention_backend": "native", "kv_cache_dtype": "fp8"}):
        with pytest.raises(ConfigError, match="native CPU kernels have no dtype='float16'.*kernels='xla'"):
            Engine(tiny_llama, **OPTIONS | options)
    with pytest.raises(ConfigError, match="TPU has no arithmetic for dtype='float16'"):
        ModelSetup(ONE_LAYER, EngineConfig(dtype="float16"), abstract_mesh("v5e", 1))


@pytest.mark.slow
def test_tiny_gradients_do_not_round_to_zero(tiny_llama):
    def gradients(engine, master):
        def loss(params):
            return 1e-7 * engine.model.logprobs(params, [PROMPT], [[1] * len(PROMPT)]).sum()

        return jax.tree.leaves(jax.jit(jax.grad(loss))(master))

    narrow, wide = (Engine(tiny_llama, **OPTIONS | {"dtype": dtype}) for dtype in ("float16", "float32"))
    master = jax.tree.map(lambda x: x.astype(np.float32), narrow.params)
    for found, expected in zip(gradients(narrow, master), gradients(wide, master), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(("card", "dtype"), [("t4", "float16"), ("l4", "bfloat16")])
def test_it_is_the_default_on_a_card_without_bfloat16(card, dtype):
    assert ModelSetup(ONE_LAYER, EngineConfig(kernels="xla"), mesh_of(described_gpus(card))).dtype == dtype
