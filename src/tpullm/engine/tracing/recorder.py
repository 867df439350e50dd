"""Writes down what an engine is told and what its executor answers."""

import json
import math
import reprlib
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path

from tpullm.batch.results import CheckedOutput
from tpullm.config import EngineConfig, Resume
from tpullm.engine.model import LoadedModel
from tpullm.engine.observer import Observer
from tpullm.engine.tracing.live_file import LiveFile
from tpullm.engine.tracing.trace import END, FORMAT, VERSION, Record, Trace, row_entry
from tpullm.params import SamplingParams
from tpullm.sched.captures import NO_HOOKS, RequestHooks
from tpullm.sched.planner import Decision
from tpullm.sched.request import Request


class Recorder(Observer):
    def __init__(
        self,
        model: LoadedModel,
        config: EngineConfig,
        resume: Resume,
        policy: object,
        path: Path | None,
    ) -> None:
        """With a path, each operation is also written there as it ends, so that a crash loses little."""
        self._model, self._loops = model, config.num_scheduler_steps > 1
        self._header = {
            "format": FORMAT,
            "version": VERSION,
            "limits": _as_json(asdict(model.limits)),
            "vocabulary": _as_json(asdict(model.vocabulary)),
            "shape": asdict(model.shape),
            "special_token_ids": sorted(model.tokenizer.special_token_ids) if model.tokenizer else None,
            "options": {
                "enable_prefix_caching": bool(config.enable_prefix_caching),
                "scheduling_policy": policy if isinstance(policy, str) else None,
                "num_speculative_tokens": config.speculation.num_speculative_tokens
                if config.speculation
                else 0,
                "max_logprobs": config.max_logprobs,
                **_given(num_scheduler_steps=self._loops and config.num_scheduler_steps),
                **_given(data_parallel_size=bool(model.others) and config.data_parallel_size),
            },
            "resume": asdict(resume),
        }
        self._records: list[Record] = []
        self._last: tuple[str, object, int] = ("", None, 0)
        self._spelt: set[int] = set()
        self._file = LiveFile(path, self._header, self._records) if path else None
        if self._file:
            weakref.finalize(self, self._file.close)

    def trace(self) -> Trace:
        return Trace(self._header, tuple(self._records), _source=self._file.path if self._file else None)

    def added(self, request: Request) -> None:
        spec, reply = request.spec, request.spec.rules.reply
        self._append(
            "add",
            request,
            id=request.id,
            prompt=spec.prompt,
            prompt_token_ids=list(spec.prompt_token_ids),
            cache_salt=spec.cache_salt,
            spans=[
                [span.start, span.input.num_tokens, span.input.key.hex(), *[True] * span.bidirectional]
                for span in spec.spans
            ],
            adapter=spec.adapter and spec.adapter.key.hex(),
            scored_from=spec.scored_from,
            **_given(adapter_version=spec.adapter_version, forked_from=list(request.forked_from or ())),
            **_given(needs_host=self._loops and spec.needs_host),
            params=_params(spec.params),
            **_hooks(spec.hooks),
            priority=request.priority,
            time=request.arrival_time,
            metadata=_as_json(request.metadata),
            bytes=self._spellings(spec.prompt_token_ids[-4 - len(reply.sampled_ids if reply else ()) :]),
            **_given(reply=reply and reply.record()),
        )

    def aborted(self, requests: Sequence[Request]) -> None:
        self._append("abort", requests, ids=[request.id for request in requests])

    def cache_reset(self) -> None:
        self._append("reset_prefix_cache", object())

    def weights_updated(self, version: int, keep_kv: bool) -> None:
        fields = {"version": version, **_given(keep_kv=keep_kv)}
        if self._records[-1:] != [{"op": "update_weights", **fields}]:
            self._append("update_weights", object(), **fields)

    def planned(self, step: int, decision: Decision, now: float) -> None:
        rows = list(map(row_entry, decision.plan.rows))
        choices = [[[s.request.arrival, s.index] for s in answer] for answer in decision.policy_choices]
        answers = _given(grants=decision.policy_grants, drops=decision.policy_drops, replica=decision.replica)
        self._append("plan", decision, step=step, time=now, rows=rows, choices=choices, **answers)

    def executed(self, decision: Decision, results: CheckedOutput, now: float) -> None:
        self._append(
            "result",
            results,
            time=now,
            token_ids=results.token_ids,
            errors={str(draw): text for draw, text in results.errors.items()},
            corrupt=results.corrupt,
            scored_ids=results.scored_ids,
            logprobs=[list(map(_number, row)) for row in results.logprobs],
            ranks=results.ranks,
            bytes=self._spellings(chain(results.token_ids, *results.scored_ids)),
            **_given(replica=decision.replica),
        )

    def committed(self, decision: Decision) -> None:
        samples = decision.samples
        self._append(
            "commit",
            decision,
            drafts={str(i): list(sample.drafts) for i, sample in enumerate(samples) if sample.drafts},
            finished={str(i): sample.finish.reason for i, sample in enumerate(samples) if sample.finish},
        )

    def rebuilt(self, replica: int) -> None:
        self._append("rebuild", object(), **_given(replica=replica))

    def settled(self) -> None:
        if self._file:
            self._file.catch_up()

    def closed(self) -> None:
        if self._file:
            self._file.close([END])

    def _append(self, op: str, subject: object, **fields: object) -> None:
        """A call that is repeated after an interrupt takes the place of the first."""
        if self._last[0] != op or self._last[1] is not subject:
            # Only now is the record before certain to stay as it is.
            self._spelt.update(map(int, self._records[-1].get("bytes", ()) if self._records else ()))
            self._last = (op, subject, len(self._records))
        self._records[self._last[2] :] = [{"op": op, **fields}]

    def _spellings(self, token_ids: Iterable[int]) -> dict[str, str]:
        """The bytes of tokens that are new to the trace, from which a replay makes its text."""
        tokenizer = self._model.tokenizer
        return (
            {str(i): tokenizer.token_bytes(i).hex() for i in token_ids if i not in self._spelt}
            if tokenizer
            else {}
        )


def _given(**fields: object) -> Record:
    """Fields that a record has only where they say something."""
    return {name: value for name, value in fields.items() if value}


def _hooks(hooks: RequestHooks) -> Record:
    """A replay needs to know which KV is alike, and which positions are owed."""
    if hooks is NO_HOOKS:
        return {}
    edits = {site: function.key.hex() for site, function in hooks.edits if function.shift is None}
    return {
        "hooks": {
            "captured": list(hooks.captured),
            "routed": list(hooks.routed),
            "first": hooks.first,
            "edits": edits,
        }
    }


def _params(params: SamplingParams) -> Record:
    fields = {
        name: list(value) if isinstance(value, tuple) else value for name, value in params.changed().items()
    }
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
    return fields


def _number(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def _as_json(value: object) -> object:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return reprlib.repr(value)
