"""The five methods on a published model, against what kvpress recorded."""

import json
from pathlib import Path

import pytest

from tests.compression.by_hand import Sample
from tpullm import Engine, compression

pytestmark = pytest.mark.hub
RECORDED = json.loads(Path(__file__).with_name("kvpress.json").read_text())


@pytest.fixture(scope="module")
def engine():
    with Engine(RECORDED["model"], dtype="float32", max_model_len=256, num_blocks=20) as engine:
        yield engine


@pytest.mark.parametrize("name", RECORDED["methods"])
def test_a_method_keeps_what_its_press_keeps_and_gives_its_logprobs(engine, name):
    expected = RECORDED["methods"][name]
    sample = Sample(engine, getattr(compression, name)(budget=RECORDED["budget"], **expected["parameters"]))
    answers = [sample.run(RECORDED["prompt"])]
    sample.compress()
    for layer, positions in expected["kept"].items():
        assert sample.history.positions[int(layer)].tolist() == positions
    answers += [sample.run([token_id]) for token_id in expected["token_ids"][:-1]]
    token_ids, logprobs = zip(*answers, strict=True)
    assert list(token_ids) == expected["token_ids"]
    assert logprobs == pytest.approx(expected["logprobs"], abs=2e-4)
