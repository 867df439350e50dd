from pathlib import Path

import pytest

import tpullm
from tests.planted_bugs import BUGS
from tpullm.testing import check_engine
from tpullm.testing.soak import soak


@pytest.mark.once
def test_the_machine_on_toys():
    check_engine(max_examples=400)


@pytest.mark.once
def test_the_machine_on_a_real_model(tiny_llama):
    shape = {"block_size": 4, "num_blocks": 10, "max_num_seqs": 4, "max_num_batched_tokens": 8}
    check_engine(tiny_llama, max_examples=25, **shape)


@pytest.mark.once
def test_a_short_soak():
    report = soak(5000)
    assert report.steps >= 5000 and report.operations["fail"] > 100


def test_every_planted_bug_still_has_its_place():
    package = Path(tpullm.__file__).parent
    assert [name for name, (file, text, _) in BUGS.items() if text not in (package / file).read_text()] == []
