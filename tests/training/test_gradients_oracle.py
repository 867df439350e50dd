"""Logprobs and gradients of every text family against transformers."""

import jax
import numpy as np
import pytest

from tests.models import tiny
from tpullm import Engine

pytestmark = pytest.mark.oracle

RNG = np.random.default_rng(0)
IDS = RNG.integers(131, size=(3, 24))
SPANS = [slice(0, 24), slice(9, 24), slice(0, 13)]
MASK = np.array([[span.start <= i < span.stop for i in range(24)] for span in SPANS])
WEIGHTS = RNG.standard_normal((3, 23), np.float32)
TEMPERATURE = 0.8


def expected(folder, gradients):
    """The logprobs, each row computed alone. The gradients are saved as though they were a model."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    # Gemma 4's layers have a gain that transformers stores and never trains.
    gains = [x.requires_grad_() for name, x in model.named_buffers() if name.endswith("layer_scalar")]
    logprobs = torch.zeros(WEIGHTS.shape)
    for row, span in enumerate(SPANS):
        ids = torch.tensor(IDS[row, span])
        scores = (model(ids[None]).logits[0, :-1] / TEMPERATURE).log_softmax(-1)
        logprobs[row, span.start : span.stop - 1] = scores.gather(1, ids[1:, None])[:, 0]
    (logprobs * torch.tensor(WEIGHTS)).sum().backward()
    for tensor in model.buffers():  # such as a router's correction bias, which has no gradient
        tensor.data.zero_()
    for tensor in (*model.parameters(), *gains):
        tensor.data = tensor.grad
    model.save_pretrained(gradients)
    return logprobs.detach().numpy()


@pytest.mark.parametrize(
    ("family", "devices"),
    [
        *(pytest.param(*family.values, 1, marks=family.marks) for family in tiny.families()),
        ("gpt_oss", 2),
        ("llama4_text", 2),
        pytest.param("qwen3_5_text", 2, marks=pytest.mark.thorough),
        pytest.param("gemma4_text", 2, marks=pytest.mark.thorough),
    ],
)
def test_family(tmp_path, family, devices):
    folder = tiny.save(tmp_path / "model", family)
    logprobs = expected(folder, tmp_path / "gradients")
    options = {"skip_tokenizer_init": True, "tensor_parallel_size": devices, "num_blocks": 8}
    engine = Engine(folder, **options)

    def loss(params):
        scores = engine.model.logprobs(params, IDS, MASK, TEMPERATURE)
        return (scores * WEIGHTS).sum(), scores

    gradients, scores = jax.jit(jax.grad(loss, has_aux=True))(engine.params)
    np.testing.assert_allclose(scores, logprobs, atol=2e-4)
    # Loading only moves numbers about, so it puts transformers' gradients in the layout of ours.
    wanted = jax.tree.leaves(jax.device_get(Engine(tmp_path / "gradients", **options).params))
    for (path, ours), theirs in zip(jax.tree.leaves_with_path(gradients), wanted, strict=True):
        if jax.tree_util.keystr(path) == "['layers']['4']['gain']":  # the final norm undoes it
            assert abs(ours) < 1e-4 and abs(theirs) < 1e-4
            continue
        np.testing.assert_allclose(ours, theirs, atol=2e-4 * abs(theirs).max(), err_msg=str(path))
