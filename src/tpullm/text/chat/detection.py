"""Choose the format of a model's replies, from its templates or by name."""

import re
import warnings
from dataclasses import replace
from typing import Any

from tpullm.text.chat.call_formats import (
    ALIASES,
    KNOWN,
    NAME,
    PLAIN,
    Format,
    Piece,
    Reasoning,
    Syntax,
    json_syntax,
)
from tpullm.text.chat.parsing import parse_message
from tpullm.text.chat.response_template import ResponseTemplate

_PROBES = {
    "json": '{"a": "b"}',
    "python": 'a="b"',
    "qwen_xml": "<parameter=a>\nb\n</parameter>\n",
    "gemma": 'a:<|"|>b<|"|>',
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
    fillers = {"arguments": _PROBES[syntax.style], "regex": "1" * 9}
    call = "".join(piece if isinstance(piece, str) else fillers.get(piece["type"], "") for piece in layout)
    return call.replace(NAME, "f").join(syntax.around)
