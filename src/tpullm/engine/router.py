"""Chooses a request's replica."""

from collections.abc import Sequence
from weakref import WeakValueDictionary

from tpullm.engine.changes import Added, Change, Observer
from tpullm.sched.request import Request
from tpullm.sched.scheduler import Scheduler


class ReplicaRouter(Observer):
    def __init__(self, schedulers: Sequence[Scheduler]) -> None:
        self._schedulers = schedulers
        self._promised = [WeakValueDictionary[bytes, Request]() for _ in schedulers]
        """By a block's hash, the latest request to have it. It may not be cached yet."""

    def choose(self, request: Request) -> int:
        """Return the replica that has most of the prompt, or soon will, unless it is much the busiest."""
        loads = [len(scheduler.running) + len(scheduler.waiting) for scheduler in self._schedulers]
        least = min(loads)
        eligible = [index for index, load in enumerate(loads) if load - least <= 4 + least // 4]
        return min(eligible, key=lambda index: (-self._num_known_blocks(request, index), loads[index]))

    def apply(self, change: Change) -> None:
        if isinstance(change, Added) and not change.parent:  # a fork's hashes are its parent's
            request = change.request
            hashes = self._schedulers[request.replica].names_of(request.samples[0])
            self._promised[request.replica].update(dict.fromkeys(hashes, request))

    def _num_known_blocks(self, request: Request, index: int) -> int:
        scheduler, promised = self._schedulers[index], self._promised[index]
        hashes = scheduler.names_of(request.samples[0])
        for count in range(len(hashes), 0, -1):  # from the end, since a window's earlier blocks are not kept
            other = promised.get(hashes[count - 1])
            if (0, hashes[count - 1]) in scheduler.pool.block_of or (other and not other.finished):
                return count
        return 0
