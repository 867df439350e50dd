from pathlib import Path

import pytest

import tpullm
from tests.helpers import or_when_thorough
from tests.planted_bugs import BUGS
from tpullm.testing import check_engine
from tpullm.testing.soak import soak


@pytest.mark.slow
@or_when_thorough("examples", 150, 400)
def test_the_machine_on_toys(examples):
    check_engine(max_examples=examples)


@pytest.mark.slow
def test_the_machine_on_a_real_model(tiny_llama):
    shape = {"block_size": 4, "num_blocks": 10, "max_num_seqs": 4, "max_num_batched_tokens": 8}
    check_engine(tiny_llama, max_examples=25, **shape)


@pytest.mark.slow
@or_when_thorough("steps", 1000, 5000)
def test_a_short_soak(steps):
    report = soak(steps)
    assert report.steps >= steps and report.operations["fail"] > steps / 50


def test_every_planted_bug_still_has_its_place():
    package = Path(tpullm.__file__).parent
    assert [name for name, (file, text, _) in BUGS.items() if text not in (package / file).read_text()] == []
