"""The rules about pictures, adapters, steering, captures and edits."""

from collections.abc import Iterator

from tpullm.batch.inputs import NO_ADAPTER, Batch
from tpullm.sched.invariants.breach import Breach
from tpullm.sched.planner import Decision
from tpullm.sched.request import RequestSpec
from tpullm.sched.scheduler import Scheduler


def idle_features(scheduler: Scheduler) -> Iterator[Breach]:
    needed = {
        span.input.key
        for sample in scheduler.running
        for span in sample.request.spec.spans
        if span.end > sample.num_computed
    }
    idle = sum(features.shape[1] for key, features in scheduler.encoded.features.items() if key not in needed)
    if idle > scheduler.limits.encoder_cache:
        detail = (
            f"features of {idle} tokens are kept that nobody needs, over {scheduler.limits.encoder_cache}"
        )
        yield Breach("encoder_cache", detail)


def running_adapters(scheduler: Scheduler) -> Iterator[Breach]:
    users = [sample.request for sample in scheduler.running if sample.request.spec.adapter]
    if (count := len({request.spec.adapter for request in users})) > scheduler.limits.max_loras:
        detail = f"{count} adapters run, over max_loras={scheduler.limits.max_loras}"
        yield Breach("adapter_budget", detail, [request.id for request in users])


def encoder_work(scheduler: Scheduler, decision: Decision) -> Iterator[Breach]:
    plan, budget = decision.plan, scheduler.limits.encoder_budget
    missing = {
        span.input.key: row.request_id
        for row, sample in zip(plan.rows, decision.samples, strict=True)
        for span in sample.request.spec.spans
        if span.start < row.end and row.start < span.end and span.input.key not in scheduler.encoded.features
    }
    if sorted(job.key for job in plan.encodes) != sorted(missing):
        yield Breach("encoder_cache", "a step must encode what its rows lack, once each", missing.values())
    if (total := sum(job.num_tokens for job in plan.encodes)) > budget:
        yield Breach("encoder_budget", f"{total} tokens to encode in a budget of {budget}", missing.values())


def token_extras(decision: Decision, batch: Batch) -> Iterator[Breach]:
    at = 0
    for row, sample in zip(decision.plan.rows, decision.samples, strict=True):
        spec = sample.request.spec
        for token, position in enumerate(range(row.start, row.end), at):
            carried = _carried(batch, token)
            for name, value in _wanted(spec, position).items():
                if value != carried[name]:
                    yield Breach("arrays_match_rows", f"token {token} has the wrong {name}", [row.request_id])
        at += row.num_tokens
        read = set(batch.interventions.captures)
        have = sample.captures.end
        if have < row.start or (have < row.end and not read >= set(sample.captures.sites)):
            yield Breach("arrays_match_rows", "a row skips activations that are owed", [row.request_id])


def _carried(batch: Batch, token: int) -> dict[str, object]:
    index = NO_ADAPTER if batch.adapter_indices is None else batch.adapter_indices[token]
    plain, axes = batch.positions, batch.rope_positions
    return {
        "features": [(i.key, i.first + token - i.tokens.start) for i in batch.inserts if token in i.tokens],
        "last visible position": {(g.last_visible - g.positions + plain)[token] for g in batch.groups},
        "edits": tuple((e.site, e.function) for e in batch.interventions.edits if token in e.tokens),
        "adapter": None if index == NO_ADAPTER else batch.adapters[index],
        "RoPE positions": [plain[token]] * 3 if axes is None else axes[:, token].tolist(),
    }


def _wanted(spec: RequestSpec, position: int) -> dict[str, object]:
    axes = [position] * 3
    if spec.positions is not None:
        beyond = position + 1 - spec.positions.shape[1]
        axes = [spec.positions.max() + beyond] * 3 if beyond > 0 else spec.positions[:, position].tolist()
    return {
        "features": [(s.input.key, position - s.start) for s in spec.spans if s.start <= position < s.end],
        "last visible position": {
            max([position, *(s.end - 1 for s in spec.spans if s.bidirectional and s.start <= position)])
        },
        "edits": spec.hooks.edits,
        "adapter": spec.adapter,
        "RoPE positions": axes,
    }
