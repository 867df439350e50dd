"""The weight map serves a family that arranges its tensors in its own way, with no code for saving."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.models import folders
from tests.tiny_models import write_tiny_llama
from tpullm import CheckpointError, ConfigError, Engine
from tpullm.models import registry
from tpullm.models.llama import Llama
from tpullm.weights.tracking import Recipe
from tpullm.weights.updates import NamedUpdate, updated
from tpullm.weights.weight_map import ExpertStack, ParamPart, WeightMap

A, B = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
OPTIONS = {"skip_tokenizer_init": True, "num_blocks": 8}
MOVES = {
    "joined": lambda a, b: np.concatenate([a.T, b[::-1].T], axis=1),
    "stacked": lambda a, b: np.moveaxis(np.stack([a, b]), 0, -1).reshape(3, -1),
    "split": lambda a, b: np.hstack([*np.split(a, 2, axis=1)[::-1], b.repeat(2, axis=1)]),
}


def tensors_in(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture
def open_with(tiny_llama, tmp_path, monkeypatch):
    """Open a Llama with one more parameter, which `arrange` makes of two more tensors."""

    def open_engine(arrange):
        class Family(Llama):
            def __init__(self, config, loader):
                super().__init__(config, loader)
                builds.append(loader)
                array = arrange(loader.read("more.a", 3, 4), loader.read("more.b", 3, 4))
                self.more = loader.place([array], (None, None))

        builds, (config, tensors) = [], folders.read(tiny_llama)
        monkeypatch.setitem(registry.FAMILIES, "llama", Family)
        folder = folders.write(tmp_path / "model", config, tensors | {"more.a": A, "more.b": B})
        engine = Engine(folder, **OPTIONS)
        builds.clear()
        return engine, builds

    return open_engine


@pytest.mark.parametrize("arrange", MOVES.values(), ids=MOVES)
def test_moves_are_repeated_and_undone_without_building_the_model_again(open_with, arrange, tmp_path):
    engine, builds = open_with(arrange)
    engine.update_weights({"more.b": -B})
    np.testing.assert_array_equal(engine.params["more"], arrange(A, -B))
    engine.export_safetensors(tmp_path / "export")
    wanted = tensors_in(tmp_path / "model") | {"more.b": -B}
    np.testing.assert_equal(tensors_in(tmp_path / "export"), wanted)
    assert not builds


def test_arithmetic_is_repeated_and_cannot_be_undone(open_with, tmp_path):
    engine, _ = open_with(lambda a, b: 2 * a + b)
    engine.update_weights({"more.a": B, "more.b": A})
    np.testing.assert_array_equal(engine.params["more"], 2 * B + A)
    with pytest.raises(ConfigError, match="computes with 'more.a'"):
        engine.export_safetensors(tmp_path / "export")


@pytest.mark.parametrize(
    "arrange", [lambda a, b: np.ascontiguousarray(a.T) + np.asarray(b).T, lambda a, b: np.asarray(a).T + b.T]
)
def test_a_step_that_was_not_recorded_takes_every_tensor_at_once(open_with, arrange, tmp_path):
    engine, _ = open_with(arrange)
    with pytest.raises(ConfigError, match="is missing"):
        engine.update_weights({"more.a": B})
    engine.update_weights(tensors_in(tmp_path / "model") | {"more.a": B})
    np.testing.assert_array_equal(engine.params["more"], 2 * B.T)
    with pytest.raises(ConfigError, match="cannot be saved"):
        engine.export_safetensors(tmp_path / "export")


@pytest.mark.parametrize(
    "arrange", [lambda a, b: a + b - b.max(), lambda a, b: a * float(b[0, 1]), lambda a, b: a + np.asarray(b)]
)
def test_a_number_that_came_from_an_old_tensor_is_never_used_again(open_with, arrange, tmp_path):
    engine, _ = open_with(arrange)
    engine.update_weights(tensors_in(tmp_path / "model") | {"more.b": 2 * B})
    np.testing.assert_array_equal(engine.params["more"], arrange(A, 2 * B))
    with pytest.raises(ConfigError, match="is missing"):
        engine.update_weights({"more.a": -A})


@pytest.mark.parametrize(
    ("arrange", "message"),
    [(lambda a, b: np.vstack([a, b[:1]]), "only part of 'more.b'"), (MOVES["split"], "in several places")],
)
def test_what_a_checkpoint_has_no_room_for_is_refused(open_with, arrange, message, tmp_path):
    engine, _ = open_with(arrange)
    more = engine.params["more"]
    engine.update_weights(engine.params | {"more": np.arange(more.size, dtype="f4").reshape(more.shape)})
    with pytest.raises(ConfigError, match=message):
        engine.export_safetensors(tmp_path / "export")


def test_experts_come_one_by_one_or_transposed_for_a_checkpoint_that_has_them_fused(tmp_path):
    write_tiny_llama(tmp_path, model_type="mixtral", num_local_experts=2, num_hidden_layers=1)
    Engine(tmp_path, load_format="dummy").export_safetensors(tmp_path / "apart")
    config, apart = folders.read(tmp_path / "apart")
    experts, rng = "model.layers.0.block_sparse_moe.experts", np.random.default_rng(0)
    gate_up, down = rng.normal(size=(2, 112, 40)).astype("f4"), rng.normal(size=(2, 40, 56)).astype("f4")
    others = {name: tensor for name, tensor in apart.items() if experts not in name}

    def load(name):
        fused = {f"{experts}.gate_up_proj": gate_up, f"{experts}.down_proj": down}
        return Engine(folders.write(tmp_path / name, config, others | fused), **OPTIONS)

    engine = load("old")
    gate_up[1, 56:], down = apart[f"{experts}.1.w3.weight"], 2 * down
    engine.update_weights({f"{experts}.1.w3.weight": gate_up[1, 56:], f"{experts}.down_proj": down.mT})
    jax.tree.map(np.testing.assert_array_equal, engine.params, load("new").params)


def test_fused_experts_must_have_the_type_of_a_quantized_checkpoint():
    stack, int8 = ExpertStack("experts.down_proj", ("down_proj",), (1, 3, 4), False), np.dtype(np.int8)

    def build(tensors):
        return [tensors.read("experts.0.down_proj.weight", (3, 4), int8)]

    weight_map = WeightMap((), {"weight": [ParamPart((), Recipe())]}, experts={"experts.": [stack]})
    with pytest.raises(CheckpointError, match="must hold int8"):
        updated([A], weight_map, NamedUpdate({stack.name: B[None] / 2}, ()), build)
    (new,) = updated([A], weight_map, NamedUpdate({stack.name: B[None].astype(int8)}, ()), build)
    np.testing.assert_array_equal(new, B.astype(int8), strict=True)


def test_a_kv_scale_is_updated_and_must_stay_positive(tiny_llama, tmp_path):
    name, (config, tensors) = "model.layers.0.self_attn.k_scale", folders.read(tiny_llama)
    folder = folders.write(tmp_path / "model", config, tensors | {name: np.ones(1, "f4")})
    engine = Engine(folder, kv_cache_dtype="fp8", **OPTIONS)
    with pytest.raises(ConfigError, match="must be positive"):
        engine.update_weights({name: np.float32(0)})
    engine.update_weights({name: np.float32(0.25)})
    engine.export_safetensors(tmp_path / "export")
    assert tensors_in(tmp_path / "export")[name] == 0.25
