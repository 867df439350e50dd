"""Writes down what an engine is told and what its executor answers, for a replay without the model."""

import json
import math
import reprlib
import weakref
from collections.abc import Iterable
from dataclasses import asdict
from itertools import chain
from pathlib import Path

from tpullm.config import EngineConfig, Resume
from tpullm.engine import changes
from tpullm.engine.model import LoadedModel
from tpullm.engine.policies import Policies
from tpullm.engine.trace import END, FORMAT, VERSION, LiveFile, Record, Trace, row_entry
from tpullm.params import SamplingParams
from tpullm.sched.policies import max_waiting, preempts
from tpullm.sched.request import NO_REQUEST_INTERVENTIONS, Request, RequestInterventions


class Recorder(changes.Observer):
    """With a path, each operation is also written there as it ends, so that a crash loses little."""

    def __init__(
        self, model: LoadedModel, config: EngineConfig, resume: Resume, policies: Policies, path: Path | None
    ) -> None:
        self._tokenizer, self._has_several_steps = model.tokenizer, config.num_scheduler_steps > 1
        max_drafts = config.speculation.num_speculative_tokens if config.speculation else 0
        self._has_own_eviction = not isinstance(policies.eviction, str)
        self._has_own_routing = not isinstance(policies.routing, str)
        self._header = {
            "format": FORMAT,
            "version": VERSION,
            "limits": _as_json(asdict(model.limits)),
            "vocabulary": _as_json(asdict(model.vocabulary)),
            "shape": asdict(model.shape),
            "special_token_ids": sorted(model.tokenizer.special_token_ids) if model.tokenizer else None,
            "options": {
                "enable_prefix_caching": bool(config.enable_prefix_caching),
                "scheduling_policy": _name(policies.scheduling),
                **({} if policies.eviction == "lru" else {"prefix_eviction": _name(policies.eviction)}),
                **({} if policies.routing == "prefix" else {"routing_policy": _name(policies.routing)}),
                **_if_set(policy_preempts=preempts(policies.scheduling)),
                **_if_set(max_waiting=int(max_waiting(policies.scheduling) or 0)),
                "num_speculative_tokens": max_drafts,
                "max_logprobs": config.max_logprobs,
                **_if_set(num_scheduler_steps=self._has_several_steps and config.num_scheduler_steps),
                **_if_set(data_parallel_size=bool(model.others) and config.data_parallel_size),
            },
            "resume": asdict(resume),
        }
        self._records: list[Record] = []
        self._last: tuple[changes.Change | None, int] = (None, 0)
        """The latest change, and where its record goes."""
        self._spelt: set[int] = set()
        self._file = LiveFile(path, self._header, self._records) if path else None
        if self._file:
            weakref.finalize(self, self._file.close)

    def trace(self) -> Trace:
        return Trace(self._header, tuple(self._records), _source=self._file.path if self._file else None)

    def apply(self, change: changes.Change) -> None:
        """A change that is repeated after an interrupt takes the place of its first record."""
        if isinstance(change, changes.Closed):
            self.settled()
            return self._file.close([END]) if self._file else None
        if change is not self._last[0]:
            # Only now is the record before certain to stay as it is.
            self._spelt.update(map(int, self._records[-1].get("bytes", ()) if self._records else ()))
            self._last = (change, len(self._records))
        self._records[self._last[1] :] = [self._record_of(change)]

    def settled(self) -> None:
        self._last = (None, 0)  # it cannot come again, and may hold weights or pictures
        if self._file:
            self._file.catch_up()

    def _record_of(self, change: changes.Change) -> Record:
        match change:
            case changes.Added(request):
                return self._add_record(request)
            case changes.Aborted(requests):
                return {"op": "abort", "ids": [request.id for request in requests]}
            case changes.WeightsUpdated():
                return {"op": "update_weights", "version": change.version, **_if_set(keep_kv=change.keep_kv)}
            case changes.Planned():
                ranks = self._has_own_eviction and list(map(list, change.decision.block_ranks.items()))
                return _plan_record(change) | _if_set(block_ranks=ranks)
            case changes.Executed():
                return self._result_record(change)
            case changes.Committed(decision):
                samples = list(enumerate(decision.samples))
                drafts = {str(row): list(sample.drafts) for row, sample in samples if sample.drafts}
                finished = {str(row): sample.finish.reason for row, sample in samples if sample.finish}
                return {"op": "commit", "drafts": drafts, "finished": finished}
            case changes.Rebuilt(replica):
                return {"op": "rebuild", **_if_set(replica=replica)}
        return {"op": "reset_prefix_cache"}

    def _add_record(self, request: Request) -> Record:
        spec, reply = request.spec, request.spec.rules.reply
        return {
            "op": "add",
            "id": request.id,
            "prompt": spec.prompt,
            "prompt_token_ids": list(spec.prompt_token_ids),
            "cache_salt": spec.cache_salt,
            "spans": [
                [span.start, span.input.num_tokens, span.input.key.hex(), *[True] * span.bidirectional]
                for span in spec.spans
            ],
            "adapter": spec.adapter and spec.adapter.key.hex(),
            "scored_from": spec.scored_from,
            **_if_set(adapter_version=spec.adapter_version, forked_from=list(request.forked_from or ())),
            **_if_set(needs_host=self._has_several_steps and spec.needs_host),
            "params": _params(spec.params),
            **_interventions(spec.interventions),
            "priority": request.priority,
            "time": request.arrival_time,
            "metadata": _as_json(request.metadata),
            "bytes": self._spellings(spec.prompt_token_ids[-4 - len(reply.sampled_ids if reply else ()) :]),
            **_if_set(replica=self._has_own_routing and request.replica),
            **_if_set(reply=reply and reply.record()),
        }

    def _result_record(self, change: changes.Executed) -> Record:
        results = change.results
        return {
            "op": "result",
            "time": change.time,
            "token_ids": results.token_ids,
            "errors": {str(logits_row): text for logits_row, text in results.errors.items()},
            "corrupt": results.corrupt,
            "scored_ids": results.scored_ids,
            "logprobs": [list(map(_number, row)) for row in results.logprobs],
            "ranks": results.ranks,
            "bytes": self._spellings(chain(results.token_ids, *results.scored_ids)),
            **_if_set(replica=change.replica),
        }

    def _spellings(self, token_ids: Iterable[int]) -> dict[str, str]:
        """Return the bytes of the tokens that are new to the trace, from which a replay makes its text."""
        if self._tokenizer is None:
            return {}
        new_ids = (id_ for id_ in token_ids if id_ not in self._spelt)
        return {str(id_): self._tokenizer.token_bytes(id_).hex() for id_ in new_ids}


def _plan_record(change: changes.Planned) -> Record:
    decision = change.decision
    return {
        "op": "plan",
        "step": change.step,
        "time": change.time,
        "rows": list(map(row_entry, decision.plan.rows)),
        "choices": [[[s.request.arrival, s.index] for s in answer] for answer in decision.policy_choices],
        **_if_set(grants=decision.policy_grants, drops=decision.policy_drops, replica=change.replica),
    }


def _name(policy: object) -> str | None:
    return policy if isinstance(policy, str) else None


def _if_set(**fields: object) -> Record:
    """Leave out the fields that say nothing."""
    return {name: value for name, value in fields.items() if value}


def _interventions(interventions: RequestInterventions) -> Record:
    """Record what a replay needs of interventions: which KV is alike, and which positions are captured."""
    if interventions is NO_REQUEST_INTERVENTIONS:
        return {}
    edits = {site: function.key.hex() for site, function in interventions.edits if function.shift is None}
    sites = {"captured": list(interventions.captured), "routed": list(interventions.routed)}
    return {"hooks": {**sites, "first": interventions.first, "edits": edits}}


def _params(params: SamplingParams) -> Record:
    changed = params.changed()
    fields = {name: list(value) if isinstance(value, tuple) else value for name, value in changed.items()}
    if params.logit_bias is not None:
        fields["logit_bias"] = {str(token): _number(bias) for token, bias in params.logit_bias.items()}
    if params.steering is not None:
        fields["steering"] = {str(layer): list(vector) for layer, vector in params.steering.items()}
    if params.structured_outputs:
        fields["structured_outputs"] = list(params.structured_outputs.source)
    if params.logits_processors:
        fields["logits_processors"] = [reprlib.repr(processor) for processor in params.logits_processors]
    if params.edit:
        fields["edit"] = {site: reprlib.repr(function) for site, function in params.edit.items()}
    if params.logits_transform:
        fields["logits_transform"] = reprlib.repr(params.logits_transform)
    if method := params.kv_compression:
        points = {"budget": method.budget, "start": method.start, "every": method.every}
        fields["kv_compression"] = {"method": type(method).__name__, **points}
    return fields


def _number(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def _as_json(value: object) -> object:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return reprlib.repr(value)
