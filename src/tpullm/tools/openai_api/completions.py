"""Completions of plain prompts."""

from collections.abc import Sequence
from dataclasses import replace

from tpullm.base.arguments import request_check as check
from tpullm.errors import RequestError
from tpullm.outputs import CompletionOutput, RequestOutput
from tpullm.params import MAX_SAMPLES
from tpullm.tools.openai_api.logprobs import SampleColumns, prompt_columns
from tpullm.tools.openai_api.request import (
    Body,
    Choice,
    ChunkStream,
    Heading,
    OpenAIRequest,
    Stream,
    Target,
    ending,
    flag,
    prompts_of,
    sampling_params,
    usage,
)


class CompletionRequest(OpenAIRequest):
    def __init__(self, body: Body, target: Target) -> None:
        self.tokenizer, self.echo = target.model.tokenizer, flag(body, "echo")
        self.is_scored = "logprobs" in body
        self.with_ids = flag(body, "return_token_ids") or self.tokenizer is None
        params = sampling_params(body, target.defaults)
        if self.is_scored:
            count = body["logprobs"]
            params = replace(params, logprobs=count, prompt_logprobs=count if self.echo else None)
        self.params = params
        self._best_of = check.integer("best_of", body.get("best_of", params.n), params.n, MAX_SAMPLES)
        if self._best_of > params.n:  # Candidates are ranked by logprobs, even if the response shows none.
            params = replace(params, n=self._best_of, logprobs=params.logprobs or 0)
        salt = check.optional_text("cache_salt", body.get("cache_salt"))
        validator = target.validator
        prompts = (replace(validator.read(prompt), cache_salt=salt) for prompt in prompts_of("prompt", body))
        self.specs = [validator.spec(prompt, params, target.lora) for prompt in prompts]

    def respond(self, heading: Heading, outputs: Sequence[RequestOutput]) -> Body:
        """Return `n` choices for each prompt: the likeliest, if `best_of` had more sampled."""
        choices: list[Body] = []
        for output in outputs:
            samples = output.outputs
            if len(samples) > self.params.n:
                samples = sorted(samples, key=_mean_logprob, reverse=True)[: self.params.n]
            for sample in samples:
                choices.append({"index": len(choices), **_CompletionChoice(self).take(output, sample)})
        return {**heading._asdict(), "object": "text_completion", "choices": choices, "usage": usage(outputs)}

    def stream(self, heading: Heading, options: Body) -> Stream:
        if self._best_of > self.params.n:
            raise RequestError("best_of chooses among finished samples, so it cannot stream")
        choices = [_CompletionChoice(self) for _ in range(len(self.specs) * self.params.n)]
        return ChunkStream({**heading._asdict(), "object": "text_completion"}, choices, options)


class _CompletionChoice(Choice):
    def __init__(self, request: CompletionRequest) -> None:
        self._request, self._num_sent = request, 0
        self._columns: SampleColumns | None = None

    def news(self, output: RequestOutput, sample: CompletionOutput) -> Body | None:
        return self.take(output, sample) if sample.finish or len(sample.text) > self._num_sent else None

    def take(self, output: RequestOutput, sample: CompletionOutput) -> Body:
        """Return the new text with its logprobs. The first time, any echo comes before them."""
        request, tokenizer, ids = self._request, self._request.tokenizer, output.prompt_token_ids
        echoed, scores = "", None
        is_echoed = request.echo and self._columns is None
        if is_echoed:
            echoed = output.prompt or (tokenizer.decode(ids) if tokenizer else "")
        if self._columns is None:
            self._columns = SampleColumns(tokenizer, ids, request.params.skip_special_tokens, len(echoed))
        if request.is_scored:
            scores = self._columns.take(sample)
            if is_echoed:
                before = prompt_columns(tokenizer, output, echoed)
                scores = {name: before[name] + column for name, column in scores.items()}
        text, self._num_sent = sample.text[self._num_sent :], len(sample.text)
        return {"text": echoed + text, "logprobs": scores, **ending(output, sample, request.with_ids)}


def _mean_logprob(sample: CompletionOutput) -> float:
    return (sample.cumulative_logprob or 0.0) / max(1, len(sample.token_ids))
