"""OpenAI's form of an error."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from tpullm.errors import PromptTooLongError, RequestError, TpullmError

_log = logging.getLogger(__name__)


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.fields: dict[str, object] = {"message": message, "type": kind, "param": None, "code": code}

    def encoded(self) -> bytes:
        return json.dumps({"error": self.fields}).encode()


@contextmanager
def as_api_errors(status_if_refused: int) -> Iterator[None]:
    """Turn whatever goes wrong into an ApiError, so that it ends only this call."""
    try:
        yield
    except ApiError:
        raise
    except PromptTooLongError as error:  # Agent frameworks know this code, and shorten the conversation.
        raise ApiError(400, str(error), "context_length_exceeded") from error
    except RequestError as error:
        raise ApiError(status_if_refused, str(error)) from error
    except TpullmError as error:
        raise ApiError(500, str(error)) from error
    except Exception as error:
        _log.exception("A request failed")
        raise ApiError(500, f"{type(error).__name__}: {error}") from error
