"""Run a chat template in Jinja's sandbox, in the dialect that transformers defined."""

import functools
import json
from collections.abc import Mapping
from datetime import datetime
from typing import NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tpullm.errors import RequestError
from tpullm.inputs.messages import Message

_PROBE = "TPULLM_PROBE"


class ChatTemplate:
    """A compiled template, and what it makes of tools and of each form of content."""

    def __init__(self, source: str) -> None:
        environment = _environment()
        try:
            tree = environment.parse(source)
            self.reads_tools = any(
                name.name == "tools" and name.ctx == "load" for name in tree.find_all(nodes.Name)
            )
            self._template = environment.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise RequestError(
                f"The chat template is not valid Jinja: line {error.lineno}: {error.message}"
            ) from error
        # Given the form that it does not expect, a template prints a list's repr, or nothing at all.
        self._takes_parts = self._shows([{"type": "text", "text": _PROBE}])
        self._needs_parts = self._takes_parts and not self._shows(_PROBE)

    def render(self, messages: list[Message], variables: Mapping[str, object]) -> str:
        adapted = [self._adapt(message) for message in messages]
        try:
            return self._template.render(variables, messages=adapted)
        except Exception as error:  # A template is a program, and can raise anything.
            raise RequestError(
                f"The chat template failed on these messages: {error} ({type(error).__name__})"
            ) from error

    def _adapt(self, message: Message) -> Message:
        match message.get("content"):
            case str(text) if self._needs_parts:
                return message | {"content": [{"type": "text", "text": text}]}
            case list(parts) if {"type": "image"} in parts:
                if not self._takes_parts:
                    raise RequestError(
                        "A message has a part of type 'image', and the chat template takes only text."
                    )
            case list(parts) if not self._takes_parts or (
                message["role"] != "user" and not self._needs_parts
            ):
                # Some templates that take a user's parts take only a str from the other roles.
                return message | {"content": "".join(part["text"] for part in parts)}
        return message

    def _shows(self, content: object) -> bool:
        """Whether content of this form comes out as its bare text."""
        try:
            text = self._template.render(
                messages=[{"role": "user", "content": content}], tools=None, bos_token="", eos_token=""
            )
        except Exception:
            return False
        return _PROBE in text and f"'{_PROBE}'" not in text and f'"{_PROBE}"' not in text


@functools.lru_cache(maxsize=32)
def compile_template(source: str) -> ChatTemplate:
    return ChatTemplate(source)


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance attribute.)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


@functools.cache
def _environment() -> ImmutableSandboxedEnvironment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes for HTML, which is not what models were trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
