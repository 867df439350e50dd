"""Match tokens against one grammar, with llguidance, or against stages: free text and such grammars."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt32
from llguidance import LLMatcher, LLParserLimits

from tpullm.errors import RequestError
from tpullm.text.grammar.vocabulary import GrammarVocabulary

# Bounds on the work of compiling, and of one mask. A unit of fuel is a step on a regular expression.
_limits = functools.partial(
    LLParserLimits,
    max_grammar_size=500_000,
    initial_lexer_fuel=1_000_000,
    step_lexer_fuel=200_000,
    step_max_items=50_000,
    max_items_in_row=2_000,
    verbose_errors=False,
)
LIMITS = _limits()
# GBNF may be parsed a character at a time. The lower limit stops a Lark rule that forces text for ever.
GBNF_LIMITS = _limits(step_max_items=2_000_000)
# Where a call's arguments come before its name, the properties of every tool are open at once.
CALL_LIMITS = _limits(
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=4_000_000,
    step_max_items=2_000_000,
    max_items_in_row=100_000,
)
_MAX_LINE, _MAX_LINES = 200, 12
_INTERRUPTED = re.compile(r"panic: .*PyErr \{ type: <class '[\w.]*Interrupt'>")


class CompiledGrammar:
    def __init__(
        self, vocabulary: GrammarVocabulary, definition: str, name: str, limits: LLParserLimits = LIMITS
    ) -> None:
        self._vocabulary = vocabulary
        self._initial = LLMatcher(vocabulary.llguidance_tokenizer, definition, log_level=0, limits=limits)
        problems = self._initial.get_grammar_warnings() if not self._initial.is_error() else []
        # Some dead ends and excesses show only in a mask, so take the first that involves a choice.
        trial = self.start()
        trial.mask()
        for token_id in trial.forced_tokens():
            trial.advance(token_id)
        trial.mask()
        if problem := trial.error() or "; ".join(problems):
            raise RequestError(f"{name} cannot be enforced: {problem}")

    def start(self) -> "GrammarMatcher":
        return GrammarMatcher(self._vocabulary, self._initial.deep_copy())


class GrammarMatcher:
    """A Matcher for one grammar. It counts EOS ids itself, since llguidance does not always take them."""

    def __init__(self, vocabulary: GrammarVocabulary, parser: LLMatcher) -> None:
        self._vocabulary = vocabulary
        self._parser = parser
        self._num_text = 0
        self._num_eos = 0

    def mask(self) -> UInt32[np.ndarray, "words"]:
        if self._num_eos:
            return self._vocabulary.eos_mask.copy()
        words = np.frombuffer(self._parser.compute_bitmask(), np.uint32, self._vocabulary.num_words)
        # On failure llguidance allows EOS, which would pass broken text off as finished.
        return np.zeros_like(words) if self._has_failed() else words.copy()

    def advance(self, token_id: int) -> bool:
        if token_id in self._vocabulary.eos_ids:
            complete = self.is_complete()
            self._num_eos += complete
            return complete
        if self._num_eos or not self._vocabulary.has(token_id):
            return False
        taken = self._parser.try_consume_tokens([token_id])
        self._num_text += taken
        return not self._has_failed() and taken == 1

    def rollback(self, n: int) -> None:
        if not 0 <= n <= self._num_text + self._num_eos:
            raise ValueError(f"Cannot roll back {n} tokens of {self._num_text + self._num_eos}.")
        num_text = max(0, n - self._num_eos)
        self._num_eos -= n - num_text
        self._num_text -= num_text
        if num_text:
            self._parser.rollback(num_text)

    def accepted_prefix(self, token_ids: Sequence[int]) -> int:
        text = [] if self._num_eos else list(takewhile(self._vocabulary.has, token_ids))
        ends = list(takewhile(self._vocabulary.eos_ids.__contains__, token_ids[len(text) :]))
        if not text:
            return len(ends) if self.is_complete() else 0
        count = self._parser.validate_tokens(text + ends[:1])
        if self._has_failed():
            return 0
        return count if count <= len(text) else len(text) + len(ends)

    def forced_tokens(self) -> list[int]:
        forced = [] if self._num_eos else self._parser.compute_ff_tokens()
        return [] if self._has_failed() else forced

    def is_complete(self) -> bool:
        return not self._has_failed() and self._parser.is_accepting()

    def error(self) -> str | None:
        return explain(self._parser.get_error()) if self._has_failed() else None

    def _has_failed(self) -> bool:
        if not self._parser.is_error():
            return False
        # llguidance calls Python to split forced text, and takes a Ctrl-C there for its own failure.
        if _INTERRUPTED.match(self._parser.get_error()):
            raise KeyboardInterrupt
        return True


def explain(error: str) -> str:
    """Trim an error of llguidance's of its internals, and of advice on options that tpullm lacks."""
    if error.startswith("NoExtensionBias"):
        return "it is unsatisfiable from here: the text is incomplete, and no token can continue it."
    if "grammar.symbols.len()" in error:
        return "it has more than 65,000 symbols. Give fewer tools, or a smaller grammar."
    lines = error.partition("<backtrace>")[0].replace("<non-verbose/>", "").strip().splitlines()
    # Errors quote the grammar, whose lines can be of any length.
    return "\n".join(line[:_MAX_LINE] + "..." * (len(line) > _MAX_LINE) for line in lines[:_MAX_LINES])


@dataclass(eq=False)
class ConstrainedStage:
    grammar: CompiledGrammar
    then: Sequence["Stage"] = ()
    """Any of these may follow once it is complete. With none, the text may end."""
    decides: bool = False
    """Whether, once it is complete, the text can only be in the stages that follow it.

    The token that completes it may then also begin a trigger.
    """


@dataclass(eq=False)
class FreeStage:
    """Any text. A rule of llguidance's would bar special tokens and broken UTF-8, and change what is said."""

    triggers: Sequence[bytes]
    then: Sequence["Stage"]
    """At a trigger, these take over from where it began."""
    may_end: bool = True
    barred: dict[bytes, list[int]] = field(default_factory=dict)
    """By the text so far of a trigger, the tokens that would finish one and go on as nothing allows."""

    def __post_init__(self) -> None:
        self._beginnings = {trigger[:size] for trigger in self.triggers for size in range(len(trigger))}
        self._longest = max(map(len, self.triggers), default=0)

    def pending(self, data: bytes) -> bytes:
        """Return the longest end of `data` that may grow into a trigger."""
        starts = range(max(0, len(data) - self._longest), len(data))
        return next((data[start:] for start in starts if data[start:] in self._beginnings), b"")

    def triggered(self, data: bytes) -> bytes | None:
        """Return `data` from the trigger that ends first in it, if any does."""
        starts = {trigger: data.find(trigger) for trigger in self.triggers if trigger in data}
        spans = [(start + len(trigger), start) for trigger, start in starts.items()]
        return data[min(spans)[1] :] if spans else None


Stage = ConstrainedStage | FreeStage


class _Position(NamedTuple):
    """One place where the text so far may be."""

    stage: Stage
    matcher: GrammarMatcher | None = None
    pending: bytes = b""


class StagedMatcher:
    def __init__(self, vocabulary: GrammarVocabulary, first: Sequence[Stage]) -> None:
        self._vocabulary = vocabulary
        self._positions = _distinct(_entered(first))
        self._undo: list[tuple[list[_Position], list[GrammarMatcher]]] = []

    def mask(self) -> UInt32[np.ndarray, "words"]:
        vocabulary = self._vocabulary
        mask = np.zeros(vocabulary.num_words, np.uint32)
        for stage, matcher, pending in self._positions:
            if matcher:
                mask |= matcher.mask()
            elif isinstance(stage, FreeStage):
                mask |= vocabulary.all_but(self._barred(stage, pending))
        return mask | vocabulary.eos_mask if self.is_complete() else mask & ~vocabulary.eos_mask

    def advance(self, token_id: int) -> bool:
        moved: list[GrammarMatcher] = []
        if token_id in self._vocabulary.eos_ids:
            # Text goes on past an EOS only under ignore_eos, and then only if it is free.
            ending = filter(_may_end, self._positions)
            positions = [position for position in ending if _advance(position, token_id, moved)]
        elif self._vocabulary.has(token_id):
            positions = self._after(self._positions, token_id, moved)
        else:
            return False
        if positions:
            self._undo.append((self._positions, moved))
            self._positions = positions
        return bool(positions)

    def rollback(self, n: int) -> None:
        if not 0 <= n <= len(self._undo):
            raise ValueError(f"Cannot roll back {n} tokens of {len(self._undo)}.")
        for _ in range(n):
            self._positions, moved = self._undo.pop()
            for matcher in moved:
                matcher.rollback(1)

    def accepted_prefix(self, token_ids: Sequence[int]) -> int:
        count = 0
        while count < len(token_ids) and self.advance(token_ids[count]):
            count += 1
        self.rollback(count)
        return count

    def forced_tokens(self) -> list[int]:
        (_, matcher, _), *others = self._positions
        return matcher.forced_tokens() if matcher and not others else []

    def is_complete(self) -> bool:
        return any(map(_may_end, self._positions))

    def error(self) -> str | None:
        errors = [position.matcher.error() if position.matcher else None for position in self._positions]
        return errors[0] if all(errors) else None

    def _after(self, before: list[_Position], token_id: int, moved: list[GrammarMatcher]) -> list[_Position]:
        after: list[_Position] = []
        for position in before:
            stage, matcher, pending = position
            if isinstance(stage, FreeStage):
                data = pending + self._vocabulary.spelling(token_id)
                if (rest := stage.triggered(data)) is None:
                    after.append(_Position(stage, None, stage.pending(data)))
                else:
                    after += self._fed(_distinct(_entered(stage.then)), rest)
            elif matcher and _advance(position, token_id, moved):
                if stage.decides and matcher.is_complete():
                    return _distinct(_entered(stage.then, self._vocabulary.spelling(token_id)))
                after += [position, *_entered(stage.then if matcher.is_complete() else ())]
        return _distinct(after)

    def _fed(self, positions: list[_Position], data: bytes) -> list[_Position]:
        """Advance new positions, whose matchers need no undoing, over some bytes."""
        token_ids = self._vocabulary.split(data)
        for token_id in token_ids or ():
            positions = self._after(positions, token_id, [])
        return [] if token_ids is None else positions

    def _barred(self, stage: FreeStage, pending: bytes) -> list[int]:
        if pending not in stage.barred:
            position = _Position(stage, None, pending)
            overrunning = self._vocabulary.overrunning
            suspects = {id_ for trigger in stage.triggers for id_ in overrunning(trigger, pending)}
            stage.barred[pending] = [id_ for id_ in suspects if not self._after([position], id_, [])]
        return stage.barred[pending]


def _entered(stages: Sequence[Stage], last_token: bytes = b"") -> Iterator[_Position]:
    for stage in stages:
        if isinstance(stage, FreeStage):
            yield _Position(stage, None, stage.pending(last_token))
        else:
            yield _Position(stage, matcher := stage.grammar.start())
            if matcher.is_complete():
                yield from _entered(stage.then)


def _distinct(positions: Iterable[_Position]) -> list[_Position]:
    """Keep each stage's first position, so that a token's cost is bounded however ambiguous the text."""
    firsts: dict[Stage, _Position] = {}
    for position in positions:
        firsts.setdefault(position.stage, position)
    return list(firsts.values())


def _advance(position: _Position, token_id: int, moved: list[GrammarMatcher]) -> bool:
    if position.matcher is None:
        return True
    if taken := position.matcher.advance(token_id):
        moved.append(position.matcher)
    return taken


def _may_end(position: _Position) -> bool:
    stage, matcher, _ = position
    if isinstance(stage, FreeStage):
        return stage.may_end
    return bool(not stage.then and matcher and matcher.is_complete())
