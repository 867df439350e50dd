"""Chooses a request's replica."""

from collections.abc import Sequence
from weakref import WeakValueDictionary

from tpullm.engine.changes import Added, Change, Observer
from tpullm.sched.request import Request
from tpullm.sched.scheduler import Scheduler


class Router(Observer):
    """The one that has the most of its prompt, or soon will, unless that one is much the busier."""

    def __init__(self, schedulers: Sequence[Scheduler]) -> None:
        self._schedulers = schedulers
        self._promised = [WeakValueDictionary[bytes, Request]() for _ in schedulers]
        """By a block's hash, the latest request to have it. It may not be cached yet."""

    def choose(self, request: Request) -> int:
        loads = [len(scheduler.running) + len(scheduler.waiting) for scheduler in self._schedulers]
        least = min(loads)
        eligible = [index for index, load in enumerate(loads) if load - least <= 4 + least // 4]
        return min(eligible, key=lambda index: (-self._blocks_at_hand(request, index), loads[index]))

    def apply(self, change: Change) -> None:
        if isinstance(change, Added) and not change.parent:  # a fork's hashes are its parent's
            request = change.request
            hashes = self._schedulers[request.replica].names_of(request.samples[0])
            self._promised[request.replica].update(dict.fromkeys(hashes, request))

    def _blocks_at_hand(self, request: Request, index: int) -> int:
        """From the end, since a window's earlier blocks are not kept."""
        scheduler, promised = self._schedulers[index], self._promised[index]
        names = scheduler.names_of(request.samples[0])
        for count in range(len(names), 0, -1):
            other = promised.get(names[count - 1])
            if (0, names[count - 1]) in scheduler.pool.block_of or (other and not other.finished):
                return count
        return 0
