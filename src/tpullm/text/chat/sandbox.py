"""Jinja's sandbox, in the dialect that transformers defined, with limits on a template's time and text."""

import functools
import json
import time
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from tpullm.errors import RequestError

MAX_SOURCE = 200_000
MAX_SECONDS = 2.0
_SECONDS_A_MESSAGE = 0.01  # Some templates look through all the messages for each one.
MAX_TEXT = 50_000_000
_MAX_BITS = 10_000
_DEADLINE = "the deadline"  # No template can spell a variable with a space.


class TemplateFailure(RequestError):
    """A template fails on some messages. Unlike one that passes a limit, it may take a variant of them."""


class Deadline:
    """A limit on this thread's CPU time, so that a busy machine refuses no more than an idle one."""

    def __init__(self, num_messages: int = 0) -> None:
        self._seconds = MAX_SECONDS + _SECONDS_A_MESSAGE * num_messages
        self._wall, self._cpu = time.monotonic() + self._seconds, time.thread_time() + self._seconds

    def check(self) -> None:
        if time.monotonic() > self._wall and time.thread_time() > self._cpu:  # The first is cheaper to read.
            raise RequestError(
                f"The chat template was still running at its limit of {self._seconds:g} seconds. "
                "Check its loops, or shorten the conversation."
            )


class JinjaProgram:
    def __init__(self, source: str) -> None:
        if len(source) > MAX_SOURCE:
            raise RequestError(
                f"The chat template has {len(source):,} characters, and the limit is {MAX_SOURCE:,}."
            )
        sandbox = _sandbox()
        try:
            tree = sandbox.parse(source)
            self.variables = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
            self.literals = frozenset(_literals(tree))
            self.deletions = frozenset(_deletions(tree))
            self._template = sandbox.from_string(_AddChecks().visit(tree).set_environment(sandbox))
        except jinja2.TemplateSyntaxError as error:
            problem = f"line {error.lineno}: {error.message}"
            raise RequestError(f"The chat template is not valid Jinja: {problem}") from error
        except SyntaxError as error:  # Jinja leaves some faults, such as a stray break, for Python to find.
            raise RequestError(f"The chat template is not valid Jinja: {error.msg}.") from error
        except (RecursionError, MemoryError, ValueError) as error:
            problem = "is nested too deeply, or has too long a number"
            raise RequestError(f"The chat template {problem}: {error}") from error

    def run(self, variables: Mapping[str, object], deadline: Deadline) -> str:
        try:
            return self._template.render({**variables, _DEADLINE: deadline})
        except RequestError:  # It passed a limit.
            raise
        except Exception as error:  # A template is a program, and can raise anything.
            problem = f"{error} ({type(error).__name__})"
            raise TemplateFailure(f"The chat template failed on these messages: {problem}") from error


class Objection(jinja2.TemplateError):
    """An error that a template raises on purpose."""


class _Sandbox(ImmutableSandboxedEnvironment):
    # Jinja would otherwise work these out while compiling, however large the result.
    intercepted_binops = frozenset(["+", "*", "**"])

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        context[_DEADLINE].check()
        return _bounded(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator != "+" and isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_BITS:
                raise RequestError(f"The chat template makes a number of more than {_MAX_BITS:,} bits.")
        elif operator == "*":
            for items, count in ((left, right), (right, left)):
                if isinstance(items, str | list | tuple) and isinstance(count, int):
                    _check_length(len(items) * count)
        return _bounded(super().call_binop(context, operator, left, right))

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:  # type: ignore[override]
        kept, length = [], 0
        for piece in pieces:
            _check_length(length := length + len(piece))
            kept.append(piece)
        return "".join(kept)


class _AddChecks(NodeTransformer):
    """Adds the checks on loops and on `~`, for which the sandbox has no hook."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = nodes.Filter(node.iter, "_timed", [], [], None, None, lineno=node.lineno)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return nodes.Filter(self.generic_visit(node), "_bounded", [], [], None, None, lineno=node.lineno)


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance attribute.)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _literals(tree: nodes.Template) -> Iterator[str]:
    yield from (node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str))
    yield from (node.data for node in tree.find_all(nodes.TemplateData))
    yield from (node.attr for node in tree.find_all(nodes.Getattr))


def _deletions(tree: nodes.Template) -> Iterator[str]:
    """Yield the texts that a template replaces with nothing, by the method or by the filter."""
    for node in tree.find_all((nodes.Call, nodes.Filter)):
        match node:
            case nodes.Call(node=nodes.Getattr(attr="replace")) | nodes.Filter(name="replace"):
                match node.args:
                    case [nodes.Const(value=str(text)), nodes.Const(value=""), *_] if text:
                        yield text


@functools.cache
def _sandbox() -> _Sandbox:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    sandbox.filters.update(tojson=_to_json, _timed=_timed, _bounded=_bounded)
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return sandbox


@jinja2.pass_context
def _timed(context: Context, items: Iterable[object]) -> Iterator[object]:
    deadline = context[_DEADLINE]
    for item in items:
        deadline.check()
        yield item


def _bounded(value: object) -> object:
    if isinstance(value, str | list | tuple):
        _check_length(len(value))
    return value


def _check_length(length: int) -> None:
    if length > MAX_TEXT:
        raise RequestError(
            f"The chat template's text passes the limit of {MAX_TEXT:,} characters. "
            "Shorten the conversation, or check the template's loops."
        )


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Write JSON as models were trained on it. Jinja's own filter sorts keys and escapes for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise Objection(message)
