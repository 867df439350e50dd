"""Every key that transformers knows for a family is obeyed or refused."""

import warnings

import pytest

from tests import tiny_vision
from tests.models import tiny, tiny_indexed
from tpullm.models.registry import FAMILIES
from tpullm.testing.parity import check_parity

pytestmark = pytest.mark.oracle
thorough = pytest.mark.thorough

TEXT = [*tiny.FAMILIES, *tiny_indexed.FAMILIES]
LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 40}
LONGROPE |= {"short_factor": [1.0, 1.5, 2.0, 2.0, 3.0, 3.0], "long_factor": [4.0] * 6}
CASES = [
    pytest.param("qwen3", {}, id="qwen3"),
    *(
        pytest.param(family, {}, marks=thorough, id=family)
        for family in (*TEXT, *tiny_vision.CONFIGS)
        if family != "qwen3"
    ),
    pytest.param("llama", {"rope_parameters": tiny.LINEAR}, marks=thorough, id="linear"),
    pytest.param("llama", {"rope_parameters": LONGROPE}, marks=thorough, id="longrope"),
    pytest.param("gemma4_text", tiny.GEMMA4_MOE, marks=thorough, id="gemma4-moe"),
]
# transformers' defaults for these describe no model that could run.
CONSISTENT = tiny_vision.CONFIGS | {
    "glm4_moe": {"head_dim": 128},
    "qwen3_5": {"vision_config": {"out_hidden_size": 4096}},
    "smolvlm": {"vision_config": {"image_size": 256}},
}


@pytest.fixture
def audit():
    from tests.models import key_audit

    return key_audit


@pytest.mark.parametrize(("family", "keys"), CASES)
def test_no_key_is_ignored(audit, family, keys):
    assert list(audit.faults(audit.saved_config(family, keys))) == []


@thorough
def test_the_audit_finds_a_key_that_is_ignored(audit, monkeypatch):
    monkeypatch.setattr(FAMILIES["llama"], "activation", lambda self, config: "silu")
    assert list(audit.faults(audit.saved_config("llama"))) == ["hidden_act = relu is ignored"]


@thorough
@pytest.mark.parametrize("family", TEXT)
def test_the_keys_that_are_obeyed_mean_what_they_do_in_transformers(audit, tmp_path, family):
    config = audit.saved_config(family)
    changed = audit.with_every_change(config)
    assert changed != config
    audit.their_model(changed).save_pretrained(tmp_path)
    check_parity(tmp_path)


@thorough
@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"kimi_k2"}))  # transformers lacks that one
def test_what_transformers_saves_is_neither_refused_nor_warned_of(audit, family):
    from tests.models.test_loading import build

    config = audit.respelt({"model_type": family} | CONSISTENT.get(family, {}))
    text = config.get("text_config", config)
    text |= {key: 16 for key in ("num_experts", "num_local_experts", "n_routed_experts") if text.get(key)}
    with warnings.catch_warnings(action="error"):
        build(config)
