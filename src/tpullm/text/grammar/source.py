"""Check each kind of constraint, and build its grammar."""

import json
import re
from collections.abc import Callable
from typing import Any, NoReturn

from llguidance import LLMatcher

from tpullm.errors import RequestError
from tpullm.text.chat.call_formats import text as const_string
from tpullm.text.grammar.calls import call_stages
from tpullm.text.grammar.compiler import Calls, Grammar, Wait
from tpullm.text.grammar.gbnf import is_gbnf, parse_gbnf
from tpullm.text.grammar.json_grammar import schema_to_lark
from tpullm.text.grammar.lark import one_of
from tpullm.text.grammar.lexemes import gbnf_to_lark
from tpullm.text.grammar.matcher import GBNF_LIMITS, LIMITS, CompiledGrammar
from tpullm.text.grammar.patterns import Pattern
from tpullm.text.grammar.repetition import LARK_TEXT, check_lark_size
from tpullm.text.grammar.stages import Bound, Stage, StagedGrammar
from tpullm.text.grammar.tags import Tags
from tpullm.text.grammar.vocabulary import GrammarVocabulary
from tpullm.text.grammar.waiting import after_reasoning

MAX_CHOICES = 10_000

_SCHEMA_TEXT = 1_000
_BOM = "\ufeff"
# Extensions of llguidance's that would skip the checks on a schema or a size, or prevent rollback.
_LARK_REFUSED = re.compile(r"@\w+|\b(?:stop|max_tokens|temperature)(?=\s*=)|%llguidance(?!\s*\{\s*\})")
_LARK_PART = re.compile(rf"{LARK_TEXT}|%json\s*")


def build(
    vocabulary: GrammarVocabulary, kind: str | None, source: str, wait: Wait | None, calls: Calls | None
) -> Grammar:
    tags = Tags(vocabulary, lambda source: _from_grammar(source, vocabulary))
    stages: list[Stage] = []
    if kind == "structural_tag":
        stages += tags.stages(_parse_json(source, kind))
    elif kind is not None:
        _check_characters(source, kind)
        limits = GBNF_LIMITS if kind == "grammar" and is_gbnf(source) else LIMITS
        definition = _to_llguidance(kind, source, vocabulary)
        grammar = CompiledGrammar(vocabulary, definition, f"The {kind} constraint", limits)
        if wait is None and calls is None:
            return grammar
        answer = Bound(grammar)
        if wait and wait.reasoning.answer:
            answer = tags.bound(const_string(wait.reasoning.answer), [answer])
        stages.append(answer)
    if calls:
        schemas = _parse_json(calls.schemas, "tools")
        stages += call_stages(vocabulary, calls, schemas, amid_text=calls.choice == "auto" and kind is None)
    return StagedGrammar(vocabulary, after_reasoning(stages, *wait, tags, vocabulary) if wait else stages)


def _to_llguidance(kind: str, source: str, vocabulary: GrammarVocabulary) -> str:
    match kind:
        case "json":
            return _from_schema(_parse_json(source, kind))
        case "json_object":
            return _from_schema({"type": "object"})
        case "regex":
            return LLMatcher.grammar_from_regex(Pattern(source, "The regex").regex())
        case "choice":
            return _from_choices(_parse_json(source, kind))
        case "grammar":
            return LLMatcher.grammar_from_lark(_from_grammar(source, vocabulary))
    raise RequestError(
        f"{kind!r} is no kind of constraint. Use json, json_object, regex, choice, grammar or structural_tag."
    )


def _check_characters(text: str, kind: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The {kind} constraint has a lone surrogate, {text[error.start]!a}, which is not a character. "
            "Remove it."
        ) from None


def _parse_json(source: str, kind: str) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON number")

    try:
        value = json.loads(source.removeprefix(_BOM), parse_constant=refuse)
        text = json.dumps(value, ensure_ascii=False)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The {kind} constraint is not valid JSON: {error}.") from None
    _check_characters(text, kind)
    return value


def _from_schema(schema: object) -> str:
    return LLMatcher.grammar_from_lark(schema_to_lark(schema))


def _from_choices(choices: object) -> str:
    if not isinstance(choices, list) or not choices or not all(isinstance(text, str) for text in choices):
        raise RequestError(f"choice must be a non-empty list of strings, not {choices!r:.80}.")
    if len(choices) > MAX_CHOICES:
        raise RequestError(
            f"choice has {len(choices):,} strings, and the limit is {MAX_CHOICES:,}. Give fewer."
        )
    return LLMatcher.grammar_from_lark(f"start: {one_of(choices)}")


def _from_grammar(source: str, vocabulary: GrammarVocabulary) -> str:
    source = source.removeprefix(_BOM)
    if not is_gbnf(source):
        return _from_lark(source, vocabulary)
    try:
        return gbnf_to_lark(parse_gbnf(source))
    except RecursionError:
        raise RequestError("The grammar's groups are nested too deeply. Use fewer parentheses.") from None


def _from_lark(source: str, vocabulary: GrammarVocabulary) -> str:
    """With special tokens by their ids, and each schema as a rule at the end."""
    parts, schemas, at = list[str](), dict[str, str](), 0
    while found := _LARK_PART.search(source, at):
        parts.append(source[at : found.start()])
        part, at = found[0], found.end()
        if part.startswith("%json"):
            at = _end_of_json(source, at)
            part = schemas.setdefault(source[found.end() : at], f"tpullm_json_{len(schemas)}")
            part += " " * (not source[at : at + 1].isspace())
        elif part.startswith("<"):
            part = _token(part, vocabulary, lambda: _line(source, found.start()))
        parts.append(part)
    lark = "".join([*parts, source[at:]])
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
        f"{name}: %lark {{\n{schema_to_lark(_parse_json(text, 'json'))}\n}}" for text, name in schemas.items()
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
    """<name> or <[ids]>, as the latter."""
    if listed := re.fullmatch(r"<\[((?:\d{1,9}(?:-\d{1,9})?,?)++)\]>", name):
        spans = [[int(end) for end in span.split("-")] for span in listed[1].split(",") if span]
    else:
        spans = [] if (id_ := vocabulary.named(name)) is None else [[id_]]
    if not spans or any(span[0] > span[-1] or span[-1] >= len(vocabulary.tokens) for span in spans):
        raise RequestError(
            f"The grammar uses {name:.80} on line {line()}, which is no token of this model's."
        )
    if any(span[0] <= id_ <= span[-1] for span in spans for id_ in vocabulary.eos_ids):
        raise RequestError(
            f"The grammar uses {name:.80} on line {line()}, and so an EOS token. Leave that out: "
            "a grammar ends with one by itself."
        )
    return name if listed else f"<[{spans[0][0]}]>"


def _line(text: str, at: int) -> int:
    return text.count("\n", 0, at) + 1
