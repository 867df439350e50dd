"""Counts of what an engine has done."""

from collections import Counter
from dataclasses import dataclass
from operator import eq

from tpullm.base.display import Panel, counted
from tpullm.sched.planner import Decision
from tpullm.sched.state import EngineState


@dataclass(frozen=True)
class EngineStats:
    """Totals since the engine was built. A sample that is admitted again counts again."""

    num_computed_tokens: int = 0
    num_generated_tokens: int = 0
    num_admitted_tokens: int = 0
    num_cached_tokens: int = 0
    num_preemptions: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    num_encoded_tokens: int = 0
    num_compilations: int = 0
    """Programs that steps and `warmup` compiled, or read from JAX's compilation cache."""
    busy_seconds: float = 0.0
    """The time from each step's plan to its results, on the engine's clock."""
    num_offloaded_bytes: int = 0
    num_loaded_bytes: int = 0

    @property
    def tokens_per_second(self) -> float:
        """Generated tokens, over the time spent in steps."""
        return self.num_generated_tokens / self.busy_seconds if self.busy_seconds else 0.0

    @property
    def cache_hit_rate(self) -> float:
        return self.num_cached_tokens / max(1, self.num_admitted_tokens)

    @property
    def draft_acceptance_rate(self) -> float:
        return self.num_accepted_tokens / max(1, self.num_draft_tokens)


def engine_panel(stats: EngineStats, state: EngineState | None, max_model_len: int) -> Panel:
    """Describe an engine for display. A closed one has no state."""
    facts = [f"max_model_len {max_model_len:,}", f"{counted(stats.num_generated_tokens, 'token')} generated"]
    if stats.num_cached_tokens:
        facts.append(f"{stats.cache_hit_rate:.0%} cache hits")
    if stats.num_preemptions:
        facts.append(counted(stats.num_preemptions, "preemption"))
    if stats.num_draft_tokens:
        facts.append(f"{stats.draft_acceptance_rate:.0%} of drafts accepted")
    if state is None:
        return Panel("Engine, closed", facts)
    inside = state._panel()
    return Panel(f"Engine after {counted(state.num_steps, 'step')}", [*inside.facts, *facts], inside.parts)


class Stats:
    """Keeps the engine's totals and each request's own."""

    def __init__(self) -> None:
        self.totals: Counter[str] = Counter()
        self._seconds = self._began = 0.0

    def snapshot(self, num_compilations: int) -> EngineStats:
        return EngineStats(**self.totals, num_compilations=num_compilations, busy_seconds=self._seconds)

    def record_plan(self, decision: Decision, now: float) -> None:
        self._began = now
        admitted = decision.admitted
        for sample, hit in admitted.items():
            if sample.request.scheduled_ts is None:
                sample.request.scheduled_ts, sample.request.num_cached_tokens = now, hit.num_tokens
        for sample in decision.preempted:
            sample.request.num_preemptions += 1
        for transfer in decision.plan.transfers:
            name = "num_loaded_bytes" if transfer.kind == "load" else "num_offloaded_bytes"
            self.totals[name] += transfer.num_bytes
        if admitted or decision.preempted:
            self.totals.update(
                num_admitted_tokens=sum(sample.num_tokens for sample in admitted),
                num_cached_tokens=sum(hit.num_tokens for hit in admitted.values()),
                num_preemptions=len(decision.preempted),
            )

    def record_commit(self, decision: Decision, lengths_before: list[int], now: float) -> None:
        num_generated = num_looped = 0
        for row, sample, length in zip(decision.plan.rows, decision.samples, lengths_before, strict=True):
            num_generated += len(sample.output_ids) - length
            num_looped += row.num_steps - 1
            if row.num_drafts:
                num_accepted = sum(map(eq, row.token_ids[-row.num_drafts :], sample.output_ids[length:]))
                sample.request.num_draft_tokens += row.num_drafts
                sample.request.num_accepted_tokens += num_accepted
                self.totals["num_draft_tokens"] += row.num_drafts
                self.totals["num_accepted_tokens"] += num_accepted
        self._seconds += now - self._began
        self._began = now  # the next replica ran at the same time
        self.totals["num_computed_tokens"] += decision.plan.num_tokens + num_looped
        self.totals["num_encoded_tokens"] += sum(encode.num_tokens for encode in decision.plan.encodes)
        self.totals["num_generated_tokens"] += num_generated
