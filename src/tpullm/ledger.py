"""The record of requests: which are live, what they have produced, and what is yet to be reported.

Each change can be repeated without harm, wherever the first attempt stopped. That is
how a change that was interrupted gets finished.
"""

from collections.abc import Iterable, Iterator

from tpullm.config import Resume
from tpullm.inputs.tokenizer import Tokenizer
from tpullm.outputs import Finish, HiddenRows, Logprob, Logprobs
from tpullm.plan import Row
from tpullm.request import Request, Sample
from tpullm.results import Results
from tpullm.sched.planner import Decision


class Ledger:
    def __init__(self, tokenizer: Tokenizer | None, resume: Resume) -> None:
        self.live: dict[str, Request] = {}
        self.outbox: dict[Request, None] = {}
        """Requests with news, oldest first. Keyed by the object, since an id is free again once it ends."""
        self.num_arrivals, self.weight_version = resume.num_arrivals, resume.weight_version
        self._tokenizer = tokenizer

    def add(self, request: Request) -> None:
        self.live[request.id] = request
        self.num_arrivals = request.arrival + 1

    def abort(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.outbox[request] = None
            for sample in request.samples:
                sample.end(Finish("abort"))
            self.live.pop(request.id, None)

    def commit(self, decision: Decision, results: Results, now: float) -> None:
        first_draw = 0
        for row, sample in zip(decision.plan.rows, decision.samples, strict=True):
            self._commit_row(row, sample, results, first_draw, now)
            first_draw += row.num_logits
            if sample.finish and self.live.get(row.request_id) is sample.request and sample.request.finished:
                del self.live[row.request_id]
        if results.hidden_states:
            _keep_hidden_states(decision, results)

    def new_weights(self, version: int) -> None:
        self.weight_version = version
        for sample in self.live_samples():
            sample.versions += ((len(sample.output_ids), version),)

    def live_samples(self) -> Iterator[Sample]:
        return (sample for request in self.live.values() for sample in request.samples)

    def _commit_row(self, row: Row, sample: Sample, results: Results, first_draw: int, now: float) -> None:
        request, params, end = sample.request, sample.rules.params, row.end
        # `position` is that of the token which each draw predicts.
        for draw, position in enumerate(range(end - row.num_logits + 1, end + 1), first_draw):
            if sample.finish:
                return
            token_id, is_new = results.token_ids[draw], position == sample.num_tokens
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
                )
            elif request.prompt_logprobs and position == sample.first_owed + 1:
                request.prompt_logprobs.append(
                    self._entry(results, draw, params.prompt_logprobs or 0, sample)
                )
            if end - row.num_drafts <= position < end and token_id != row.token_ids[position - row.start]:
                return  # the draft was wrong, so the draws after it followed the wrong token

    def _entry(self, results: Results, draw: int, count: int, sample: Sample) -> Logprobs:
        tokenizer = self._tokenizer if sample.rules.params.detokenize else None
        entry: Logprobs = {}
        for column in range(count + 1):
            token_id = results.scored_ids[draw][column]
            text = tokenizer.token_bytes(token_id).decode(errors="replace") if tokenizer else None
            entry[token_id] = Logprob(results.logprobs[draw][column], column or results.ranks[draw], text)
        return entry


def _keep_hidden_states(decision: Decision, results: Results) -> None:
    at = 0
    for row, sample in zip(decision.plan.rows, decision.samples, strict=True):
        # Rejected drafts do not count, and a sample that ended with no token may have computed rubbish.
        first, end = sample.first_untapped, min(row.end, sample.num_tokens - 1)
        if first < end and not (sample.finish and not sample.output_ids):
            own = slice(at + first - row.start, at + end - row.start)
            layers = sample.rules.params.hidden_states or ()
            states = {layer: results.hidden_states[layer][own].copy() for layer in layers}
            sample.request.hidden_rows.append(HiddenRows(end, states))
        at += row.num_tokens
