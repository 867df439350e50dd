"""Embedding folders, against the library that writes them."""

import json
import shutil

import numpy as np
import pytest

from tpullm import Engine

pytestmark = pytest.mark.oracle
thorough = pytest.mark.thorough

SHAPE = {"dtype": "float32", "block_size": 4, "max_num_batched_tokens": 16, "max_model_len": 128}
TEXTS = ["Hello World", "the quick brown fox jumps over the lazy dog", " a "]
ALL_MODES = ("lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean")
PROMPTS = {"prompts": {"query": "Find: ", "document": "Text: "}, "default_prompt_name": "document"}


def write(tiny_llama, folder, modes, *, include_prompt=True, layers=lambda modules, width: [], **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    source = shutil.copytree(tiny_llama, folder / "source")
    edit(source / "tokenizer_config.json", pad_token="</s>")
    transformer = modules.Transformer(str(source))
    width = transformer.get_embedding_dimension()
    parts = [transformer, modules.Pooling(width, modes, include_prompt), *layers(modules, len(modes) * width)]
    SentenceTransformer(modules=parts, **options).save(str(folder / "saved"), create_model_card=False)
    return folder / "saved"


def edit(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def assert_same(folder, *, is_normalized=True):
    from sentence_transformers import SentenceTransformer

    oracle, engine = SentenceTransformer(str(folder)), Engine(folder, **SHAPE)
    for ours, theirs in (
        ({}, {}),
        ({"prompt_name": "query"},) * 2,
        ({"instruction": "Hi"}, {"prompt": "Hi"}),
    ):
        actual = [result.outputs.embedding for result in engine.embed(TEXTS, **ours)]
        expected = oracle.encode(TEXTS, normalize_embeddings=is_normalized, **theirs)
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    return engine


def every_layer(modules, width):
    import torch

    torch.manual_seed(0)
    norm = modules.LayerNorm(12)
    torch.nn.init.normal_(norm.norm.weight)
    torch.nn.init.normal_(norm.norm.bias)
    return [
        modules.Dense(width, 12, use_residual=True),
        modules.Normalize(),
        modules.Dense(12, 12, bias=False, activation_function=torch.nn.ReLU(), use_residual=True),
        norm,
        modules.Dropout(0.5),
        modules.Dense(12, 9, activation_function=torch.nn.Identity()),
        modules.Normalize(),
    ]


def test_every_mode_and_module_in_a_folder_of_the_older_kind(tiny_llama, tmp_path):
    folder = write(tiny_llama, tmp_path, ALL_MODES, include_prompt=False, layers=every_layer, **PROMPTS)
    settings = {"max_seq_length": 20, "do_lower_case": True, "tokenizer_args": {"add_eos_token": True}}
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    engine = assert_same(folder)
    engine.export_safetensors(tmp_path / "export")
    assert (
        Engine(tmp_path / "export", **SHAPE).embed(TEXTS[0])[0].outputs == engine.embed(TEXTS[0])[0].outputs
    )


def test_a_text_that_goes_through_the_chat_template(tiny_llama, tmp_path):
    folder = write(tiny_llama, tmp_path, ["lasttoken"], truncate_dim=7, **PROMPTS)
    options = {"chat_template": {"add_generation_prompt": True}}
    edit(folder / "sentence_bert_config.json", processing_kwargs=options)
    edit(folder / "tokenizer_config.json", model_max_length=36)
    assert_same(folder)


@thorough
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_seq_length": 9, "processor_kwargs": {"truncation_side": "left"}},
        {"max_seq_length": 9, "tokenizer_args": {"model_max_length": 12, "add_bos_token": False}},
        {"tokenizer_args": {"add_bos_token": True, "add_eos_token": True}, "max_seq_length": 12},
        {"processing_kwargs": {"text": {"max_length": 11}}},
    ],
    ids=str,
)
def test_other_settings_of_a_model_whose_vectors_keep_their_length(tiny_llama, tmp_path, settings):
    folder = write(tiny_llama, tmp_path, ALL_MODES, similarity_fn_name="dot", **PROMPTS)
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    assert_same(folder, is_normalized=False)
