"""How each family of models writes reasoning and calls, as data.

A format is read by a `response_template`, and written by pieces of a structural tag (`grammar/tags.py`).
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tpullm.chat.response_template import ResponseTemplate

NAME = "\0"  # Stands for the tool's name in a piece of text.
ARGUMENTS = {"type": "arguments"}
Piece = str | Mapping[str, Any]
"""Text, ARGUMENTS, or an element of a structural tag that has neither them nor a name in it."""

ANCHORS = [
    *("<|im_start|>assistant\n", "<|start_header_id|>assistant<|end_header_id|>\n\n", "<｜Assistant｜>"),
    *("<|header_start|>assistant<|header_end|>\n\n", "[/INST]", "[/TOOL_RESULTS]", "<|start|>assistant"),
    *("<start_of_turn>model\n", "<|turn>model\n", "<tool_response|>"),
]
"""An assistant's turn begins after one of these."""
ENDINGS = [
    *(("<|im_end|>",), ("<|eot_id|>", "<|eom_id|>"), ("<|eot|>", "<|eom|>"), ("</s>",), ("<end_of_turn>",)),
    *(("<|end|>", "<|return|>", "<|call|>"), ("<turn|>",), ("<|tool_response>",)),
]
"""It ends with one of these. Those of a group take each other's place."""


class Reasoning(NamedTuple):
    open: str
    close: str
    resume: str = ""
    """What must follow the close."""
    answer: str = ""
    """What comes before an answer that is no call."""


@dataclass(frozen=True)
class Syntax:
    """How calls are written."""

    triggers: tuple[str, ...]
    """Free text becomes a call at one of these."""
    layouts: tuple[tuple[Piece, ...], ...]
    """The ways to write one call."""
    between: Piece | None
    """What separates calls, or None if a turn may have only one."""
    around: tuple[str, str] = ("", "")
    """What goes around all of a turn's calls, if they are a list."""
    style: str = "json"
    """How the arguments are written."""


@dataclass(frozen=True, eq=False)
class Format:
    template: ResponseTemplate
    syntax: Syntax | None
    reasoning: tuple[Reasoning, ...]
    marked: bool = True
    """Whether its calls have a mark that prose does not."""
    is_built_in: bool = True
    """If not, its patterns may match special tokens that they do not spell out."""


def text(value: str) -> dict[str, Any]:
    return {"type": "const_string", "value": value}


def _maybe(*texts: str) -> dict[str, Any]:
    return {"type": "optional", "content": {"type": "or", "elements": list(map(text, texts))}}


_SPACE, _GAP = _maybe(" "), _maybe("\n", " ")
_ID = {"type": "regex", "pattern": "[a-zA-Z0-9]{9}"}
_COMMA = {"type": "regex", "pattern": ", ?"}


def _object(key: str, *more: Piece) -> tuple[Piece, ...]:
    return '"name":', _SPACE, f'"{NAME}",', _SPACE, f'"{key}":', _SPACE, ARGUMENTS, *more, "}"


def json_syntax(opening: str, closing: str, key: str = "arguments") -> Syntax:
    """A JSON object with the name and the arguments, between two marks."""
    return Syntax((opening,), ((opening, _GAP, "{", *_object(key), _GAP, closing),), _GAP)


def _format(
    calls: list[dict[str, Any]],
    syntax: Syntax | None,
    *,
    markup: str | None = None,
    thinking: tuple[Reasoning, dict[str, Any]] | None = None,
    marked: bool = True,
) -> Format:
    """`markup` matches what is in no field. Every format has <think> blocks, beside its own `thinking`."""
    fields: dict[str, Any] = {"reasoning_content": {"open_pattern": r"\A\s*<think>", "close": "</think>"}}
    fields |= {"thinking": thinking[1]} if thinking else {}
    fields |= {f"tool_calls{index or ''}": call | {"repeats": True} for index, call in enumerate(calls)}
    # A reply that has no other field is its content exactly, which the standard has no word for.
    fields["content"] = {"content_args": {"strip": "beside_fields"}} | (
        {"close_pattern": markup} if markup else {}
    )
    reasoning = (*(thinking or ())[:1], Reasoning("<think>", "</think>"))
    return Format(ResponseTemplate({"start_anchor": ANCHORS, "fields": fields}), syntax, reasoning, marked)


_NAMED = {"transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}}
_NAME = r"(?P<name>[^\s<>\[\]{}]{1,256}+)"

PLAIN = _format([], None)

_HERMES = _format(
    [{"open": "<tool_call>", "close": "</tool_call>", "content": "json"}],
    json_syntax("<tool_call>", "</tool_call>"),
)

_HERMES_LIST = replace(
    _HERMES,
    syntax=Syntax(
        ("<tool_call>",), ((_GAP, "{", *_object("arguments"), _GAP),), ",", ("<tool_call>[", "]</tool_call>")
    ),
)

_QWEN_XML = _format(
    [
        {
            "open_pattern": rf"<tool_call>\s*+<function={_NAME}>",
            "close_pattern": r"</function>\s*+</tool_call>",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<parameter=(?P<key>[^<>\n]++)>\n?(?P<value>.*?)"
                r"(?:\n?</parameter>|(?P<cut>\Z))",
                "adjacent": True,
            },
            **_NAMED,
        }
    ],
    Syntax(
        ("<tool_call>",),
        (("<tool_call>\n<function=" + NAME + ">\n", ARGUMENTS, "</function>\n</tool_call>"),),
        "\n",
        style="qwen_xml",
    ),
)

_LLAMA = _format(
    [
        {
            "open_pattern": r'(?:<\|python_tag\|>\s*+|(?<=\});\s*+)?(?=\{\s*+"(?:name|type|parameters)")',
            "content": "json",
        }
    ],
    Syntax(
        (
            "<|python_tag|>",
            f'{{"name": "{NAME}"',
            f'{{"name":"{NAME}"',
            f'{{"type": "function", "name": "{NAME}"',
        ),
        ((_maybe("<|python_tag|>"), "{", _maybe('"type": "function", '), *_object("parameters")),),
        None,
    ),
    marked=False,
)

_PYTHONIC = _format(
    [{"open_pattern": r"(?=\[\s*+\w[\w.-]*+\()", "content": "python-call-list"}],
    Syntax((f"[{NAME}(",), ((f"{NAME}(", ARGUMENTS, ")"),), _COMMA, ("[", "]"), "python"),
    markup=r"<\|python_(?:start|end)\|>",
    marked=False,
)


def _mistral(syntax: Syntax) -> Format:
    """Its three generations write calls in three ways, and any of them is read."""
    with_id = {"id": "{id}", **_NAMED["transform"]}
    calls: list[dict[str, Any]] = [
        {"open_pattern": r"\[TOOL_CALLS\](?=\s*+[\[{])"},
        {"open_pattern": rf"\[TOOL_CALLS\]{_NAME}(?:\[ARGS\]|(?=\{{))", **_NAMED},
        {"open_pattern": rf"\[TOOL_CALLS\]{_NAME}\[CALL_ID\](?P<id>\w++)\[ARGS\]", "transform": with_id},
    ]
    thinking = Reasoning("[THINK]", "[/THINK]"), {"open_pattern": r"\A\s*\[THINK\]", "close": "[/THINK]"}
    return _format([call | {"content": "json"} for call in calls], syntax, thinking=thinking)


_MAYBE_ID = {
    "type": "optional",
    "content": {"type": "sequence", "elements": [text(', "id": "'), _ID, text('"')]},
}
_MISTRAL_LIST = _mistral(
    Syntax(("[TOOL_CALLS]",), (("{", *_object("arguments", _MAYBE_ID)),), _COMMA, ("[TOOL_CALLS] [", "]"))
)
_MISTRAL_TIGHT_LIST = _mistral(
    Syntax(("[TOOL_CALLS]",), (("{", *_object("arguments", _MAYBE_ID)),), _COMMA, ("[TOOL_CALLS][", "]"))
)
_MISTRAL_ARGS = _mistral(Syntax(("[TOOL_CALLS]",), ((f"[TOOL_CALLS]{NAME}[ARGS]", ARGUMENTS),), ""))
_MISTRAL_IDS = _mistral(
    Syntax(
        ("[TOOL_CALLS]",),
        (
            (f"[TOOL_CALLS]{NAME}", "[CALL_ID]", _ID, "[ARGS]", ARGUMENTS),
            (f"[TOOL_CALLS]{NAME}", "[ARGS]", ARGUMENTS),
        ),
        "",
    )
)

# The recipient comes before the channel or after it, and then the type of the content may come.
_CHANNEL, _KIND = r"(?:<\|channel\|>\w++)?", r" ?(?:<\|constrain\|>)?\w*+<\|message\|>"
_AS_JSON = _maybe(" json", " <|constrain|>json", "<|constrain|>json"), "<|message|>", ARGUMENTS, "<|call|>"
_HARMONY = _format(
    [
        {
            "open_pattern": rf"{_CHANNEL} to=(?:functions\.)?{_NAME} ?{_CHANNEL}{_KIND}",
            "content": "json",
            **_NAMED,
        }
    ],
    Syntax(
        tuple(f"{channel} to=functions." for channel in ("<|channel|>commentary", "<|channel|>analysis", "")),
        (
            (f"<|channel|>commentary to=functions.{NAME}", *_AS_JSON),
            (f"<|channel|>analysis to=functions.{NAME}", *_AS_JSON),
            (f" to=functions.{NAME}", "<|channel|>commentary", *_AS_JSON),
        ),
        None,
    ),
    markup=rf"<\|start\|>assistant|<\|channel\|>(?:final|commentary){_KIND}|<\|(?:end|return|call)\|>",
    thinking=(
        Reasoning(
            "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", "<|channel|>final<|message|>"
        ),
        {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
    ),
)

_GEMMA = _format(
    [
        {
            "open_pattern": rf"<\|tool_call>call:{_NAME}",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            **_NAMED,
        }
    ],
    Syntax(
        ("<|tool_call>",), ((f"<|tool_call>call:{NAME}{{", ARGUMENTS, "}<tool_call|>"),), "", style="gemma"
    ),
    thinking=(
        Reasoning("<|channel>thought", "<channel|>"),
        {"open": "<|channel>thought", "close": "<channel|>"},
    ),
)

KNOWN: list[tuple[str, str, Format]] = [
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
    ("pythonic", r"<\|python_start\|>|<\|header_start\|>|\[func_name1\(", _PYTHONIC),
    ("llama3_json", r'<\|python_tag\|>|<\|start_header_id\|>ipython|"parameters": dictionary', _LLAMA),
]
"""Each format's name for `tool_call_parser`, and what shows it in a chat template. The first wins."""
ALIASES = {"qwen3_coder": "qwen3_xml", "llama4_pythonic": "pythonic", "llama4_json": "llama3_json"}
PARSERS = ["auto", *sorted({name for name, _, _ in KNOWN if name} | ALIASES.keys())]
