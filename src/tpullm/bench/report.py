"""The figures of a run, as `vllm bench serve` defines and names them."""

import json
from array import array
from collections.abc import Mapping, MutableSequence, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from jaxtyping import Float

from tpullm.base.arguments import config_check as check
from tpullm.errors import ConfigError

LATENCIES = ("ttft", "tpot", "itl", "e2el")
_TOTALS = {
    "completed": "Completed requests",
    "failed": "Failed requests",
    "duration": "Duration (s)",
    "total_input_tokens": "Input tokens",
    "total_output_tokens": "Output tokens",
    "request_throughput": "Requests a second",
    "request_goodput": "Good requests a second",
    "output_throughput": "Output tokens a second",
    "total_token_throughput": "All tokens a second",
    "cache_hit_rate": "Cache hit rate",
    "num_preemptions": "Preemptions",
}


@dataclass(slots=True)
class Timing:
    """One request, as its client sees it."""

    sent: float
    num_input_tokens: int
    num_output_tokens: int = 0
    times: MutableSequence[float] = field(default_factory=lambda: array("d"), repr=False)
    """The time at which each piece of output came. Accepted drafts make a piece of several tokens."""

    @property
    def ttft(self) -> float:
        return self.times[0] - self.sent

    @property
    def e2el(self) -> float:
        return self.times[-1] - self.sent

    @property
    def tpot(self) -> float:
        """A lone token has a TPOT of 0, which meets any target."""
        return (self.times[-1] - self.times[0]) / max(1, self.num_output_tokens - 1)


def latencies(timings: Sequence[Timing], name: str) -> Float[np.ndarray, "values"]:
    """Return the seconds of each request, or for "itl" those of each gap between pieces of output."""
    check.choice("a latency", name, LATENCIES)
    if name == "itl":
        return np.concatenate([np.zeros(0), *(np.diff(timing.times) for timing in timings)])
    return np.array([getattr(t, name) for t in timings if name != "tpot" or t.num_output_tokens > 1], float)


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """A report prints as a table. `metrics` has the same figures, and `to_json` writes them."""

    basis: str
    """This says whether the times were measured, simulated or estimated, and how."""
    duration: float
    timings: Sequence[Timing]
    """The requests that completed have one each, in the workload's order."""
    errors: Sequence[str]
    notes: Sequence[str]
    cache_hit_rate: float
    num_preemptions: int
    goodput: Mapping[str, float]
    percentiles: Sequence[float]

    @cached_property
    def metrics(self) -> dict[str, float | None]:
        """None stands for a figure that has no value, such as TPOT when every output is one token."""
        done = self.timings
        inputs, outputs = sum(t.num_input_tokens for t in done), sum(t.num_output_tokens for t in done)
        good = sum(all(getattr(t, name) <= ms / 1000 for name, ms in self.goodput.items()) for t in done)
        figures = {
            "completed": len(done),
            "failed": len(self.errors),
            "duration": self.duration,
            "total_input_tokens": inputs,
            "total_output_tokens": outputs,
            "request_throughput": self._rate(len(done)),
            "request_goodput": self._rate(good) if self.goodput else None,
            "output_throughput": self._rate(outputs),
            "total_token_throughput": self._rate(inputs + outputs),
            "cache_hit_rate": self.cache_hit_rate,
            "num_preemptions": self.num_preemptions,
        }
        names = ["mean", "median", "std", *(f"p{p:g}" for p in self.percentiles)]
        for latency in LATENCIES:
            ms = 1000 * latencies(done, latency)
            values = []
            if len(ms):
                values = [ms.mean(), np.median(ms), ms.std(), *np.percentile(ms, self.percentiles)]
            for index, name in enumerate(names):
                figures[f"{name}_{latency}_ms"] = float(values[index]) if values else None
        return figures

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def to_dict(self) -> dict[str, object]:
        return {"basis": self.basis, **self.metrics, "notes": list(self.notes), "errors": list(self.errors)}

    def __repr__(self) -> str:
        totals = [[label, _figure(self.metrics[name])] for name, label in _totals([self]).items()]
        columns = ["mean", "median", *(f"p{p:g}" for p in self.percentiles)]
        spread = [
            [name.upper(), *(_figure(self.metrics[f"{column}_{name}_ms"]) for column in columns)]
            for name in LATENCIES
        ]
        table = _aligned([["ms", *columns], *spread])
        return "\n".join([self.basis, *_aligned(totals), "", *table, *self.notes])

    def _rate(self, count: int) -> float | None:
        return count / self.duration if self.duration else None


def compare(reports: Mapping[object, Report]) -> str:
    """Return a table with a column for each report, headed by its key."""
    shown = list(reports.values()) if isinstance(reports, Mapping) else []
    if not shown or not all(isinstance(report, Report) for report in shown):
        raise ConfigError('compare takes a dict of reports, such as {"before": first, "after": second}')
    labels = _totals(shown)
    percentiles = sorted({p for report in shown for p in report.percentiles})
    for latency in LATENCIES:
        for column in ("median", *(f"p{p:g}" for p in percentiles)):
            labels[f"{column}_{latency}_ms"] = f"{latency.upper()} {column} (ms)"
    rows = [["", *map(str, reports)]]
    for name, label in labels.items():
        rows.append([label, *(_figure(report.metrics.get(name)) for report in shown)])
    notes = [f"{key}: {note}" for key, report in reports.items() for note in report.notes]
    bases = list(dict.fromkeys(report.basis for report in shown))
    if len(bases) > 1:
        bases = [f"{key}: {report.basis}" for key, report in reports.items()]
    return "\n".join([*bases, *_aligned(rows), *notes])


def _totals(reports: Sequence[Report]) -> dict[str, str]:
    targets = any(report.goodput for report in reports)
    return {name: label for name, label in _TOTALS.items() if targets or name != "request_goodput"}


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.2f}"


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
