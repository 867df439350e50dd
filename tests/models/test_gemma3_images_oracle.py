"""Gemma 3's images, whose tokens see each other, against transformers."""

import jax
import numpy as np
import pytest

from tests import tiny_vision
from tests.helpers import greedy
from tests.models import folders
from tests.models.test_images_oracle import assert_agrees, prompt_of
from tests.tiny_vision import IDS, noise
from tpullm import Engine, RequestError
from tpullm.kernels.xla.attention import XlaAttention
from tpullm.testing import replay

pytestmark = pytest.mark.oracle
MARK = "<|image_start|>"
SHAPE = {"max_num_batched_tokens": 12, "block_size": 4, "max_model_len": 400, "check_invariants": True}
PARAMS = greedy(10, logprobs=5, ignore_eos=True)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma3")
    return folder, tiny_vision.save(folder, "gemma3")


def assert_as_transformers(saved, output, text, images, **options):
    from transformers import Gemma3ImageProcessorPil, Gemma3Processor, PreTrainedTokenizerFast

    folder, model = saved
    names = {"boi_token": MARK, "eoi_token": "<|image_end|>", "image_token": "<|patch|>"}
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, extra_special_tokens=names)
    processor = Gemma3Processor(Gemma3ImageProcessorPil(size={"height": 18, "width": 18}), tokenizer, None, 9)
    inputs = processor(text=text, images=images, return_tensors="pt", **options)
    assert output.prompt_token_ids == inputs.input_ids[0].tolist()
    assert inputs.token_type_ids.sum() == output.prompt_token_ids.count(IDS["<|patch|>"])
    assert_agrees(output, model, 1e-3, pixel_values=inputs.pixel_values, token_type_ids=inputs.token_type_ids)


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            pytest.param(options, marks=pytest.mark.thorough)
            for options in (
                {"kernels": "xla", "tensor_parallel_size": 2},
                {"attention_backend": "pallas"},
                {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1}},
            )
        ),
    ],
    ids=str,
)
def test_through_chunks_preemption_and_hits_inside_an_image(saved, options):
    """An image is longer than the window, and two do not fit one step."""
    engine, text = (
        Engine(saved[0], num_blocks=28, record=True, **SHAPE, **options),
        f"the\n{MARK}{MARK}\nit is",
    )
    albums = [[noise(50, 20, i), noise(13, 31, i + 9)] for i in range(3)]
    outputs = engine.generate(
        [prompt_of(text, images) for images in albums], greedy(30, logprobs=5, ignore_eos=True)
    )
    assert engine.stats().num_preemptions
    for output, images in zip(outputs, albums, strict=True):
        assert_as_transformers(saved, output, text, images)
    for _ in range(2):
        (output,) = engine.generate(prompt_of(f"ab{MARK}", albums[0][:1]), greedy(1, logprobs=5))
        assert_as_transformers(saved, output, f"ab{MARK}", albums[0][:1])
    assert output.prompt_token_ids[output.num_cached_tokens - 1 :][:3] == [IDS["<|patch|>"]] * 3
    assert replay(engine.trace, check_invariants=True).state() == engine.state()


@pytest.mark.thorough
def test_pan_and_scan(saved):
    options = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 10, "pan_and_scan_max_num_crops": 3}
    engine, text = Engine(saved[0], mm_processor_kwargs=options, num_blocks=200, **SHAPE), f"see {MARK} it"
    for size, tiles in {(50, 20): 4, (13, 31): 3, (20, 22): 1, (90, 9): 1, (101, 11): 4}.items():
        (output,) = engine.generate(prompt_of(text, [noise(*size)]), PARAMS)
        assert output.prompt_token_ids.count(IDS[MARK]) == tiles
        assert_as_transformers(saved, output, text, [noise(*size)], **options)


def test_a_budget_too_small_for_an_image_still_serves_text(saved):
    engine = Engine(saved[0], num_blocks=20, **SHAPE | {"max_num_batched_tokens": 8})
    with pytest.raises(RequestError, match="9 tokens all see each other.*max_num_batched_tokens is 8"):
        engine.add_request(prompt_of(MARK, [noise(9, 9)]))
    assert_agrees(engine.generate("the end", PARAMS)[0], saved[1], 1e-3)


@pytest.mark.filterwarnings("error:config.json has keys")
def test_it_runs_as_text_where_its_images_cannot_work(saved, tmp_path):
    class Causal(XlaAttention):
        extensions = frozenset()

    def arrays(engine):
        return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(engine.params)}

    config, tensors = folders.read(saved[0])
    bare = {name: x for name, x in tensors.items() if "vision" not in name and "projector" not in name}
    whole = arrays(Engine(saved[0], num_blocks=8))
    for folder, options, reason in (
        (folders.write(tmp_path, config, bare), {}, "has no tower"),
        (saved[0], {"attention_backend": Causal()}, "Causal does not list 'bidirectional'"),
        (saved[0], {"hf_overrides": {"mm_tokens_per_image": 16}}, "cannot be pooled"),
    ):
        with pytest.warns(UserWarning, match=f"text only, because .*{reason}"):
            engine = Engine(folder, skip_tokenizer_init=True, num_blocks=8, **options)
        np.testing.assert_equal(
            jax.device_get(arrays(engine)),
            {key: np.asarray(x) for key, x in whole.items() if "tower" not in key},
        )
        with pytest.raises(RequestError, match="text only"):
            engine.add_request({"prompt_token_ids": [IDS[MARK]], "multi_modal_data": {"image": noise(9, 9)}})
