"""Check a user's Lark, GBNF or structural tag, and rewrite it as llguidance's Lark."""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from llguidance import regex_to_lark

from tpullm.errors import RequestError
from tpullm.text.grammar.arguments import NOTATIONS
from tpullm.text.grammar.gbnf import gbnf_to_lark, is_gbnf, parse_gbnf
from tpullm.text.grammar.json_grammar import SchemaWriter, schema_to_lark
from tpullm.text.grammar.json_schema import Fit
from tpullm.text.grammar.lark import LARK_TEXT, LarkRules, check_lark_size, escape
from tpullm.text.grammar.matcher import CompiledGrammar, ConstrainedStage, FreeStage, Stage, StagedMatcher
from tpullm.text.grammar.patterns import Pattern
from tpullm.text.grammar.scalars import spell
from tpullm.text.grammar.vocabulary import GrammarVocabulary

_SCHEMA_TEXT = 1_000
_BOM = "\ufeff"
# Extensions of llguidance's that would skip the checks on a schema or a size, or prevent rollback.
_LARK_REFUSED = re.compile(r"@\w+|\b(?:stop|max_tokens|temperature)(?=\s*=)|%llguidance(?!\s*\{\s*\})")
_LARK_PART = re.compile(rf"{LARK_TEXT}|%json\s*")

MAX_TAG_DEPTH = 32
_TAG = "The structural tag"
_REPEATS = {"optional": "?", "star": "*", "plus": "+"}
_TAG_OPTIONS = {"tags", "at_least_one", "stop_after_first"}
_ELEMENTS = {
    "const_string": {"value"},
    "regex": {"pattern"},
    "grammar": {"grammar"},
    "json_schema": {"json_schema", "style"},
    "qwen_xml_parameter": {"json_schema"},
    "any_text": set(),
    "tag": {"begin", "content", "end"},
    "tags_with_separator": {"separator", *_TAG_OPTIONS},
    "triggered_tags": {"triggers", *_TAG_OPTIONS},
    **dict.fromkeys(["sequence", "or"], frozenset({"elements"})),
    **dict.fromkeys(_REPEATS, frozenset({"content"})),
}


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
        text = spell(value)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The {kind} constraint is not valid JSON: {error}.") from None
    check_characters(text, kind)
    return value


def grammar_to_lark(source: str, vocabulary: GrammarVocabulary) -> str:
    source = source.removeprefix(_BOM)
    if source.lstrip().startswith("{"):  # llguidance would read it as its own format, past every check here
        raise RequestError("The grammar is JSON, not Lark or GBNF. Give a schema as json= instead.")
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
            part = _checked_token(match, vocabulary)
        parts.append(part)
    lark = "".join([*parts, source[position:]])
    if refused := _LARK_REFUSED.search(re.sub(LARK_TEXT, " ", lark)):
        _refuse_use(refused, "which is not supported. Write it with rules, strings and regular expressions")
    # A schema forces about as much text as it has, which counts where it is repeated.
    sizes = (f"{name}: /a{{{min(len(text), _SCHEMA_TEXT)}}}/" for text, name in schemas.items())
    check_lark_size("\n".join([lark, *sizes]))
    for text, name in schemas.items():
        lark += f"\n{name}: %lark {{\n{schema_to_lark(parse_constraint(text, 'json'))}\n}}"
    return lark


def _end_of_json(source: str, start: int) -> int:
    try:
        return json.JSONDecoder().raw_decode(source, start)[1]
    except (ValueError, RecursionError) as error:
        line = _line_number(source, start)
        raise RequestError(f"The grammar's %json on line {line} is not valid JSON: {error}.") from None


def _checked_token(match: re.Match[str], vocabulary: GrammarVocabulary) -> str:
    """Check a token that is written as <name> or <[ids]>, and return it in the second form."""
    name = match[0]
    if listed := re.fullmatch(r"<\[((?:\d{1,9}(?:-\d{1,9})?,?)++)\]>", name):
        ends = [span.split("-") for span in listed[1].split(",") if span]
        spans = [range(int(span[0]), int(span[-1]) + 1) for span in ends]
    else:
        spans = [] if (id_ := vocabulary.named(name)) is None else [range(id_, id_ + 1)]
    if not spans or any(not span or span.stop > len(vocabulary.tokens) for span in spans):
        _refuse_use(match, "which is no token of this model's")
    if any(id_ in span for span in spans for id_ in vocabulary.eos_ids):
        _refuse_use(match, "and so an EOS token. Leave that out: a grammar ends with one by itself")
    return name if listed else f"<[{spans[0].start}]>"


def _refuse_use(match: re.Match[str], problem: str) -> NoReturn:
    line = _line_number(match.string, match.start())
    raise RequestError(f"The grammar uses {match[0]:.80} on line {line}, {problem}.")


def _line_number(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def tag_stages(vocabulary: GrammarVocabulary, tag: object) -> Sequence[Stage]:
    """Compile a structural tag, which mixes free text with constrained stretches, in both of vLLM's forms."""
    match tag:
        case {"structures": list(structures), "triggers": triggers}:
            tags = list(map(_structure_as_tag, structures))
            return _stages(vocabulary, {"type": "triggered_tags", "triggers": triggers, "tags": tags})
        case {"format": element}:
            return _stages(vocabulary, element)
    raise RequestError(f'{_TAG} needs a "format", or else "structures" and "triggers".')


def element_stage(vocabulary: GrammarVocabulary, element: Any, then: Sequence[Stage]) -> ConstrainedStage:
    """Compile a fixed text, or an element that has no free text."""
    rules = LarkRules()
    lark = rules.lark(ElementWriter(vocabulary, rules).expression(element))
    return ConstrainedStage(CompiledGrammar(vocabulary, lark, _TAG), then)


def _stages(vocabulary: GrammarVocabulary, element: Any) -> Sequence[Stage]:
    match _checked(element):
        case {"type": "any_text"}:
            return [FreeStage((), ())]
        case {"type": "triggered_tags"}:
            return _triggered_stages(vocabulary, element)
        case {"type": "sequence", "elements": [*before, {"type": "triggered_tags" | "any_text"} as last]}:
            return [element_stage(vocabulary, element | {"elements": before}, _stages(vocabulary, last))]
    return [element_stage(vocabulary, element, then=())]


def _triggered_stages(vocabulary: GrammarVocabulary, element: dict[str, Any]) -> Sequence[Stage]:
    triggers = element.get("triggers")
    if not isinstance(triggers, list) or not all(isinstance(text, str) and text for text in triggers):
        raise RequestError(f'{_TAG} has the "triggers" {triggers!r:.80}. Give a list of texts.')
    tags = element_stage(vocabulary, {"type": "or", "elements": element.get("tags")}, then=())
    free = FreeStage([vocabulary.spelt(trigger) for trigger in triggers], [tags])
    if tags.grammar.start().is_complete():
        raise RequestError(f'{_TAG} has a tag that may be empty. Give it a "begin".')
    for text, trigger in zip(triggers, free.triggers, strict=True):
        token_ids = vocabulary.split(trigger)
        if token_ids is None or not all(map(StagedMatcher(vocabulary, [tags]).advance, token_ids)):
            raise RequestError(f"{_TAG} has the trigger {text!r:.80}, which begins none of its tags.")
    for tag in element["tags"]:
        if isinstance(tag, dict) and tag.get("begin") and not tag["begin"].startswith(tuple(triggers)):
            raise RequestError(f"{_TAG} has a tag that none of its triggers begins: {tag!r:.80}.")
    if not element.get("stop_after_first"):
        tags.then = [free]
    return [tags if element.get("at_least_one") else free]


class ElementWriter:
    """Writes the elements of a structural tag into a grammar's rules."""

    def __init__(self, vocabulary: GrammarVocabulary, rules: LarkRules) -> None:
        self._vocabulary, self._rules = vocabulary, rules
        self._rule = functools.cache(lambda body: rules.rule([body]))

    def expression(self, element: Any, depth: int = 0) -> str:
        if isinstance(element, str):
            return self._text(element)
        if depth > MAX_TAG_DEPTH:
            raise RequestError(f"{_TAG} is nested more than {MAX_TAG_DEPTH} deep.")
        inner = functools.partial(self.expression, depth=depth + 1)
        match _checked(element):
            case {"type": "const_string", "value": str(text)}:
                return self._text(text)
            case {"type": "regex", "pattern": str(pattern)}:
                return f"/(?:{regex_to_lark(Pattern(pattern, 'A regex of the structural tag').regex(), '')})/"
            case {"type": "grammar", "grammar": str(source)}:
                return self._rule(f"%lark {{\n{grammar_to_lark(source, self._vocabulary)}\n}}")
            case {"type": "json_schema" | "qwen_xml_parameter", "json_schema": _}:
                return self._schema(element)
            case {"type": "sequence", "elements": list(elements)}:
                return " ".join(map(inner, elements)) or '""'
            case {"type": "or", "elements": [_, *_] as elements}:
                return self._rule(" | ".join(map(inner, elements)))
            case {"type": "optional" | "star" | "plus" as kind, "content": content}:
                return self._rule(inner(content)) + _REPEATS[kind]
            case {"type": "tag", "begin": str(begin), "content": content, "end": str(end)}:
                if end and isinstance(content, dict) and _checked(content)["type"] == "any_text":
                    return f"{self._text(begin)} {self._until(end)}"
                return f"{self._text(begin)} {inner(content)} {self._text(end)}"
            case {"type": "tags_with_separator", "tags": tags, "separator": separator}:
                tag = inner({"type": "or", "elements": tags})
                several = tag if element.get("stop_after_first") else f"{tag} ({inner(separator)} {tag})*"
                return self._rule(several) + ("" if element.get("at_least_one") else "?")
            case {"type": "triggered_tags" | "any_text" as kind}:
                or_inside = ", or as the content of a tag that has an end" if kind == "any_text" else ""
                raise RequestError(f"{_TAG} may have {kind} only last{or_inside}.")
        raise RequestError(f"{_TAG} has {element!r:.200}, which lacks a key or has one of the wrong type.")

    def _schema(self, element: dict[str, Any]) -> str:
        style = "qwen_xml" if element["type"] == "qwen_xml_parameter" else element.get("style", "json")
        if style not in ("json", "qwen_xml"):
            raise RequestError(f"{_TAG} has the style {style!r:.80}. Use json or qwen_xml.")
        schema, rules = element["json_schema"], self._rules.part()
        try:
            if style == "json":
                return SchemaWriter(schema, rules).write()
            return NOTATIONS[style](schema, rules, Fit.STRICT, self._vocabulary).write()
        except RequestError as error:
            raise RequestError(f"{_TAG} cannot be enforced: {error}") from None

    def _text(self, text: str) -> str:
        pieces = self._vocabulary.pieces(text)
        symbols = (f"<[{piece}]>" if isinstance(piece, int) else spell(piece) for piece in pieces)
        return " ".join(symbols) or '""'

    def _until(self, end: str) -> str:
        """Return the symbols for any text up to and including the first `end`."""
        first, *_ = self._vocabulary.pieces(end)
        if isinstance(first, int):
            return f"/(?s:.*)/ {self._text(end)}"
        mark = escape(first)
        text = f"/(?s:.*){mark}/ & ~/(?s:.*){mark}(?s:.+)/"
        return f"{self._rules.terminal(text)} {self._text(end.removeprefix(first))}"


def _checked(element: Any) -> Any:
    kind = element.get("type", "tag") if isinstance(element, dict) else None
    if not isinstance(kind, str) or kind not in _ELEMENTS:
        raise RequestError(
            f"{_TAG} has {element!r:.80}. Give an element whose type is one of {', '.join(_ELEMENTS)}."
        )
    if unknown := [key for key, value in element.items() if value and key not in {"type", *_ELEMENTS[kind]}]:
        raise RequestError(f"{_TAG} has {unknown[0]!r:.80} in its {kind}, which is not supported. Remove it.")
    return {"type": kind} | element


def _structure_as_tag(structure: object) -> object:
    """Rewrite an entry of vLLM's older form as an element of the newer."""
    if not isinstance(structure, dict):
        return structure
    marks = {key: value for key, value in structure.items() if key != "schema"}
    return marks | {"content": {"type": "json_schema", "json_schema": structure.get("schema")}}
