"""How each family of models writes reasoning and calls, as data.

A format is read by a `response_template`, and written as pieces of a structural tag (`grammar/build.py`).
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tpullm.text.chat.response_template import ResponseTemplate
from tpullm.text.chat.scanner import TOOL_NAME

NAME = "\0"  # Stands for the tool's name in a piece of text.
ARGUMENTS = {"type": "arguments"}
CallPiece = str | Mapping[str, Any]
"""Text, ARGUMENTS, or an element of a structural tag that has neither them nor a name in it."""
CallLayout = tuple[CallPiece, ...]

ANCHORS = [
    *("<|im_start|>assistant\n", "<|start_header_id|>assistant<|end_header_id|>\n\n", "<｜Assistant｜>"),
    *("<|header_start|>assistant<|header_end|>\n\n", "[/INST]", "[/TOOL_RESULTS]", "<|start|>assistant"),
    *("<start_of_turn>model\n", "<|turn>model\n", "<tool_response|>"),
    *("<｜tool▁output▁end｜>", "<｜tool▁outputs▁end｜>", "<|im_assistant|>assistant<|im_middle|>"),
]
"""An assistant's turn begins after one of these."""
ENDINGS = [
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>", "</s>", "<end_of_turn>"),
    *("<|end|>", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>", "<｜end▁of▁sentence｜>"),
]
"""An assistant's turn ends with one of these."""


class ReasoningMarks(NamedTuple):
    open: str
    close: str
    resume: str = ""
    """What must follow the close."""
    answer: str = ""
    """What comes before an answer that is no call."""


@dataclass(frozen=True)
class CallSyntax:
    triggers: tuple[str, ...]
    """Free text becomes a call at one of these."""
    layouts: tuple[CallLayout, ...]
    """The ways to write one call. Where it is a JSON object, its "{" and "}" are pieces of their own."""
    between: CallPiece | None
    """What separates calls, or None if a turn may have only one."""
    around: tuple[str, str] = ("", "")
    """What goes around all of a turn's calls, if they are a list."""
    style: str = "json"
    """How the arguments are written."""

    def spells(self, name: str) -> bool:
        """Say whether a call to a tool of this name can be written with the name as it is, and read back."""
        if all('"name":' in layout for layout in self.layouts):
            return json.dumps(name, ensure_ascii=False) == f'"{name}"'
        return NAME not in name and re.fullmatch(TOOL_NAME, name) is not None


@dataclass(frozen=True, eq=False)
class ReplyFormat:
    """How a model's replies are read, and how a grammar writes their calls and reasoning."""

    template: ResponseTemplate
    syntax: CallSyntax | None = None
    reasoning: tuple[ReasoningMarks, ...] = ()
    marked: bool = True
    """Whether its calls have a mark that prose does not."""
    is_built_in: bool = True
    """False for a checkpoint's own template, which may match special tokens that it does not spell out."""


class PendingReasoning(NamedTuple):
    """Reasoning that a grammar leaves free, before the text that it constrains."""

    marks: ReasoningMarks
    has_begun: bool
    """Whether the prompt has opened it. If not, the model may."""


@dataclass(frozen=True)
class CallConstraint:
    """The calls that a grammar lets a reply make."""

    syntax: CallSyntax = field(hash=False)
    schemas: str
    """The schema of each tool's arguments, by the tool's name, as JSON text."""
    choice: str | tuple[str]
    """The request's `tool_choice`."""
    stops: tuple[str, ...]
    """How the tokens that end a reply are spelt."""


def _maybe(*texts: str) -> dict[str, Any]:
    return {"type": "optional", "content": {"type": "or", "elements": list(texts)}}


_SPACE, _GAP = _maybe(" "), _maybe("\n", " ")
_ID = {"type": "regex", "pattern": "[a-zA-Z0-9]{9}"}
_INDEX = {"type": "regex", "pattern": "[0-9]{1,9}"}
_COMMA = {"type": "regex", "pattern": ", ?"}


def _object(key: str, *more: CallPiece) -> CallLayout:
    return '"name":', _SPACE, f'"{NAME}",', _SPACE, f'"{key}":', _SPACE, ARGUMENTS, *more, "}"


def json_syntax(opening: str, closing: str, key: str = "arguments") -> CallSyntax:
    """Return the syntax of a JSON object with the name and the arguments, between two marks."""
    return CallSyntax((opening,), ((opening, _GAP, "{", *_object(key), _GAP, closing),), _GAP)


def _format(
    calls: list[dict[str, Any]],
    syntax: CallSyntax | None,
    *,
    markup: str | None = None,
    thinking: ReasoningMarks | None = None,
    thinking_pattern: str = "",
    marked: bool = True,
) -> ReplyFormat:
    """Build a format with <think> blocks, beside its own `thinking`. `markup` matches what is in no field."""
    # DeepSeek V3.1 turns reasoning off with a close that nothing opened.
    think = {"open_pattern": r"\A\s*+(?:<think>|(?=</think>))", "close": "</think>"}
    fields: dict[str, Any] = {"reasoning_content": think}
    reasoning = [ReasoningMarks("<think>", "</think>")]
    if thinking:
        opening = {"open_pattern": thinking_pattern} if thinking_pattern else {"open": thinking.open}
        fields["thinking"] = opening | {"close": thinking.close}
        reasoning.insert(0, thinking)
    fields |= {f"tool_calls{index or ''}": call | {"repeats": True} for index, call in enumerate(calls)}
    # A reply that has no other field is its content exactly, which the standard has no word for.
    fields["content"] = {"content_args": {"strip": "beside_fields"}}
    if markup:
        fields["content"]["close_pattern"] = markup
    template = ResponseTemplate({"start_anchor": ANCHORS, "fields": fields})
    return ReplyFormat(template, syntax, tuple(reasoning), marked)


_NAMED = {"transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}}
_NAMED_WITH_ID = {"transform": {"id": "{id}", **_NAMED["transform"]}}
_NAME = f"(?P<name>{TOOL_NAME}+)"

PLAIN = _format([], None)

HERMES_SYNTAX = json_syntax("<tool_call>", "</tool_call>")
_HERMES = _format([{"open": "<tool_call>", "close": "</tool_call>", "content": "json"}], HERMES_SYNTAX)
_LIST_ITEM = _GAP, "{", *_object("arguments"), _GAP
_LIST_SYNTAX = CallSyntax(("<tool_call>",), (_LIST_ITEM,), ",", ("<tool_call>[", "]</tool_call>"))
_HERMES_LIST = replace(_HERMES, syntax=_LIST_SYNTAX)

_QWEN_PARAMETER = r"<parameter=(?P<key>[^<>\n]++)>\n?(?P<value>.*?)(?:\n?</parameter>|(?P<cut>\Z))"
_QWEN_CALL = {
    "open_pattern": rf"<tool_call>\s*+<function={_NAME}>",
    "close_pattern": r"</function>\s*+</tool_call>",
    "content": "xml-inline",
    "content_args": {"tag_pattern": _QWEN_PARAMETER, "adjacent": True},
    **_NAMED,
}
_QWEN_LAYOUT = f"<tool_call>\n<function={NAME}>\n", ARGUMENTS, "</function>\n</tool_call>"
_QWEN_XML = _format([_QWEN_CALL], CallSyntax(("<tool_call>",), (_QWEN_LAYOUT,), "\n", style="qwen_xml"))

_LLAMA_CALL = {
    "open_pattern": r"(?:<\|python_tag\|>\s*+|(?<=\});\s*+)?"
    r'(?=(?:\[\s*+)?\{\s*+"(?:name|type|id|parameters|arguments)")',
    "content": "json",
}
_LLAMA_TRIGGERS = f'{{"name": "{NAME}"', f'{{"name":"{NAME}"', f'{{"type": "function", "name": "{NAME}"'
_LLAMA_OBJECT = "{", _maybe('"type": "function", '), *_object("parameters")
_LLAMA_LAYOUT = _maybe("<|python_tag|>"), *_LLAMA_OBJECT
_LLAMA_SYNTAX = CallSyntax(("<|python_tag|>", *_LLAMA_TRIGGERS), (_LLAMA_LAYOUT,), between=None)
_LLAMA = _format([_LLAMA_CALL], _LLAMA_SYNTAX, marked=False)

# Meta's template puts the content between these marks, and the calls after them.
_LLAMA4_MARKUP = r"<\|python_(?:start|end)\|>"
_LLAMA4_LAYOUT = _maybe("<|python_start|><|python_end|>"), *_LLAMA_OBJECT
_LLAMA4_SYNTAX = CallSyntax(_LLAMA_TRIGGERS, (_LLAMA4_LAYOUT,), between=_GAP)
_LLAMA4_JSON = _format([_LLAMA_CALL], _LLAMA4_SYNTAX, markup=_LLAMA4_MARKUP, marked=False)

_PYTHONIC_CALL = {"open_pattern": rf"(?=\[\s*+{TOOL_NAME}+\()", "content": "python-call-list"}
_PYTHONIC_SYNTAX = CallSyntax((f"[{NAME}(",), ((f"{NAME}(", ARGUMENTS, ")"),), _COMMA, ("[", "]"), "python")
_PYTHONIC = _format([_PYTHONIC_CALL], _PYTHONIC_SYNTAX, markup=_LLAMA4_MARKUP, marked=False)


def _mistral(
    layouts: Sequence[CallLayout], between: CallPiece = "", around: tuple[str, str] = ("", "")
) -> ReplyFormat:
    """Build a format that writes calls in one of Mistral's three ways, and reads any of them."""
    calls: list[dict[str, Any]] = [
        {"open_pattern": r"\[TOOL_CALLS\](?=\s*+[\[{])"},
        {"open_pattern": rf"\[TOOL_CALLS\]{_NAME}\s*+(?:\[ARGS\]|(?=\{{))", **_NAMED},
        {"open_pattern": rf"\[TOOL_CALLS\]{_NAME}\[CALL_ID\](?P<id>\w++)\[ARGS\]", **_NAMED_WITH_ID},
    ]
    calls = [call | {"content": "json"} for call in calls]
    thinking = ReasoningMarks("[THINK]", "[/THINK]")
    syntax = CallSyntax(("[TOOL_CALLS]",), tuple(layouts), between, around)
    return _format(calls, syntax, thinking=thinking, thinking_pattern=r"\A\s*\[THINK\]")


_MAYBE_ID = {"type": "optional", "content": {"type": "sequence", "elements": [', "id": "', _ID, '"']}}
_MISTRAL_OBJECT = "{", *_object("arguments", _MAYBE_ID)
_MISTRAL_LIST = _mistral([_MISTRAL_OBJECT], _COMMA, ("[TOOL_CALLS] [", "]"))
_MISTRAL_TIGHT_LIST = _mistral([_MISTRAL_OBJECT], _COMMA, ("[TOOL_CALLS][", "]"))
_MISTRAL_NAME = f"[TOOL_CALLS]{NAME}"
_WITHOUT_ID = [(_MISTRAL_NAME, "[ARGS]", ARGUMENTS), (_MISTRAL_NAME, ARGUMENTS)]
_MISTRAL_ARGS = _mistral(_WITHOUT_ID)
_MISTRAL_IDS = _mistral([(_MISTRAL_NAME, "[CALL_ID]", _ID, "[ARGS]", ARGUMENTS), *_WITHOUT_ID])

# The recipient comes before the channel or after it, and then the type of the content may come.
_CHANNEL, _KIND = r"(?:<\|channel\|>\w++)?", r"\s*+(?:<\|constrain\|>)?\s*+\w*+<\|message\|>"
_CONSTRAINTS = (f"{before}<|constrain|>{after}json" for before in (" ", "") for after in ("", " "))
_AS_JSON = _maybe(" json", " code", *_CONSTRAINTS), "<|message|>", ARGUMENTS, "<|call|>"
_CALL_CHANNELS = "<|channel|>commentary", "<|channel|>analysis"
_HARMONY_OPENING = rf"{_CHANNEL} to=(?:functions\.)?{_NAME}\s*+{_CHANNEL}{_KIND}"
_HARMONY_TRIGGERS = tuple(f"{channel} to=functions." for channel in (*_CALL_CHANNELS, ""))
_CHANNEL_FIRST = [(f"{channel} to=functions.{NAME}", *_AS_JSON) for channel in _CALL_CHANNELS]
_RECIPIENT_FIRST = [(f" to=functions.{NAME}", _SPACE, channel, *_AS_JSON) for channel in _CALL_CHANNELS]
_HARMONY = _format(
    [{"open_pattern": _HARMONY_OPENING, "content": "json", **_NAMED}],
    CallSyntax(_HARMONY_TRIGGERS, (*_CHANNEL_FIRST, *_RECIPIENT_FIRST), between=None),
    markup=rf"<\|start\|>assistant|<\|channel\|>(?:final|commentary){_KIND}|<\|(?:end|return|call)\|>",
    thinking=ReasoningMarks(
        "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", "<|channel|>final<|message|>"
    ),
)

_GEMMA_CALL = {
    "open_pattern": rf"<\|tool_call>call:{_NAME}",
    "close": "<tool_call|>",
    "content": "json",
    "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
    **_NAMED,
}
_GEMMA_LAYOUT = f"<|tool_call>call:{NAME}{{", ARGUMENTS, "}<tool_call|>"
_GEMMA_SYNTAX = CallSyntax(("<|tool_call>",), (_GEMMA_LAYOUT,), between="", style="gemma")
_GEMMA = _format([_GEMMA_CALL], _GEMMA_SYNTAX, thinking=ReasoningMarks("<|channel>thought", "<channel|>"))


def _in_section(marks: tuple[str, str], opening: str, closing: str, layout: CallLayout) -> ReplyFormat:
    """Build a format whose calls are inside one more pair of marks, read with the first call and the last."""
    call = {
        "open_pattern": rf"(?:{re.escape(marks[0])}\s*+)?{opening}",
        "close_pattern": rf"{closing}(?:\s*+{re.escape(marks[1])})?",
        **(_NAMED_WITH_ID if "(?P<id>" in opening else _NAMED),
        "content": "json",
    }
    return _format([call], CallSyntax(marks[:1], (layout,), _GAP, marks))


_DEEPSEEK_SECTION = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_BEGIN, _SEPARATOR, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_V3_OPENING = rf"{_BEGIN}\s*+function\s*+{_SEPARATOR}\s*+(?P<name>{TOOL_NAME}?)\s*+```(?:json)?"
_V3_LAYOUT = f"{_BEGIN}function{_SEPARATOR}{NAME}\n```json\n", ARGUMENTS, f"\n```{_END}"
_DEEPSEEK_V3 = _in_section(_DEEPSEEK_SECTION, _V3_OPENING, rf"```\s*+{_END}", _V3_LAYOUT)
_V31_LAYOUT = f"{_BEGIN}{NAME}{_SEPARATOR}", ARGUMENTS, _END
DEEPSEEK_V31 = _in_section(_DEEPSEEK_SECTION, rf"{_BEGIN}\s*+{_NAME}\s*+{_SEPARATOR}", _END, _V31_LAYOUT)

# The id has the name in it, and the template shows a result under that id.
_KIMI_ID = rf"(?P<id>(?:functions\.)?(?P<name>{TOOL_NAME}):[0-9]++)"
_KIMI_K2 = _in_section(
    ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    opening=rf"<\|tool_call_begin\|>\s*+{_KIMI_ID}\s*+<\|tool_call_argument_begin\|>",
    closing=r"<\|tool_call_end\|>",
    layout=(
        *("<|tool_call_begin|>", _GAP, _maybe("functions."), f"{NAME}:", _INDEX, _GAP),
        *("<|tool_call_argument_begin|>", ARGUMENTS, "<|tool_call_end|>"),
    ),
)

KNOWN_FORMATS: list[tuple[str, str, ReplyFormat]] = [
    ("kimi_k2", r"<\|tool_call_argument_begin\|>", _KIMI_K2),
    ("deepseek_v3", rf"(?s){_SEPARATOR}.{{0,200}}```json", _DEEPSEEK_V3),
    ("deepseek_v31", _SEPARATOR, DEEPSEEK_V31),
    ("gemma4", r"<\|tool_call>", _GEMMA),
    ("openai", r"<\|channel\|>", _HARMONY),
    ("qwen3_xml", r"<parameter=", _QWEN_XML),
    ("", r"<arg_key>", PLAIN),  # GLM has Hermes' marks around something else.
    ("hermes", r"<tool_call>\[", _HERMES_LIST),
    ("hermes", r"<tool_call>", _HERMES),
    ("mistral", r"\[CALL_ID\]", _MISTRAL_IDS),
    ("mistral", r"\[ARGS\]", _MISTRAL_ARGS),
    ("mistral", r"\[TOOL_CALLS\] \[", _MISTRAL_LIST),
    ("mistral", r"\[TOOL_CALLS\]", _MISTRAL_TIGHT_LIST),
    ("pythonic", r"\[func_name1\(", _PYTHONIC),
    ("llama4_json", r'(?s)\A(?=.*<\|header_start\|>).*"parameters": ', _LLAMA4_JSON),
    ("pythonic", r"<\|python_start\|>|<\|header_start\|>", _PYTHONIC),
    ("llama3_json", r'<\|python_tag\|>|<\|start_header_id\|>ipython|"parameters": dictionary', _LLAMA),
]
"""Each format's name for `tool_call_parser`, and a regex that shows it in a chat template. The first wins."""
ALIASES = {"qwen3_coder": "qwen3_xml", "llama4_pythonic": "pythonic"}
PARSERS = ["auto", *sorted({name for name, _, _ in KNOWN_FORMATS if name} | ALIASES.keys())]
