import json

import matplotlib
import pytest

from tests.helpers import greedy, run
from tests.testing.test_replay import SAMPLE
from tpullm import ConfigError, TpullmError, TraceError, viz
from tpullm.config import Limits
from tpullm.testing import toy_engine

matplotlib.use("agg")
DOLLARS = r"$\frac{$"


@pytest.fixture(scope="module")
def engine():
    """The second request is preempted at step 3, and runs again from step 5."""
    engine = toy_engine(block_size=2, num_blocks=4, enable_prefix_caching=False, record=True)
    for name, token in ((DOLLARS, 1), ("b", 2)):
        engine.add_request([token] * 3, greedy(4), request_id=name)
    run(engine)
    return engine


def drawn(ax):
    return {collection.get_label(): collection for collection in ax.collections}


def test_the_timeline_shows_each_phase_and_keeps_dollars_as_text(engine):
    ax = viz.timeline(engine)
    ax.figure.canvas.draw()  # which would fail on that label as mathematics

    def bars(phase):
        boxes = [path.get_extents() for path in drawn(ax)[phase].get_paths()]
        return [(round(box.y0), box.x0 + 0.5, box.x1 - 0.5) for box in boxes]

    assert bars("prefill") == [(0, 1, 1), (1, 1, 1), (1, 5, 5)]
    assert bars("decode") == [(0, 2, 4), (1, 2, 2), (1, 6, 6)]
    assert bars("preempted") == [(1, 3, 4)]
    assert [label.get_text() for label in ax.get_yticklabels()] == [r"\$\frac{\$", "b"]


def test_use_and_latency(engine):
    assert drawn(viz.kv_use(engine))["held"].get_paths()[0].get_extents().y1 == 4
    assert drawn(viz.budget_use(engine))["prefill"].get_paths()[0].get_extents().y1 == 6
    (line,) = viz.latency(engine, metrics="e2el", label=DOLLARS).lines
    line.figure.canvas.draw()
    assert list(line.get_xdata()) == [4000, 4000, 6000]
    limits = Limits(99, 1, 99, 1, 1, token_sizes=(2, 8))
    assert [limits.padded(count) for count in (0, 1, 3, 8, 9, 16)] == [0, 2, 8, 8, 10, 16]


@pytest.mark.parametrize("plot", [viz.timeline, viz.kv_use, viz.budget_use])
def test_a_saved_trace_with_faults_plots_on_given_axes(plot):
    ax = plot(SAMPLE)
    assert plot(SAMPLE, ax, x="time") is ax and ax.get_xlabel() == "seconds"


def test_perfetto(engine, tmp_path):
    viz.save_perfetto(engine, tmp_path / "run.json")
    events = json.loads((tmp_path / "run.json").read_text())["traceEvents"]
    assert [(e["ts"], e["dur"]) for e in events if e["name"] == "preempted"] == [(2 * 10**6, 2 * 10**6)]
    assert sum(e["name"] == "step" for e in events) == 6 and {"name": DOLLARS} in [
        e.get("args") for e in events
    ]
    engine.trace.save(path := tmp_path / "run.jsonl")
    for source in (path, engine, engine.trace):
        with pytest.raises(ConfigError, match="the trace itself"):
            viz.save_perfetto(source, path)


def test_what_cannot_be_plotted_is_named(engine):
    with pytest.raises(TpullmError, match="record=True"):
        viz.timeline(toy_engine())
    with pytest.raises(TraceError, match="no steps"):
        viz.kv_use(toy_engine(record=True))
    with pytest.raises(ConfigError, match="no request 'z'"):
        viz.timeline(engine, requests=["z"])
