"""An engine keeps to its own devices, whatever mesh its caller has set."""

import jax
import numpy as np
import pytest

from tests.helpers import greedy, tokens
from tests.tiny_models import dense_logprobs
from tpullm import ConfigError, Engine
from tpullm.kernels.xla.attention import XlaAttention

SMALL = {"max_num_seqs": 1, "max_num_batched_tokens": 8, "num_blocks": 4, "max_model_len": 64}


@pytest.mark.parametrize(("kernels", "numbers"), [("auto", [3]), ("auto", [5, 2]), ("xla", [3])], ids=str)
@pytest.mark.slow
def test_chosen_devices_inside_the_callers_mesh(tiny_llama, tmp_path, kernels, numbers):
    devices, ids = [jax.devices()[number] for number in numbers], np.array([[5, 6, 7]])
    expected = dense_logprobs(tiny_llama, ids[0])
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        engine = Engine(
            tiny_llama, kernels=kernels, devices=devices, tensor_parallel_size=len(devices), **SMALL
        )
        first = tokens(engine, ids[0], greedy(3))
        assert first[0] == expected[-1, : engine.tokenizer.vocab_size].argmax()
        assert all(leaf.devices() == set(devices) for leaf in jax.tree.leaves(engine.params))
        engine.update_weights(jax.device_get(engine.params))
        engine.export_safetensors(tmp_path / "exported")
    logprobs = engine.model.logprobs(engine.params, ids, ids > 0)
    np.testing.assert_allclose(logprobs[0], expected[[0, 1], [6, 7]], atol=1e-4)
    assert tokens(engine, ids[0], greedy(3)) == first


@pytest.mark.parametrize(
    ("pick", "message"),
    [
        (lambda devices: devices[0], "a list of jax.Device"),
        (lambda devices: [], "different jax.Device"),
        (lambda devices: [0], "different jax.Device"),
        (lambda devices: devices[:1] * 2, "different jax.Device"),
        (lambda devices: devices[:2], "devices has 2 and tensor_parallel_size is 1"),
    ],
)
def test_other_devices_are_refused(tiny_llama, pick, message):
    with pytest.raises(ConfigError, match=message):
        Engine(tiny_llama, devices=pick(jax.devices()))


def test_logprobs_refuse_an_attention_that_they_cannot_follow(tiny_llama):
    class Mine(XlaAttention):
        pass

    engine, ids = Engine(tiny_llama, attention_backend=Mine(), **SMALL), np.array([[5, 6]])
    with pytest.raises(ConfigError, match="attention_backend=Mine"):
        engine.model.logprobs(engine.params, ids, ids > 0)
