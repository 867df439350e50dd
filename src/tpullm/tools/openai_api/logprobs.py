"""Logprobs in OpenAI's two forms: a list of tokens for a chat, and columns for a completion."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from tpullm.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput
from tpullm.text.tokenizers.detokenizer import Detokenizer
from tpullm.text.tokenizers.tokenizer import Tokenizer

_IMPOSSIBLE = -9999.0
"""OpenAI's logprob for -inf, which JSON lacks."""
_MOST_COMPOSED = 4
"""How many characters of a prompt a tokenizer's normalization may make into one."""


def chat_logprobs(
    tokenizer: Tokenizer, sample: CompletionOutput, num_top: int, first: int = 0
) -> list[dict[str, Any]]:
    """Describe each of a sample's tokens, from the `first` on."""

    def described(token_id: int, entry: Logprobs) -> dict[str, Any]:
        text, data = tokenizer.token_text(token_id), tokenizer.token_bytes(token_id)
        return {"token": text, "logprob": _finite(entry[token_id]), "bytes": list(data)}

    content = []
    for token_id, entry in zip(sample.token_ids[first:], (sample.logprobs or [])[first:], strict=True):
        top = [described(other, entry) for other in _best_first(entry)[:num_top]]
        content.append({**described(token_id, entry), "top_logprobs": top})
    return content


def prompt_columns(tokenizer: Tokenizer | None, output: RequestOutput, echoed: str) -> dict[str, list]:
    """Return the columns of a prompt that is echoed as this text."""
    ids = output.prompt_token_ids
    offsets = [0] * len(ids)
    if tokenizer:
        pieces = _TokenPieces(tokenizer, [], skip_special_tokens=False)
        pieces.extend(ids)
        offsets = _offsets_in_prompt(pieces.texts, echoed)
    return _columns(tokenizer, ids, output.prompt_logprobs or [], offsets)


class SampleColumns:
    """Gives the columns of one sample as it grows. Its text begins at `offset`, after any echo."""

    def __init__(
        self, tokenizer: Tokenizer | None, prompt_ids: Sequence[int], skip_special_tokens: bool, offset: int
    ) -> None:
        self._tokenizer, self._offset, self._num_taken = tokenizer, offset, 0
        self._pieces = _TokenPieces(tokenizer, prompt_ids, skip_special_tokens) if tokenizer else None

    def take(self, sample: CompletionOutput) -> dict[str, list]:
        """Return the columns of the new tokens. One whose text is still held back waits with it."""
        first, end = self._num_taken, len(sample.token_ids)
        offsets = [0] * (end - first)
        if pieces := self._pieces:
            pieces.extend(sample.token_ids[len(pieces.texts) :])
            if not sample.finish:
                end = bisect_right(pieces.starts, len(sample.text))
            # A stop string is cut from the text, and its tokens are kept.
            offsets = [self._offset + min(start, len(sample.text)) for start in pieces.starts[first:end]]
        self._num_taken = end
        entries = (sample.logprobs or [])[first:end]
        return _columns(self._tokenizer, sample.token_ids[first:end], entries, offsets)


def _columns(
    tokenizer: Tokenizer | None, ids: Sequence[int], entries: Sequence[Logprobs | None], offsets: list[int]
) -> dict[str, list]:
    scored = zip(ids, entries, strict=True)
    return {
        "tokens": [_spelling(tokenizer, token_id) for token_id in ids],
        "token_logprobs": [entry and _finite(entry[token_id]) for token_id, entry in scored],
        "top_logprobs": [entry and _by_spelling(tokenizer, entry) for entry in entries],
        "text_offset": offsets,
    }


def _spelling(tokenizer: Tokenizer | None, token_id: int) -> str:
    """Return a token's text, or as OpenAI does its bytes, if they are only a part of a character."""
    if tokenizer is None:
        return f"token_id:{token_id}"
    data = tokenizer.token_bytes(token_id)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _by_spelling(tokenizer: Tokenizer | None, entry: Logprobs) -> dict[str, float]:
    """Key logprobs by spelling. Of tokens with the same bytes, all but the likeliest go by their ids."""
    logprobs: dict[str, float] = {}
    for token_id in _best_first(entry):
        spelling = _spelling(tokenizer, token_id)
        logprobs[_spelling(None, token_id) if spelling in logprobs else spelling] = _finite(entry[token_id])
    return logprobs


class _TokenPieces:
    """The text that each token adds, and where. A split character belongs to the token that ends it."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int], skip_special_tokens: bool) -> None:
        self._tokenizer, self._decoder = tokenizer, Detokenizer(tokenizer, before, skip_special_tokens)
        self.texts: list[str] = []
        self.starts: list[int] = []

    def extend(self, token_ids: Sequence[int]) -> None:
        for token_id in token_ids:
            data = b"" if self._decoder.skipped_text(token_id) else self._tokenizer.token_bytes(token_id)
            begins_character = data and not 0x80 <= data[0] < 0xC0
            if self.texts and begins_character:
                self.texts[-1] += self._decoder.flush()  # The character before it was never finished.
            self.starts.append(self.starts[-1] + len(self.texts[-1]) if self.texts else 0)
            self.texts.append(self._decoder.push(token_id))


def _offsets_in_prompt(pieces: Sequence[str], prompt: str) -> list[int]:
    """Find each piece in the prompt. A tokenizer may have added a BOS and a space, or normalized it."""
    offsets, end, slack = [], 0, 0
    for piece in pieces:
        has_added_space = end == 0 and not prompt.startswith(piece)
        wanted = piece.removeprefix(" ") if has_added_space else piece
        start = prompt.find(wanted, end, end + slack + len(wanted))
        offsets.append(max(start, end))
        if start < 0:
            slack += _MOST_COMPOSED * len(wanted)
        elif wanted:
            end, slack = start + len(wanted), 0
    return offsets


def _best_first(entry: Logprobs) -> list[int]:
    return sorted(entry, key=lambda token_id: entry[token_id].rank)


def _finite(score: Logprob) -> float:
    return max(score.logprob, _IMPOSSIBLE)
