"""Build the matcher for each kind of constraint, with any reasoning before it and any calls beside it."""

from collections.abc import Callable, Sequence
from functools import partial

from llguidance import LLMatcher

from tpullm.errors import RequestError
from tpullm.text.chat.call_formats import CallConstraint, PendingReasoning, const_string
from tpullm.text.grammar.calls import call_stages
from tpullm.text.grammar.gbnf import is_gbnf
from tpullm.text.grammar.json_grammar import schema_to_lark
from tpullm.text.grammar.lark import one_of
from tpullm.text.grammar.lark_source import check_characters, grammar_to_lark, parse_constraint
from tpullm.text.grammar.matcher import GBNF_LIMITS, LIMITS, CompiledGrammar, GrammarMatcher
from tpullm.text.grammar.patterns import Pattern
from tpullm.text.grammar.stages import ConstrainedStage, FreeStage, Stage, StagedMatcher
from tpullm.text.grammar.structural_tags import element_stage, tag_stages
from tpullm.text.grammar.vocabulary import GrammarVocabulary

MAX_CHOICES = 10_000

_LINE_BREAKS = {"type": "regex", "pattern": r"\n{0,2}"}


def build(
    vocabulary: GrammarVocabulary,
    kind: str | None,
    source: str,
    pending: PendingReasoning | None,
    calls: CallConstraint | None,
) -> Callable[[], GrammarMatcher | StagedMatcher]:
    """Return the function that starts a matcher. `GrammarCompiler.compile` describes the arguments."""
    stages: list[Stage] = []
    if kind == "structural_tag":
        stages += tag_stages(vocabulary, parse_constraint(source, kind))
    elif kind is not None:
        check_characters(source, kind)
        limits = GBNF_LIMITS if kind == "grammar" and is_gbnf(source) else LIMITS
        definition = _to_llguidance(kind, source, vocabulary)
        grammar = CompiledGrammar(vocabulary, definition, f"The {kind} constraint", limits)
        if pending is None and calls is None:
            return grammar.start
        answer = ConstrainedStage(grammar)
        if pending and pending.marks.answer:
            answer = element_stage(vocabulary, const_string(pending.marks.answer), then=[answer])
        stages.append(answer)
    if calls:
        schemas = parse_constraint(calls.schemas, "tools")
        stages += call_stages(vocabulary, calls, schemas, amid_text=calls.choice == "auto" and kind is None)
    if pending:
        stages = _after_reasoning(vocabulary, pending, stages)
    return partial(StagedMatcher, vocabulary, stages)


def _to_llguidance(kind: str, source: str, vocabulary: GrammarVocabulary) -> str:
    match kind:
        case "json":
            return schema_to_lark(parse_constraint(source, kind))
        case "json_object":
            return schema_to_lark({"type": "object"})
        case "regex":
            return LLMatcher.grammar_from_regex(Pattern(source, "The regex").regex())
        case "choice":
            return _choices_to_lark(parse_constraint(source, kind))
        case "grammar":
            return grammar_to_lark(source, vocabulary)
    raise RequestError(
        f"{kind!r} is no kind of constraint. Use json, json_object, regex, choice, grammar or structural_tag."
    )


def _choices_to_lark(choices: object) -> str:
    if not isinstance(choices, list) or not choices or not all(isinstance(text, str) for text in choices):
        raise RequestError(f"choice must be a non-empty list of strings, not {choices!r:.80}.")
    if len(choices) > MAX_CHOICES:
        raise RequestError(
            f"choice has {len(choices):,} strings, and the limit is {MAX_CHOICES:,}. Give fewer."
        )
    return f"start: {one_of(choices)}"


def _after_reasoning(
    vocabulary: GrammarVocabulary, pending: PendingReasoning, stages: Sequence[Stage]
) -> list[Stage]:
    """Put free reasoning before the stages. Unless the prompt has begun it, the model may do without."""
    marks, is_free = pending.marks, all(isinstance(stage, FreeStage) for stage in stages)
    after = stages
    if not is_free:
        closing = [marks.close + marks.resume] if marks.resume else [marks.close, _LINE_BREAKS]
        after = [element_stage(vocabulary, {"type": "sequence", "elements": closing}, then=stages)]
    reasoning = FreeStage([vocabulary.spelt(marks.close)], after, may_end=is_free)
    if pending.has_begun:
        return [reasoning]
    opening = element_stage(vocabulary, const_string(marks.open), then=[reasoning])
    opening.decides = True
    return [opening, *stages]
