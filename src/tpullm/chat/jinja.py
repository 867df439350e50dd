"""Give a chat template a conversation in the form that it expects."""

import functools
import warnings
from collections.abc import Callable, Mapping

from tpullm.chat.forms import forms_of, parts_as_text
from tpullm.chat.messages import IMAGE, Message, has_parts
from tpullm.chat.sandbox import Deadline, LimitError, Objection, Program
from tpullm.chat.tracers import Loss, Traced
from tpullm.errors import RequestError

_PROBE = "TPULLM_PROBE"


class ChatTemplate:
    """A compiled template, and what it makes of tools and of each form of content."""

    def __init__(self, source: str) -> None:
        self._program = Program(source)
        self.reads_tools = "tools" in self._program.variables
        # Given the form that it does not expect, a template prints a list's repr, or nothing at all.
        self._takes_parts = self._shows([{"type": "text", "text": _PROBE}])
        self._needs_parts = self._takes_parts and not self._shows(_PROBE)

    def render(self, messages: list[Message], variables: Mapping[str, object]) -> str:
        if not self._takes_parts:
            messages = [parts_as_text(message) for message in messages]
            if any(has_parts(message) and IMAGE in message["content"] for message in messages):
                raise RequestError(
                    "A message has a part of type 'image', and the chat template takes only text."
                )
        deadline = Deadline(len(messages))

        def run(form: list[Message]) -> str:
            adapted = [_text_as_part(message) for message in form] if self._needs_parts else form
            return self._program.run({**variables, "messages": adapted}, deadline)

        return _render_best_form(messages, run)

    def _shows(self, content: object) -> bool:
        """Whether content of this form comes out as its bare text."""
        messages = [{"role": "user", "content": content}]
        try:
            text = self._program.run(
                {"messages": messages, "tools": None, "bos_token": "", "eos_token": ""}, Deadline()
            )
        except LimitError:
            raise
        except RequestError:
            return False
        return _PROBE in text and f"'{_PROBE}'" not in text and f'"{_PROBE}"' not in text


@functools.lru_cache(maxsize=32)
def compile_template(source: str) -> ChatTemplate:
    return ChatTemplate(source)


def _text_as_part(message: Message) -> Message:
    text = message.get("content")
    return message | {"content": [{"type": "text", "text": text}]} if isinstance(text, str) else message


def _render_best_form(messages: list[Message], run: Callable[[list[Message]], str]) -> str:
    """The text of the first form that loses nothing, or else of the one that loses least."""
    results: list[tuple[str, list[Loss]]] = []
    errors: list[RequestError] = []
    for form in forms_of(messages):
        try:
            text = run(form)
        except LimitError:
            raise
        except RequestError as error:
            errors.append(error)
            continue
        losses = _losses(form, run)
        if not losses:
            return text
        results.append((text, losses))
    if not results:
        raise next((error for error in errors if isinstance(error.__cause__, Objection)), errors[0])
    text, losses = min(results, key=lambda result: len(result[1]))
    if grave := next((loss for loss in losses if loss.is_grave), None):
        raise RequestError(
            f"The chat template has no place for {grave.what}, so the model would not see it. "
            "Change the message, or pass a chat_template that shows it."
        )
    if named := next((loss for loss in losses if loss.what), None):
        warnings.warn(f"The chat template leaves out {named.what}: the model will not see it.", stacklevel=2)
    return text


def _losses(form: list[Message], run: Callable[[list[Message]], str]) -> list[Loss]:
    try:
        traced = Traced(form)
        return traced.losses(run(traced.messages)) if traced else []
    except LimitError:
        raise
    except RecursionError:
        raise RequestError("A message holds data that is nested too deeply. Give it as JSON text.") from None
    except RequestError:  # It objects to a tracer, so it does read what holds one.
        return []
