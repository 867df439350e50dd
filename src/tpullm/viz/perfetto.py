"""Exports a trace in the Chrome trace event format, which ui.perfetto.dev opens."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from tpullm.base.arguments import config_check as check
from tpullm.base.display import printable
from tpullm.base.files import write_whole
from tpullm.engine.trace import is_trace
from tpullm.errors import ConfigError
from tpullm.testing.replay import Source
from tpullm.viz.history import History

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
            yield span(
                phase, _REQUESTS, tid, start, end, {"first_step": first, "num_steps": last - first + 1}
            )
        for mark in lane.marks:
            yield event("i", mark.kind, _REQUESTS, mark.time, tid=tid, s="t")


def _track_name(kind: str, pid: int, tid: int, name: str) -> TraceEvent:
    return {"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": tid, "args": {"name": name}}
