"""Choose the format of a model's replies, and make up for a chat template that does not show all of it."""

import json
import re
import warnings
from dataclasses import replace
from typing import Any

from tpullm.text.chat import call_formats
from tpullm.text.chat.call_formats import NAME, PLAIN, CallLayout, CallSyntax, ReasoningMarks, ReplyFormat
from tpullm.text.chat.messages import Message, function_of
from tpullm.text.chat.parsing import parse_message
from tpullm.text.chat.response_template import ResponseTemplate

_SAMPLE_ARGUMENTS = {
    "json": '{"a": "b"}',
    "python": 'a="b"',
    "gemma": 'a:<|"|>b<|"|>',
    **{style: tags.around("a", "b") for style, tags in call_formats.ARGUMENT_TAGS.items()},
}
_SYSTEM_PROMPT = re.compile(r"\{\{-?\s*ns\.system_prompt\s*-?\}\}")
# These are the words that the model was trained on, from its model card.
_BEFORE_TOOLS = "\n\n## Tools\nYou have access to the following tools:\n\n"
_AFTER_TOOLS = (
    "IMPORTANT: ALWAYS adhere to this exact format for tool use:\n"
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tool_call_name<｜tool▁sep｜>tool_call_arguments"
    "<｜tool▁call▁end｜>{additional_tool_calls}<｜tool▁calls▁end｜>\n\nWhere:\n"
    "- `tool_call_name` must be an exact match to one of the available tools\n"
    "- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema\n"
    "- For multiple tool calls, chain them directly without separators or spaces"
)
_LISTING = (
    "{% if tools %}{{ '" + _BEFORE_TOOLS + "' }}{% for tool in tools %}### {{ tool.function.name }}\n"
    "Description: {{ tool.function.description }}\n\n"
    "Parameters: {{ (tool.function.parameters or {}) | tojson }}\n\n"
    "{% endfor %}" + _AFTER_TOOLS + "{% endif %}"
)


def choose_format(parser: str, chat_template: str, response_template: object) -> ReplyFormat:
    """Choose by `parser`, or else by the checkpoint's `response_template`, or else by the chat template."""
    parser = call_formats.ALIASES.get(parser, parser)
    named = [(sign, known) for name, sign, known in call_formats.KNOWN_FORMATS if parser in ("auto", name)]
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
    formats = [likely, *(known for _, _, known in call_formats.KNOWN_FORMATS)]
    syntaxes = [known.syntax for known in formats if known.syntax]
    reasonings = [reasoning for known in formats for reasoning in known.reasoning]
    if marks := _marks(template, "tool_calls"):
        syntaxes += [call_formats.json_syntax(*marks, key) for key in ("arguments", "parameters")]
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


def with_tool_listing(chat_template: str, format: ReplyFormat) -> str:
    """Add the tools after the system prompt of DeepSeek V3.1's template. Any other stays as it is."""
    if format is not call_formats.DEEPSEEK_V31 or re.search(r"\btools\b", chat_template):
        return chat_template
    return _SYSTEM_PROMPT.sub(lambda match: match[0] + _LISTING, chat_template, count=1)


def prefills_last_turn(chat_template: str) -> bool:
    """Say whether a template writes a final assistant's message as the start of a reply, and not as a turn.

    Nemotron Nano v2's does. It puts that message's text inside open reasoning, and leaves out its calls.
    """
    return "last_turn_assistant_content" in chat_template


def calls_in_content(message: Message, syntax: CallSyntax) -> Message:
    """Write the calls into the content, for a template that shows nothing else.

    SmolLM3's, Granite 3's and LFM2's do. With any other format, the message stays as it is.
    """
    if syntax.in_content is None or "tool_calls" not in message:
        return message
    if not isinstance(content := message.get("content", ""), str):
        return message
    functions = map(function_of, message["tool_calls"])
    calls = [{key: function.get(key) for key in ("name", "arguments")} for function in functions]
    is_python = syntax.style == "python"
    if is_python and not all(isinstance(call["arguments"], dict | None) for call in calls):
        return message
    lead, around_each, between = syntax.in_content
    texts = [_python_call(call) if is_python else json.dumps(call, ensure_ascii=False) for call in calls]
    written = between.join(text.join(around_each) for text in texts).join(syntax.around)
    text = lead.join(filter(None, [content, written]))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": text}


def _python_call(call: Message) -> str:
    def literal(value: object) -> str:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)

    keywords = [f"{key}={literal(value)}" for key, value in (call["arguments"] or {}).items()]
    return f"{call['name']}({', '.join(keywords)})"
