"""How many drafts each sample gets. It goes by counts and never by the clock, so every run decides alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from tpullm.batch.drafts import DraftCosts
from tpullm.batch.plan import Row
from tpullm.sched.request import Sample

_MEMORY = 0.98
"""Counts fade by this each step. So drafts that stopped paying are tried again, now and then."""


@dataclass(slots=True)
class _Record:
    accepted: float = 0.0
    rejected: float = 0.0

    def fade(self) -> None:
        self.accepted, self.rejected = _MEMORY * self.accepted, _MEMORY * self.rejected

    def chance(self, prior: float, weight: float) -> float:
        """That a draft is accepted, once those before it have been."""
        return (self.accepted + weight * prior) / (self.accepted + self.rejected + weight)


class DraftLengthPolicy:
    def __init__(self, costs: DraftCosts) -> None:
        self._costs, self._all = costs, _Record()
        self._own: WeakKeyDictionary[Sample, _Record] = WeakKeyDictionary()
        """Of the samples that have had drafts."""

    def note(self, rows: Sequence[Row], samples: Sequence[Sample]) -> None:
        """Of a step that has been committed."""
        self._all.fade()
        for row, sample in zip(rows, samples, strict=True):
            if own := self._own.get(sample):
                own.fade()
            if row.num_drafts:
                made = sample.tokens(row.end - row.num_drafts, row.end)
                accepted = sum(map(int.__eq__, made, row.token_ids[-row.num_drafts :]))
                for record in (self._all, self._own.setdefault(sample, _Record())):
                    record.accepted += accepted
                    record.rejected += accepted < len(made)

    def counts(self, samples: Sequence[Sample], rooms: Sequence[int]) -> list[int]:
        """Those, within `rooms`, that promise the most tokens for the next step's cost."""
        costs, each = self._costs, self._costs.token * (1 + self._costs.drafter)
        usual = self._all.chance(0.8 if costs.drafter else 1.0, 1)
        chances = [own.chance(usual, 2) if (own := self._own.get(s)) else usual for s in samples]
        tokens = float(max(1, sum(not sample.finish for sample in samples)))
        cost = 1 + costs.token * tokens
        price = least = cost / tokens
        counts = best = [0] * len(samples)
        going = [i for i, s in enumerate(samples) if rooms[i] and self._repays(s, chances[i] * price - each)]
        for depth in range(1, max(rooms) + 1):
            if not (going := [i for i in going if rooms[i] >= depth and chances[i] ** depth * least >= each]):
                break
            tokens += sum(chances[i] ** depth for i in going)
            cost += each * len(going) + (0 if costs.in_one_pass and depth > 1 else costs.drafter)
            counts = counts.copy()
            for i in going:
                counts[i] = depth
            if cost / tokens <= least:
                best, least = counts, cost / tokens
        return best

    def _repays(self, sample: Sample, gain: float) -> bool:
        """Whether a `gain` at each token that it may yet have would repay the drafter's reading of it."""
        if not self._costs.reads_prompt or sample in self._own:
            return True
        reading = self._costs.drafter * self._costs.token * sample.num_tokens
        return gain * (sample.rules.max_tokens - len(sample.output_ids)) >= reading
