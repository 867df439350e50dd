"""Images through the engine, on the toy and on tiny models with dummy weights."""

import jax
import numpy as np
import pytest

from tests.helpers import finals, greedy, run
from tests.tiny_vision import PLACEHOLDERS, SELDOM, noise, write_config
from tpullm import ConfigError, Engine, RequestError, StructuredOutputsParams, register_model
from tpullm.models import registry
from tpullm.models.llama import Llama
from tpullm.testing import ToyModel

TOY = ToyModel(image_token_id=9)
DUMMY = {"load_format": "dummy", "dtype": "float32", "check_invariants": True}


def shown(*shades, before=(1, 2, 3)):
    pictures = [np.full((2, 2, 3), shade, np.uint8) for shade in shades]
    return {"prompt_token_ids": [*before, *[9] * len(shades), 4], "multi_modal_data": {"image": pictures}}


def test_a_picture_is_encoded_once_and_only_its_own_blocks_are_shared():
    engine = Engine(TOY, block_size=2, num_blocks=32, max_num_batched_tokens=2, check_invariants=True)
    first, other, again, moved = (
        engine.generate(prompt, greedy())[0]
        for prompt in (shown(1), shown(2), shown(1), shown(1, before=[5]))
    )
    assert [output.num_cached_tokens for output in (first, other, again, moved)] == [0, 2, 6, 0]
    assert first.outputs == again.outputs != other.outputs
    assert engine.stats().num_encoded_tokens == 8


def test_encoder_work_keeps_to_its_budget_and_features_are_freed():
    engine = Engine(TOY, block_size=2, num_blocks=64, check_invariants=True)
    engine.add_request(shown(1, 2, 3, 4, 5), greedy(1))
    assert [len(step.plan.encodes) for step in run(engine)] == [1] * 5
    assert len(engine.core.schedulers[0].encoded.features) == 2


def test_new_weights_encode_again():
    engine = Engine(TOY, num_blocks=8)
    engine.generate(shown(1), greedy())
    engine.update_weights(1)
    expected = Engine(ToyModel(image_token_id=9, weights=1), num_blocks=8).generate(shown(1), greedy())
    assert engine.generate(shown(1), greedy())[0].outputs[0].token_ids == expected[0].outputs[0].token_ids
    assert engine.stats().num_encoded_tokens == 8


@pytest.fixture(scope="module", params=PLACEHOLDERS)
def tiny(request, tmp_path_factory):
    folder = write_config(tmp_path_factory.mktemp(request.param), request.param)
    options = {"max_model_len": 512, "max_num_batched_tokens": 32, "num_blocks": 64}
    return Engine(folder, **DUMMY, **options), PLACEHOLDERS[request.param]


@pytest.mark.slow
def test_one_pixel_and_thin_strips_through_chat(tiny):
    engine, _ = tiny
    for size in ((1, 1), (600, 1), (2, 600)):
        content = [{"type": "image", "image": noise(*size)}, {"type": "text", "text": "what?"}]
        (output,) = engine.chat([{"role": "user", "content": content}], greedy(2, ignore_eos=True))
        assert output.outputs[0].finish_reason == "length"


def test_bad_requests_are_refused(tiny):
    (engine, mark), picture = tiny, noise(20, 20)
    for text, media, message in (
        (mark * 2, {"image": picture}, "2 image placeholder.s. for 1 image"),
        ("a", {"image": picture}, "0 image placeholder.s. for 1 image"),
        (mark, {}, "1 image placeholder.s. for 0 image"),
        (mark, {"video": picture}, "still images only"),
        (mark, {"audio": picture}, "still images only"),
        (mark * 200, {"image": [picture] * 200}, "max_model_len leaves room for 511"),
    ):
        with pytest.raises(RequestError, match=message):
            engine.add_request({"prompt": text, "multi_modal_data": media})
    with pytest.raises(RequestError, match="fetches no URLs"):
        engine.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "/a.png"}}]}])
    assert not engine.has_unfinished_requests()


def test_mm_processor_kwargs_sets_the_resolution_or_is_refused(tmp_path, tiny_llama):
    folder = write_config(tmp_path, "qwen3_vl")
    engine = Engine(folder, mm_processor_kwargs={"max_pixels": 36 * 100}, num_blocks=16, **DUMMY)
    engine.add_request({"prompt": "<|image_pad|>", "multi_modal_data": {"image": noise(600, 600)}})
    assert [job.num_tokens for job in engine.plan().encodes] == [100]
    with pytest.raises(ConfigError, match="max_pixel"):
        Engine(folder, mm_processor_kwargs={"max_pixel": 1}, **DUMMY)
    with pytest.raises(ConfigError, match="reads text only"):
        Engine(tiny_llama, mm_processor_kwargs={"max_pixels": 1})


def test_crash_2_a_model_cannot_be_built_without_the_m_rope_that_it_declares(tiny_llama, monkeypatch):
    class Forgetful(Llama):
        position_axes = 3

    monkeypatch.setattr(registry, "FAMILIES", {})
    register_model("llama", Forgetful)
    with pytest.raises(ConfigError, match="declares position_axes=3.*no M-RoPE"):
        Engine(tiny_llama)


@pytest.mark.slow
def test_crash_2_qwen3_vl_reads_a_page_of_8132_image_tokens(tmp_path):
    shallow = {"depth": 1, "deepstack_visual_indexes": [0], "num_heads": 1}
    folder = write_config(tmp_path, "qwen3_vl", {"num_hidden_layers": 2}, shallow)
    engine = Engine(folder, **DUMMY | {"check_invariants": False}, max_model_len=22_528, num_blocks=600)
    ids = [5] * 20 + engine.tokenizer.encode("<|image_pad|>", add_special_tokens=False) + [6] * 37
    page = {"prompt_token_ids": ids, "multi_modal_data": {"image": noise(76 * 6, 107 * 6)}}
    (output,) = engine.generate(page, greedy(3, ignore_eos=True))
    assert (len(output.prompt_token_ids), engine.stats().num_encoded_tokens) == (8189, 8132)
    assert output.outputs[0].finish_reason == "length"
    engine.check_invariants()


@pytest.mark.slow
def test_crash_7_llama_4_reads_35_images_beside_json_requests(tmp_path):
    """A tile is 144 tokens, as in the published model, and the images fill more than one budget."""
    folder = write_config(tmp_path, "llama4", vision={"image_size": 72, "num_hidden_layers": 1})
    shape = {"num_blocks": 1400, "max_num_batched_tokens": 128}
    engine = Engine(folder, **DUMMY | {"check_invariants": False}, scheduling_policy="priority", **shape)
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 6, "maxItems": 6}
    params = greedy(60, structured_outputs=StructuredOutputsParams(json=schema))
    solo = [output.outputs for output in engine.generate([[5 + i] for i in range(7)], params)]
    for i in range(7):
        engine.add_request([5 + i], params, request_id=str(i), priority=2 * (i >= 4))
    steps = [engine.step()]
    pictures = [noise(144 if i < 10 else 72, 72, i) for i in range(35)]
    prompt = {"prompt": "<|image|>" * 35, "multi_modal_data": {"image": pictures}}
    engine.add_request(prompt, greedy(2, ignore_eos=True), request_id="pictures", priority=1)
    ended = finals(steps := steps + run(engine))
    assert engine.stats().num_encoded_tokens == 55 * 144 and len(ended["pictures"].prompt_token_ids) > 8000
    assert ended["pictures"].outputs[0].finish_reason == "length"
    assert [ended[str(i)].outputs for i in range(7)] == solo
    assert any(len(step.plan.rows) == 5 for step in steps), "no constrained request sat a step out"


def test_gemma_3_serves_programs_that_know_only_its_text_half(tmp_path):
    engine = Engine(write_config(tmp_path, "gemma3"), **DUMMY, max_model_len=64, num_blocks=16)
    with pytest.warns(UserWarning, match="placeholder and no image"):
        engine.add_request(SELDOM["gemma3"])
    before = jax.tree.map(np.array, engine.params)
    text = {key: jax.tree.map(lambda x: x * 2, value) for key, value in before.items() if key != "tower"}
    engine.update_weights(text)
    jax.tree.map(np.testing.assert_array_equal, engine.params, before | text)
