"""Structural tags, which mix free text with constrained stretches, in both of vLLM's forms."""

import functools
import json
from collections.abc import Sequence
from typing import Any

from llguidance import regex_to_lark

from tpullm.errors import RequestError
from tpullm.text.grammar.json_grammar import SchemaWriter
from tpullm.text.grammar.json_schema import Fit
from tpullm.text.grammar.lark import LarkRules, escape
from tpullm.text.grammar.lark_source import grammar_to_lark
from tpullm.text.grammar.matcher import CompiledGrammar
from tpullm.text.grammar.other_arguments import NOTATIONS
from tpullm.text.grammar.patterns import Pattern
from tpullm.text.grammar.stages import ConstrainedStage, FreeStage, Stage, StagedMatcher
from tpullm.text.grammar.vocabulary import GrammarVocabulary

MAX_DEPTH = 32
_NAME = "The structural tag"
_REPEATS = {"optional": "?", "star": "*", "plus": "+"}
_TAG_OPTIONS = {"tags", "at_least_one", "stop_after_first"}
_KEYS = {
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


def tag_stages(vocabulary: GrammarVocabulary, tag: object) -> Sequence[Stage]:
    match tag:
        case {"structures": list(structures), "triggers": triggers}:
            tags = list(map(_structure_as_tag, structures))
            return _stages(vocabulary, {"type": "triggered_tags", "triggers": triggers, "tags": tags})
        case {"format": element}:
            return _stages(vocabulary, element)
    raise RequestError(f'{_NAME} needs a "format", or else "structures" and "triggers".')


def element_stage(
    vocabulary: GrammarVocabulary, element: object, then: Sequence[Stage] = ()
) -> ConstrainedStage:
    """Compile an element that has no free text."""
    rules = LarkRules()
    lark = rules.lark(ElementWriter(vocabulary, rules).expression(element))
    return ConstrainedStage(CompiledGrammar(vocabulary, lark, _NAME), then)


def _stages(vocabulary: GrammarVocabulary, element: Any) -> Sequence[Stage]:
    match _checked(element):
        case {"type": "any_text"}:
            return [FreeStage((), ())]
        case {"type": "triggered_tags"}:
            return _triggered_stages(vocabulary, element)
        case {"type": "sequence", "elements": [*before, {"type": "triggered_tags" | "any_text"} as last]}:
            return [element_stage(vocabulary, element | {"elements": before}, _stages(vocabulary, last))]
    return [element_stage(vocabulary, element)]


def _triggered_stages(vocabulary: GrammarVocabulary, element: dict[str, Any]) -> Sequence[Stage]:
    triggers = element.get("triggers")
    if not isinstance(triggers, list) or not all(isinstance(text, str) and text for text in triggers):
        raise RequestError(f'{_NAME} has the "triggers" {triggers!r:.80}. Give a list of texts.')
    tags = element_stage(vocabulary, {"type": "or", "elements": element.get("tags")})
    free = FreeStage([vocabulary.spelt(trigger) for trigger in triggers], [tags])
    if tags.grammar.start().is_complete():
        raise RequestError(f'{_NAME} has a tag that may be empty. Give it a "begin".')
    for text, trigger in zip(triggers, free.triggers, strict=True):
        if not StagedMatcher(vocabulary, [tags]).takes(trigger):
            raise RequestError(f"{_NAME} has the trigger {text!r:.80}, which begins none of its tags.")
    for tag in element["tags"]:
        if isinstance(tag, dict) and tag.get("begin") and not tag["begin"].startswith(tuple(triggers)):
            raise RequestError(f"{_NAME} has a tag that none of its triggers begins: {tag!r:.80}.")
    if not element.get("stop_after_first"):
        tags.then = [free]
    return [tags if element.get("at_least_one") else free]


class ElementWriter:
    """Writes the elements of a structural tag into a grammar's rules."""

    def __init__(self, vocabulary: GrammarVocabulary, rules: LarkRules) -> None:
        self._vocabulary, self._rules = vocabulary, rules
        self._rule = functools.cache(lambda body: rules.rule([body]))

    def expression(self, element: Any, depth: int = 0) -> str:
        if depth > MAX_DEPTH:
            raise RequestError(f"{_NAME} is nested more than {MAX_DEPTH} deep.")

        def inner(element: object) -> str:
            return self._text(element) if isinstance(element, str) else self.expression(element, depth + 1)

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
                raise RequestError(f"{_NAME} may have {kind} only last{or_inside}.")
        raise RequestError(f"{_NAME} has {element!r:.200}, which lacks a key or has one of the wrong type.")

    def _schema(self, element: dict[str, Any]) -> str:
        style = "qwen_xml" if element["type"] == "qwen_xml_parameter" else element.get("style", "json")
        if style not in ("json", "qwen_xml"):
            raise RequestError(f"{_NAME} has the style {style!r:.80}. Use json or qwen_xml.")
        schema, rules = element["json_schema"], self._rules.part()
        try:
            if style == "json":
                return SchemaWriter(schema, rules).write()
            return NOTATIONS[style](schema, rules, Fit.STRICT, self._vocabulary).write()
        except RequestError as error:
            raise RequestError(f"{_NAME} cannot be enforced: {error}") from None

    def _text(self, text: str) -> str:
        symbols = (
            f"<[{piece}]>" if isinstance(piece, int) else json.dumps(piece, ensure_ascii=False)
            for piece in self._vocabulary.pieces(text)
        )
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
    if not isinstance(kind, str) or kind not in _KEYS:
        raise RequestError(
            f"{_NAME} has {element!r:.80}. Give an element whose type is one of {', '.join(_KEYS)}."
        )
    if unknown := [key for key, value in element.items() if value and key not in {"type", *_KEYS[kind]}]:
        raise RequestError(
            f"{_NAME} has {unknown[0]!r:.80} in its {kind}, which is not supported. Remove it."
        )
    return {"type": kind} | element


def _structure_as_tag(structure: object) -> object:
    """Rewrite an entry of vLLM's older form as an element of the newer."""
    if not isinstance(structure, dict):
        return structure
    marks = {key: value for key, value in structure.items() if key != "schema"}
    return marks | {"content": {"type": "json_schema", "json_schema": structure.get("schema")}}
