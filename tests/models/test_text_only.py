"""Vision models that are opened, or were saved, without their towers."""

import jax
import numpy as np
import pytest

from tests import tiny_vision
from tests.helpers import greedy
from tests.models import folders
from tests.models.test_loading import build, tensors_for
from tpullm import Engine, RequestError
from tpullm.testing.parity import check_parity
from tpullm.weights.config import ModelConfig
from tpullm.weights.tensors import StoredTensors


@pytest.mark.parametrize("family", tiny_vision.CONFIGS)
@pytest.mark.slow
def test_language_model_only_leaves_the_tower_out_and_nothing_else(tmp_path, family):
    config = {"model_type": family, **tiny_vision.CONFIGS[family]}
    folders.write(tmp_path, config, tensors_for(config))
    whole, stored = build(config, StoredTensors(tmp_path)), StoredTensors(tmp_path)
    text_only = build(ModelConfig.read(tmp_path, language_model_only=True).values, stored)
    assert stored.unread == []
    np.testing.assert_equal(
        *(jax.device_get(jax.tree.leaves(parts)) for parts in ([whole.ends, whole.layers], text_only))
    )


@pytest.mark.oracle
@pytest.mark.thorough
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "qwen3_vl_moe"])
def test_the_text_model_alone_is_the_one_in_transformers(tmp_path, family):
    import torch

    ids, model = [5, 9, 200, 31, 7, 7, 120], tiny_vision.save(tmp_path, family)
    expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(0).detach()
    engine = Engine(tmp_path, hf_overrides={"language_model_only": True}, max_model_len=8)
    assert "tower" not in engine.params
    (completion,) = engine.generate(ids, greedy(1, logprobs=0))[0].outputs
    assert completion.cumulative_logprob == pytest.approx(float(expected[completion.token_ids[0]]), abs=1e-4)


@pytest.mark.oracle
def test_qwen3_5_saved_without_its_tower(tmp_path):
    (whole := tmp_path / "whole").mkdir()
    tiny_vision.save(whole, "qwen3_5_moe")
    config, tensors = folders.read(whole)
    tensors = {name: tensor for name, tensor in tensors.items() if "visual" not in name}
    bare = folders.write(tmp_path / "bare", config | {"language_model_only": True}, tensors)
    check_parity(bare, reference=whole)
    with pytest.warns(UserWarning, match="text only, because the checkpoint has no tower"):
        engine = Engine(folders.write(bare, config, tensors), skip_tokenizer_init=True, num_blocks=8)
    with pytest.raises(RequestError, match="text only"):
        engine.add_request({"prompt_token_ids": [3], "multi_modal_data": {"image": tiny_vision.noise(9, 9)}})
