"""Choose the format of a model's calls, and write the structural tag that keeps them valid."""

import json
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

from tpullm.chat.call_formats import (
    ALIASES,
    ARGUMENTS,
    KNOWN,
    NAME,
    PLAIN,
    Format,
    Piece,
    Reasoning,
    Syntax,
    json_syntax,
    text,
)
from tpullm.chat.messages import Message, function_of
from tpullm.chat.parsing import parse_message
from tpullm.chat.response_template import ResponseTemplate
from tpullm.errors import RequestError

_PROBES = {
    "json": '{"a": "b"}',
    "python": 'a="b"',
    "qwen_xml": "<parameter=a>\nb\n</parameter>\n",
    "gemma": 'a:<|"|>b<|"|>',
}
_OPEN_SCHEMAS = {
    "additionalProperties",
    "patternProperties",
    "minProperties",
    "allOf",
    "anyOf",
    "oneOf",
    "$ref",
}


def choose_format(parser: str, chat_template: str, response_template: object) -> Format:
    """`parser` wins over the checkpoint's `response_template`, and that over what the chat template shows."""
    named = [
        (sign, known)
        for name, sign, known in KNOWN
        if parser in ("auto", name) or ALIASES.get(parser) == name
    ]
    shown = (known for sign, known in named if re.search(sign, chat_template))
    chosen = next(shown, PLAIN if parser == "auto" else named[-1][1])
    if parser != "auto" or response_template is None:
        return chosen
    try:
        template = ResponseTemplate(response_template)
    except ValueError as error:
        warnings.warn(
            f"The response_template in tokenizer_config.json is not used, since {error}. Replies are read as "
            "the chat template suggests. Pass tool_call_parser to choose.",
            stacklevel=2,
        )
        return chosen
    return _obeying(template, chosen)


def _obeying(template: ResponseTemplate, likely: Format) -> Format:
    """A template says only how to read, so this looks for ways of writing that it reads back."""
    formats = [likely, *(known for _, _, known in KNOWN)]
    syntaxes = [known.syntax for known in formats if known.syntax]
    reasonings = [reasoning for known in formats for reasoning in known.reasoning]
    if marks := _marks(template, "tool_calls"):
        syntaxes += [json_syntax(*marks, key) for key in ("arguments", "parameters")]
    if marks := _marks(template, "reasoning_content"):
        reasonings.append(Reasoning(*marks))

    def reads(sample: str, key: str) -> Any:
        message = parse_message(template, sample)
        return None if message["content"] else message.get(key)

    def reads_back(syntax: Syntax, layout: tuple[Piece, ...]) -> bool:
        calls = reads(_sample(syntax, layout), "tool_calls") or []
        return [call["function"] for call in calls] == [{"name": "f", "arguments": {"a": "b"}}]

    narrowed = (replace(s, layouts=tuple(one for one in s.layouts if reads_back(s, one))) for s in syntaxes)
    thoughts = [
        r for r in reasonings if (reads(f"{r.open}\nb{r.close}", "reasoning_content") or "").strip() == "b"
    ]
    syntax = next((syntax for syntax in narrowed if syntax.layouts), None)
    return Format(template, syntax, tuple(thoughts[:1]), is_built_in=False)


def _marks(template: ResponseTemplate, key: str) -> tuple[str, str] | None:
    field = template.field(key)
    match field and field.given:
        case {"open": str(opening) | [opening, *_], "close": str(closing) | [closing, *_]}:
            return opening, closing
    return None


def _sample(syntax: Syntax, layout: tuple[Piece, ...]) -> str:
    """The shortest call of f with a="b". The only piece that it cannot do without is an id."""
    fillers = {"arguments": _PROBES[syntax.style], "regex": "a" * 9}
    call = "".join(piece if isinstance(piece, str) else fillers.get(piece["type"], "") for piece in layout)
    return call.replace(NAME, "f").join(syntax.around)


def calls_in_content(message: Message, syntax: Syntax | None) -> Message:
    """For a template such as SmolLM3's, which asks for Hermes' calls and shows them only as content."""
    if syntax != json_syntax("<tool_call>", "</tool_call>") or "tool_calls" not in message:
        return message
    if not isinstance(content := message.get("content", ""), str):
        return message
    functions = map(function_of, message["tool_calls"])
    calls = (
        json.dumps({key: f.get(key) for key in ("name", "arguments")}, ensure_ascii=False) for f in functions
    )
    texts = [content, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, texts))}


def calls_tag(
    syntax: Syntax, schemas: Mapping[str, Any], choice: str | tuple[str], stops: Collection[str]
) -> str:
    """The structural tag for calls to these tools, by name. `stops` spell the tokens that end a reply."""
    for name in schemas:
        if not re.fullmatch(r"\w[\w.-]{0,255}", name):
            raise RequestError(f"A tool is named {name!r:.80}. Use up to 256 letters, digits, _, - and dots.")
    layouts = [_unstopped(layout, stops) for layout in syntax.layouts]
    is_single = syntax.between is None or isinstance(choice, tuple) or layouts != list(syntax.layouts)
    each = [
        _sequence(_written(one, name, schema, syntax.style, choice))
        for name, schema in schemas.items()
        for one in layouts
    ]
    calls: dict[str, Any] = {"type": "or", "elements": each}
    opening, closing = syntax.around
    # In free text, calls that are not in a list are each triggered by themselves.
    if not is_single and (opening or choice != "auto"):
        calls = {
            "type": "tags_with_separator",
            "tags": each,
            "separator": syntax.between,
            "at_least_one": True,
        }
    calls = _sequence([opening, calls, closing])
    if choice == "auto":
        triggers = sorted({trigger.replace(NAME, name) for trigger in _triggers(syntax) for name in schemas})
        if (
            not is_single and not opening
        ):  # One token may close a call and begin what separates it from the next.
            calls = _sequence([calls, {"type": "optional", "content": text("\n")}])
        calls = {
            "type": "triggered_tags",
            "triggers": triggers,
            "tags": [calls],
            "stop_after_first": is_single,
        }
    return json.dumps({"type": "structural_tag", "format": calls})


def _triggers(syntax: Syntax) -> Iterator[str]:
    """A checkpoint's template may have ruled out the layouts that a trigger begins."""
    firsts = [syntax.around[0] or layout[0] for layout in syntax.layouts]
    for trigger in syntax.triggers:
        if any(
            not isinstance(first, str) or trigger[: len(first)] == first[: len(trigger)] for first in firsts
        ):
            yield trigger


def arguments_schema(parameters: object) -> object:
    """A function takes the arguments that it declares and no others, unless its schema says more."""
    if parameters is None or parameters == {}:
        parameters = {"properties": {}}
    if not isinstance(parameters, dict):
        return {"type": "object", "allOf": [parameters]}
    schema = parameters | {"type": "object"}
    declared, required = schema.get("properties"), schema.get("required", [])
    if isinstance(declared, dict) and isinstance(required, list) and not _OPEN_SCHEMAS & schema.keys():
        return schema | {"additionalProperties": not all(str(name) in declared for name in required)}
    return schema


def _unstopped(layout: tuple[Piece, ...], stops: Collection[str]) -> tuple[Piece, ...]:
    """A closing mark that is a stop token is left out: it comes when the grammar is complete."""
    *pieces, last = layout
    stop = next(
        (stop for stop in stops if isinstance(last, str) and len(stop) > 2 and last.endswith(stop)), ""
    )
    return (*pieces, str(last).removesuffix(stop)) if stop else layout


def _written(
    layout: tuple[Piece, ...], name: str, schema: object, style: str, choice: object
) -> Iterator[Piece]:
    for piece in layout:
        if piece == ARGUMENTS:
            options = {"style": style, "title": f"The tool {name!r}", "or_any_object": choice == "auto"}
            yield {"type": "json_schema", "json_schema": schema, **options}
        else:
            yield piece.replace(NAME, name) if isinstance(piece, str) else piece


def _sequence(pieces: Iterable[Piece]) -> dict[str, Any]:
    elements: list[Piece] = []
    for is_text, run in groupby(filter(None, pieces), lambda piece: isinstance(piece, str)):
        alike = list(run)
        elements += [text("".join(map(str, alike)))] if is_text else alike
    return {"type": "sequence", "elements": elements}
