"""The record of requests: which are live, what they have produced, and what is yet to be reported.

Each change can be repeated without harm, wherever the first attempt stopped. That is
how a change that was interrupted gets finished.
"""

from collections.abc import Iterable, Iterator

from tpullm.batch.choices import packed
from tpullm.batch.plan import Event, Row
from tpullm.batch.results import CheckedOutput
from tpullm.config import Resume
from tpullm.outputs import Finish, Logprob, Logprobs, TokenNote
from tpullm.params import SamplingParams
from tpullm.sched.planner import Decision
from tpullm.sched.request import Request, Sample
from tpullm.text.tokenizers.tokenizer import Tokenizer


class Ledger:
    def __init__(self, tokenizer: Tokenizer | None, resume: Resume) -> None:
        self.live: dict[str, Request] = {}
        self.outbox: dict[Request, None] = {}
        """Requests with news, oldest first. Keyed by the object, since an id is free again once it ends."""
        self.events: list[Event] = []
        """Those that have yet to be reported."""
        self.num_steps = 0
        self.num_arrivals, self.weight_version = resume.num_arrivals, resume.weight_version
        self._tokenizer = tokenizer

    def clear(self) -> None:
        self.live, self.outbox, self.events = {}, {}, []

    def add(self, request: Request) -> None:
        self.live[request.id] = request
        self.num_arrivals = request.arrival + 1

    def abort(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.outbox[request] = None
            for sample in request.samples:
                sample.end(Finish("abort"))
            self.live.pop(request.id, None)

    def outgrow(self, samples: Iterable[Sample]) -> None:
        """End samples that hold the whole pool and need more."""
        for sample in samples:
            self.outbox[sample.request] = None
            sample.end(Finish("length", "kv_capacity"))
            if sample.request.finished:
                self.live.pop(sample.request.id, None)

    def commit(self, decision: Decision, results: CheckedOutput, now: float) -> None:
        first_draw = 0
        for row, sample in zip(decision.plan.rows, decision.samples, strict=True):
            draw, first_draw = first_draw, first_draw + row.num_logits + row.num_steps - 1
            is_decode = row.num_logits == 1 and sample.output_ids and row.end == sample.num_tokens
            if is_decode and sample.rules.ids_suffice and not (results.errors or sample.finish):
                self.outbox[sample.request], sample.request.last_token_ts = None, now
                if sample.extend(results.token_ids[draw:first_draw]):
                    continue
            self._commit_row(row, sample, results, draw, now)
            if sample.finish and self.live.get(row.request_id) is sample.request and sample.request.finished:
                del self.live[row.request_id]
        if results.captured:
            _keep_captured(decision, results)

    def new_weights(self, version: int) -> None:
        self.weight_version = version
        for sample in self.live_samples():
            sample.versions += ((len(sample.output_ids), version + sample.request.spec.adapter_version),)

    def live_samples(self) -> Iterator[Sample]:
        return (sample for request in self.live.values() for sample in request.samples)

    def _commit_row(
        self, row: Row, sample: Sample, results: CheckedOutput, first_draw: int, now: float
    ) -> None:
        request, params, end = sample.request, sample.rules.params, row.end
        # `position` is that of the token which each draw predicts.
        for draw, position in enumerate(range(end - row.num_logits + 1, end + row.num_steps), first_draw):
            if sample.finish:
                return
            token_id, is_new = results.token_ids[draw], position == sample.num_tokens
            if is_new and not sample.rules.max_tokens and draw not in results.errors:
                self.outbox[request] = None
                return sample.end(Finish("length"))
            if is_new and draw not in results.errors and (objection := sample.progress.objection(token_id)):
                results.errors[draw] = objection  # kept with the results, for a replay has no grammar
            if draw in results.errors:
                self.outbox[request] = None
                sample.end(Finish("error", error=results.errors[draw]))
            elif is_new:
                self.outbox[request] = None
                request.last_token_ts = now
                if request.first_token_ts is None:
                    request.first_token_ts = now
                sample.append(
                    token_id,
                    None if params.logprobs is None else self._entry(results, draw, params.logprobs, sample),
                    _note(results, draw, params) if sample.rules.noted else None,
                )
            elif request.prompt_logprobs and position == sample.first_logits_position + 1:
                request.prompt_logprobs.append(
                    self._entry(results, draw, params.prompt_logprobs or 0, sample)
                )
            if end - row.num_drafts <= position < end and token_id != row.token_ids[position - row.start]:
                return  # the draft was wrong, so the draws after it followed the wrong token

    def _entry(self, results: CheckedOutput, draw: int, count: int, sample: Sample) -> Logprobs:
        tokenizer = self._tokenizer if sample.rules.params.detokenize else None
        entry: Logprobs = {}
        for column in range(count + 1):
            token_id = results.scored_ids[draw][column]
            text = tokenizer.token_bytes(token_id).decode(errors="replace") if tokenizer else None
            entry[token_id] = Logprob(results.logprobs[draw][column], column or results.ranks[draw], text)
        return entry


def _note(results: CheckedOutput, draw: int, params: SamplingParams) -> TokenNote:
    entropies, permitted = results.entropies, results.permitted
    return TokenNote(
        float(entropies[draw]) if params.entropy and entropies is not None else None,
        packed(permitted[draw]) if params.record_choices and permitted is not None else None,
    )


def _keep_captured(decision: Decision, results: CheckedOutput) -> None:
    at = 0
    for row, sample in zip(decision.plan.rows, decision.samples, strict=True):
        # Rejected drafts do not count, and a sample that failed with no token may have computed rubbish.
        end = min(row.end, sample.num_tokens - 1) if sample.rules.max_tokens else row.end
        if sample.captures.sites and (
            sample.output_ids or not sample.finish or sample.finish.reason == "length"
        ):
            sample.request.changed.add(sample.index)
            sample.captures.keep(results.captured, row.start, end, at)
        at += row.num_tokens
