"""Outputs in OpenAI's forms."""

import base64
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from tpullm.engine.drivers.pooling import Embedding, Pooler
from tpullm.errors import RequestError
from tpullm.outputs import CompletionOutput, RequestOutput
from tpullm.params import SamplingParams
from tpullm.text.tokenizers.tokenizer import Tokenizer
from tpullm.tools.batch_files.logprobs import chat_logprobs, completion_logprobs

Body = dict[str, Any]


def chat_response(
    outputs: Sequence[RequestOutput],
    *,
    tokenizer: Tokenizer,
    params: SamplingParams,
    several_calls: bool,
    with_ids: bool,
) -> Body:
    choices = []
    for sample in outputs[0].outputs:
        message, ending = dict(sample.message), _ending(outputs[0], sample, with_ids)
        if calls := message.get("tool_calls"):
            message["tool_calls"] = list(map(_call, calls if several_calls else calls[:1]))
            message["content"] = message["content"] or None
            ending["finish_reason"] = "tool_calls" if sample.finish_reason == "stop" else sample.finish_reason
        scores = None if params.logprobs is None else chat_logprobs(tokenizer, sample, params.logprobs)
        choices.append({"index": sample.index, "message": message, "logprobs": scores, **ending})
    return {"object": "chat.completion", "choices": choices, "usage": _usage(outputs)}


def completion_response(
    outputs: Sequence[RequestOutput],
    *,
    tokenizer: Tokenizer | None,
    params: SamplingParams,
    echo: bool,
    with_ids: bool,
) -> Body:
    """Return `params.n` choices for each prompt: the likeliest, if `best_of` had more sampled."""
    choices: list[Body] = []
    for output in outputs:
        echoed = None
        if echo:
            echoed = output.prompt or (tokenizer.decode(output.prompt_token_ids) if tokenizer else "")
        samples = output.outputs
        if len(samples) > params.n:
            samples = sorted(samples, key=_mean_logprob, reverse=True)[: params.n]
        for sample in samples:
            scores = None
            if params.logprobs is not None:
                scores = completion_logprobs(tokenizer, output, sample, echoed, params.skip_special_tokens)
            text, ending = (
                (echoed or "") + sample.text,
                _ending(output, sample, with_ids or tokenizer is None),
            )
            choices.append({"index": len(choices), "text": text, "logprobs": scores, **ending})
    return {"object": "text_completion", "choices": choices, "usage": _usage(outputs)}


def embedding_response(outputs: Sequence[RequestOutput], *, pooler: Pooler, encoding: str) -> Body:
    data = []
    for index, result in enumerate(map(pooler.result, outputs)):
        if not isinstance(result.outputs, Embedding):
            raise RequestError(result.error)
        vector = np.array(result.outputs.embedding, "<f4")
        values = base64.b64encode(vector.tobytes()).decode() if encoding == "base64" else vector.tolist()
        data.append({"index": index, "object": "embedding", "embedding": values})
    return {"object": "list", "data": data, "usage": _usage(outputs)}


def _call(call: Body) -> Body:
    function = call["function"]
    return {
        **call,
        "function": {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)},
    }


def _ending(output: RequestOutput, sample: CompletionOutput, with_ids: bool) -> Body:
    ids = {"prompt_token_ids": output.prompt_token_ids, "token_ids": sample.token_ids} if with_ids else {}
    return {"finish_reason": sample.finish_reason, "stop_reason": sample.stop_reason, **ids}


def _mean_logprob(sample: CompletionOutput) -> float:
    return (sample.cumulative_logprob or 0.0) / max(1, len(sample.token_ids))


def _usage(outputs: Sequence[RequestOutput]) -> Body:
    prompt = sum(len(output.prompt_token_ids) for output in outputs)
    made = sum(len(sample.token_ids) for output in outputs for sample in output.outputs)
    return {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}
