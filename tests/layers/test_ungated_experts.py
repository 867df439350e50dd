"""Experts without gates, against NumPy and through what an engine does with its weights."""

import numpy as np
import pytest

from tests.layers.devices import loader_of, run
from tests.models import folders, formats
from tests.models.test_loading import config_of, tensors_for
from tests.training.adapters import held, on_every_target, prompt_logprobs
from tpullm import Engine
from tpullm.layers.mlp import MLP, UNGATED
from tpullm.layers.moe import Experts, MixtureOfExperts, Router
from tpullm.models import registry
from tpullm.models.llama import Llama

COUNT, HIDDEN, SIZE, TOP_K = 4, 32, 64, 2
RNG = np.random.default_rng(0)
SHAPES = {"up_proj": (SIZE, HIDDEN), "down_proj": (HIDDEN, SIZE)}
TENSORS = {"gate.weight": RNG.standard_normal((COUNT, HIDDEN), np.float32) / 4} | {
    f"{module}.{name}.weight": RNG.standard_normal(shape, np.float32) / 6
    for module in ["shared", *(f"experts.{i}" for i in range(COUNT))]
    for name, shape in SHAPES.items()
}
X = RNG.standard_normal((9, HIDDEN), np.float32)


def mixture(at):
    router = Router(at / "gate", HIDDEN, COUNT, TOP_K, "softmax")
    experts = Experts.load(at / "experts", COUNT, HIDDEN, SIZE, "relu", names=UNGATED)
    return MixtureOfExperts(
        router, experts, MLP.load(at / "shared", UNGATED, HIDDEN, SIZE, "relu", bias=False)
    )


def expected(tensors):
    def mlp(module, row):
        up, down = (tensors[f"{module}.{name}.weight"] for name in SHAPES)
        return down @ np.maximum(up @ row, 0)

    def token(row):
        odds = np.exp(tensors["gate.weight"] @ row)
        routed = sum(mlp(f"experts.{i}", row) * odds[i] for i in np.argsort(-odds)[:TOP_K])
        return routed / odds.sum() + mlp("shared", row)

    return np.stack([token(row) for row in X])


def fused(tensors, prefix=""):
    tensors = dict(tensors)
    for name in SHAPES:
        matrices = [tensors.pop(f"{prefix}experts.{i}.{name}.weight") for i in range(COUNT)]
        tensors[f"{prefix}experts.{name}"] = np.stack(matrices)
    return tensors


@pytest.mark.parametrize("form", ["separate", "fused", "fp8-block"])
def test_each_stored_form(tmp_path, form, kernels):
    stored, meant, scheme = fused(TENSORS) if form == "fused" else TENSORS, TENSORS, None
    if form in formats.FORMATS:
        scheme, encode = formats.FORMATS[form]
        stored, meant = formats.encoded(TENSORS, encode)
    loader = loader_of(tmp_path, stored, 2, scheme, kernels=kernels)
    np.testing.assert_allclose(run(mixture(loader), loader, X), expected(meant), atol=1e-4)


class Ungated(Llama):
    def load_mlp(self, config, layer, index):
        return mixture(layer / "mlp")


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("is_fused", [False, True])
def test_an_adapter_equals_its_exports_and_an_update(tmp_path, monkeypatch, is_fused):
    monkeypatch.setitem(registry.FAMILIES, "ungated", Ungated)
    config = config_of("llama", model_type="ungated", hidden_size=HIDDEN, num_hidden_layers=1)
    at, ids = "model.layers.0.mlp.", list(range(3, 15))
    tensors = tensors_for(config) | {at + name: tensor for name, tensor in TENSORS.items()}
    folder = folders.write(tmp_path / "base", config, fused(tensors, at) if is_fused else tensors)
    options = {"skip_tokenizer_init": True, "max_loras": 1, "max_lora_rank": 4, "num_blocks": 8}
    engine = Engine(folder, tensor_parallel_size=2, **options)
    engine.add_lora("mine", lora := on_every_target(engine))
    assert {"layers.0.mlp.experts.up_proj", "layers.0.mlp.shared.up_proj"} <= lora.keys()
    adapted = prompt_logprobs(engine, ids, "mine")

    engine.export_lora("mine", tmp_path / "adapter")
    engine.add_lora("back", tmp_path / "adapter")
    assert held(engine, "back").key == held(engine, "mine").key

    engine.export_safetensors(tmp_path / "merged", lora="mine")
    _, merged = folders.read(tmp_path / "merged")
    engine.update_weights(merged if is_fused else fused(merged, at))
    np.testing.assert_allclose(prompt_logprobs(engine, ids), adapted, atol=2e-4)
