"""The examples' whole training loops, on the real models."""

import re

import numpy as np
import pytest

from tests.manual import ROOT
from tests.training.trees import assert_same

pytestmark = [pytest.mark.hub, pytest.mark.thorough]


def run(name, folder, monkeypatch, capsys, steps=20):
    """Return the example's variables, and the figure that it printed on each line."""
    source = (ROOT / "examples" / f"{name}.py").read_text("utf-8")
    assert source.count("\n") < 40 and source.count(", 20") == 1
    folder.mkdir(exist_ok=True)
    monkeypatch.chdir(folder)
    variables = {}
    exec(source.replace(", 20", f", {steps}"), variables)
    return variables, [float(figure) for figure in re.findall(r"\d\.\d+", capsys.readouterr().out)]


@pytest.mark.parametrize("name", ["grpo", "calculator"])
def test_the_reward_rises(name, tmp_path, monkeypatch, capsys):
    _, rewards = run(name, tmp_path, monkeypatch, capsys)
    assert len(rewards) == 20 and np.mean(rewards[-5:]) > np.mean(rewards[:2]) + 0.3


def test_the_student_nears_the_teacher_on_other_topics(tmp_path, monkeypatch, capsys):
    _, (before, *_, after) = run("distillation", tmp_path, monkeypatch, capsys, steps=10)
    assert after < 0.85 * before


def test_resuming_gives_the_same_adapter(tmp_path, monkeypatch, capsys):
    whole, rewards = run("grpo", tmp_path / "whole", monkeypatch, capsys, steps=3)
    halfway, first = run("grpo", tmp_path / "parts", monkeypatch, capsys, steps=2)
    resumed, second = run("grpo", tmp_path / "parts", monkeypatch, capsys, steps=3)
    assert first + second == rewards
    assert_same(resumed["trainer"].params, whole["trainer"].params)
    for name, pair in halfway["trainer"].params.items():
        assert not np.array_equal(pair["B"], whole["trainer"].params[name]["B"])
