"""Outputs in OpenAI's forms."""

import base64
import json
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from tpullm.drivers.pooling import Embedding, Pooler
from tpullm.errors import RequestError
from tpullm.inputs.tokenizer import Tokenizer
from tpullm.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput

Body = dict[str, Any]
_IMPOSSIBLE = -9999.0
"""OpenAI's logprob for -inf, which JSON lacks."""


def chat_response(
    tokenizer: Tokenizer,
    top: int | None,
    several_calls: bool,
    with_ids: bool,
    outputs: Sequence[RequestOutput],
) -> Body:
    def spelt(token_id: int, score: Logprob) -> Body:
        data = tokenizer.token_bytes(token_id)
        return {"token": data.decode(errors="replace"), "logprob": _finite(score), "bytes": list(data)}

    def scored(token_id: int, entry: Logprobs) -> Body:
        best = sorted(entry.items(), key=lambda item: item[1].rank)[:top]
        return {**spelt(token_id, entry[token_id]), "top_logprobs": [spelt(*item) for item in best]}

    choices = []
    for sample in outputs[0].outputs:
        message, ending = dict(sample.message), _ending(outputs[0], sample, with_ids)
        if calls := message.get("tool_calls"):
            message["tool_calls"] = list(map(_call, calls if several_calls else calls[:1]))
            message["content"] = message["content"] or None
            ending["finish_reason"] = "tool_calls" if sample.finish_reason == "stop" else sample.finish_reason
        scores = (
            None if top is None else {"content": list(map(scored, sample.token_ids, sample.logprobs or ()))}
        )
        choices.append({"index": sample.index, "message": message, "logprobs": scores, **ending})
    return {"object": "chat.completion", "choices": choices, "usage": _usage(outputs)}


def completion_response(
    tokenizer: Tokenizer | None, echo: bool, with_ids: bool, outputs: Sequence[RequestOutput]
) -> Body:
    choices: list[Body] = []
    for output in outputs:
        ids = output.prompt_token_ids if echo else []
        before = (output.prompt if echo else "") or (tokenizer.decode(ids) if tokenizer else "")
        for sample in output.outputs:
            scores = None
            if sample.logprobs is not None:
                entries = [*(output.prompt_logprobs or ()), *sample.logprobs]
                scores = _columns(tokenizer, ids + sample.token_ids, entries)
            ending = _ending(output, sample, with_ids or tokenizer is None)
            choices.append(
                {"index": len(choices), "text": before + sample.text, "logprobs": scores, **ending}
            )
    return {"object": "text_completion", "choices": choices, "usage": _usage(outputs)}


def embedding_response(pooler: Pooler, encoding: str, outputs: Sequence[RequestOutput]) -> Body:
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


def _columns(tokenizer: Tokenizer | None, token_ids: list[int], entries: Sequence[Logprobs | None]) -> Body:
    def spelt(token_id: int) -> str:
        return (
            tokenizer.token_bytes(token_id).decode(errors="replace") if tokenizer else f"token_id:{token_id}"
        )

    tokens = list(map(spelt, token_ids))
    return {
        "tokens": tokens,
        "token_logprobs": [
            entry and _finite(entry[id_]) for id_, entry in zip(token_ids, entries, strict=True)
        ],
        "top_logprobs": [entry and {spelt(id_): _finite(entry[id_]) for id_ in entry} for entry in entries],
        "text_offset": list(accumulate(map(len, tokens), initial=0))[:-1],
    }


def _finite(score: Logprob) -> float:
    return max(score.logprob, _IMPOSSIBLE)


def _usage(outputs: Sequence[RequestOutput]) -> Body:
    prompt = sum(len(output.prompt_token_ids) for output in outputs)
    made = sum(len(sample.token_ids) for output in outputs for sample in output.outputs)
    return {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}
