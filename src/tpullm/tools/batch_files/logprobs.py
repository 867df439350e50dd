"""Logprobs in OpenAI's two forms: a list of tokens for a chat, and columns for a completion."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from tpullm.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput
from tpullm.text.tokenizers.tokenizer import Detokenizer, Tokenizer

_IMPOSSIBLE = -9999.0
"""OpenAI's logprob for -inf, which JSON lacks."""
_MOST_COMPOSED = 4
"""How many characters of a prompt a tokenizer's normalization may make into one."""


def chat_logprobs(tokenizer: Tokenizer, sample: CompletionOutput, num_top: int) -> dict[str, Any]:
    def described(token_id: int, entry: Logprobs) -> dict[str, Any]:
        text, data = tokenizer.token_text(token_id), tokenizer.token_bytes(token_id)
        return {"token": text, "logprob": _finite(entry[token_id]), "bytes": list(data)}

    content = []
    for token_id, entry in zip(sample.token_ids, sample.logprobs or (), strict=True):
        top = [described(other, entry) for other in _best_first(entry)[:num_top]]
        content.append({**described(token_id, entry), "top_logprobs": top})
    return {"content": content}


def completion_logprobs(
    tokenizer: Tokenizer | None,
    output: RequestOutput,
    sample: CompletionOutput,
    echoed: str | None,
    skip_special_tokens: bool,
) -> dict[str, Any]:
    """Return the columns of a sample, after those of its prompt if that is `echoed` as this text."""
    prompt_ids = [] if echoed is None else output.prompt_token_ids
    token_ids = prompt_ids + sample.token_ids
    entries = [*(output.prompt_logprobs or ()), *(sample.logprobs or ())]
    offsets = [0] * len(token_ids)
    if tokenizer:
        pieces = _pieces(tokenizer, output.prompt_token_ids, sample.token_ids, skip_special_tokens)
        starts = list(accumulate(map(len, pieces), initial=0))[:-1]
        offsets = _offsets_in_prompt(_pieces(tokenizer, [], prompt_ids, False), echoed or "")
        # A stop string is cut from the text, and its tokens are kept.
        offsets += [len(echoed or "") + min(start, len(sample.text)) for start in starts]
    scored = zip(token_ids, entries, strict=True)
    return {
        "tokens": [_spelling(tokenizer, token_id) for token_id in token_ids],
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


def _pieces(
    tokenizer: Tokenizer, before: Sequence[int], token_ids: Sequence[int], skip_special_tokens: bool
) -> list[str]:
    """Return the text that each token adds. A split character belongs to the token that ends it."""
    decoder = Detokenizer(tokenizer, before, skip_special_tokens)
    pieces: list[str] = []
    for token_id in token_ids:
        data = b"" if decoder.skipped_text(token_id) else tokenizer.token_bytes(token_id)
        begins_character = data and not 0x80 <= data[0] < 0xC0
        if pieces and begins_character:
            pieces[-1] += decoder.flush()  # The character before it was never finished.
        pieces.append(decoder.push(token_id))
    return pieces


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
