"""OpenAI's API on one engine, apart from how its bytes travel. The server and the client both call it."""

import json
import time
import uuid
from collections.abc import MutableMapping
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary

from tpullm.base.arguments import request_check as check
from tpullm.engine.drivers.background import Stepper
from tpullm.engine.engine import Engine
from tpullm.errors import RequestError
from tpullm.outputs import RequestOutput
from tpullm.params import SamplingParams
from tpullm.text.prompts import split_prompts
from tpullm.tools.openai_api.bodies import read_request
from tpullm.tools.openai_api.errors import ApiError, as_api_errors
from tpullm.tools.openai_api.exchange import Exchange
from tpullm.tools.openai_api.fields import CHAT, COMPLETIONS, EMBEDDINGS, KEYS, RESPONSES, read_fields
from tpullm.tools.openai_api.request import (
    COMPLETION_TOKENS,
    Body,
    Heading,
    Target,
    flag,
)

MODELS = "/v1/models"
ANY_MODEL = "tpullm"
"""A name that every engine answers to."""

_ID_PREFIXES = {CHAT: "chatcmpl-", COMPLETIONS: "cmpl-", EMBEDDINGS: "embd-", RESPONSES: "resp_"}
_STEPPERS: "WeakValueDictionary[int, Stepper]" = WeakValueDictionary()
"""Each engine's stepper, by the engine's id. All of its clients share one."""


@dataclass(frozen=True)
class Call:
    """A POST whose fields have known names. Nothing of it has been tokenized."""

    url: str
    fields: Body

    @classmethod
    def parse(cls, url: str, data: bytes) -> "Call":
        if url not in KEYS:
            raise _no_such_url("POST", url)
        try:
            body = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        with as_api_errors(400):
            return cls(url, read_fields(url, body))

    @property
    def num_samples(self) -> int:
        """How many samples it asks for. A count that is no integer is refused later."""
        counts = [count for key in ("n", "best_of") if isinstance(count := self.fields.get(key), int)]
        has_many = self.url in (COMPLETIONS, EMBEDDINGS)
        num_prompts = len(split_prompts(self.fields[KEYS[self.url][0]])) if has_many else 1
        return max([1, *counts]) * max(1, num_prompts)


class Service:
    def __init__(
        self,
        engine: Engine,
        name: str,
        defaults: SamplingParams | None = None,
        outputs: MutableMapping[str, list[RequestOutput]] | None = None,
    ) -> None:
        """`defaults` are for the settings that a call leaves out. `outputs` gets each finished call's."""
        self._engine, self._name, self._defaults, self._outputs = engine, name, defaults, outputs
        self._stepper = _STEPPERS.setdefault(id(engine), Stepper(engine))
        self._created = int(time.time())

    def get(self, method: str, url: str) -> Body:
        """Answer any method but POST. There is only GET, which lists the models or describes one."""
        names = [self._name, *self._engine.validator.adapters]
        if method == "GET" and url == MODELS:
            return {"object": "list", "data": [self._described(name) for name in names]}
        if method == "GET" and url.startswith(f"{MODELS}/"):
            return self._described(url.removeprefix(f"{MODELS}/"))
        raise _no_such_url(method, url)

    def post(self, call: Call) -> Exchange:
        """Check a call and prepare its requests, which can take seconds. None of them runs yet."""
        fields, engine = call.fields, self._engine
        name = fields.get("model", self._name)
        heading = Heading(_ID_PREFIXES[call.url] + uuid.uuid4().hex, int(time.time()), name)
        with as_api_errors(400):
            if "chat_template" in fields:
                raise RequestError("chat_template is a program, and none is taken from a request")
            target = Target(
                engine.core.model, engine.validator, self._defaults_for(call), self._adapter(name)
            )
            request = read_request(call.url, fields, target)
            options = fields.get("stream_options", {})
            if not isinstance(options, dict):
                raise RequestError("stream_options must be an object")
            check.names("stream_options", options, ["include_usage", "include_obfuscation"], {})
            stream = request.stream(heading, options) if flag(fields, "stream") else None
        return Exchange(self._stepper, request, heading, stream, self._outputs)

    def _defaults_for(self, call: Call) -> SamplingParams:
        defaults = self._defaults or self._engine.get_default_sampling_params()
        if self._defaults is None and call.url == COMPLETIONS:
            defaults = replace(defaults, max_tokens=COMPLETION_TOKENS)
        if self._outputs is not None and defaults.logprobs is None:  # A trainer needs them.
            defaults = replace(defaults, logprobs=0)
        return defaults

    def _adapter(self, name: object) -> str | None:
        """Return the adapter that a model's name stands for, or None for the model itself."""
        adapters = list(self._engine.validator.adapters)
        if name in adapters:
            return str(name)
        if name in (self._name, ANY_MODEL):
            return None
        message = f"the model {name!r:.200} does not exist; there are {[self._name, *adapters]}"
        raise ApiError(404, message, "model_not_found")

    def _described(self, name: str) -> Body:
        parent = self._name if self._adapter(name) else None
        model = {"id": name, "object": "model", "created": self._created, "owned_by": "tpullm"}
        return {**model, "parent": parent, "max_model_len": self._engine.max_model_len}


def _no_such_url(method: str, url: str) -> ApiError:
    message = f"there is no {method} {url:.200}; there are GET {MODELS}, and POST {', '.join(KEYS)}"
    return ApiError(404, message, "unknown_url")
