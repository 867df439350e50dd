"""The record of requests: which are live, what they have produced, and what is yet to be reported.

A change can be applied again without harm, wherever the first attempt stopped. That is how one that was
interrupted gets finished.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tpullm.batch.plan import Event, Row
from tpullm.batch.results import CheckedOutput
from tpullm.batch.sampling import packed
from tpullm.config import Resume
from tpullm.engine.changes import Aborted, Added, Change, Executed, Planned, WeightsUpdated
from tpullm.outputs import Finish, Logprob, Logprobs, TokenNote
from tpullm.params import SamplingParams
from tpullm.sched.planner import Decision
from tpullm.sched.request import Request, Sample
from tpullm.text.tokenizers.tokenizer import Tokenizer


@dataclass
class Outbox:
    """What the next step that returns outputs will report."""

    requests: dict[Request, None] = field(default_factory=dict)
    """Those with news, oldest first. An id would not do as the key, since it is free again once it ends."""
    events: list[Event] = field(default_factory=list)


class Ledger:
    def __init__(self, tokenizer: Tokenizer | None, resume: Resume) -> None:
        self.live: dict[str, Request] = {}
        self.outbox = Outbox()
        self.num_steps = 0
        self.num_arrivals, self.weight_version = resume.num_arrivals, resume.weight_version
        self._tokenizer = tokenizer

    def apply(self, change: Change) -> None:
        match change:
            case Planned():
                self.num_steps = change.step
                self._end(change.decision.out_of_kv, Finish("length", "kv_capacity"))
            case Executed():
                self._commit(change.decision, change.results, change.time)
            case Added(request):
                self.live[request.id] = request
                self.num_arrivals = request.arrival + 1
            case Aborted(requests):
                self._end([sample for request in requests for sample in request.samples], Finish("abort"))
            case WeightsUpdated(version=version):
                self.weight_version = version
                for request in self.live.values():
                    for sample in request.samples:
                        sample.versions += ((len(sample.output_ids), version + request.spec.adapter_version),)

    def put_back(self, taken: Outbox) -> None:
        """Restore an outbox that a step took and did not return, ahead of any later news."""
        if (later := self.outbox) is not taken:
            self.outbox = Outbox(taken.requests | later.requests, taken.events + later.events)

    def discard(self, requests: Sequence[Request]) -> None:
        """Report nothing more of requests that have ended."""
        for request in requests:
            self.outbox.requests.pop(request, None)
            request.release()
        ids = {request.id for request in requests}
        if ids:
            self.outbox.events = [event for event in self.outbox.events if event.request_id not in ids]

    def clear(self) -> None:
        for request in (*self.live.values(), *self.outbox.requests):
            request.release()
        self.live, self.outbox = {}, Outbox()

    def _end(self, samples: Sequence[Sample], finish: Finish) -> None:
        for sample in samples:
            self.outbox.requests[sample.request] = None
            sample.end(finish)
            if sample.request.finished:
                self.live.pop(sample.request.id, None)

    def _commit(self, decision: Decision, results: CheckedOutput, now: float) -> None:
        stop = 0
        for row, sample in zip(decision.plan.rows, decision.samples, strict=True):
            request = sample.request
            start, stop = stop, stop + row.num_logits + row.num_steps - 1  # the row's part of `results`
            is_decode = row.num_logits == 1 and sample.output_ids and row.end == sample.num_tokens
            if is_decode and sample.rules.needs_only_ids and not (results.errors or sample.finish):
                self.outbox.requests[request] = None
                request.last_token_ts = now
                if sample.extend(results.token_ids[start:stop]):
                    continue
            self._commit_row(row, sample, results, start, now)
            if sample.finish and self.live.get(request.id) is request and request.finished:
                del self.live[request.id]
        if results.captured:
            _keep_captured(decision, results)

    def _commit_row(self, row: Row, sample: Sample, results: CheckedOutput, start: int, now: float) -> None:
        predicted_positions = range(row.end - row.num_logits + 1, row.end + row.num_steps)
        for logits_row, position in enumerate(predicted_positions, start):
            if sample.finish:
                return
            if position == sample.num_tokens or logits_row in results.errors:
                self._commit_token(sample, results, logits_row, now)
            elif sample.request.prompt_logprobs and position == sample.first_logits_position + 1:
                count = sample.rules.params.prompt_logprobs or 0
                sample.request.prompt_logprobs.append(self._logprobs(results, logits_row, count, sample))
            is_draft = row.end - row.num_drafts <= position < row.end
            if is_draft and results.token_ids[logits_row] != row.token_ids[position - row.start]:
                return  # the draft was wrong, so the logits after it followed the wrong token

    def _commit_token(self, sample: Sample, results: CheckedOutput, logits_row: int, now: float) -> None:
        request, params, token_id = sample.request, sample.rules.params, results.token_ids[logits_row]
        self.outbox.requests[request] = None
        if logits_row not in results.errors:
            if not sample.rules.max_tokens:
                return sample.end(Finish("length"))
            if objection := sample.progress.objection(token_id):
                results.errors[logits_row] = objection  # kept with the results, for a replay has no grammar
        if logits_row in results.errors:
            return sample.end(Finish("error", error=results.errors[logits_row]))
        request.last_token_ts = now
        if request.first_token_ts is None:
            request.first_token_ts = now
        count = params.logprobs
        logprobs = None if count is None else self._logprobs(results, logits_row, count, sample)
        note = _note(results, logits_row, params) if sample.rules.wants_notes else None
        sample.append(token_id, logprobs, note)

    def _logprobs(self, results: CheckedOutput, logits_row: int, count: int, sample: Sample) -> Logprobs:
        tokenizer = self._tokenizer if sample.rules.params.detokenize else None
        logprobs: Logprobs = {}
        for column in range(count + 1):
            token_id, rank = results.scored_ids[logits_row][column], column or results.ranks[logits_row]
            text = tokenizer.token_bytes(token_id).decode(errors="replace") if tokenizer else None
            logprobs[token_id] = Logprob(results.logprobs[logits_row][column], rank, text)
        return logprobs


def _note(results: CheckedOutput, logits_row: int, params: SamplingParams) -> TokenNote:
    entropies, permitted = results.entropies, results.permitted
    return TokenNote(
        float(entropies[logits_row]) if params.entropy and entropies is not None else None,
        packed(permitted[logits_row]) if params.record_choices and permitted is not None else None,
    )


def _keep_captured(decision: Decision, results: CheckedOutput) -> None:
    first_token = 0
    for row, sample in zip(decision.plan.rows, decision.samples, strict=True):
        # Rejected drafts do not count, and a sample that failed with no token may have computed rubbish.
        end = min(row.end, sample.num_tokens - 1) if sample.rules.max_tokens else row.end
        failed_at_once = sample.finish and sample.finish.reason != "length" and not sample.output_ids
        if sample.captures.sites and not failed_at_once:
            sample.request.changed.add(sample.index)
            sample.captures.keep(results.captured, row.start, end, first_token)
        first_token += row.num_tokens
