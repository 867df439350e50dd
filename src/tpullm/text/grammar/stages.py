"""Grammars in stages: free text, in which any token may come, and stretches that llguidance constrains.

Free text cannot be a rule of llguidance's, which would allow neither special tokens nor broken UTF-8 in it,
and so would change what the model says.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tpullm.text.grammar.matcher import CompiledGrammar, GrammarMatcher
from tpullm.text.grammar.vocabulary import GrammarVocabulary


@dataclass(eq=False)
class Bound:
    grammar: CompiledGrammar
    then: Sequence["Stage"] = ()
    """Any of these may follow once it is complete. With none, the text may end."""
    decides: bool = False
    """Once it is complete, every reading of the text is dropped but those that follow it.

    The token that completes it may then also begin a trigger.
    """


@dataclass(eq=False)
class Free:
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
        """The longest end of `data` that may grow into a trigger."""
        starts = range(max(0, len(data) - max(self._sizes, default=0)), len(data))
        return next((data[start:] for start in starts if data[start:] in self._beginnings), b"")

    def triggered(self, data: bytes) -> bytes | None:
        """`data` from the trigger that ends first in it."""
        found = [(at + len(trigger), at) for trigger in self.triggers if (at := data.find(trigger)) >= 0]
        return data[min(found)[1] :] if found else None


Stage = Bound | Free


class _Reading(NamedTuple):
    """One place where the text so far may be."""

    stage: Stage
    matcher: GrammarMatcher | None = None
    pending: bytes = b""


class StagedMatcher:
    def __init__(self, vocabulary: GrammarVocabulary, first: Sequence[Stage]) -> None:
        self._vocabulary = vocabulary
        self._readings = _distinct(_entered(first))
        self._undo: list[tuple[list[_Reading], list[GrammarMatcher]]] = []

    def mask(self) -> np.ndarray:
        vocabulary = self._vocabulary
        mask = np.zeros(vocabulary.num_words, np.uint32)
        for stage, matcher, pending in self._readings:
            if matcher:
                mask |= matcher.mask()
            elif isinstance(stage, Free):
                mask |= vocabulary.all_but(self._barred(stage, pending))
        return mask | vocabulary.eos_mask if self.is_complete() else mask & ~vocabulary.eos_mask

    def advance(self, token_id: int) -> bool:
        moved: list[GrammarMatcher] = []
        if token_id in self._vocabulary.eos_ids:
            # Text goes on past an EOS only under ignore_eos, and then only if it is free.
            readings = [
                reading
                for reading in self._readings
                if _may_end(reading) and _stays(reading, token_id, moved)
            ]
        else:
            readings = self._after(self._readings, token_id, moved) if self._vocabulary.has(token_id) else []
        if readings:
            self._undo.append((self._readings, moved))
            self._readings = readings
        return bool(readings)

    def rollback(self, n: int) -> None:
        if not 0 <= n <= len(self._undo):
            raise ValueError(f"Cannot roll back {n} tokens of {len(self._undo)}.")
        for _ in range(n):
            self._readings, moved = self._undo.pop()
            for matcher in moved:
                matcher.rollback(1)

    def accepted_prefix(self, token_ids: Sequence[int]) -> int:
        count = 0
        while count < len(token_ids) and self.advance(token_ids[count]):
            count += 1
        self.rollback(count)
        return count

    def forced_tokens(self) -> list[int]:
        (_, matcher, _), *others = self._readings
        return matcher.forced_tokens() if matcher and not others else []

    def is_complete(self) -> bool:
        return any(map(_may_end, self._readings))

    def error(self) -> str | None:
        errors = [reading.matcher.error() if reading.matcher else None for reading in self._readings]
        return errors[0] if all(errors) else None

    def takes(self, data: bytes) -> bool:
        """Whether the text may go on so. It spends the matcher."""
        return bool(self._fed(self._readings, data))

    def _after(self, readings: list[_Reading], token_id: int, moved: list[GrammarMatcher]) -> list[_Reading]:
        after: list[_Reading] = []
        for reading in readings:
            stage, matcher, pending = reading
            if isinstance(stage, Free):
                data = pending + self._vocabulary.spelling(token_id)
                if (rest := stage.triggered(data)) is None:
                    after.append(_Reading(stage, None, stage.pending(data)))
                else:
                    after += self._fed(_distinct(_entered(stage.then)), rest)
            elif matcher and _stays(reading, token_id, moved):
                if stage.decides and matcher.is_complete():
                    return _distinct(_entered(stage.then, self._vocabulary.spelling(token_id)))
                after += [reading, *_entered(stage.then if matcher.is_complete() else ())]
        return _distinct(after)

    def _fed(self, readings: list[_Reading], data: bytes) -> list[_Reading]:
        """These readings are new, so their matchers need no undoing."""
        token_ids = self._vocabulary.split(data)
        for token_id in token_ids or ():
            readings = self._after(readings, token_id, [])
        return [] if token_ids is None else readings

    def _barred(self, stage: Free, pending: bytes) -> list[int]:
        if pending not in stage.barred:
            reading = _Reading(stage, None, pending)
            suspects = {
                id_ for trigger in stage.triggers for id_ in self._vocabulary.overrunning(trigger, pending)
            }
            stage.barred[pending] = [id_ for id_ in suspects if not self._after([reading], id_, [])]
        return stage.barred[pending]


def _entered(stages: Sequence[Stage], last_token: bytes = b"") -> Iterator[_Reading]:
    for stage in stages:
        if isinstance(stage, Free):
            yield _Reading(stage, None, stage.pending(last_token))
        else:
            yield _Reading(stage, matcher := stage.grammar.start())
            if matcher.is_complete():
                yield from _entered(stage.then)


def _distinct(readings: Iterator[_Reading] | list[_Reading]) -> list[_Reading]:
    """Each stage's first, so that a token's cost is bounded however ambiguous the text."""
    firsts: dict[Stage, _Reading] = {}
    for reading in readings:
        firsts.setdefault(reading.stage, reading)
    return list(firsts.values())


def _stays(reading: _Reading, token_id: int, moved: list[GrammarMatcher]) -> bool:
    if reading.matcher is None:
        return True
    if taken := reading.matcher.advance(token_id):
        moved.append(reading.matcher)
    return taken


def _may_end(reading: _Reading) -> bool:
    stage, matcher, _ = reading
    return (
        stage.may_end
        if isinstance(stage, Free)
        else bool(not stage.then and matcher and matcher.is_complete())
    )
