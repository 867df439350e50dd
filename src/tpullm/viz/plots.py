"""The plots and the Perfetto export. Each plot draws on `ax`, or on a new figure, and returns the axes."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tpullm.base.arguments import config_check as check
from tpullm.base.display import printable
from tpullm.base.extras import needing_extra
from tpullm.base.files import write_whole
from tpullm.bench.report import LATENCIES, Report, latencies
from tpullm.engine.trace import is_trace
from tpullm.errors import ConfigError, TraceError
from tpullm.testing.replay import Source
from tpullm.viz.history import TOKEN_KINDS, History, Lane

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Axis = Literal["step", "time"]

_COLOURS = {
    "waiting": "#c4c8cc",
    "prefill": "#3b7dd8",
    "decode": "#5cb87a",
    "drafts": "#a070d8",
    "preempted": "#f2b5a0",
    "padding": "#c4c8cc",
    "held": "#3b7dd8",
    "cached": "#c4c8cc",
}
_MARKS: dict[str, dict[str, Any]] = {
    "cache hit": {"marker": "o", "c": "#f0b400"},
    "preemption": {"marker": "v", "c": "#d43d2a"},
    "abort": {"marker": "s", "c": "#666666"},
    "error": {"marker": "X", "c": "#d43d2a"},
}
_MAX_LABELS = 24
_LANES_POINTS = 320
"""The height of a full timeline's lanes, together."""


def timeline(
    source: Source, ax: "Axes | None" = None, *, x: Axis = "step", requests: Iterable[str] | None = None
) -> "Axes":
    """Draw a lane for each sample, or for those of `requests`, coloured by what it did in each step."""
    check.choice("x", x, ["step", "time"])
    history = History(source)
    lanes, origin = _chosen(history.lanes, requests), history.origin
    ax = _axes(ax, min(5.0, 1.2 + 0.22 * len(lanes)))
    from matplotlib.collections import PolyCollection

    half = 0.4 if len(lanes) <= 100 else 0.5
    bars: dict[str, list] = {phase: [] for phase in _COLOURS}
    marks: dict[str, list] = {kind: [] for kind in _MARKS}
    for y, lane in enumerate(lanes):
        for phase, first, last, start, end in lane.stretches:
            left, right = (first - 0.5, last + 0.5) if x == "step" else (start - origin, end - origin)
            if right > left:
                bars[phase].append([(left, y - half), (left, y + half), (right, y + half), (right, y - half)])
        for kind, step, time in lane.marks:
            marks[kind].append((step - 0.5 if x == "step" else time - origin, y))
    for name, boxes in bars.items():
        if boxes:
            ax.add_collection(PolyCollection(boxes, facecolors=_COLOURS[name], linewidths=0, label=name))
    for name, points in marks.items():
        if points:
            size = min(30.0, (_LANES_POINTS / len(lanes)) ** 2)  # never taller than its lane
            xs, ys = np.transpose(points)
            ax.scatter(xs, ys, s=size, linewidths=0, label=name, clip_on=False, zorder=3, **_MARKS[name])
    named = range(0, len(lanes), -(-len(lanes) // _MAX_LABELS))
    ax.set_yticks(named, [_label(str(lanes[y].owner)) for y in named])
    ax.set_ylim(len(lanes) - 0.5, -0.5)
    return _finish(ax, history, x, "request")


def kv_use(source: Source, ax: "Axes | None" = None, *, x: Axis = "step") -> "Axes":
    """Draw the blocks that are held in each step, and on top of them those that are only cached."""
    check.choice("x", x, ["step", "time"])
    history, ax = History(source), _axes(ax)
    steps, edges = history.steps, _edges(history, x)
    held, cached = [step.held_blocks for step in steps], [step.cached_blocks for step in steps]
    num_blocks = history.num_replicas * history.limits.num_blocks
    _stack(ax, edges, {"held": held, "cached": cached}, num_blocks, "pool")
    if hit := [i for i, step in enumerate(steps) if step.num_preempted]:
        ax.scatter(edges[hit], np.take(held, hit), s=24, label="preemption", zorder=3, **_MARKS["preemption"])
    return _finish(ax, history, x, f"KV blocks of {history.limits.block_size} tokens")


def budget_use(source: Source, ax: "Axes | None" = None, *, x: Axis = "step") -> "Axes":
    """Draw each step's tokens by kind, and the padding up to the size of its compiled program."""
    check.choice("x", x, ["step", "time"])
    history, ax = History(source), _axes(ax)
    layers = {kind: [step.tokens[kind] for step in history.steps] for kind in TOKEN_KINDS}
    budget = history.num_replicas * history.limits.max_num_batched_tokens
    _stack(ax, _edges(history, x), layers, budget, "budget")
    return _finish(ax, history, x, "tokens")


def latency(
    source: Source | Report,
    ax: "Axes | None" = None,
    *,
    metrics: str | Sequence[str] = LATENCIES,
    label: str | None = None,
) -> "Axes":
    """Draw the cumulative distributions of TTFT, TPOT, ITL and end-to-end latency of completed samples.

    It also takes a load replay's report. To compare runs, draw each on the same axes with a `label`.
    """
    names = check.texts("metrics", metrics)
    check.optional_text("label", label)
    if isinstance(source, Report):
        timings = source.timings
    else:
        timings = [lane.timing for lane in History(source).lanes if lane.ending in ("stop", "length")]
    curves = {name: 1000 * values for name in names if len(values := latencies(timings, name))}
    if not curves:
        raise TraceError(f"no completed request has a value for {', '.join(names)}")
    ax = _axes(ax)
    for name, values in curves.items():
        shares = np.linspace(0, 1, min(len(values), 1000) + 1)
        heading = name.upper() if label is None else f"{name.upper()}, {_label(label)}"
        ax.step(np.quantile(values, shares, method="inverted_cdf"), shares, where="pre", label=heading)
    drawn = np.concatenate([np.asarray(line.get_xdata(), float) for line in ax.lines])
    ax.set_xscale("log" if 0 < 20 * drawn.min() < drawn.max() else "linear")
    ax.set(xlabel="milliseconds", ylabel="share at or below", ylim=(0, 1.02))
    _legend(ax)
    return ax


def _chosen(lanes: Sequence[Lane], requests: object) -> Sequence[Lane]:
    if requests is not None:
        wanted = set(check.texts("requests", requests))
        lanes = [lane for lane in lanes if lane.owner.request_id in wanted]
        if missing := wanted - {lane.owner.request_id for lane in lanes}:
            raise ConfigError(f"the trace has no request {min(missing)!r}")
    if not lanes:
        raise TraceError("there are no requests to show")
    return lanes


def _axes(ax: object, height: float = 2.6) -> "Axes":
    with needing_extra("viz", "a plot"):
        from matplotlib import pyplot
        from matplotlib.axes import Axes
    if ax is None:
        return pyplot.subplots(figsize=(8, height), layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise check.refuse("ax", ax, "one matplotlib Axes")
    return ax


def _edges(history: History, x: Axis) -> np.ndarray:
    steps = history.steps
    if x == "step":
        return np.arange(len(steps) + 1) + 0.5
    return np.array([*(step.start for step in steps), steps[-1].end]) - history.origin


def _stack(ax: "Axes", edges: np.ndarray, layers: dict[str, list[int]], limit: int, name: str) -> None:
    """A limit far above all use is left to the legend, so that it does not flatten the plot."""
    top = np.zeros(len(edges))
    for kind, values in layers.items():
        if any(values):
            bottom, top = top, top + np.append(values, values[-1])
            ax.fill_between(edges, bottom, top, step="post", color=_COLOURS[kind], linewidth=0, label=kind)
    ax.axhline(limit, color="#777777", linestyle="--", linewidth=1, label=f"{name}: {limit:,}")
    ax.set_ylim(0, 1.08 * max(1, top.max(), limit if limit <= 4 * top.max() else 0))
    ax.locator_params(axis="y", integer=True)


def _finish(ax: "Axes", history: History, x: Axis, ylabel: str) -> "Axes":
    edges = _edges(history, x)
    left = 0.5 if x == "step" else 0.0
    ax.set_xlim(left, edges[-1] if edges[-1] > left else left + 1)
    ax.set(xlabel="step" if x == "step" else "seconds", ylabel=ylabel)
    if x == "step":
        ax.locator_params(axis="x", integer=True)
    _legend(ax)
    return ax


def _legend(ax: "Axes") -> None:
    ax.spines[["top", "right"]].set_visible(False)
    if ax.get_legend_handles_labels()[0]:
        legend = ax.legend(
            loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize="small", borderaxespad=0
        )
        for handle in legend.legend_handles:
            if handle and hasattr(handle, "set_sizes"):  # marks may be tiny in the plot
                handle.set_sizes([30])


def _label(text: str) -> str:
    """Matplotlib would typeset what lies between two dollar signs."""
    return printable(text).replace("$", r"\$")


# The Chrome trace event format, which ui.perfetto.dev opens

_ENGINE, _REQUESTS = 1, 2

TraceEvent = dict[str, object]


def save_perfetto(source: Source, path: str | os.PathLike[str]) -> None:
    """Write a track of steps, counters of blocks, tokens and the queue, and a track for each sample."""
    if not isinstance(path, (str, os.PathLike)):
        raise check.refuse("path", path, "the path of a file")
    target = Path(path).expanduser()
    history = History(source)
    text = json.dumps({"displayTimeUnit": "ms", "traceEvents": list(_events(history))}, separators=(",", ":"))
    try:
        if is_trace(target):
            raise ConfigError(f"{target} is the trace itself, or another; give the export another name")
        write_whole(target, text.encode())
    except OSError as error:
        raise ConfigError(f"{target} cannot be written: {error.strerror}") from None


def _events(history: History) -> Iterator[TraceEvent]:
    def microseconds(time: float) -> int:
        """Times are whole, so that rounding never makes neighbours overlap."""
        return round(1e6 * (time - history.origin))

    def event(kind: str, name: str, pid: int, time: float, **fields: object) -> TraceEvent:
        return {"ph": kind, "name": name, "pid": pid, "ts": microseconds(time), **fields}

    def span(name: str, pid: int, tid: int, start: float, end: float, args: dict[str, int]) -> TraceEvent:
        duration = max(0, microseconds(end) - microseconds(start))
        return event("X", name, pid, start, tid=tid, dur=duration, args=args)

    yield _track_name("process", _ENGINE, _ENGINE, "Engine")
    yield _track_name("thread", _ENGINE, _ENGINE, "Steps")
    yield _track_name("process", _REQUESTS, _REQUESTS, "Requests")
    for step in history.steps:
        figures = {"step": step.number, "rows": step.num_rows, **step.tokens}
        blocks = {"held": step.held_blocks, "cached": step.cached_blocks}
        yield span("step", _ENGINE, _ENGINE, step.start, step.end, figures)
        yield event("C", "tokens", _ENGINE, step.start, args=step.tokens)
        yield event("C", "KV blocks", _ENGINE, step.start, args=blocks)
        yield event("C", "samples", _ENGINE, step.start, args={"waiting": step.num_waiting})
    for tid, lane in enumerate(history.lanes, _REQUESTS + 1):
        request_id, index = lane.owner
        yield _track_name("thread", _REQUESTS, tid, printable(request_id) + (f"[{index}]" if index else ""))
        for phase, first, last, start, end in lane.stretches:
            steps = {"first_step": first, "num_steps": last - first + 1}
            yield span(phase, _REQUESTS, tid, start, end, steps)
        for mark in lane.marks:
            yield event("i", mark.kind, _REQUESTS, mark.time, tid=tid, s="t")


def _track_name(kind: str, pid: int, tid: int, name: str) -> TraceEvent:
    return {"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": tid, "args": {"name": name}}
