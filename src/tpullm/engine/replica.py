"""A replica is one copy of the model, with the scheduler of its KV pool. Most engines have one."""

from tpullm.config import EngineConfig
from tpullm.engine.changes import Aborted, Added, CacheReset, Change, Executed, Planned, WeightsUpdated
from tpullm.engine.drafting.speculator import Speculator
from tpullm.engine.ledger import Ledger
from tpullm.engine.model import LoadedModel
from tpullm.sched.policies import Policy
from tpullm.sched.request import Request, Sample
from tpullm.sched.scheduler import Scheduler


class Replica:
    def __init__(
        self, index: int, model: LoadedModel, config: EngineConfig, policy: str | Policy, ledger: Ledger
    ) -> None:
        self.index, self.model, self._ledger = index, model, ledger
        speculation = config.speculation
        max_drafts = speculation.num_speculative_tokens if speculation else 0
        self.scheduler = Scheduler(
            model.limits, policy, config.enable_prefix_caching, max_drafts, config.num_scheduler_steps
        )
        self.speculator = Speculator(speculation, model) if speculation else None
        self.is_mid_change = False
        """If the next call finds this set, it rebuilds the scheduler from the ledger."""

    def requests(self) -> list[Request]:
        return [request for request in self._ledger.live.values() if request.replica == self.index]

    def samples(self) -> list[Sample]:
        return [sample for request in self.requests() for sample in request.samples]

    def apply(self, change: Change) -> None:
        """Bring the scheduler up to date with a change that the ledger has applied."""
        scheduler = self.scheduler
        match change:
            case Planned(decision=decision):
                self._ledger.outbox.events += scheduler.reserve(decision)
            case Executed(decision=decision, results=results):
                corrupt = {decision.sample_of(logits_row) for logits_row in results.corrupt}
                scheduler.commit(decision, corrupt, change.features)
            case Added(request, parent):
                for sample in request.samples:
                    scheduler.add(sample, parent)
            case Aborted(requests):
                for request in requests:
                    if request.replica == self.index:
                        self._remove_aborted(request)
            case WeightsUpdated(keep_kv=True):
                scheduler.keep_kv()
            case WeightsUpdated():
                scheduler.restart(self.samples())
            case CacheReset():
                scheduler.reset_prefix_cache()

    def _remove_aborted(self, request: Request) -> None:
        for sample in request.samples:
            if sample.finish and sample.finish.reason == "abort":  # the others left when they ended
                self.scheduler.remove(sample)
