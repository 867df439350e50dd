"""A model's tokens, as grammars see them."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from jaxtyping import UInt32

from tpullm.errors import RequestError
from tpullm.text.tokenizers.tokenizer import Tokenizer

# UTF-8 has neither byte. They go around a special token's id, where it stands among the bytes of text.
_SPECIAL = b"\xff%d\xfe"


class GrammarVocabulary:
    """Each token's bytes. A token that is not text has none, so a grammar matches it only by its id."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        import llguidance  # An engine that compiles no grammar does not wait for it.

        self.eos_ids = frozenset(eos_token_ids)
        reserved = tokenizer.special_token_ids | self.eos_ids
        # llguidance reads the byte 0xFF as the mark of a special token.
        self.tokens = [
            b"" if id_ in reserved or b"\xff" in (data := tokenizer.token_bytes(id_)) else data
            for id_ in range(vocab_size)
        ]
        names = {id_: tokenizer.token_text(id_) for id_ in tokenizer.special_token_ids}
        self._special = {name: id_ for id_, name in names.items() if len(name) > 1 and id_ < vocab_size}
        self.num_words = -(-vocab_size // 32)
        self.eos_mask = self._bits(self.eos_ids)
        self._everything = self._bits(range(vocab_size))
        self._splitter = _Splitter(tokenizer, self.tokens, eos_token_ids[0])
        self.llguidance_tokenizer = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(self._splitter), n_vocab=vocab_size, eos_token=sorted(self.eos_ids)
        )

    def has(self, token_id: int) -> bool:
        """Say whether a grammar could take this token before its end."""
        return 0 <= token_id < len(self.tokens) and token_id not in self.eos_ids

    def all_but(self, token_ids: Sequence[int]) -> UInt32[np.ndarray, "words"]:
        return self._everything & ~self._bits(token_ids) if token_ids else self._everything

    def named(self, name: str) -> int | None:
        """Return the one token that is spelt so, special or not."""
        return self._special.get(name, self._splitter.ids.get(name.encode()))

    def pieces(self, text: str) -> list[str | int]:
        """Split a text into runs of plain text and the ids of the special tokens that it spells."""
        pieces = [self._special.get(run, run) for run in self._special_pattern.split(text) if run]
        if any(piece in self.eos_ids for piece in pieces):
            raise RequestError(f"{text!r:.80} holds an EOS token. Leave it out: a grammar adds its own.")
        return pieces

    def spelling(self, token_id: int) -> bytes:
        """Return a token's bytes or, for a token that is not text, bytes that no text has."""
        return self.tokens[token_id] or _SPECIAL % token_id

    def spelt(self, text: str) -> bytes:
        pieces = self.pieces(text)
        return b"".join(piece.encode() if isinstance(piece, str) else _SPECIAL % piece for piece in pieces)

    def split(self, data: bytes) -> list[int] | None:
        """Return some tokens whose spellings join to `data`, if there are any."""
        ids: list[int] = []
        for index, run in enumerate(re.split(rb"\xff(\d+)\xfe", data)):
            ids += [int(run)] if index % 2 else self._splitter.longest_first(run)
        return ids if b"".join(map(self.spelling, ids)) == data else None

    def overrunning(self, trigger: bytes, before: bytes) -> Iterator[int]:
        """Yield at least the tokens that finish `trigger` after these bytes, and have more."""
        for size in range(1, len(trigger)):
            if before.endswith(trigger[:size]):
                rest = trigger[size:]
                first, last = (bisect_left(self._in_order, (rest + more,)) for more in (b"\0", b"\xff"))
                yield from (id_ for _, id_ in self._in_order[first:last])
        if trigger in self._joined:
            yield from (id_ for id_, data in enumerate(self.tokens) if trigger in data)

    @cached_property
    def _in_order(self) -> list[tuple[bytes, int]]:
        return sorted((data, id_) for id_, data in enumerate(self.tokens))

    @cached_property
    def _joined(self) -> bytes:
        return b"\xff\xff".join(self.tokens)

    @cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self._special, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def _bits(self, token_ids: Sequence[int] | frozenset[int]) -> UInt32[np.ndarray, "words"]:
        flags = np.zeros(self.num_words * 32, bool)
        flags[list(token_ids)] = True
        return np.packbits(flags, bitorder="little").view("<u4")


class _Splitter:
    """Splits forced text into tokens, in the shape that llguidance's TokenizerWrapper expects."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, tokens: list[bytes], eos_token_id: int) -> None:
        self.tokens, self.eos_token_id = tokens, eos_token_id
        self._tokenizer = tokenizer
        self.ids = {data: id_ for id_, data in enumerate(tokens) if data}
        self._longest = max(map(len, self.ids))

    def __call__(self, data: bytes) -> list[int]:
        text = data.decode(errors="replace")
        # SentencePiece puts a space before a text. A line break in front takes it, and is then dropped.
        for lead in ("", "\n"):
            if ids := self._spelling(self._tokenizer.encode(lead + text, add_special_tokens=False), data):
                return ids
        # The text spells a special token, or the tokenizer normalizes it into another.
        return self.longest_first(data)

    def _spelling(self, ids: list[int], data: bytes) -> list[int]:
        """Return the last of `ids` if they are text that spells exactly `data`, and otherwise none."""
        start, end = len(ids), len(data)
        while start and end:
            start -= 1
            token = self.tokens[ids[start]] if ids[start] < len(self.tokens) else b""
            if not token or not data.endswith(token, 0, end):
                return []
            end -= len(token)
        return [] if end else ids[start:]

    def longest_first(self, data: bytes) -> list[int]:
        """Return tokens for as much of `data` as the vocabulary can spell."""
        ids, start = [], 0
        while start < len(data):
            ends = range(min(len(data), start + self._longest), start, -1)
            end = next((end for end in ends if data[start:end] in self.ids), None)
            if end is None:
                break
            ids.append(self.ids[data[start:end]])
            start = end
        return ids
