"""The trainer, on a tree of examples, against transformers and PEFT on each example alone."""

import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

from tests.models import tiny
from tests.training.adapters import on_every_target_of_peft
from tests.training.test_gradients_oracle import (
    OPTIONS,
    assert_gradients_agree,
    save_gradients,
    sizes_for_four_devices,
    trainable_model,
)
from tests.training.trees import assert_close, forest, gradient_of
from tpullm import Engine
from tpullm.training import Trainer

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore::UserWarning:peft")]
thorough = pytest.mark.thorough

EXAMPLES = forest(131)
SGD = optax.sgd(1.0)
ROUNDING = 1e-3
"""These weights have both signs, so sums cancel. transformers' own float32 is off by some 1e-4 on them."""


def saved(folder, family, keys):
    """Gemma 4 does not scale its scores, so random gains give a softmax that magnifies rounding to 1e-3."""
    folder = tiny.save(folder, family, keys)
    if family == "gemma4_text":
        tensors = load_file(folder / "model.safetensors")
        milder = {name: gain / 4 for name, gain in tensors.items() if name.endswith("q_norm.weight")}
        save_file(tensors | milder, folder / "model.safetensors", {"format": "pt"})
    return folder


def backward(model, examples, inputs_of=lambda example: {}):
    """Return the logprobs of the weighted tokens. The gradients are left in the model."""
    import torch

    all_logprobs = []
    for example in examples:
        ids, weights = torch.tensor(example.token_ids).long(), torch.tensor(example.weights[1:])
        logits = model(input_ids=ids[None], use_cache=False, **inputs_of(example)).logits[0, :-1]
        logprobs = logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        (-(logprobs * weights).sum()).backward()
        all_logprobs.append(np.pad(np.where(weights != 0, logprobs.detach(), 0), (1, 0)))
    return all_logprobs


def cases(*in_ci):
    """Return every family on one device and on four, as its name, the devices and keys of its config."""
    every = [(family, 1, {}) for family in tiny.FAMILIES]
    every += [(family, 4, sizes_for_four_devices(family)) for family in tiny.FAMILIES]
    every.append(("gemma4_text", 2, tiny.GEMMA4_MOE))
    return [
        pytest.param(*case, marks=[thorough] * (case[:2] not in in_ci), id=f"{case[0]}-{case[1]}")
        for case in every
    ]


@pytest.mark.parametrize(("family", "devices", "keys"), cases(("qwen3_5_text", 1)))
def test_all_weights(tmp_path, family, devices, keys):
    model = trainable_model(folder := saved(tmp_path / "model", family, keys))
    logprobs = backward(model, EXAMPLES)
    save_gradients(model, tmp_path / "gradients")
    trainer = Trainer(Engine(folder, tensor_parallel_size=devices, **OPTIONS), SGD)
    result, gradient = gradient_of(trainer, EXAMPLES)
    np.testing.assert_allclose(np.concatenate(result.logprobs), np.concatenate(logprobs), atol=3e-4)
    assert_gradients_agree(gradient, tmp_path / "gradients", devices, ROUNDING)


@pytest.mark.parametrize(("family", "devices", "keys"), cases(("gpt_oss", 1)))
def test_an_adapter_on_every_target(tmp_path, family, devices, keys):
    from peft import PeftModel, get_peft_model_state_dict

    folder = saved(tmp_path / "model", family, keys)
    engine = Engine(folder, tensor_parallel_size=devices, max_loras=1, max_lora_rank=4, **OPTIONS)
    engine.add_lora("mine", on_every_target_of_peft(engine))
    engine.export_lora("mine", tmp_path / "adapter")
    model = PeftModel.from_pretrained(trainable_model(folder), tmp_path / "adapter", is_trainable=True)
    logprobs = backward(model, EXAMPLES)
    for tensor in model.parameters():
        tensor.data = tensor.grad if tensor.requires_grad else tensor.data
    wanted = get_peft_model_state_dict(model, save_embedding_layers=False)

    result, gradient = gradient_of(Trainer(engine, SGD, lora="mine"), EXAMPLES)
    np.testing.assert_allclose(np.concatenate(result.logprobs), np.concatenate(logprobs), atol=3e-4)
    # An export only moves numbers about, so it puts our gradients in PEFT's layout.
    engine.add_lora("gradient", gradient)
    engine.export_lora("gradient", tmp_path / "gradient")
    ours = load_file(tmp_path / "gradient" / "adapter_model.safetensors")
    assert_close(ours, {name: tensor.numpy() for name, tensor in wanted.items()}, ROUNDING)
