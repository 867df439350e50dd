"""The kind of request that each of OpenAI's URLs takes."""

from collections.abc import Callable

from tpullm.tools.openai_api.chat import ChatRequest
from tpullm.tools.openai_api.completions import CompletionRequest
from tpullm.tools.openai_api.embeddings import EmbeddingRequest
from tpullm.tools.openai_api.fields import CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES
from tpullm.tools.openai_api.request import Body, OpenAIRequest, Target
from tpullm.tools.openai_api.responses import ResponsesRequest

_KINDS: dict[object, Callable[[Body, Target], OpenAIRequest]] = {
    CHAT: ChatRequest,
    COMPLETIONS: CompletionRequest,
    EMBEDDINGS: EmbeddingRequest,
    RESPONSES: ResponsesRequest,
}


def read_request(url: object, fields: Body, target: Target) -> OpenAIRequest:
    """Return the request that the result of `read_fields` makes, or raise RequestError."""
    return _KINDS[url](fields, target)
