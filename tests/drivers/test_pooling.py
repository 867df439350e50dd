"""Embeddings and class scores, against transformers where it is installed."""

import json
import shutil

import numpy as np
import pytest

from tests.models import tiny
from tpullm import Engine, RequestError, TpullmError
from tpullm.testing import replay

SHAPE = {"dtype": "float32", "block_size": 4, "max_num_batched_tokens": 8, "max_model_len": 32}
LONG = list(range(3, 22))
PROMPTS = [LONG, [*LONG[:13], 40, 41], [7]]


def with_pooling(folder, settings, modules=("Transformer", "Pooling", "Normalize")):
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"include_prompt": True, **settings}))
    kinds = [{"type": f"sentence_transformers.models.{kind}"} for kind in modules]
    (folder / "modules.json").write_text(json.dumps(kinds))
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
    ("settings", "modules", "wanted"),
    [
        ({"pooling_mode": "mean"}, ["Pooling"], "mean"),
        ({"pooling_mode": ["lasttoken"]}, ["Pooling"], "last"),
        ({"pooling_mode_mean_tokens": True}, ["Pooling"], "mean"),
        ({"pooling_mode_cls_token": True}, ["Pooling"], "pooling is 'cls_token'"),
        ({"pooling_mode": "mean"}, ["Pooling", "Dense"], "has a Dense module"),
    ],
)
def test_the_pooling_file_is_obeyed_or_refused(tiny_llama, tmp_path, settings, modules, wanted):
    engine = Engine(with_pooling(shutil.copytree(tiny_llama, tmp_path / "m"), settings, modules), **SHAPE)
    if wanted in ("mean", "last"):
        assert engine.embed([5, 6])[0].outputs == engine.embed([5, 6], pooling=wanted)[0].outputs
    else:
        with pytest.raises(RequestError, match=wanted):
            engine.embed([5, 6])
