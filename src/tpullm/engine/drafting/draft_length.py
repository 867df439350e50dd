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
class _Acceptance:
    accepted: float = 0.0
    rejected: float = 0.0

    def fade(self) -> None:
        self.accepted, self.rejected = _MEMORY * self.accepted, _MEMORY * self.rejected

    def chance(self, prior: float, weight: float) -> float:
        """Estimate the chance that a draft is accepted, once those before it have been."""
        return (self.accepted + weight * prior) / (self.accepted + self.rejected + weight)


class DraftLengthPolicy:
    def __init__(self, costs: DraftCosts) -> None:
        self._costs, self._overall = costs, _Acceptance()
        self._by_sample: WeakKeyDictionary[Sample, _Acceptance] = WeakKeyDictionary()
        """Only the samples that have had drafts are here."""

    def record(self, rows: Sequence[Row], samples: Sequence[Sample]) -> None:
        """Count the drafts that a committed step accepted and rejected."""
        self._overall.fade()
        for row, sample in zip(rows, samples, strict=True):
            if acceptance := self._by_sample.get(sample):
                acceptance.fade()
            if row.num_drafts:
                sampled = sample.tokens(row.end - row.num_drafts, row.end)
                accepted = sum(map(int.__eq__, sampled, row.token_ids[-row.num_drafts :]))
                for acceptance in (self._overall, self._by_sample.setdefault(sample, _Acceptance())):
                    acceptance.accepted += accepted
                    acceptance.rejected += accepted < len(sampled)

    def counts(self, samples: Sequence[Sample], limits: Sequence[int]) -> list[int]:
        """Choose the numbers of drafts, within `limits`, that promise the next step's cheapest tokens."""
        costs, draft_cost = self._costs, self._costs.token * (1 + self._costs.drafter)
        usual = self._overall.chance(0.8 if costs.drafter else 1.0, 1)
        chances = [record.chance(usual, 2) if (record := self._by_sample.get(s)) else usual for s in samples]
        tokens = float(max(1, sum(not sample.finish for sample in samples)))
        cost = 1 + costs.token * tokens
        price = cost / tokens
        counts = best = [0] * len(samples)
        going = [
            i for i, s in enumerate(samples) if limits[i] and self._repays(s, chances[i] * price - draft_cost)
        ]
        for depth in range(1, max(limits) + 1):
            going = [i for i in going if limits[i] >= depth and chances[i] ** depth * price >= draft_cost]
            if not going:
                break
            tokens += sum(chances[i] ** depth for i in going)
            cost += draft_cost * len(going) + (0 if costs.in_one_pass and depth > 1 else costs.drafter)
            counts = counts.copy()
            for i in going:
                counts[i] = depth
            if cost / tokens <= price:
                best, price = counts, cost / tokens
        return best

    def _repays(self, sample: Sample, gain: float) -> bool:
        """Tell whether a `gain` at each token still to come would repay the drafter's reading the sample."""
        if not self._costs.reads_prompt or sample in self._by_sample:
            return True
        reading = self._costs.drafter * self._costs.token * sample.num_tokens
        return gain * (sample.rules.max_tokens - len(sample.output_ids)) >= reading
