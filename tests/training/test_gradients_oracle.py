"""Logprobs and gradients of every text family against transformers."""

import jax
import numpy as np
import pytest

from tests.models import tiny
from tpullm import Engine

pytestmark = pytest.mark.oracle
thorough = pytest.mark.thorough

DEFAULT_LORA_GROUPS = ("gpt_oss", "llama4_text")
RNG = np.random.default_rng(0)
IDS = RNG.integers(131, size=(3, 24))
TEXTS = [(0, slice(0, 24)), (1, slice(2, 4)), (1, slice(4, 5)), (1, slice(5, 24))]
TEXTS += [(2, slice(0, 13)), (2, slice(15, 22))]
MASK = np.zeros(IDS.shape, int)
for segment, text in enumerate(TEXTS, 1):
    MASK[text] = segment
WEIGHTS = RNG.standard_normal((3, 23), np.float32)
TEMPERATURE = 0.8
OPTIONS = {"skip_tokenizer_init": True, "num_blocks": 8}


def trainable_model(folder):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    for name, tensor in model.named_buffers():
        # Gemma 4's layers have a gain that transformers stores and never trains.
        tensor.requires_grad_(name.endswith("layer_scalar"))
    return model


def save_gradients(model, folder):
    """Save them as though they were a model. What has none, such as a router's correction bias, is zeros."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data * 0 if tensor.grad is None else tensor.grad
    model.save_pretrained(folder)


def assert_gradients_agree(gradients, folder, devices, share=2e-4):
    # Loading only moves numbers about, so it puts transformers' gradients in our layout for one device.
    wanted = dict(jax.tree.leaves_with_path(jax.device_get(Engine(folder, **OPTIONS).params)))
    last_gain = f"['layers']['{len(gradients['layers']) - 1}']['gain']"
    for path, padded in jax.tree.leaves_with_path(gradients):
        theirs = wanted.pop(path)
        ours, padding = np.split(np.asarray(padded), [len(theirs)])  # a table's rows are split evenly
        assert len(padding) < devices and not padding.any()
        if jax.tree_util.keystr(path) == last_gain:  # the final norm undoes it
            assert abs(ours) < 1e-4 and abs(theirs) < 1e-4
            continue
        np.testing.assert_allclose(ours, theirs, atol=share * abs(theirs).max(), err_msg=str(path))
    assert not any(array.any() for array in wanted.values())


def expected(folder, gradients):
    """Return the logprobs, each text computed alone, and save the gradients."""
    import torch

    model = trainable_model(folder)
    logprobs = torch.zeros(WEIGHTS.shape)
    for row, span in TEXTS:
        ids = torch.tensor(IDS[row, span])
        scores = (model(ids[None]).logits[0, :-1] / TEMPERATURE).log_softmax(-1)
        logprobs[row, span.start : span.stop - 1] = scores.gather(1, ids[1:, None])[:, 0]
    (logprobs * torch.tensor(WEIGHTS)).sum().backward()
    save_gradients(model, gradients)
    return logprobs.detach().numpy()


def sizes_for_four_devices(family):
    """Two devices share each KV head, in the families that let queries share them."""
    keys = tiny.FAMILIES[family]
    sizes = {"hidden_size": 48, "num_attention_heads": 8, "num_experts": 8, "num_local_experts": 8}
    sizes |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "n_head": 4}
    sizes |= {"n_routed_experts": 8} if family == "nemotron_h" else {}
    if "head_dim" not in keys:
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4}
    return {key: size for key, size in sizes.items() if key in keys}


@pytest.mark.parametrize(
    ("family", "devices", "keys"),
    [
        *(pytest.param(*family.values, 1, {}, marks=family.marks) for family in tiny.families()),
        *(
            pytest.param(
                family,
                4,
                sizes_for_four_devices(family),
                marks=[thorough] * (family not in DEFAULT_LORA_GROUPS),
            )
            for family in tiny.FAMILIES
        ),
        pytest.param("olmo2", 4, {"num_attention_heads": 8, "num_key_value_heads": 2}, marks=thorough),
        pytest.param("gemma4_text", 2, tiny.GEMMA4_MOE, marks=thorough),
    ],
)
def test_family(tmp_path, family, devices, keys):
    folder = tiny.save(tmp_path / "model", family, keys)
    logprobs = expected(folder, tmp_path / "gradients")
    engine = Engine(folder, tensor_parallel_size=devices, **OPTIONS)

    def loss(params):
        scores = engine.model.logprobs(params, IDS, MASK, TEMPERATURE)
        return (scores * WEIGHTS).sum(), scores

    gradients, scores = jax.jit(jax.grad(loss, has_aux=True))(engine.params)
    np.testing.assert_allclose(scores, logprobs, atol=2e-4)
    assert_gradients_agree(gradients, tmp_path / "gradients", devices)
