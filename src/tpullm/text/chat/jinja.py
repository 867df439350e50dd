"""Give a chat template a conversation in the form that it expects."""

import functools
from collections.abc import Callable, Mapping

from tpullm.errors import RequestError
from tpullm.text.chat.control_tokens import Structure
from tpullm.text.chat.forms import forms_of, parts_as_text
from tpullm.text.chat.messages import IMAGE, Message, Sampled, has_parts
from tpullm.text.chat.sandbox import Deadline, LimitError, Objection, Program
from tpullm.text.chat.tracers import Loss, Traced

_PROBE = "TPULLM_PROBE"


class ChatTemplate:
    """A compiled template, and what it makes of tools and of each form of content."""

    def __init__(self, source: str) -> None:
        self._program = Program(source)
        self.reads_tools = "tools" in self._program.variables
        # Given the form that it does not expect, a template prints a list's repr, or nothing at all.
        self._takes_parts = self._shows([{"type": "text", "text": _PROBE}])
        self._needs_parts = self._takes_parts and not self._shows(_PROBE)

    def render(
        self, messages: list[Message], variables: Mapping[str, object], sampled: Sampled | None = None
    ) -> str:
        """Return the chat's text, or only what follows the `sampled` turn."""
        if not self._takes_parts:
            messages = [parts_as_text(message) for message in messages]
            if any(has_parts(message) and IMAGE in message["content"] for message in messages):
                raise RequestError(
                    "A message has a part of type 'image', and the chat template takes only text."
                )
        deadline = Deadline(len(messages))

        def run(form: list[Message]) -> str:
            text = self._program.run({**variables, "messages": self._adapted(form)}, deadline)
            return _after_mark(text, sampled.mark) if sampled else text

        return _render_best_form(messages, run, sampled.position + 1 if sampled else 0)

    def structure(self, named_tokens: Mapping[str, str]) -> Structure:
        """Find what the template writes by itself, by rendering a short chat."""

        def chat(content: object) -> str:
            messages: list[Message] = [
                {"role": "user", "content": "Hi"},
                {"role": "assistant", "content": _PROBE},
                {"role": "user", "content": content},
            ]
            return self._try({**named_tokens, "messages": self._adapted(messages), "tools": []})

        plain = chat(_PROBE)
        pictured = chat([IMAGE, {"type": "text", "text": _PROBE}]) if self._takes_parts else plain
        between_turns = plain.partition(_PROBE)[2].rpartition(_PROBE)[0] + named_tokens.get("eos_token", "")
        return Structure(self._program.literals, plain, pictured, between_turns)

    def _adapted(self, messages: list[Message]) -> list[Message]:
        return [_text_as_part(message) for message in messages] if self._needs_parts else messages

    def _shows(self, content: object) -> bool:
        """Whether content of this form comes out as its bare text."""
        messages = [{"role": "user", "content": content}]
        text = self._try({"messages": messages, "tools": None})
        return _PROBE in text and f"'{_PROBE}'" not in text and f'"{_PROBE}"' not in text

    def _try(self, variables: Mapping[str, object]) -> str:
        """Return a probe's text, which is empty if the template refuses it."""
        try:
            return self._program.run({"bos_token": "", "eos_token": "", **variables}, Deadline())
        except LimitError:
            raise
        except RequestError:
            return ""


@functools.lru_cache(maxsize=32)
def compile_template(source: str) -> ChatTemplate:
    return ChatTemplate(source)


def _text_as_part(message: Message) -> Message:
    text = message.get("content")
    return message | {"content": [{"type": "text", "text": text}]} if isinstance(text, str) else message


def _after_mark(text: str, mark: str) -> str:
    if mark not in text:
        raise RequestError(
            "The chat template leaves out the assistant's turn once messages follow it, so they cannot "
            "be appended. Pass a chat_template that keeps it."
        )
    return text.rpartition(mark)[2]


def _render_best_form(messages: list[Message], run: Callable[[list[Message]], str], first: int) -> str:
    """Return the text of the first form that loses nothing from `first` on, or else nothing grave."""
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
        losses = _losses(form, run, first)
        if not losses:
            return text
        results.append((text, losses))
    if not results:
        raise next((error for error in errors if isinstance(error.__cause__, Objection)), errors[0])
    text, losses = min(results, key=lambda result: (sum(loss.is_grave for loss in result[1]), len(result[1])))
    if grave := next((loss for loss in losses if loss.is_grave), None):
        where = " after the sampled turn" if first else ""
        raise RequestError(
            f"The chat template has no place for {grave.what}{where}, so the model would not see it. "
            "Put its text in another message, or pass a chat_template that shows it."
        )
    return text


def _losses(form: list[Message], run: Callable[[list[Message]], str], first: int) -> list[Loss]:
    try:
        traced = Traced(form, first)
        return traced.losses(run(traced.messages)) if traced else []
    except LimitError:
        raise
    except RecursionError:
        raise RequestError("A message holds data that is nested too deeply. Give it as JSON text.") from None
    except RequestError:  # It objects to a tracer, so it does read what holds one.
        return []
