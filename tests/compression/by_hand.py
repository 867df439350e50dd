"""Compresses a sample on an engine's executor, with no scheduler."""

from dataclasses import replace

import numpy as np

from tpullm.batch.compression import KVHistory
from tpullm.batch.inputs import Batch, Ragged
from tpullm.batch.interventions import Interventions
from tpullm.batch.sampling import GREEDY, SamplingMetadata


class Sample:
    """Its blocks lie in the pool in reverse."""

    def __init__(self, engine, method):
        self.executor = engine.core.model.executor
        limits = self.executor.pools.limits
        self.block_size = limits.block_size
        self.blocks = np.array(limits.pools[0], np.int32)[::-1][: limits.max_blocks_per_row]
        self.history = KVHistory(method, self.executor.kv_layers)
        self.first = self.end = 0

    @property
    def slots(self):
        blocks, offsets = np.divmod(np.arange(self.first, self.end), self.block_size)
        return self.blocks[blocks] * self.block_size + offsets

    def run(self, token_ids):
        """Return the likeliest next token, and its logprob."""
        count, (gone, floor) = len(token_ids), divmod(self.first, self.block_size)
        start, dropped = self.end - gone * self.block_size, [range(gone)] if gone else ()
        ragged = Ragged.of([start], [count], self.blocks[None, gone:], self.block_size, dropped, [floor])
        batch = Batch(np.array(token_ids, np.int32), (ragged,), np.array([count - 1], np.int32))
        batch = replace(batch, interventions=Interventions(self.history.sites))
        sampling = SamplingMetadata.of([GREEDY], num_logprobs=0)
        output = self.executor.collect(self.executor.launch(batch, sampling))
        self.history.observe(output.captured, slice(0, count), self.end)
        self.end += count
        return output.token_ids.item(), output.scores.logprobs[0, 0].item()

    def compress(self):
        kept = self.history.choose(self.executor, self.slots, self.end)
        self.history.apply(self.executor, kept, self.slots)
        self.first = self.end - self.history.method.budget
