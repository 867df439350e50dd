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
    *("</function_results>\n\n", "<|assistant|>", "<|assistant|>\n", "]~b]ai\n", "<SPECIAL_11>Assistant\n"),
    "<|start_of_role|>assistant<|end_of_role|>",
]
"""An assistant's turn begins after one of these."""
ENDINGS = [
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>", "</s>", "<end_of_turn>"),
    *("<|end|>", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>", "<｜end▁of▁sentence｜>"),
    *("[e~[", "<SPECIAL_12>", "<|end_of_text|>"),
]
"""An assistant's turn ends with one of these."""


class ReasoningMarks(NamedTuple):
    open: str
    close: str
    resume: str = ""
    """What must follow the close."""
    answer: str = ""
    """What comes before an answer that is no call."""


class ArgumentTags(NamedTuple):
    """The tags around one argument. A string stands between them as it is, and any other value as JSON."""

    open: str
    middle: str
    """What comes between the key and the value."""
    close: str
    after: str = "\n"
    padding: str = ""
    """What stands on each side of the value, and is no part of it."""
    kinds: tuple[str, str] = ("", "")
    """What comes before a string, and before any other value, where the tags tell them apart."""
    key: str = r"[^<>\n]+"
    """A regex for the keys that can be written."""

    def around(self, key: str, text: str) -> str:
        value = f"{self.kinds[0]}{self.padding}{text}{self.padding}"
        return f"{self.open}{key}{self.middle}{value}{self.close}{self.after}"


_QUOTED_KEY = r'[^<>"\n]+'
ARGUMENT_TAGS = {
    "qwen_xml": ArgumentTags("<parameter=", ">", "</parameter>", padding="\n"),
    "glm45": ArgumentTags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"),
    "glm47": ArgumentTags("<arg_key>", "</arg_key><arg_value>", "</arg_value>", after=""),
    "minimax": ArgumentTags('<parameter name="', '">', "</parameter>", key=_QUOTED_KEY),
    "dsml": ArgumentTags(
        open='<｜DSML｜parameter name="',
        middle='" string="',
        close="</｜DSML｜parameter>",
        kinds=('true">', 'false">'),
        key=_QUOTED_KEY,
    ),
}
"""The tags of each `style` of a CallSyntax that writes its arguments in tags."""


class ContentCalls(NamedTuple):
    """How calls are written into the content, for the family's templates that read no `tool_calls`."""

    lead: str = ""
    """What separates any content from the calls."""
    around_each: tuple[str, str] = ("", "")
    between: str = ", "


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
    line_breaks: tuple[int, int] = (0, 0)
    """How many line breaks may come before a reply that is calls alone, and how many after it."""
    in_content: ContentCalls | None = None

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
    answer: Mapping[str, str] | None = None,
    marked: bool = True,
) -> ReplyFormat:
    """Build a format with <think> blocks, beside its own `thinking`.

    `markup` matches what is in no field. `answer` is a field for content that has marks of its own.
    """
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
    if answer:
        fields["content1"] = answer
    template = ResponseTemplate({"start_anchor": ANCHORS, "fields": fields})
    return ReplyFormat(template, syntax, tuple(reasoning), marked)


_NAMED = {"transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}}
_NAMED_WITH_ID = {"transform": {"id": "{id}", **_NAMED["transform"]}}
_NAME = f"(?P<name>{TOOL_NAME}+)"

PLAIN = _format([], None)

_HERMES_IN_CONTENT = ContentCalls("\n", ("<tool_call>\n", "\n</tool_call>"), "\n")
_HERMES_SYNTAX = replace(json_syntax("<tool_call>", "</tool_call>"), in_content=_HERMES_IN_CONTENT)
_HERMES = _format([{"open": "<tool_call>", "close": "</tool_call>", "content": "json"}], _HERMES_SYNTAX)
_LIST_ITEM = _GAP, "{", *_object("arguments"), _GAP
_LIST_SYNTAX = CallSyntax(("<tool_call>",), (_LIST_ITEM,), ",", ("<tool_call>[", "]</tool_call>"))
_HERMES_LIST = replace(_HERMES, syntax=_LIST_SYNTAX)

_NEMOTRON_SYNTAX = CallSyntax(
    ("<TOOLCALL>",), (_LIST_ITEM,), ",", ("<TOOLCALL>[", "]</TOOLCALL>"), line_breaks=(0, 1)
)
_NEMOTRON = _format([{"open": "<TOOLCALL>", "close": "</TOOLCALL>", "content": "json"}], _NEMOTRON_SYNTAX)


def _granite(mark: str, thinking: ReasoningMarks | None = None) -> ReplyFormat:
    """Build a format of Granite 3, whose releases spell the token before their list of calls in two ways."""
    call = {"open_pattern": r"(?:<\|tool_call\|>|<tool_call>)(?=\s*+[\[{])", "content": "json"}
    syntax = CallSyntax((mark,), (_LIST_ITEM,), ",", (f"{mark}[", "]"), in_content=ContentCalls())
    answer = {"open_pattern": r"(?<=</think>)\s*+<response>", "close": "</response>"}
    opening = rf"\A\s*+{thinking.open}" if thinking else ""
    return _format([call], syntax, thinking=thinking, thinking_pattern=opening, answer=answer)


_GRANITE, _GRANITE_31 = _granite("<|tool_call|>"), _granite("<tool_call>")
_GRANITE_32 = _granite("<|tool_call|>", ReasoningMarks("Here is my thought process:", "Here is my response:"))


def _tagged_call(style: str, opening: str, closing: str) -> dict[str, Any]:
    """Return the field for a call between these two regexes, whose arguments are in tags."""
    tags, options = ARGUMENT_TAGS[style], dict[str, Any](adjacent=True)
    middle, padding = r">\s*+<".join(re.split(r">\n?<", tags.middle)), rf"(?:{tags.padding})?"
    if any(tags.kinds):
        middle += f"(?P<kind>{'|'.join(tags.kinds)})"
        other = {"name": "json", "args": {"allow_non_json": True}}
        options["value_parser_by"] = {"group": "kind", "parsers": {tags.kinds[1]: other}}
    value = rf"{padding}(?P<value>.*?)(?:{padding}{tags.close}|(?P<cut>\Z))"
    options["tag_pattern"] = f"{tags.open}(?P<key>{tags.key}+){middle}{value}"
    marks = {"open_pattern": opening, "close_pattern": closing}
    return {**marks, "content": "xml-inline", "content_args": options, **_NAMED}


_QWEN_CALL = _tagged_call("qwen_xml", rf"<tool_call>\s*+<function={_NAME}>", r"</function>\s*+</tool_call>")
_QWEN_LAYOUT = f"<tool_call>\n<function={NAME}>\n", ARGUMENTS, "</function>\n</tool_call>"
_QWEN_SYNTAX = CallSyntax(("<tool_call>",), (_QWEN_LAYOUT,), "\n", style="qwen_xml", line_breaks=(1, 1))
_QWEN_XML = _format([_QWEN_CALL], _QWEN_SYNTAX)


def _glm(style: str) -> ReplyFormat:
    """Build a format of GLM. Version 4.5 puts each tag on a line of its own, and 4.7 puts none."""
    gap = ARGUMENT_TAGS[style].after
    layout = f"<tool_call>{NAME}{gap}", ARGUMENTS, "</tool_call>"
    syntax = CallSyntax(("<tool_call>",), (layout,), gap, style=style, line_breaks=(len(gap), 0))
    format = _format([_tagged_call(style, rf"<tool_call>\s*+{_NAME}", "</tool_call>")], syntax)
    on_a_line = [ReasoningMarks(f"{gap}<think>", "</think>")] if gap else []
    return replace(format, reasoning=(*on_a_line, *format.reasoning))


def _invocations(style: str, section: str, invoke: str) -> ReplyFormat:
    """Build a format whose calls are `invoke` elements in a `section`. Elsewhere such an element is text."""
    opening = rf'(?:<{section}>|(?<=</{invoke}>))\s*+<{invoke} name="{_NAME}">'
    call = _tagged_call(style, opening, rf"</{invoke}>(?:\s*+</{section}>)?")
    layout = f'<{invoke} name="{NAME}">\n', ARGUMENTS, _maybe("\n"), f"</{invoke}>\n"
    around = f"<{section}>\n", f"</{section}>"
    return _format([call], CallSyntax((f"<{section}>",), (layout,), "", around, style, line_breaks=(3, 0)))


_MINIMAX = _invocations("minimax", "minimax:tool_call", "invoke")
_DSML = _invocations("dsml", "｜DSML｜function_calls", "｜DSML｜invoke")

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

_LFM2_START, _LFM2_END = "<|tool_call_start|>", "<|tool_call_end|>"
_LFM2_SYNTAX = replace(
    _PYTHONIC_SYNTAX,
    triggers=(_LFM2_START,),
    around=(f"{_LFM2_START}[", f"]{_LFM2_END}"),
    in_content=ContentCalls(),
)
_LFM2 = _format([{"open": _LFM2_START, "close": _LFM2_END, "content": "python-call-list"}], _LFM2_SYNTAX)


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
    ("deepseek_v32", r"(?s)\A(?=.*｜DSML｜).*function_calls>", _DSML),
    ("deepseek_v3", rf"(?s){_SEPARATOR}.{{0,200}}```json", _DEEPSEEK_V3),
    ("deepseek_v31", _SEPARATOR, DEEPSEEK_V31),
    ("gemma4", r"<\|tool_call>", _GEMMA),
    ("openai", r"<\|channel\|>", _HARMONY),
    ("qwen3_xml", r"<parameter=", _QWEN_XML),
    ("minimax_m2", r"<minimax:tool_call>", _MINIMAX),
    ("glm47", r"</arg_key><arg_value>", _glm("glm47")),
    ("glm45", r"<arg_key>", _glm("glm45")),
    ("nemotron_json", r"<TOOLCALL>", _NEMOTRON),
    # LFM2's first templates show no call, and only list the tools.
    ("lfm2", r"<\|tool_(?:call|list)_start\|>|List of tools: \[", _LFM2),
    ("granite", r"Here is my thought process:", _GRANITE_32),
    ("granite", r"<tool_call> followed by a JSON list", _GRANITE_31),
    ("granite", r"(?s)\A(?=.*<\|start_of_role\|>).*<\|tool_call\|>", _GRANITE),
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
ALIASES = {"qwen3_coder": "qwen3_xml", "llama4_pythonic": "pythonic", "granite4": "hermes"}
PARSERS = ["auto", *sorted({name for name, _, _ in KNOWN_FORMATS} | ALIASES.keys())]
