"""The stateless part of Responses. A request is a chat in other words, and its reply is a list of items."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count

from tpullm.base.arguments import request_check as check
from tpullm.outputs import RequestOutput
from tpullm.tools.openai_api.chat import ChatChoice, ChatRequest
from tpullm.tools.openai_api.request import Body, Heading, OpenAIRequest, Stream, Target
from tpullm.tools.openai_api.responses_input import as_chat

_ITEM_TYPES = {"reasoning_content": "reasoning", "content": "message"}
_PART_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}


class ResponsesRequest(OpenAIRequest):
    def __init__(self, body: Body, target: Target) -> None:
        check.optional_text("instructions", body.get("instructions"))
        self.chat = ChatRequest(as_chat(body), replace(target, defaults=replace(target.defaults, n=1)))
        self.specs, params = self.chat.specs, self.chat.specs[0].params
        repeated = ("instructions", "max_output_tokens", "metadata", "reasoning", "text")
        self.settings = {
            **{key: body.get(key) for key in repeated},
            "tools": body.get("tools", []),
            "tool_choice": body.get("tool_choice", "auto"),
            "parallel_tool_calls": body.get("parallel_tool_calls", True),
            **{"temperature": params.temperature, "top_p": params.top_p, "store": False},
        }
        """What a response repeats of its request."""

    def respond(self, heading: Heading, outputs: Sequence[RequestOutput]) -> Body:
        *_, last_event = self.stream(heading, {}).events(outputs)
        return last_event["response"]

    def stream(self, heading: Heading, options: Body) -> Stream:
        return _ItemStream(self, heading)


class _ItemStream(Stream):
    """Puts a chat's deltas into items, of which one is open at a time."""

    def __init__(self, request: ResponsesRequest, heading: Heading) -> None:
        self._request, self._heading, self._choice = request, heading, ChatChoice(request.chat)
        self._numbers, self._has_begun = count(), False
        self._items: list[Body] = []
        self._open_type: str | None = None
        self._pieces: list[str] = []
        self._logprobs: list[Body] = []
        """Those of the tokens since the last message. They include any reasoning's."""
        self._num_logprobs_sent = 0

    def events(self, outputs: Sequence[RequestOutput]) -> Iterator[Body]:
        (output,) = outputs
        (sample,) = output.outputs
        if not self._has_begun:
            self._has_begun = True
            for name in ("created", "in_progress"):
                yield self._event(name, response=self._response("in_progress"))
        if (news := self._choice.news(output, sample)) is None:
            return
        self._logprobs += news["logprobs"]["content"] if news["logprobs"] else []
        for key, item_type in _ITEM_TYPES.items():
            if text := news["delta"].get(key):
                yield from self._add_text(item_type, text)
        if not sample.finish:
            return
        calls = news["delta"].get("tool_calls", [])
        if not (self._open_type or calls):
            yield from self._add_text("message", "")
        status = "completed" if sample.finish_reason == "stop" else "incomplete"
        yield from self._close(status)
        for call in calls:
            yield from self._add_call(call)
        response = self._response(status) | {"usage": self._usage(output)}
        if sample.finish_reason == "length":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        response |= {key: news[key] for key in ("prompt_token_ids", "token_ids") if key in news}
        yield self._event(status, response=response)

    def failure(self, error: Body) -> Body:
        # OpenAI's schema has the error's fields in the event itself, and its client looks under "error".
        return {**error, "type": "error", "sequence_number": next(self._numbers), "error": error}

    def _add_text(self, item_type: str, text: str) -> Iterator[Body]:
        if item_type != self._open_type:
            yield from self._close("completed")
            self._open_type = item_type
            yield self._item_event("added", self._text_item("in_progress", []))
            yield self._part_event("content_part.added", part=self._part("", []))
        self._pieces.append(text)
        scores = {}
        if item_type == "message":
            scores = {"logprobs": self._logprobs[self._num_logprobs_sent :]}
            self._num_logprobs_sent = len(self._logprobs)
        yield self._part_event(f"{_PART_TYPES[item_type]}.delta", delta=text, **scores)

    def _close(self, status: str) -> Iterator[Body]:
        if self._open_type is None:
            return
        part = self._part("".join(self._pieces), self._logprobs)
        whole = {key: part[key] for key in ("text", "logprobs") if key in part}
        yield self._part_event(f"{part['type']}.done", **whole)
        yield self._part_event("content_part.done", part=part)
        item = self._text_item(status, [part])
        yield self._item_event("done", item)
        self._items.append(item)
        if self._open_type == "message":
            self._logprobs, self._num_logprobs_sent = [], 0
        self._open_type, self._pieces = None, []

    def _add_call(self, call: Body) -> Iterator[Body]:
        function, place = call["function"], {"item_id": self._item_id, "output_index": len(self._items)}
        item = {"id": self._item_id, "type": "function_call", "call_id": call["id"], **function}
        yield self._item_event("added", item | {"arguments": "", "status": "in_progress"})
        yield self._event("function_call_arguments.delta", **place, delta=function["arguments"])
        yield self._event("function_call_arguments.done", **place, **function)
        item["status"] = "completed"
        yield self._item_event("done", item)
        self._items.append(item)

    @property
    def _item_id(self) -> str:
        return f"{self._heading.id}-{len(self._items)}"

    def _text_item(self, status: str, parts: list[Body]) -> Body:
        own: Body = {"role": "assistant"} if self._open_type == "message" else {"summary": []}
        return {"id": self._item_id, "type": self._open_type, "status": status, "content": parts, **own}

    def _part(self, text: str, logprobs: list[Body]) -> Body:
        if self._open_type == "message":
            return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
        return {"type": "reasoning_text", "text": text}

    def _event(self, name: str, /, **fields: object) -> Body:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, name: str, item: Body) -> Body:
        return self._event(f"output_item.{name}", output_index=len(self._items), item=item)

    def _part_event(self, name: str, **fields: object) -> Body:
        return self._event(
            name, item_id=self._item_id, output_index=len(self._items), content_index=0, **fields
        )

    def _response(self, status: str) -> Body:
        id_, created, model = self._heading
        return {
            **{"id": id_, "object": "response", "created_at": created, "model": model, "status": status},
            **{"output": list(self._items), "error": None, "incomplete_details": None},
            **self._request.settings,
        }

    def _usage(self, output: RequestOutput) -> Mapping[str, object]:
        (sample,) = output.outputs
        num_input, num_output = len(output.prompt_token_ids), len(sample.token_ids)
        reasoning = sample.message.get("reasoning_content") or ""
        num_reasoning = len(self._request.chat.tokenizer.encode(reasoning, add_special_tokens=False))
        return {
            "input_tokens": num_input,
            "input_tokens_details": {"cached_tokens": output.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": num_output,
            "output_tokens_details": {"reasoning_tokens": min(num_reasoning, num_output)},
            "total_tokens": num_input + num_output,
        }
