"""The stages of a grammar for a model's calls to some tools."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from tpullm.errors import RequestError
from tpullm.text.chat.call_formats import (
    ARGUMENTS,
    NAME,
    CallConstraint,
    CallLayout,
    CallPiece,
    CallSyntax,
    const_string,
)
from tpullm.text.grammar.json_arguments import SPACE, unspellable
from tpullm.text.grammar.json_schema import Fit
from tpullm.text.grammar.lark import LarkRules, any_order
from tpullm.text.grammar.matcher import CALL_LIMITS, CompiledGrammar
from tpullm.text.grammar.other_arguments import NOTATIONS
from tpullm.text.grammar.quoting import JSON_DOUBLE
from tpullm.text.grammar.stages import ConstrainedStage, FreeStage, Stage
from tpullm.text.grammar.structural_tags import ElementWriter
from tpullm.text.grammar.vocabulary import GrammarVocabulary

# A line break, or the place where two marks meet.
_JOINT = re.compile(r" *\n\s*|(?<=[]}>]) ?(?=[<\[])")
# Where only one text can come, llguidance would otherwise offer only one way to split it into tokens.
_ANY_TOKENS = '%llguidance {"no_forcing": true}\n'


def call_stages(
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
    definition = writer.lark(branches, repeats, goes_on)
    constrained = ConstrainedStage(CompiledGrammar(vocabulary, definition, "The tools' schemas", CALL_LIMITS))
    if not amid_text:
        return [constrained]
    triggers = {trigger.replace(NAME, name) for trigger in _triggers(calls.syntax) for name in schemas}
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
                yield self._symbols(layout, json.dumps(name, ensure_ascii=False)[1:-1], arguments)
            else:
                before, after = layout[: layout.index("{")], layout[layout.index("}") + 1 :]
                call = self._call_object(name, arguments, writer.may_be_empty())
                yield [*self._symbols(before), *self._space, *call, *self._space, *self._symbols(after)]

    def lark(self, branches: list[list[str]], repeats: bool, goes_on: bool) -> str:
        """Return the grammar of one of these calls or, if it `repeats`, of several."""
        calls = [self._rules.rule(*branches)]
        if repeats:
            between = self._symbols([self._syntax.between or ""])
            calls.append(self._rules.rule([*self._space, *between, *self._space, *calls]) + "*")
        opening, closing = ([mark] if mark else [] for mark in self._syntax.around)
        if opening:
            calls = [*self._symbols(opening), *self._space, *calls, *self._space, *self._symbols(closing)]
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
                if piece == ARGUMENTS:
                    symbols += [*self._space, arguments, *self._space]
                else:
                    symbols.append(self._elements.expression(piece))
        return symbols

    def _text(self, literal: str, name: str) -> list[str]:
        parts = _JOINT.split(literal) if self._space else [literal]
        written = [self._elements.expression(const_string(part.replace(NAME, name))) for part in parts]
        return [symbol for part in written for symbol in (*self._space, part)][len(self._space) :]

    def _call_object(self, name: str, arguments: str, may_be_empty: bool) -> list[str]:
        """Write a JSON object with the name and the arguments, in any order, and perhaps an id or a type."""

        def member(keys: list[str], *values: str) -> str:
            key = self._rules.terminal(f'"\\"" {JSON_DOUBLE.constants(keys, Fit.NARROW)} /"{SPACE}:{SPACE}/')
            return self._rules.rule(*([key, value] for value in values))

        def string(inside: str) -> str:
            return self._rules.terminal(f'"\\"" {inside} "\\""')

        name_member = member(["name"], string(JSON_DOUBLE.constants([name], Fit.WIDE)))
        arguments_member = member(
            ["arguments", "parameters"], arguments, string(f'"{{" {JSON_DOUBLE.any_text()}')
        )
        required, optional = (
            ([name_member], [arguments_member]) if may_be_empty else ([name_member, arguments_member], [])
        )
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
