"""Grammars in stages: free text, in which any token may come, and stretches that llguidance constrains.

Free text cannot be a rule of llguidance's, which would allow neither special tokens nor broken UTF-8 in it,
and so would change what the model says.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt32

from tpullm.text.grammar.matcher import CompiledGrammar, GrammarMatcher
from tpullm.text.grammar.vocabulary import GrammarVocabulary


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
    triggers: Sequence[bytes]
    then: Sequence["Stage"]
    """At a trigger, these take over from where it began."""
    may_end: bool = True
    barred: dict[bytes, list[int]] = field(default_factory=dict)
    """By the text so far of a trigger, the tokens that would finish one and go on as nothing allows."""

    def __post_init__(self) -> None:
        self._beginnings = {trigger[:size] for trigger in self.triggers for size in range(len(trigger))}
        self._sizes = sorted({len(trigger) for trigger in self.triggers}, reverse=True)

    def pending(self, data: bytes) -> bytes:
        """Return the longest end of `data` that may grow into a trigger."""
        starts = range(max(0, len(data) - max(self._sizes, default=0)), len(data))
        return next((data[start:] for start in starts if data[start:] in self._beginnings), b"")

    def triggered(self, data: bytes) -> bytes | None:
        """Return `data` from the trigger that ends first in it, if any does."""
        spans = [
            (start + len(trigger), start) for trigger in self.triggers if (start := data.find(trigger)) >= 0
        ]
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

    def takes(self, data: bytes) -> bool:
        """Say whether the text may go on with these bytes. The matcher cannot be used afterwards."""
        return bool(self._fed(self._positions, data))

    def _after(
        self, positions: list[_Position], token_id: int, moved: list[GrammarMatcher]
    ) -> list[_Position]:
        after: list[_Position] = []
        for position in positions:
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
