"""`engine.config`."""

import inspect
import json
import pickle
import shutil

import pytest

from tpullm import Engine
from tpullm.testing import toy_engine


def test_the_options_are_those_in_use(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "snapshots" / ("ab" * 20))
    stored, overrides = json.loads((folder / "config.json").read_text()), {"dtype": "bfloat16"}
    engine = Engine(folder, hf_overrides=overrides, kernels="xla", max_num_seqs=3)
    overrides.clear()
    config, state = engine.config, engine.state()
    assert set(config) == {"commit", *inspect.signature(Engine).parameters}
    assert (config.model, config.commit, config.seed) == (str(folder), "ab" * 20, 0)
    assert (config.dtype, config.kv_cache_dtype, config.devices) == ("bfloat16", "bfloat16", ["cpu:0"])
    assert (config.block_size, config.num_blocks) == (state.block_size, state.num_blocks)
    assert (config.max_model_len, config.max_num_seqs) == (stored["max_position_embeddings"], 3)
    assert (
        config.hf_config["hidden_size"] == stored["hidden_size"] and config.hf_config["dtype"] == "bfloat16"
    )
    assert json.loads(json.dumps(dict(config))) == pickle.loads(pickle.dumps(config)) == config

    config.hf_config.clear()
    config.hf_overrides.clear()
    engine.close()
    assert engine.config.hf_overrides == {"dtype": "bfloat16"} and engine.config.hf_config
    assert "bfloat16" in str(config) and "max_lora_rank" in config._repr_html_()


def test_it_is_read_only_and_says_where_the_checkpoints_values_are():
    engine = toy_engine(block_size=4, scheduling_policy="priority")
    assert (engine.config.model, engine.config["scheduling_policy"]) == (None, "priority")
    assert "block_size=4" in repr(engine.config) and "priority" in str(engine.config)
    with pytest.raises(AttributeError, match="read-only"):
        engine.config.block_size = 8
    with pytest.raises(AttributeError, match="hf_config"):
        _ = engine.config.num_attention_heads
