"""Writes down what an engine is told and what its executor answers."""

import json
import math
import os
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path

from tpullm.config import EngineConfig, Resume
from tpullm.errors import ConfigError
from tpullm.model_source import LoadedModel
from tpullm.observer import Observer
from tpullm.params import SamplingParams
from tpullm.request import Request
from tpullm.results import Results
from tpullm.sched.planner import Decision
from tpullm.tracing.trace import END, FORMAT, VERSION, Record, Trace, encode, row_entry


class Recorder(Observer):
    def __init__(
        self,
        model: LoadedModel,
        config: EngineConfig,
        resume: Resume,
        policy: object,
        path: str | os.PathLike[str] | None,
    ) -> None:
        """With a path, each operation is also written there as it ends, so that a crash loses little."""
        self._model = model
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
            },
            "resume": asdict(resume),
        }
        self._records: list[Record] = []
        self._last: tuple[str, object, int] = ("", None, 0)
        self._spelt: set[int] = set()
        self._path = None if path is None else Path(path).expanduser().absolute()
        self._written = (0, len(encode([self._header])))
        if self._path:
            try:
                self._path.write_bytes(encode([self._header]))
            except OSError as error:
                raise ConfigError(f"record={str(path)!r} cannot be written: {error.strerror}") from None

    def trace(self) -> Trace:
        return Trace(self._header, tuple(self._records))

    def added(self, request: Request) -> None:
        order = request.order
        self._append(
            "add",
            request,
            id=request.id,
            prompt=order.prompt,
            prompt_token_ids=list(order.prompt_token_ids),
            cache_salt=order.cache_salt,
            spans=[[span.start, span.input.num_tokens, span.input.key.hex()] for span in order.spans],
            adapter=order.adapter and order.adapter.key.hex(),
            scored_from=order.scored_from,
            params=_params(order.params),
            priority=request.priority,
            time=request.arrival_time,
            metadata=_as_json(request.metadata),
            bytes=self._spellings(order.prompt_token_ids[-4:]),
        )

    def aborted(self, requests: Sequence[Request]) -> None:
        self._append("abort", requests, ids=[request.id for request in requests])

    def cache_reset(self) -> None:
        self._append("reset_prefix_cache", object())

    def weights_updated(self, version: int) -> None:
        if self._records[-1:] != [{"op": "update_weights", "version": version}]:
            self._append("update_weights", object(), version=version)

    def planned(self, step: int, decision: Decision, now: float) -> None:
        rows = list(map(row_entry, decision.plan.rows))
        choices = [[[s.request.arrival, s.index] for s in answer] for answer in decision.policy_choices]
        self._append("plan", decision, step=step, time=now, rows=rows, choices=choices)

    def executed(self, decision: Decision, results: Results, now: float) -> None:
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
        )

    def committed(self, decision: Decision) -> None:
        samples = decision.samples
        self._append(
            "commit",
            decision,
            drafts={str(i): list(sample.drafts) for i, sample in enumerate(samples) if sample.drafts},
            finished={str(i): sample.finish.reason for i, sample in enumerate(samples) if sample.finish},
        )

    def rebuilt(self) -> None:
        self._append("rebuild", object())

    def settled(self) -> None:
        self._write([])

    def closed(self) -> None:
        self._write([END])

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

    def _write(self, ending: list[Record]) -> None:
        if self._path:
            count, offset = self._written
            with self._path.open("r+b") as file:
                file.seek(offset)
                file.write(encode([*self._records[count:], *ending]))
                self._written = (len(self._records), file.tell())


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
    return fields


def _number(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def _as_json(value: object) -> object:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return reprlib.repr(value)
