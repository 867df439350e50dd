"""A text or its scored tokens, cut to a bounded size."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from tpullm.base.display.parts import Passage, Token, clipped

MAX_TOKENS = 160
MAX_CHARACTERS = 1200
_MAX_IDS = 24


class Score(Protocol):
    @property
    def logprob(self) -> float: ...
    @property
    def rank(self) -> int: ...
    @property
    def decoded_token(self) -> str | None: ...


def passages(
    caption: str,
    text: str | None,
    token_ids: Sequence[int],
    logprobs: Sequence[Mapping[int, Score] | None] | None,
    first_token: str | None = None,
) -> list[Passage]:
    unscored = Passage(
        caption, [Token(clipped(text, MAX_CHARACTERS) if text else spelt_ids(token_ids, _MAX_IDS))]
    )
    if not logprobs or not any(logprobs):
        return [unscored]

    def token(position: int) -> Token:
        token_id, entry = token_ids[position], logprobs[position] if position < len(logprobs) else None
        if not entry:
            return Token(first_token if first_token and not position else f"[{token_id}]")
        score = entry[token_id]
        return Token(clipped(score.decoded_token or f"[{token_id}]", 40), score.logprob, score.rank)

    count, half = len(token_ids), MAX_TOKENS // 2
    if count <= MAX_TOKENS:
        tokens = list(map(token, range(count)))
    else:
        gap = Token(f" …{count - MAX_TOKENS:,} more… ")
        tokens = [*map(token, range(half)), gap, *map(token, range(count - half, count))]
    # A character may be split over tokens.
    if text and (not (logprobs[0] or first_token) or any("\ufffd" in token.text for token in tokens)):
        return [unscored, Passage("Its tokens", tokens)]
    return [Passage(caption, tokens)]


def spelt_ids(token_ids: Sequence[int], limit: int) -> str:
    half = limit // 2
    shown = token_ids if len(token_ids) <= limit else [*token_ids[:half], "…", *token_ids[-half:]]
    return f"[{', '.join(map(str, shown))}]"
