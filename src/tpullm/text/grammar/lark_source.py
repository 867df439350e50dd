"""Check a user's Lark or GBNF grammar, and rewrite it as llguidance's Lark."""

import json
import re
from collections.abc import Callable
from typing import Any, NoReturn

from tpullm.errors import RequestError
from tpullm.text.grammar.gbnf import is_gbnf, parse_gbnf
from tpullm.text.grammar.gbnf_to_lark import gbnf_to_lark
from tpullm.text.grammar.json_grammar import schema_to_lark
from tpullm.text.grammar.size_limits import LARK_TEXT, check_lark_size
from tpullm.text.grammar.vocabulary import GrammarVocabulary

_SCHEMA_TEXT = 1_000
_BOM = "\ufeff"
# Extensions of llguidance's that would skip the checks on a schema or a size, or prevent rollback.
_LARK_REFUSED = re.compile(r"@\w+|\b(?:stop|max_tokens|temperature)(?=\s*=)|%llguidance(?!\s*\{\s*\})")
_LARK_PART = re.compile(rf"{LARK_TEXT}|%json\s*")


def check_characters(text: str, kind: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The {kind} constraint has a lone surrogate, {text[error.start]!a}, which is not a character. "
            "Remove it."
        ) from None


def parse_constraint(source: str, kind: str) -> Any:
    """Parse a constraint's JSON text, or raise RequestError."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON number")

    try:
        value = json.loads(source.removeprefix(_BOM), parse_constant=refuse)
        text = json.dumps(value, ensure_ascii=False)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The {kind} constraint is not valid JSON: {error}.") from None
    check_characters(text, kind)
    return value


def grammar_to_lark(source: str, vocabulary: GrammarVocabulary) -> str:
    source = source.removeprefix(_BOM)
    if not is_gbnf(source):
        return _checked_lark(source, vocabulary)
    try:
        return gbnf_to_lark(parse_gbnf(source))
    except RecursionError:
        raise RequestError("The grammar's groups are nested too deeply. Use fewer parentheses.") from None


def _checked_lark(source: str, vocabulary: GrammarVocabulary) -> str:
    """Write special tokens by their ids, and move each %json schema into a rule at the end."""
    parts, schemas, position = list[str](), dict[str, str](), 0
    while match := _LARK_PART.search(source, position):
        parts.append(source[position : match.start()])
        part, position = match[0], match.end()
        if part.startswith("%json"):
            position = _end_of_json(source, position)
            part = schemas.setdefault(source[match.end() : position], f"tpullm_json_{len(schemas)}")
            if not source[position : position + 1].isspace():
                part += " "
        elif part.startswith("<"):
            part = _token(part, vocabulary, lambda: _line(source, match.start()))
        parts.append(part)
    lark = "".join([*parts, source[position:]])
    code = re.sub(LARK_TEXT, " ", lark)
    if refused := _LARK_REFUSED.search(code):
        raise RequestError(
            f"The grammar uses {refused[0]} on line {_line(code, refused.start())}, which is not supported. "
            "Write it with rules, strings and regular expressions."
        )
    # A schema forces about as much text as it has, which counts where it is repeated.
    sizes = (f"{name}: /a{{{min(len(text), _SCHEMA_TEXT)}}}/" for text, name in schemas.items())
    check_lark_size("\n".join([lark, *sizes]))
    rules = (
        f"{name}: %lark {{\n{schema_to_lark(parse_constraint(text, 'json'))}\n}}"
        for text, name in schemas.items()
    )
    return "\n".join([lark, *rules])


def _end_of_json(source: str, start: int) -> int:
    try:
        return json.JSONDecoder().raw_decode(source, start)[1]
    except (ValueError, RecursionError) as error:
        raise RequestError(
            f"The grammar's %json on line {_line(source, start)} is not valid JSON: {error}."
        ) from None


def _token(name: str, vocabulary: GrammarVocabulary, line: Callable[[], int]) -> str:
    """Check a token that is written as <name> or <[ids]>, and return it in the second form."""
    if listed := re.fullmatch(r"<\[((?:\d{1,9}(?:-\d{1,9})?,?)++)\]>", name):
        ends = [span.split("-") for span in listed[1].split(",") if span]
        spans = [range(int(span[0]), int(span[-1]) + 1) for span in ends]
    else:
        spans = [] if (id_ := vocabulary.named(name)) is None else [range(id_, id_ + 1)]
    if not spans or any(not span or span.stop > len(vocabulary.tokens) for span in spans):
        raise RequestError(
            f"The grammar uses {name:.80} on line {line()}, which is no token of this model's."
        )
    if any(id_ in span for span in spans for id_ in vocabulary.eos_ids):
        raise RequestError(
            f"The grammar uses {name:.80} on line {line()}, and so an EOS token. Leave that out: "
            "a grammar ends with one by itself."
        )
    return name if listed else f"<[{spans[0].start}]>"


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
