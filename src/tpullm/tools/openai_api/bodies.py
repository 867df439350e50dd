"""The kind of request that each of OpenAI's URLs takes."""

from collections.abc import Callable

from tpullm.tools.openai_api.chat import ChatRequest
from tpullm.tools.openai_api.completions import CompletionRequest
from tpullm.tools.openai_api.embeddings import EmbeddingRequest
from tpullm.tools.openai_api.fields import CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES, read_fields
from tpullm.tools.openai_api.request import Body, OpenAIRequest, Target
from tpullm.tools.openai_api.responses import ResponsesRequest

_KINDS: dict[object, Callable[[Body, Target], OpenAIRequest]] = {
    CHAT: ChatRequest,
    COMPLETIONS: CompletionRequest,
    EMBEDDINGS: EmbeddingRequest,
    RESPONSES: ResponsesRequest,
}


def read_request(url: object, body: object, target: Target) -> OpenAIRequest:
    """Return the request that a body makes, or raise RequestError. A null counts as absent."""
    fields = read_fields(url, body)
    return _KINDS[url](fields, target)
