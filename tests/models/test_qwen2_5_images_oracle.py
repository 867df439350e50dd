"""Qwen2.5-VL against transformers."""

import json
import shutil

import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

from tests import tiny_vision
from tests.helpers import greedy
from tests.models import folders, formats
from tests.models.test_images_oracle import TIGHT, assert_agrees, prompt_of
from tests.tiny_vision import IDS, noise
from tests.training.test_gradients_oracle import assert_gradients_agree, save_gradients
from tests.training.test_lora_targets_oracle import adapt, base
from tests.training.test_trainer_oracle import ROUNDING, backward
from tests.training.trees import assert_close, gradient_of
from tpullm import Engine, SamplingParams
from tpullm.text.images import load_image_processor
from tpullm.training import Example, Trainer
from tpullm.weights.config import ModelConfig

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore::UserWarning:peft")]
thorough = pytest.mark.thorough

SIZE = {"shortest_edge": 2 * 36, "longest_edge": 40 * 36}
# A window is 3 x 3 tokens. These are 8 x 4, 2 x 5, 2 x 2 and 6 x 6.
ALBUMS = [[noise(50, 22), noise(13, 31, 1)], [noise(5, 4, 2), noise(70, 70, 3)]]
PROMPTS = [prompt_of("the<|image_pad|> and <|image_pad|>it", images) for images in ALBUMS]
OPTIONS = TIGHT | {"mm_processor_kwargs": {"size": SIZE}, "num_blocks": 64}
SAMPLING = greedy(10, logprobs=5, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_vision.save(folder := tmp_path_factory.mktemp("qwen2_5_vl"), "qwen2_5_vl")
    return folder


def inputs_for(ids, images):
    import torch
    from transformers import Qwen2VLImageProcessorPil

    inputs = Qwen2VLImageProcessorPil(patch_size=3, size=SIZE)(images, return_tensors="pt")
    return {**inputs, "mm_token_type_ids": (torch.tensor([list(ids)]) == IDS["<|image_pad|>"]).int()}


def assert_generates_as(model, engine, **options):
    outputs = engine.generate(PROMPTS, SAMPLING, **options)
    for output, images in zip(outputs, ALBUMS, strict=True):
        assert_agrees(output, model, 1e-3, **inputs_for(output.prompt_token_ids, images))


def rewritten(folder, copy, config, tensors):
    return folders.write(shutil.copytree(folder, copy), config, tensors)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tensor_parallel_size": 4},
        pytest.param({"tensor_parallel_size": 2, "kernels": "xla"}, marks=thorough),
    ],
    ids=str,
)
def test_chunks_preemption_and_prefix_hits(folder, options):
    engine, model = Engine(folder, **OPTIONS | options | {"num_blocks": 25}), base(folder)
    assert_generates_as(model, engine)
    assert engine.stats().num_preemptions
    (again,) = engine.generate(PROMPTS[1], SAMPLING)
    assert again.num_cached_tokens > 20
    assert_agrees(again, model, 1e-3, **inputs_for(again.prompt_token_ids, ALBUMS[1]))


@thorough
def test_several_scheduler_steps(folder):
    assert_generates_as(base(folder), Engine(folder, num_scheduler_steps=4, **OPTIONS))


@thorough
def test_a_draft_model(folder):
    drafts = {"model": str(folder), "num_speculative_tokens": 2}
    engine = Engine(folder, speculative_config=drafts, **OPTIONS)
    assert_generates_as(base(folder), engine)
    assert engine.stats().num_draft_tokens


YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("scaling", "keys"),
    [
        ({"type": "mrope"}, {"tie_word_embeddings": True}),
        pytest.param({"type": "default", "rope_type": "default"}, {}, marks=thorough),
        pytest.param(YARN, {}, marks=thorough),
        pytest.param(
            {"type": "mrope"},
            {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
            marks=thorough,
        ),
    ],
)
def test_the_published_config_is_flat_and_leaves_defaults_out(folder, tmp_path, scaling, keys):
    nested, tensors = tiny_vision.CONFIGS["qwen2_5_vl"], folders.read(folder)[1]
    config = {"model_type": "qwen2_5_vl", **nested, **nested["text_config"], **keys}
    config["rope_scaling"] = scaling | {"mrope_section": [2, 1, 3]}
    del config["text_config"], config["rope_parameters"]
    if config.get("tie_word_embeddings"):
        del tensors["lm_head.weight"]
    assert {"visual.merger.ln_q.weight", "model.norm.weight"} < tensors.keys()
    flat = rewritten(folder, tmp_path / "flat", config, tensors)
    assert_generates_as(base(flat), Engine(flat, **OPTIONS))


@thorough
def test_the_names_of_a_state_dict_load_update_and_export(folder, tmp_path):
    model, config = base(folder), folders.read(folder)[0]
    tensors = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    assert {"model.visual.merger.ln_q.weight", "model.language_model.norm.weight"} < tensors.keys()
    engine = Engine(
        rewritten(folder, tmp_path / "renamed", config, tensors), tensor_parallel_size=4, **OPTIONS
    )
    assert_generates_as(model, engine)
    for tensor in model.parameters():
        tensor.data = 0.9 * tensor.data + 0.01
    engine.update_weights(dict(model.state_dict()))
    assert_generates_as(model, engine)
    engine.export_safetensors(tmp_path / "export")
    assert_generates_as(base(tmp_path / "export"), engine)


@thorough
def test_the_text_model_that_transformers_saves_alone(folder, tmp_path):
    import torch

    model, ids = base(folder), [5, 9, 200, 31, 7, 7, 120]
    text = model.model.language_model
    text.config.tie_word_embeddings = True
    text.save_pretrained(tmp_path)
    assert folders.read(tmp_path)[0]["model_type"] == "qwen2_5_vl_text"
    with torch.no_grad():
        expected = text(torch.tensor([ids])).last_hidden_state @ text.embed_tokens.weight.T
    engine = Engine(tmp_path, skip_tokenizer_init=True, num_blocks=4)
    np.testing.assert_allclose(engine.model.apply(engine.params, np.array([ids]))[0], expected, atol=5e-4)


@thorough
def test_awq_leaves_the_tower_as_it_is(tmp_path, monkeypatch):
    config = json.loads(json.dumps(tiny_vision.CONFIGS["qwen2_5_vl"]))
    config["text_config"] |= {"hidden_size": 64, "intermediate_size": 64}
    config["text_config"]["rope_parameters"]["mrope_section"] = [2, 3, 3]
    config["vision_config"]["out_hidden_size"] = 64
    monkeypatch.setitem(tiny_vision.CONFIGS, "qwen2_5_vl", config)
    tiny_vision.save(plain := tmp_path / "plain", "qwen2_5_vl")
    config, tensors = folders.read(plain)
    scheme, encode = formats.FORMATS["awq"]
    tower = {name: tensors.pop(name) for name in list(tensors) if name.startswith("visual.")}
    stored, meant = formats.encoded(tensors, encode)
    scheme = {"quantization_config": scheme | {"modules_to_not_convert": ["visual"]}}
    awq = rewritten(plain, tmp_path / "awq", config | scheme, stored | tower)
    model = base(folders.write(plain, config, meant | tower))
    assert_generates_as(model, Engine(awq, tensor_parallel_size=2, **OPTIONS))


@thorough
def test_captures_in_and_after_a_picture(folder):
    import torch

    (output,) = Engine(folder, **OPTIONS).generate(PROMPTS[0], greedy(1, capture=["layers.0.resid_post"]))
    ids = output.prompt_token_ids
    with torch.no_grad():
        theirs = base(folder)(torch.tensor([ids]), **inputs_for(ids, ALBUMS[0]), output_hidden_states=True)
    np.testing.assert_allclose(output.captured["layers.0.resid_post"], theirs.hidden_states[1][0], atol=1e-3)


def rollouts(engine, **options):
    """Return examples with pictures, and the function that gives transformers' inputs for each."""
    sampling = SamplingParams(n=2, max_tokens=5, logprobs=0, ignore_eos=True, seed=0)
    outputs = engine.generate(PROMPTS, sampling, **options)
    examples = [Example.from_output(output, 1, index) for output in outputs for index in range(2)]
    albums = {id(example): ALBUMS[index // 2] for index, example in enumerate(examples)}
    return examples, lambda example: inputs_for(example.token_ids, albums[id(example)])


@thorough
def test_the_gradients_of_all_weights(folder, tmp_path):
    engine, model = Engine(folder, **OPTIONS), base(folder)
    examples, inputs_of = rollouts(engine)
    model.model.visual.requires_grad_(False)
    logprobs = backward(model, examples, inputs_of)
    save_gradients(model, tmp_path)
    result, gradient = gradient_of(Trainer(engine, optax.sgd(1.0)), examples)
    np.testing.assert_allclose(np.concatenate(result.logprobs), np.concatenate(logprobs), atol=3e-4)
    assert_gradients_agree(gradient, tmp_path, 1, ROUNDING)


@thorough
def test_an_adapter_from_peft_generates_and_trains(folder, tmp_path):
    from peft import PeftModel, get_peft_model_state_dict

    model = adapt(base(folder), tmp_path / "peft", {"target_modules": r".*language_model.*_proj"})
    engine = Engine(folder, max_loras=1, max_lora_rank=2, **OPTIONS)
    engine.add_lora("mine", tmp_path / "peft")
    assert_generates_as(model.base_model.model, engine, lora="mine")

    examples, inputs_of = rollouts(engine, lora="mine")
    engine.export_lora("mine", tmp_path / "export")
    model = PeftModel.from_pretrained(base(folder), tmp_path / "export", is_trainable=True)
    backward(model, examples, inputs_of)
    for tensor in model.parameters():
        tensor.data = tensor.grad if tensor.requires_grad else tensor.data
    wanted = get_peft_model_state_dict(model, save_embedding_layers=False)
    engine.add_lora("gradient", gradient_of(Trainer(engine, optax.sgd(1.0), lora="mine"), examples)[1])
    engine.export_lora("gradient", tmp_path / "gradient")
    ours = load_file(tmp_path / "gradient" / "adapter_model.safetensors")
    assert_close(ours, {name: tensor.numpy() for name, tensor in wanted.items()}, ROUNDING)


@pytest.mark.parametrize(
    "stored",
    [
        {},
        {"min_pixels": 3136, "max_pixels": 12_845_056},
        {"size": {"shortest_edge": 50_000, "longest_edge": 200_000}},
        {"size": {"shortest_edge": 3136, "longest_edge": 12_845_056}, "max_pixels": 100_000},
    ],
    ids=str,
)
def test_pictures_are_resized_as_preprocessor_config_json_says(tmp_path, stored):
    from transformers import Qwen2VLImageProcessorPil

    theirs = Qwen2VLImageProcessorPil(**json.loads(json.dumps(stored)))
    normalization = {"image_mean": theirs.image_mean, "image_std": theirs.image_std}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(stored | normalization))
    config = ModelConfig({"model_type": "qwen2_5_vl", "vocab_size": 152_064, "vision_config": {}})
    ours = load_image_processor(tmp_path, config, None, None)
    for size in ((1, 1), (10, 700), (333, 190), (1300, 900)):
        (span,) = ours.lay_out((151_655,), [noise(*size)], 9999).spans
        _, rows, columns = theirs(noise(*size), return_tensors="np").image_grid_thw[0]
        assert span.input.data.shape == (rows * 14, columns * 14, 3)
