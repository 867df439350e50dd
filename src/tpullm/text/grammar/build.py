"""Build the matcher for each kind of constraint, with any reasoning before it and any calls beside it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby

from llguidance import LLMatcher

from tpullm.errors import RequestError
from tpullm.text.chat import call_formats
from tpullm.text.chat.call_formats import CallConstraint, CallLayout, CallPiece, CallSyntax, PendingReasoning
from tpullm.text.grammar import matcher, user_grammars
from tpullm.text.grammar.arguments import NOTATIONS, SPACE, unspellable
from tpullm.text.grammar.gbnf import is_gbnf
from tpullm.text.grammar.json_grammar import schema_to_lark
from tpullm.text.grammar.json_schema import Fit
from tpullm.text.grammar.lark import LarkRules, any_order, one_of
from tpullm.text.grammar.matcher import CompiledGrammar, ConstrainedStage, FreeStage, Stage, StagedMatcher
from tpullm.text.grammar.patterns import Pattern
from tpullm.text.grammar.scalars import JSON_DOUBLE, spell
from tpullm.text.grammar.user_grammars import ElementWriter, element_stage, parse_constraint, tag_stages
from tpullm.text.grammar.vocabulary import GrammarVocabulary

MAX_CHOICES = 10_000

_LINE_BREAKS = {"type": "regex", "pattern": r"\n{0,2}"}
# A line break, or the place where two marks meet.
_JOINT = re.compile(r" *\n\s*|(?<=[]}>]) ?(?=[<\[])")
# Where only one text can come, llguidance would otherwise offer only one way to split it into tokens.
_ANY_TOKENS = '%llguidance {"no_forcing": true}\n'


def build(
    vocabulary: GrammarVocabulary,
    kind: str | None,
    source: str,
    pending: PendingReasoning | None,
    calls: CallConstraint | None,
) -> Callable[[], matcher.GrammarMatcher | StagedMatcher]:
    """Return the function that starts a matcher. `GrammarCompiler` describes the arguments."""
    stages: list[Stage] = []
    if kind == "structural_tag":
        stages += tag_stages(vocabulary, parse_constraint(source, kind))
    elif kind is not None:
        user_grammars.check_characters(source, kind)
        limits = matcher.GBNF_LIMITS if kind == "grammar" and is_gbnf(source) else matcher.LIMITS
        definition = _to_llguidance(kind, source, vocabulary)
        grammar = CompiledGrammar(vocabulary, definition, f"The {kind} constraint", limits)
        if pending is None and calls is None:
            return grammar.start
        answer = ConstrainedStage(grammar)
        if pending and pending.marks.answer:
            answer = element_stage(vocabulary, pending.marks.answer, then=[answer])
        stages.append(answer)
    if calls:
        schemas = parse_constraint(calls.schemas, "tools")
        stages += _call_stages(vocabulary, calls, schemas, amid_text=calls.choice == "auto" and kind is None)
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
            return user_grammars.grammar_to_lark(source, vocabulary)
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
    # A mark that is spelt in ordinary tokens usually shares its last one with a line break.
    mark = {"type": "sequence", "elements": [marks.open, _LINE_BREAKS]}
    opening = element_stage(vocabulary, mark, then=[reasoning])
    opening.decides = True
    return [opening, *stages]


def _call_stages(
    vocabulary: GrammarVocabulary, calls: CallConstraint, schemas: Mapping[str, object], amid_text: bool
) -> Sequence[Stage]:
    """Return the stages of a reply that is calls alone, or has them `amid_text`."""
    layouts = [_without_stop(layout, calls.stops) for layout in calls.syntax.layouts]
    ends_reply = layouts != list(calls.syntax.layouts)
    is_single = ends_reply or calls.syntax.between is None or calls.choice not in ("auto", "required")
    # Amid text, calls that are not in a list are each triggered by themselves.
    repeats = not is_single and (bool(calls.syntax.around[0]) or not amid_text)
    writer = _CallWriter(vocabulary, calls.syntax, Fit.WIDE if calls.choice == "auto" else Fit.NARROW)
    branches = [call for name, schema in schemas.items() for call in writer.calls(name, schema, layouts)]
    goes_on = amid_text and not ends_reply
    lark = writer.lark(branches, repeats, goes_on, (0, 0) if amid_text else calls.syntax.line_breaks)
    grammar = CompiledGrammar(vocabulary, lark, "The tools' schemas", matcher.CALL_LIMITS)
    constrained = ConstrainedStage(grammar)
    if not amid_text:
        return [constrained]
    triggers = {mark.replace(call_formats.NAME, name) for mark in _triggers(calls.syntax) for name in schemas}
    free = FreeStage(list(map(vocabulary.spelt, sorted(triggers))), [constrained])
    if goes_on:
        constrained.then, constrained.decides = [free], True
    return [free]


class _CallWriter:
    """Writes one grammar for all the tools, since a token may run from a name into its arguments."""

    def __init__(self, vocabulary: GrammarVocabulary, syntax: CallSyntax, fit: Fit) -> None:
        self._vocabulary, self._syntax, self._fit = vocabulary, syntax, fit
        self._rules = LarkRules()
        self._elements = ElementWriter(vocabulary, self._rules)
        self._space = [f"/{SPACE}/"] if fit is Fit.WIDE else []

    def calls(self, name: str, schema: object, layouts: Sequence[CallLayout]) -> Iterator[list[str]]:
        """Yield a branch for each way to write one call to this tool."""
        if not self._syntax.spells(name):
            raise unspellable("A tool", name)
        try:
            writer = NOTATIONS[self._syntax.style](schema, self._rules.part(), self._fit, self._vocabulary)
            arguments = writer.write()
        except RequestError as error:
            raise RequestError(f"The tool {name!r:.80} cannot be called: {error}") from None
        for layout in layouts:
            if "{" not in layout:
                yield self._symbols(layout, name, arguments)
            elif self._fit is Fit.NARROW:
                yield self._symbols(layout, spell(name)[1:-1], arguments)
            else:
                before, after = layout[: layout.index("{")], layout[layout.index("}") + 1 :]
                call = self._call_object(name, arguments, writer.may_be_empty())
                yield [*self._symbols(before), *self._space, *call, *self._space, *self._symbols(after)]

    def lark(
        self, branches: list[list[str]], repeats: bool, goes_on: bool, line_breaks: tuple[int, int]
    ) -> str:
        """Return the grammar of one of these calls or, if it `repeats`, of several."""
        calls = [self._rules.rule(*branches)]
        if repeats:
            between = self._symbols([self._syntax.between or ""])
            calls.append(self._rules.rule([*self._space, *between, *self._space, *calls]) + "*")
        opening, closing = ([mark] if mark else [] for mark in self._syntax.around)
        if opening:
            calls = [*self._symbols(opening), *self._space, *calls, *self._space, *self._symbols(closing)]
        before, after = ([rf"/\n{{1,{most}}}/?"] if most else [] for most in line_breaks)
        calls = [*before, *calls, *after]
        # The token that closes a call may also begin the text after it.
        lark = self._rules.lark(self._rules.rule([*calls, "/(?s:.*)/"] if goes_on else calls))
        return _ANY_TOKENS + lark if self._fit is Fit.WIDE else lark

    def _symbols(self, pieces: Sequence[CallPiece], name: str = "", arguments: str = "") -> list[str]:
        symbols = []
        for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
            if is_text:
                symbols += self._text("".join(map(str, run)), name)
                continue
            for piece in run:
                if piece == call_formats.ARGUMENTS:
                    symbols += [*self._space, arguments, *self._space]
                else:
                    symbols.append(self._elements.expression(piece))
        return symbols

    def _text(self, literal: str, name: str) -> list[str]:
        parts = _JOINT.split(literal) if self._space else [literal]
        written = [self._elements.expression(part.replace(call_formats.NAME, name)) for part in parts]
        return [symbol for part in written for symbol in (*self._space, part)][len(self._space) :]

    def _call_object(self, name: str, arguments: str, may_be_empty: bool) -> list[str]:
        """Write a JSON object with the name and the arguments, in any order, and perhaps an id or a type."""

        def member(keys: list[str], *values: str) -> str:
            key = self._rules.terminal(f'"\\"" {JSON_DOUBLE.constants(keys, Fit.NARROW)} /"{SPACE}:{SPACE}/')
            return self._rules.rule(*([key, value] for value in values))

        def string(inside: str) -> str:
            return self._rules.terminal(f'"\\"" {inside} "\\""')

        name_member = member(["name"], string(JSON_DOUBLE.constants([name], Fit.WIDE)))
        arguments_as_text = string(f'"{{" {JSON_DOUBLE.any_text()}')
        arguments_member = member(["arguments", "parameters"], arguments, arguments_as_text)
        required = [name_member] if may_be_empty else [name_member, arguments_member]
        optional = [arguments_member] if may_be_empty else []
        optional += [member([key], string(JSON_DOUBLE.any_text())) for key in ("id", "type")]
        members = any_order(self._rules, f"/{SPACE},{SPACE}/", required, optional)
        return [rf"/\{{{SPACE}/", members, rf"/{SPACE}\}}/"]


def _triggers(syntax: CallSyntax) -> Iterator[str]:
    """Yield the triggers that begin a layout. A checkpoint's template may have ruled some layouts out."""
    starts = [syntax.around[0] or layout[0] for layout in syntax.layouts]
    for trigger in syntax.triggers:
        for start in starts:
            if not isinstance(start, str) or trigger.startswith(start) or start.startswith(trigger):
                yield trigger


def _without_stop(layout: CallLayout, stops: Sequence[str]) -> CallLayout:
    """Leave out a closing mark that is a stop token, which comes when the grammar is complete."""
    *pieces, last = layout
    for stop in stops:
        if isinstance(last, str) and len(stop) > 2 and last.endswith(stop):
            return *pieces, last.removesuffix(stop)
    return layout
