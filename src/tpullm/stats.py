"""Counts of what an engine has done."""

from dataclasses import dataclass, replace

from tpullm.sched.planner import Decision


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

    @property
    def cache_hit_rate(self) -> float:
        return self.num_cached_tokens / max(1, self.num_admitted_tokens)

    @property
    def draft_acceptance_rate(self) -> float:
        return self.num_accepted_tokens / max(1, self.num_draft_tokens)


class Tally:
    """Keeps the engine's totals and each request's own."""

    def __init__(self) -> None:
        self.stats = EngineStats()

    def reserved(self, decision: Decision, now: float) -> None:
        admitted = [seat for seat in decision.seats if seat.num_hits is not None]
        for seat in admitted:
            request = seat.sample.request
            if request.scheduled_ts is None:
                request.scheduled_ts, request.num_cached_tokens = now, seat.start
        for sample in decision.preempted:
            sample.request.num_preemptions += 1
        if admitted or decision.preempted:
            self._add(
                num_admitted_tokens=sum(seat.sample.num_tokens for seat in admitted),
                num_cached_tokens=sum(seat.start for seat in admitted),
                num_preemptions=len(decision.preempted),
            )

    def committed(self, decision: Decision, lengths_before: list[int]) -> None:
        generated = drafted = accepted = 0
        for row, sample, before in zip(decision.plan.rows, decision.samples, lengths_before, strict=True):
            generated += len(sample.output_ids) - before
            if row.num_drafts:
                pairs = zip(row.token_ids[-row.num_drafts :], sample.output_ids[before:], strict=False)
                matches = sum(draft == token for draft, token in pairs)
                sample.request.num_draft_tokens += row.num_drafts
                sample.request.num_accepted_tokens += matches
                drafted, accepted = drafted + row.num_drafts, accepted + matches
        self._add(
            num_computed_tokens=decision.plan.num_tokens,
            num_generated_tokens=generated,
            num_draft_tokens=drafted,
            num_accepted_tokens=accepted,
        )

    def _add(self, **counts: int) -> None:
        self.stats = replace(
            self.stats, **{name: getattr(self.stats, name) + n for name, n in counts.items()}
        )
