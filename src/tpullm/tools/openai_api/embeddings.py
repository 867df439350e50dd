"""Embeddings."""

from base64 import b64encode
from collections.abc import Sequence

import numpy as np

from tpullm.base.arguments import request_check as check
from tpullm.engine.drivers.pooling import Embedding, embedder
from tpullm.errors import RequestError
from tpullm.outputs import RequestOutput
from tpullm.tools.openai_api.request import Body, Heading, OpenAIRequest, Target, prompts_of, usage


class EmbeddingRequest(OpenAIRequest):
    def __init__(self, body: Body, target: Target) -> None:
        self._encoding = body.get("encoding_format", "float")
        check.choice("encoding_format", self._encoding, ["float", "base64"])
        prompt_name = check.optional_text("prompt_name", body.get("prompt_name"))
        self._pooler = embedder(target.model, None, None, body.get("dimensions"), prompt_name=prompt_name)
        self.specs = [
            self._pooler.spec(target.validator, prompt, None, target.lora)
            for prompt in prompts_of("input", body)
        ]

    def respond(self, heading: Heading, outputs: Sequence[RequestOutput]) -> Body:
        data = []
        for index, result in enumerate(map(self._pooler.result, outputs)):
            if not isinstance(result.outputs, Embedding):
                raise RequestError(result.error)
            vector = np.array(result.outputs.embedding, "<f4")
            values = vector.tolist() if self._encoding == "float" else b64encode(vector.tobytes()).decode()
            data.append({"index": index, "object": "embedding", "embedding": values})
        return {**heading._asdict(), "object": "list", "data": data, "usage": usage(outputs)}
