"""The example, on a tiny model."""

import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.tiny_models import write_tiny_llama

EXAMPLE = Path(__file__).parents[2] / "examples" / "grpo.py"


@pytest.mark.slow
@pytest.mark.thorough
def test_resuming_gives_the_same_result(tmp_path, capsys):
    example = runpy.run_path(str(EXAMPLE))
    assert [example["reward"](text, "12") for text in ("12", "5+7 = 12", "12 or 13", "")] == [1, 0.25, 0, 0]
    train, model = example["train"], write_tiny_llama(tmp_path / "model", num_hidden_layers=1)
    # A random model never gets a sum right, and equal rewards would teach it nothing.
    train.__globals__.update(reward=lambda text, answer: len(text), QUESTIONS=1, GROUP=2, MAX_TOKENS=4)

    whole = train(model, tmp_path / "whole", steps=2, save_every=9)
    printed = capsys.readouterr().out
    halfway = train(model, tmp_path / "parts", steps=1, save_every=9)
    resumed = train(model, tmp_path / "parts", steps=2, save_every=9)
    assert capsys.readouterr().out == printed
    jax.tree.map(np.testing.assert_array_equal, resumed, whole)
    for name, pair in halfway["lora"].items():
        assert np.any(pair["B"]) and not np.array_equal(pair["B"], whole["lora"][name]["B"])
