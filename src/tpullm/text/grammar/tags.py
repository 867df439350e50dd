"""Structural tags, which mix free text with constrained stretches, in both of vLLM's forms."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from tpullm.errors import RequestError
from tpullm.text.grammar.json_grammar import Writer
from tpullm.text.grammar.json_schema import Fit
from tpullm.text.grammar.lark import Rules, escape
from tpullm.text.grammar.matcher import CompiledGrammar
from tpullm.text.grammar.notations import NOTATIONS
from tpullm.text.grammar.patterns import Pattern
from tpullm.text.grammar.stages import Bound, Free, Stage, StagedMatcher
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


class Tags:
    """`to_lark` checks a grammar that an element holds."""

    def __init__(self, vocabulary: GrammarVocabulary, to_lark: Callable[[str], str]) -> None:
        self._vocabulary, self._to_lark = vocabulary, to_lark

    def stages(self, tag: object) -> Sequence[Stage]:
        match tag:
            case {"structures": list(structures), "triggers": triggers}:
                return self._stages(
                    {"type": "triggered_tags", "triggers": triggers, "tags": _tags(structures)}
                )
            case {"format": element}:
                return self._stages(element)
        raise RequestError(f'{_NAME} needs a "format", or else "structures" and "triggers".')

    def bound(self, element: object, then: Sequence[Stage] = ()) -> Bound:
        rules = Rules()
        lark = rules.lark(Elements(self._vocabulary, rules, self._to_lark).expression(element))
        return Bound(CompiledGrammar(self._vocabulary, LLMatcher.grammar_from_lark(lark), _NAME), then)

    def _stages(self, element: Any) -> Sequence[Stage]:
        match _checked(element):
            case {"type": "any_text"}:
                return [Free((), ())]
            case {"type": "triggered_tags"}:
                return self._triggered(element)
            case {"type": "sequence", "elements": [*before, {"type": "triggered_tags" | "any_text"} as last]}:
                return [self.bound(element | {"elements": before}, self._stages(last))]
        return [self.bound(element)]

    def _triggered(self, element: dict[str, Any]) -> Sequence[Stage]:
        triggers = element.get("triggers")
        if not isinstance(triggers, list) or not all(isinstance(text, str) and text for text in triggers):
            raise RequestError(f'{_NAME} has the "triggers" {triggers!r:.80}. Give a list of texts.')
        tags = self.bound({"type": "or", "elements": element.get("tags")})
        free = Free([self._vocabulary.spelt(trigger) for trigger in triggers], [tags])
        if tags.grammar.start().is_complete():
            raise RequestError(f'{_NAME} has a tag that may be empty. Give it a "begin".')
        for text, trigger in zip(triggers, free.triggers, strict=True):
            if not StagedMatcher(self._vocabulary, [tags]).takes(trigger):
                raise RequestError(f"{_NAME} has the trigger {text!r:.80}, which begins none of its tags.")
        for tag in element["tags"]:
            if isinstance(tag, dict) and tag.get("begin") and not tag["begin"].startswith(tuple(triggers)):
                raise RequestError(f"{_NAME} has a tag that none of its triggers begins: {tag!r:.80}.")
        if not element.get("stop_after_first"):
            tags.then = [free]
        return [tags if element.get("at_least_one") else free]


class Elements:
    """Writes the elements of a structural tag into a grammar's rules."""

    def __init__(self, vocabulary: GrammarVocabulary, rules: Rules, to_lark: Callable[[str], str]) -> None:
        self._vocabulary, self._rules, self._to_lark = vocabulary, rules, to_lark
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
                return self._rule(f"%lark {{\n{self._to_lark(source)}\n}}")
            case {"type": "json_schema" | "qwen_xml_parameter", "json_schema": _}:
                return self._schema(element)
            case {"type": "sequence", "elements": list(elements)}:
                return " ".join(map(inner, elements)) or '""'
            case {"type": "or", "elements": [_, *_] as elements}:
                return self._rule(" | ".join(map(inner, elements)))
            case {"type": "optional" | "star" | "plus" as kind, "content": content}:
                return self._rule(inner(content)) + _REPEATS[kind]
            case {
                "type": "tag",
                "begin": str(begin),
                "content": {"type": "any_text", **rest},
                "end": str(end),
            } if end:
                _checked({"type": "any_text", **rest})
                return f"{self._text(begin)} {self._until(end)}"
            case {"type": "tag", "begin": str(begin), "content": content, "end": str(end)}:
                return f"{self._text(begin)} {inner(content)} {self._text(end)}"
            case {"type": "tags_with_separator", "tags": tags, "separator": separator}:
                tag = inner({"type": "or", "elements": tags})
                several = tag if element.get("stop_after_first") else f"{tag} ({inner(separator)} {tag})*"
                return self._rule(several) + "?" * (not element.get("at_least_one"))
            case {"type": "triggered_tags" | "any_text" as kind}:
                places = (
                    "last" if kind == "triggered_tags" else "last, or as the content of a tag that has an end"
                )
                raise RequestError(f"{_NAME} may have {kind} only {places}.")
        raise RequestError(f"{_NAME} has {element!r:.200}, which lacks a key or has one of the wrong type.")

    def _schema(self, element: dict[str, Any]) -> str:
        style = "qwen_xml" if element["type"] == "qwen_xml_parameter" else element.get("style", "json")
        if style not in ("json", "qwen_xml"):
            raise RequestError(f"{_NAME} has the style {style!r:.80}. Use json or qwen_xml.")
        schema, rules = element["json_schema"], self._rules.part()
        try:
            if style == "json":
                return Writer(schema, rules).write()
            return NOTATIONS[style](schema, rules, Fit.STRICT, self._vocabulary).write()
        except RequestError as error:
            raise RequestError(f"{_NAME} cannot be enforced: {error}") from None

    def _text(self, text: str) -> str:
        pieces = self._vocabulary.pieces(text)
        return (
            " ".join(f"<[{p}]>" if isinstance(p, int) else json.dumps(p, ensure_ascii=False) for p in pieces)
            or '""'
        )

    def _until(self, end: str) -> str:
        """Any text, up to the first `end` and with it."""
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


def _tags(structures: list[Any]) -> list[Any]:
    """The older form's, as elements of the newer."""
    return [
        {key: value for key, value in each.items() if key != "schema"}
        | {"content": {"type": "json_schema", "json_schema": each.get("schema")}}
        if isinstance(each, dict)
        else each
        for each in structures
    ]
