"""Vision models against transformers."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from tests import tiny_vision
from tests.helpers import greedy
from tests.models import folders
from tests.tiny_vision import IDS, noise
from tpullm import Engine

pytestmark = pytest.mark.oracle
SMOL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TIGHT = {"max_num_batched_tokens": 7, "block_size": 4, "max_model_len": 200, "check_invariants": True}


def assert_agrees(output, model, atol, **inputs):
    import torch

    (sample,), prompt = output.outputs, torch.tensor([output.prompt_token_ids])
    options = {
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
        "eos_token_id": None,
    }
    theirs = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=len(sample.token_ids),
        **inputs,
        **options,
    )
    assert sample.token_ids == theirs.sequences[0, prompt.shape[1] :].tolist()
    for entry, logits in zip(sample.logprobs, theirs.logits, strict=True):
        expected = logits[0].log_softmax(-1)[list(entry)]
        np.testing.assert_allclose([score.logprob for score in entry.values()], expected, atol=atol)


def prompt_of(text, images):
    return {"prompt": text, "multi_modal_data": {"image": images}}


@pytest.mark.parametrize(
    ("family", "devices"),
    [
        ("qwen3_vl", 1),
        ("qwen3_vl", 2),
        ("qwen3_5_moe", 1),
        pytest.param("qwen3_vl_moe", 2, marks=pytest.mark.thorough),
    ],
)
def test_qwen_through_chunks_decodes_and_preemption(tmp_path, family, devices):
    import torch
    from transformers import Qwen2VLImageProcessorPil

    model, size = tiny_vision.save(tmp_path, family), {"shortest_edge": 4 * 36, "longest_edge": 24 * 36}
    processor = Qwen2VLImageProcessorPil(patch_size=3, size=size, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    options = {"mm_processor_kwargs": {"size": size}, "tensor_parallel_size": devices, "num_blocks": 20}
    engine = Engine(tmp_path, **options, **TIGHT)
    albums = [[noise(50, 20), noise(13, 31, 1)], [noise(5, 4, 2), noise(40, 40, 3)]]
    prompts = [prompt_of("the<|image_pad|> and <|image_pad|>it", images) for images in albums]
    outputs = engine.generate(prompts, greedy(10, logprobs=5, ignore_eos=True))
    assert engine.stats().num_preemptions
    for output, images in zip(outputs, albums, strict=True):
        inputs = processor(images, return_tensors="pt")
        kinds = (torch.tensor([output.prompt_token_ids]) == IDS["<|image_pad|>"]).int()
        assert_agrees(output, model, 1e-3, **inputs, mm_token_type_ids=kinds)


def test_qwen3_vl_moe_reads_its_experts_either_way_round(tmp_path):
    model = tiny_vision.save(tmp_path / "saved", "qwen3_vl_moe")
    config, tensors = folders.read(tmp_path / "saved")
    turned = {name: x.swapaxes(1, 2) if ".experts." in name else x for name, x in tensors.items()}
    for folder in (tmp_path / "saved", folders.write(tmp_path / "turned", config, turned)):
        engine = Engine(folder, skip_tokenizer_init=True, num_blocks=4)
        assert_agrees(engine.generate([5, 6, 7], greedy(1, logprobs=5))[0], model, 1e-3)


@pytest.mark.parametrize("devices", [1, 2])
def test_llama_4(tmp_path, devices):
    """transformers has no Llama 4 preprocessing without torchvision, so the tiles are cut here."""
    import torch

    model = tiny_vision.save(tmp_path, "llama4")
    engine = Engine(tmp_path, tensor_parallel_size=devices, num_blocks=99, **TIGHT)
    wide, square = noise(36, 18), noise(18, 18, 1)
    prompt = prompt_of("the<|image|> and <|image|>it", [wide, square])
    (output,) = engine.generate(prompt, greedy(10, logprobs=5, ignore_eos=True))
    tile, end = "<|patch|>" * 9, "<|image|>" + "<|patch|>" * 9 + "<|image_end|>"
    row = f"{tile}<|tile_x_separator|>{tile}<|tile_y_separator|>"
    text = f"the<|image_start|>{row}{end} and <|image_start|>{end}it"
    assert output.prompt_token_ids == engine.tokenizer.encode(text)
    tiles = [
        wide.crop((0, 0, 18, 18)),
        wide.crop((18, 0, 36, 18)),
        wide.resize((18, 18), Image.BILINEAR),
        square,
    ]
    scaled = (torch.tensor(np.stack(tiles)) / 255).bfloat16()  # as its processor does
    pixels = ((scaled - 0.5) / 0.5).float().permute(0, 3, 1, 2)
    assert_agrees(output, model, 1e-3, pixel_values=pixels)


def drawing(colour, size):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).ellipse((20, 20, size[1] - 20, size[1] - 20), colour)
    return image


@pytest.mark.hub
@pytest.mark.thorough
def test_smolvlm_with_real_weights():
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    size = {"size": {"longest_edge": 512}}
    processor = AutoProcessor.from_pretrained(SMOL, **size)
    model = AutoModelForImageTextToText.from_pretrained(SMOL, dtype=torch.float32)
    engine = Engine(SMOL, dtype="float32", mm_processor_kwargs=size, max_num_batched_tokens=29, num_blocks=64)
    red, blue, outputs = drawing("red", (300, 200)), drawing("blue", (300, 200)), []
    for images in ([red], [blue], [blue, red]):
        content = [*({"type": "image", "image": i} for i in images), {"type": "text", "text": "What colour?"}]
        messages = [{"role": "user", "content": content}]
        outputs += engine.chat(messages, greedy(6, logprobs=3, ignore_eos=True))
        if len(outputs) != 2:
            text = processor.apply_chat_template(messages, add_generation_prompt=True)
            inputs = processor(text=text, images=images, return_tensors="pt")
            assert outputs[-1].prompt_token_ids == inputs.input_ids[0].tolist()
            assert_agrees(outputs[-1], model, 2e-3, pixel_values=inputs.pixel_values)
    assert outputs[0].prompt_token_ids == outputs[1].prompt_token_ids
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 64]
    assert "blue" in outputs[1].outputs[0].text.lower()


@pytest.mark.hub
@pytest.mark.parametrize("size", [(333, 1001), (1, 1), (3000, 7)])
def test_smolvlm_cuts_the_same_tiles(size):
    from transformers import AutoProcessor

    from tpullm.text.images import load_image_processor
    from tpullm.weights.config import ModelConfig
    from tpullm.weights.hub import locate

    folder, image = locate(SMOL, weights=False), noise(*size)
    ours = load_image_processor(folder, ModelConfig.read(folder), None, None).lay_out(
        "a<image>b", [image], 9999
    )
    theirs = AutoProcessor.from_pretrained(SMOL)(text="a<image>b", images=[image], return_tensors="np")
    assert list(ours.token_ids) == theirs.input_ids[0].tolist()
    tiles = np.stack([span.input.data for span in ours.spans]).transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(tiles, np.rint((theirs.pixel_values[0] + 1) * 127.5))
