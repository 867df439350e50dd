"""Embeddings and class scores, against transformers where it is installed."""

import json
import re
import shutil

import numpy as np
import pytest

from tests.models import tiny
from tpullm import Engine, RequestError, TpullmError
from tpullm.testing import replay
from tpullm.weights.config import ModelConfig
from tpullm.weights.pooling import Pooling

SHAPE = {"dtype": "float32", "block_size": 4, "max_num_batched_tokens": 8, "max_model_len": 32}
LONG = list(range(3, 22))
PROMPTS = [LONG, [*LONG[:13], 40, 41], [7]]


def with_pooling(folder, settings, modules=("Transformer", "Pooling", "Normalize"), **files):
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"include_prompt": True, **settings}))
    kinds = [{"type": kind if "." in kind else f"sentence_transformers.models.{kind}"} for kind in modules]
    for name, content in (files | {"modules": kinds}).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def saved(folder, auto_class, model_type, **keys):
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **tiny.FAMILIES[model_type] | keys)
    model = tiny.randomized(getattr(transformers, auto_class).from_config(config)).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.oracle
def test_an_embedding_model_without_a_head(tmp_path):
    import torch

    model = saved(tmp_path / "model", "AutoModel", "qwen3", tie_word_embeddings=False)
    folder = with_pooling(
        tmp_path / "model", {"pooling_mode_lasttoken": True, "pooling_mode_cls_token": False}
    )
    states = [model(torch.tensor([ids])).last_hidden_state[0].detach().numpy() for ids in PROMPTS]
    engine = Engine(folder, skip_tokenizer_init=True, check_invariants=True, **SHAPE)
    last, mean = engine.embed(PROMPTS), engine.embed(PROMPTS, pooling="mean", normalize=False)
    for rows, by_last, by_mean in zip(states, last, mean, strict=True):
        np.testing.assert_allclose(by_last.outputs.embedding, rows[-1] / np.linalg.norm(rows[-1]), atol=1e-5)
        np.testing.assert_allclose(by_mean.outputs.embedding, rows.mean(0), atol=1e-4)
    assert last[1].num_cached_tokens == 12
    with pytest.raises(RequestError, match="no LM head"):
        engine.generate(PROMPTS)
    with pytest.raises(TpullmError, match="no LM head"):
        _ = engine.model
    engine.export_safetensors(tmp_path / "export")
    assert Engine(tmp_path / "export", skip_tokenizer_init=True, **SHAPE).embed(PROMPTS) == last


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("model_type", "keys", "options"),
    [
        ("llama", {"num_labels": 1, "pad_token_id": 41}, {}),
        ("gpt2", {"num_labels": 3}, {}),
        pytest.param("qwen3", {"num_labels": 2}, {"tensor_parallel_size": 2}, marks=pytest.mark.thorough),
    ],
)
@pytest.mark.filterwarnings("error:config.json has keys")
def test_a_classifier(tmp_path, model_type, keys, options):
    import jax
    import torch

    model = saved(tmp_path, "AutoModelForSequenceClassification", model_type, **keys)
    engine = Engine(tmp_path, skip_tokenizer_init=True, **SHAPE, **options)
    for ids, result in zip(PROMPTS, engine.classify(PROMPTS), strict=True):
        logits = model(torch.tensor([ids])).logits[0].detach()
        probs = logits.sigmoid() if len(logits) == 1 else logits.softmax(0)
        np.testing.assert_allclose(result.outputs.logits, logits, atol=1e-4)
        np.testing.assert_allclose(result.outputs.probs, probs, atol=1e-4)
    params = jax.tree.map(lambda x: x, engine.params)
    params["ends"]["score"] *= -1
    engine.update_weights(params)
    np.testing.assert_allclose(engine.classify(ids)[0].outputs.logits, -logits, atol=1e-4)
    with pytest.raises(RequestError, match="no LM head"):
        engine.loglikelihood([1], [[2]])


def test_any_model_embeds_and_a_bad_prompt_fails_alone(tiny_llama):
    engine = Engine(tiny_llama, record=True, **SHAPE)
    good, bad = engine.embed([LONG, LONG * 2], on_error="return")
    (again,) = engine.embed(LONG)
    assert np.linalg.norm(good.outputs.embedding) == pytest.approx(1) and again.num_cached_tokens == 16
    np.testing.assert_allclose(again.outputs.embedding, good.outputs.embedding, atol=1e-5)
    assert bad.outputs is None and "max_model_len" in bad.error
    assert replay(engine.trace).state() == engine.state()
    with pytest.raises(RequestError, match="ForSequenceClassification"):
        engine.classify(LONG)


@pytest.mark.parametrize(
    ("settings", "modes"),
    [
        ({"pooling_mode": "mean"}, ("mean",)),
        ({"pooling_mode": ["lasttoken"], "pooling_mode_mean_tokens": True}, ("lasttoken",)),
        ({"pooling_mode_lasttoken": True, "pooling_mode_cls_token": True}, ("cls", "lasttoken")),
    ],
)
def test_either_spelling_of_the_modes(tmp_path, settings, modes):
    assert Pooling.read(with_pooling(tmp_path, settings), None, ModelConfig({}), 8).modes == modes


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"settings": {"pooling_mode": "median"}}, "pooling_mode .*'median'"),
        ({"modules": ["Transformer", "LSTM", "Pooling"]}, "has a LSTM module"),
        ({"modules": ["custom_st.Transformer", "Pooling"]}, "custom_st.Transformer"),
        ({"modules": ["Transformer", "Dense", "Pooling"]}, "right after the Transformer"),
        ({"modules": ["Transformer", "Pooling", "Dense"]}, "2_Dense has neither model.safetensors"),
        ({"config_sentence_transformers": {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ({"config_sentence_transformers": {"default_prompt_name": "query"}}, "default_prompt_name"),
        ({"sentence_bert_config": {"query_length": 32}}, "query_length"),
        ({"sentence_bert_config": {"config_args": {"is_causal": False}}}, "is_causal in config_args"),
        ({"sentence_bert_config": {"tokenizer_args": {"eos_token": "x"}}}, "eos_token in tokenizer_args"),
        ({"sentence_bert_config": {"transformer_task": "text-generation"}}, "transformer_task"),
    ],
)
def test_what_is_not_obeyed_is_refused_by_name(tmp_path, files, message):
    folder = with_pooling(tmp_path, **{"settings": {}} | files)
    assert re.search(message, Pooling.read(folder, None, ModelConfig({}), 8).obstacle)


def test_instructions_and_limits_are_for_texts_alone(tiny_llama, tmp_path):
    folder = with_pooling(
        shutil.copytree(tiny_llama, tmp_path / "model"),
        {"pooling_mode": "mean", "include_prompt": False},
        config_sentence_transformers={"prompts": {"a": "A", "b": "B"}, "default_prompt_name": "a"},
        sentence_bert_config={"max_seq_length": 4},
    )
    engine = Engine(folder, **SHAPE)
    encode = engine.tokenizer.encode
    for options, prompt, expected in [
        ({}, "x" * 10**5, encode("Axx")),
        ({"prompt_name": "b"}, {"prompt": "x", "cache_salt": "s"}, encode("Bx")),
        ({"instruction": ""}, "x", encode("x")),
        ({}, LONG, LONG),
    ]:
        assert engine.embed(prompt, **options)[0].prompt_token_ids == expected
    for options, prompt, message in [
        ({"prompt_name": "c"}, "x", "prompt_name .*'a', 'b'"),
        ({"prompt_name": "a", "instruction": "A"}, "x", "give it or instruction"),
        ({"prompt_name": "b"}, LONG, "before a plain text"),
        ({}, "", "only the tokens after the instruction"),
    ]:
        with pytest.raises(RequestError, match=message):
            engine.embed(prompt, **options)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"add_eos_token": True}))
    with pytest.raises(RequestError, match="has add_eos_token, and tokenizer.json adds no such token"):
        Engine(folder, **SHAPE).embed("x")
