"""Choose the format of a model's replies, from its templates or by name."""

import re
import warnings
from dataclasses import replace
from typing import Any

from tpullm.text.chat.call_formats import (
    ALIASES,
    KNOWN_FORMATS,
    NAME,
    PLAIN,
    CallLayout,
    CallSyntax,
    ReasoningMarks,
    ReplyFormat,
    json_syntax,
)
from tpullm.text.chat.parsing import parse_message
from tpullm.text.chat.response_template import ResponseTemplate

_SAMPLE_ARGUMENTS = {
    "json": '{"a": "b"}',
    "python": 'a="b"',
    "qwen_xml": "<parameter=a>\nb\n</parameter>\n",
    "gemma": 'a:<|"|>b<|"|>',
}


def choose_format(parser: str, chat_template: str, response_template: object) -> ReplyFormat:
    """Choose by `parser`, or else by the checkpoint's `response_template`, or else by the chat template."""
    parser = ALIASES.get(parser, parser)
    named = [(sign, known) for name, sign, known in KNOWN_FORMATS if parser in ("auto", name)]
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
    return _format_for(template, chosen)


def _format_for(template: ResponseTemplate, likely: ReplyFormat) -> ReplyFormat:
    """Complete a template, which says only how to read, with ways of writing that it reads back."""
    formats = [likely, *(known for _, _, known in KNOWN_FORMATS)]
    syntaxes = [known.syntax for known in formats if known.syntax]
    reasonings = [reasoning for known in formats for reasoning in known.reasoning]
    if marks := _marks(template, "tool_calls"):
        syntaxes += [json_syntax(*marks, key) for key in ("arguments", "parameters")]
    if marks := _marks(template, "reasoning_content"):
        reasonings.append(ReasoningMarks(*marks))

    def reads(sample: str, key: str) -> Any:
        message = parse_message(ReplyFormat(template), sample)
        return None if message["content"] else message.get(key)

    def reads_back(syntax: CallSyntax, layout: CallLayout) -> bool:
        calls = reads(_sample_call(syntax, layout), "tool_calls") or []
        return [call["function"] for call in calls] == [{"name": "f", "arguments": {"a": "b"}}]

    def reads_reasoning(marks: ReasoningMarks) -> bool:
        return (reads(f"{marks.open}\nb{marks.close}", "reasoning_content") or "").strip() == "b"

    format = ReplyFormat(template, None, tuple(filter(reads_reasoning, reasonings))[:1], is_built_in=False)
    for syntax in syntaxes:
        if layouts := tuple(layout for layout in syntax.layouts if reads_back(syntax, layout)):
            return replace(format, syntax=replace(syntax, layouts=layouts))
    return format


def _marks(template: ResponseTemplate, key: str) -> tuple[str, str] | None:
    field = template.field(key)
    match field and field.spec:
        case {"open": str(opening) | [opening, *_], "close": str(closing) | [closing, *_]}:
            return opening, closing
    return None


def _sample_call(syntax: CallSyntax, layout: CallLayout) -> str:
    """Write the shortest call of f with a="b". The only regex that it cannot do without is an id's."""
    fillers = {"arguments": _SAMPLE_ARGUMENTS[syntax.style], "regex": "1" * 9}
    call = "".join(piece if isinstance(piece, str) else fillers.get(piece["type"], "") for piece in layout)
    return call.replace(NAME, "f").join(syntax.around)
