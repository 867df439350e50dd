"""The manual's update gives one device's model on any mesh, and compiles once."""

import json

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import tpullm
from tests.helpers import greedy, tokens
from tests.models import tiny
from tests.tiny_models import write_tiny_llama
from tpullm import Engine
from tpullm.executor.compat import COMPILATION_EVENT

IDS = np.random.default_rng(0).integers(389, size=(2, 12))
MASK = np.ones_like(IDS)
SMALL = {"skip_tokenizer_init": True, "num_blocks": 8}
# With so large an epsilon, Adam neither magnifies rounding nor undoes the clipping.
CLIPPED_ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1, eps=0.01))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """On four devices, its two KV heads are copied and its vocabulary is padded."""
    return write_tiny_llama(tmp_path_factory.mktemp("one-layer"), num_hidden_layers=1)


def trained(loss, optimizer, weights, state, params):
    """Return the weights and the state after three steps, which must share one program."""
    events = []

    def note(event, duration, **details):
        events.append(event)

    @jax.jit
    def update(weights, state, params):
        changes, state = optimizer.update(jax.grad(loss)(weights, params), state)
        return optax.apply_updates(weights, changes), state

    jax.monitoring.register_event_duration_secs_listener(note)
    for _ in range(3):
        weights, state = jax.block_until_ready(update(weights, state, params))
    jax.monitoring.unregister_event_duration_listener(note)
    assert events.count(COMPILATION_EVENT) == 1
    return weights, state


def with_all_weights_trained(folder, optimizer, **options):
    engine = Engine(folder, **SMALL, **options)

    def loss(params, _):
        return -engine.model.logprobs(params, IDS, MASK).mean()

    params = engine.params
    params, state = trained(loss, optimizer, params, engine.model.place(optimizer.init(params)), None)
    engine.update_weights(params)
    return engine, state


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "kernels"),
    [(CLIPPED_ADAM, "auto"), pytest.param(optax.sgd(0.1), "xla", marks=pytest.mark.thorough)],
    ids=["adam", "sgd"],
)
def test_four_devices_train_and_save_the_model_of_one(folder, tmp_path, optimizer, kernels):
    alone, _ = with_all_weights_trained(folder, optimizer, kernels=kernels)
    split, state = with_all_weights_trained(folder, optimizer, kernels=kernels, tensor_parallel_size=4)
    assert tokens(split, [5, 6], greedy()) == tokens(alone, [5, 6], greedy())
    alone.export_safetensors(tmp_path / "alone")
    split.save_checkpoint(tmp_path / "run", extra=state)
    Engine(tmp_path / "run", **SMALL).export_safetensors(tmp_path / "split")
    first, ours, theirs = (
        load_file(path / "model.safetensors") for path in (folder, tmp_path / "split", tmp_path / "alone")
    )
    for name, tensor in theirs.items():
        assert abs(tensor - first[name]).max() > 1e-3
        np.testing.assert_allclose(ours[name], tensor, atol=2e-5, err_msg=name)
    resumed = tpullm.load_extra(tmp_path / "run", like=split.model.place(optimizer.init(split.params)))
    for found, saved in zip(jax.tree.leaves(resumed), jax.tree.leaves(state), strict=True):
        assert found.sharding.is_equivalent_to(saved.sharding, saved.ndim)


def with_an_adapter_trained(engine, place):
    def loss(lora, params):
        return -engine.model.logprobs(params, IDS, MASK, lora=lora).sum()

    lora = engine.model.init_lora(2, targets=["q_proj", "k_proj", "v_proj", "o_proj", "lm_head"])
    return jax.device_get(trained(loss, CLIPPED_ADAM, lora, place(CLIPPED_ADAM.init(lora)), engine.params)[0])


@pytest.fixture(scope="module")
def adapter(folder):
    """On the default device, the optimizer's state needs no placing."""
    return with_an_adapter_trained(Engine(folder, **SMALL), lambda state: state)


def test_adam_trains_an_adapter_with_one_program(adapter):
    assert all(abs(pair["B"]).max() > 1e-3 for pair in adapter.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "devices", [slice(4), pytest.param(slice(3, 4), marks=pytest.mark.thorough)], ids=str
)
def test_other_devices_train_the_same_adapter(folder, adapter, devices):
    chosen = jax.devices()[devices]
    engine = Engine(folder, tensor_parallel_size=len(chosen), devices=chosen, **SMALL)
    ours = with_an_adapter_trained(engine, engine.model.place)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), ours, adapter)


@pytest.mark.parametrize(
    ("family", "quantization"),
    [
        ("llama", "int4"),
        pytest.param("olmo2", None, marks=pytest.mark.slow),
        pytest.param("qwen3_5_text", None, marks=pytest.mark.slow),
        pytest.param("gemma4_text", None, marks=pytest.mark.thorough),
    ],
)
def test_params_are_those_of_one_device_and_go_back_in(tmp_path, family, quantization):
    """Four devices split int4's groups, and copy KV heads with their biases, scales and norms."""
    sizes = {"vocab_size": 132, "vocab_size_per_layer_input": 132, "num_attention_heads": 8, "head_dim": 8}
    sizes |= {"intermediate_size": 64, "linear_num_key_heads": 4, "linear_num_value_heads": 4}
    (tmp_path / "config.json").write_text(json.dumps(tiny.FAMILIES[family] | sizes | {"model_type": family}))
    options = {"load_format": "dummy", "quantization": quantization, "kernels": "xla", **SMALL}
    alone = Engine(tmp_path, seed=1, **options)
    split, other = (Engine(tmp_path, seed=seed, tensor_parallel_size=4, **options) for seed in (1, 2))
    jax.tree.map(np.testing.assert_array_equal, split.params, alone.params)
    other.update_weights(alone.params)
    held = (jax.tree.leaves(engine.core.model.executor.model) for engine in (other, split))
    for ours, loaded in zip(*held, strict=True):
        assert ours.sharding == loaded.sharding
        np.testing.assert_array_equal(ours, loaded)
