"""The five methods on a published model, against what kvpress recorded."""

import json
from pathlib import Path

import pytest

from tests.compression.by_hand import Sample
from tests.helpers import greedy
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


def test_all_the_methods_in_one_batch_give_the_same_logprobs(engine):
    recorded = RECORDED["methods"]
    methods = [
        getattr(compression, n)(budget=RECORDED["budget"], **recorded[n]["parameters"]) for n in recorded
    ]
    params = [greedy(8, logprobs=0, kv_compression=method) for method in methods]
    outputs = engine.generate([RECORDED["prompt"]] * len(params), params)
    for output, expected in zip(outputs, recorded.values(), strict=True):
        (sample,) = output.outputs
        assert sample.token_ids == expected["token_ids"]
        logprobs = [
            step[token].logprob for step, token in zip(sample.logprobs, sample.token_ids, strict=True)
        ]
        assert logprobs == pytest.approx(expected["logprobs"], abs=2e-4)
