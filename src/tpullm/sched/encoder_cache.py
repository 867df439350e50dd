"""What the encoder has made, filed by content, and what a step may ask of it."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping

from tpullm.batch.media import EncoderInput, Features, Span
from tpullm.sched.request import Sample


class EncoderCache:
    """An entry is pinned while a running sample has yet to compute it. Of the rest, the newest are kept."""

    def __init__(self) -> None:
        self.features: OrderedDict[bytes, Features] = OrderedDict()
        self._num_tokens = 0

    def keep(self, used: Mapping[bytes, Features]) -> None:
        self.forget(used)
        self.features.update(used)
        self._num_tokens += sum(features.shape[1] for features in used.values())

    def forget(self, keys: Iterable[bytes]) -> None:
        self._num_tokens -= sum(self.features.pop(key).shape[1] for key in keys if key in self.features)

    def trim(self, running: Iterable[Sample], idle_tokens: int) -> None:
        if self._num_tokens <= idle_tokens:
            return
        pinned = {
            span.input.key
            for sample in running
            for span in sample.request.spec.spans_in(sample.num_computed, sample.num_tokens)
        }
        for key in [key for key in reversed(self.features) if key not in pinned]:
            idle_tokens -= self.features[key].shape[1]
            if idle_tokens < 0:
                self.forget([key])


class EncoderWork:
    """The inputs that one plan encodes. Any one input fits the budget, so its first row can always run."""

    def __init__(self, cache: EncoderCache, budget: int) -> None:
        self._cache, self._budget = cache, budget
        self.inputs: dict[bytes, EncoderInput] = {}

    def reach(self, sample: Sample, start: int, end: int) -> int:
        """`end`, or the place before it where the budget runs out or an image begins that cannot be cut."""
        for span in sample.request.spec.spans_in(end - 1, end):
            if span.bidirectional and end < span.end:
                end = max(start, span.start)
        left = self._budget
        for span in self._missing(sample, start, end):
            left -= span.input.num_tokens
            if left < 0:
                return max(start, span.start)
        return end

    def take(self, sample: Sample, start: int, end: int) -> None:
        for span in self._missing(sample, start, end):
            self.inputs[span.input.key] = span.input
            self._budget -= span.input.num_tokens

    def _missing(self, sample: Sample, start: int, end: int) -> Iterable[Span]:
        missing: dict[bytes, Span] = {}
        for span in sample.request.spec.spans_in(start, end):
            if span.input.key not in self._cache.features and span.input.key not in self.inputs:
                missing.setdefault(span.input.key, span)
        return missing.values()
