"""The default choice of replica. A trace does not record it, so stored traces depend on these rules."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary, WeakValueDictionary

from tpullm.engine.changes import Added, Change, Observer, Rebuilt, WeightsUpdated
from tpullm.sched.request import Request
from tpullm.sched.scheduler import Scheduler


class ReplicaRouter(Observer):
    def __init__(self, schedulers: Sequence[Scheduler]) -> None:
        self._schedulers = schedulers
        self._epochs = [0] * len(schedulers)
        """How many updates of the weights have kept each replica's KV since its pool was last emptied."""
        self._promised = [WeakValueDictionary[tuple[int, bytes], Request]() for _ in schedulers]
        """By an epoch and a key, the latest request to have that prefix. It may not be cached yet."""
        self._keys = WeakKeyDictionary[Request, list[bytes]]()

    def choose(self, request: Request) -> int:
        """Return the replica that has most of the prompt, or soon will, unless it is much the busiest."""
        loads = [len(scheduler.running) + len(scheduler.waiting) for scheduler in self._schedulers]
        least = min(loads)
        eligible = [index for index, load in enumerate(loads) if load - least <= 4 + least // 4]
        return min(eligible, key=lambda index: (-self._num_known_blocks(request, index), loads[index]))

    def apply(self, change: Change) -> None:
        match change:
            case Added(request, parent=None):  # a fork's blocks are its parent's
                for key in self._prefix_keys(request):
                    self._promised[request.replica][self._epochs[request.replica], key] = request
            case WeightsUpdated():
                self._epochs = [epoch + 1 if change.keep_kv else 0 for epoch in self._epochs]
            case Rebuilt(replica):
                self._epochs[replica] = 0

    def _num_known_blocks(self, request: Request, index: int) -> int:
        scheduler, promised = self._schedulers[index], self._promised[index]
        hashes, keys = scheduler.names_of(request.samples[0]), self._prefix_keys(request)
        for count in range(len(hashes), 0, -1):  # from the end, since a window's earlier blocks are not kept
            other = promised.get((self._epochs[index], keys[count - 1]))
            if (0, hashes[count - 1]) in scheduler.pool.block_of or (other and not other.finished):
                return count
        return 0

    def _prefix_keys(self, request: Request) -> list[bytes]:
        """Hash the prompt's blocks without the weights, since a live request recomputes under new ones."""
        if request not in self._keys:
            sample, scheduler, keys = request.samples[0], self._schedulers[0], [b""]
            for index in range(len(scheduler.names_of(sample))):
                identity = sample.block_identity(index, scheduler.limits.block_size)
                keys.append(identity._replace(weights=[], prefix=keys[-1]).digest())
            self._keys[request] = keys[1:]
        return self._keys[request]
