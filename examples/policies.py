"""Policies for `Engine(scheduling_policy=...)`. Run this file to compare the first four."""

import math
from collections import Counter

from tpullm import SamplingParams
from tpullm.testing import toy_engine


class InOrder:
    def order(self, requests, state):
        return requests

    def victim(self, running, state):
        return running[-1]


class AdmissionControl(InOrder):
    """Admits a request only if the pool could hold it, and all before it, at their longest.

    Nothing is ever preempted, at the price of smaller batches. Every request needs a `max_tokens`.
    """

    def grant(self, request, state, wanted):
        if any(_same(request, other) for other in state.running):
            return wanted
        place = next(index for index, other in enumerate(state.waiting) if _same(request, other))
        before = [*state.running, *state.waiting[:place]]
        lengths = [view.num_prompt_tokens + view.params.max_tokens for view in (*before, request)]
        needed = sum(math.ceil(length / state.block_size) for length in lengths)
        return wanted if needed <= state.num_blocks or not before else 0


class DecodeFirst(InOrder):
    """While anything decodes, one prompt at a time is computed, `chunk` tokens a step."""

    def __init__(self, chunk=64):
        self.chunk = chunk

    def order(self, requests, state):
        return sorted(requests, key=lambda request: not _is_decoding(request))

    def grant(self, request, state, wanted):
        if _is_decoding(request) or not any(map(_is_decoding, state.running)):
            return wanted
        first = next(view for view in (*state.running, *state.waiting) if not _is_decoding(view))
        return min(wanted, self.chunk) if _same(request, first) else 0


class StreamingLLM(InOrder):
    """A token sees the first `sinks` blocks, the `window` blocks before its own, and its own.

    So a pool of `sinks + window + 1` blocks serves a text of any length up to `max_model_len`.
    """

    def __init__(self, sinks=1, window=8):
        self.sinks, self.window = sinks, window

    def drop_blocks(self, request, state):
        return range(self.sinks, request.num_computed_tokens // state.block_size - self.window)

    def grant(self, request, state, wanted):
        # A row ends wherever a block is due to go, so what a token sees does not depend on the chunking.
        block = max(request.num_computed_tokens // state.block_size, self.sinks + self.window)
        return min(wanted, (block + 1) * state.block_size - request.num_computed_tokens)


class LongestPrefixFirst(InOrder):
    """Serves first whoever has most in the prefix cache, before that is evicted."""

    max_waiting = 64  # each of them is looked up at every step

    def order(self, requests, state):
        return sorted(requests, key=lambda request: -request.num_cached_tokens)


class ShortestRemaining(InOrder):
    """Serves the request with the least left to generate, even if it must preempt. All need `max_tokens`."""

    max_waiting = 256

    def order(self, requests, state):
        return sorted(requests, key=_remaining)

    def preempt(self, waiting, running, state):
        longer = [request for request in running if _remaining(request) > _remaining(waiting)]
        victims, num_free = [], state.num_free_blocks
        while longer and (not victims or num_free * state.block_size < waiting.num_tokens):
            victims.append(longer.pop())
            num_free += len(victims[-1].block_ids)
        return victims


class FairShare(InOrder):
    """Gives each tenant, which `metadata` names, an equal share of the samples that run."""

    max_waiting = 256

    def order(self, requests, state):
        # Running requests count first, so a waiting one's turn is how many of its tenant's are ahead of it.
        counts, turns = Counter(), {}
        for request in sorted(requests, key=lambda request: not request.block_ids):
            turns[request] = counts[request.metadata]
            counts[request.metadata] += 1
        return sorted(requests, key=turns.get)

    def preempt(self, waiting, running, state):
        counts = Counter(request.metadata for request in running)
        greediest = running[-1]
        return [greediest] if counts[greediest.metadata] > counts[waiting.metadata] + 1 else []


def _remaining(view):
    return view.params.max_tokens - view.num_output_tokens


def _same(view, other):
    return (view.arrival, view.sample_index) == (other.arrival, other.sample_index)


def _is_decoding(view):
    return view.num_output_tokens > 0 and view.num_computed_tokens >= view.num_prompt_tokens


if __name__ == "__main__":
    for policy in (InOrder(), AdmissionControl(), DecodeFirst(chunk=16), StreamingLLM(window=2)):
        engine = toy_engine(scheduling_policy=policy, num_blocks=24, max_num_batched_tokens=128)
        engine.generate([[i] * 60 for i in range(8)], SamplingParams(max_tokens=100), use_tqdm=False)
        steps, preemptions = engine.state().num_steps, engine.stats().num_preemptions
        print(f"{type(policy).__name__}: {steps} steps, {preemptions} preemptions")
