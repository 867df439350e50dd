"""The features that the encoder has made, filed by content."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping

from tpullm.batch.media import Features, Span
from tpullm.batch.plan import Row
from tpullm.config import Limits
from tpullm.sched.cache_kind import CacheKind, Sketch
from tpullm.sched.request import Sample


class EncoderCache(CacheKind):
    """An entry is pinned while a running sample has yet to pass it. Of the rest, the newest are kept.

    Any one input fits the encoder's budget, so a step's first row can always run.
    """

    def __init__(self, limits: Limits, running: Iterable[Sample]) -> None:
        self._limits, self._running = limits, running
        self.features: OrderedDict[bytes, Features] = OrderedDict()
        self._num_tokens = 0

    def reach(self, sketch: Sketch, sample: Sample, row: Row, end: int) -> int:
        """Stop before an image that cannot be cut, or whose encoding would pass the budget."""
        if not sample.request.spec.spans:
            return end
        for span in sample.request.spec.spans_in(end - 1, end):
            if span.bidirectional and end < span.end:
                end = max(row.start, span.start)
        budget = self._limits.encoder_budget - sum(job.num_tokens for job in sketch.encodes.values())
        for span in self._missing(sketch, sample, row.start, end):
            budget -= span.input.num_tokens
            if budget < 0:
                return max(row.start, span.start)
        return end

    def allocate(self, sketch: Sketch, sample: Sample, row: Row) -> Row:
        if sample.request.spec.spans:
            for span in self._missing(sketch, sample, row.start, row.end):
                sketch.encodes[span.input.key] = span.input
        return row

    def release(self, sample: Sample) -> None:
        self.trim()

    def distrust(self, sample: Sample) -> None:
        self.forget([span.input.key for span in sample.request.spec.spans])

    def reset(self) -> None:
        self._keep_idle(0)

    def keep(self, used: Mapping[bytes, Features]) -> None:
        self.forget(used)
        self.features.update(used)
        self._num_tokens += sum(features.shape[1] for features in used.values())

    def forget(self, keys: Iterable[bytes]) -> None:
        self._num_tokens -= sum(self.features.pop(key).shape[1] for key in keys if key in self.features)

    def trim(self) -> None:
        self._keep_idle(self._limits.encoder_cache)

    def _keep_idle(self, num_tokens: int) -> None:
        """Forget the oldest entries that are not pinned, until they have no more than `num_tokens`."""
        if self._num_tokens <= num_tokens:
            return
        pinned = {
            span.input.key
            for sample in self._running
            for span in sample.request.spec.spans_in(sample.num_computed, sample.num_tokens)
        }
        for key in [key for key in reversed(self.features) if key not in pinned]:
            num_tokens -= self.features[key].shape[1]
            if num_tokens < 0:
                self.forget([key])

    def _missing(self, sketch: Sketch, sample: Sample, start: int, end: int) -> Iterable[Span]:
        missing: dict[bytes, Span] = {}
        for span in sample.request.spec.spans_in(start, end):
            if span.input.key not in self.features and span.input.key not in sketch.encodes:
                missing.setdefault(span.input.key, span)
        return missing.values()
