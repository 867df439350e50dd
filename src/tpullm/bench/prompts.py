"""Makes a request's tokens when it is sent, so that a long trace never holds them all."""

import hashlib
from collections.abc import Sequence

import numpy as np

from tpullm.bench.workload import Request
from tpullm.text.tokenizers.tokenizer import Tokenizer


class Prompts:
    """The same workload gets the same random tokens in every run, and none of them is special."""

    def __init__(self, vocab_size: int, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        size = min(vocab_size, tokenizer.vocab_size) if tokenizer else vocab_size
        self._ordinary = np.setdiff1d(np.arange(size), list(tokenizer.special_token_ids) if tokenizer else [])

    def token_ids(self, name: str, request: Request) -> list[int]:
        """`name` seeds the tokens that the request shares with no other."""
        prefix = self._random(ascii(request.prefix_id), request.prefix_len) if request.prefix_len else []
        if isinstance(request.prompt, str) and self._tokenizer:
            return prefix + self._tokenizer.encode(request.prompt)
        if request.input_len is None:
            return prefix + list(request.prompt or ())  # type: ignore[arg-type]
        shared = self._blocks(request.hash_ids, request.hash_block_size or 0)[: request.input_len]
        return prefix + shared + self._random(name, request.input_len - len(shared))

    def _random(self, name: str, length: int) -> list[int]:
        rng = np.random.default_rng(int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]))
        return self._ordinary[rng.integers(len(self._ordinary), size=length)].tolist()

    def _blocks(self, hash_ids: Sequence[int], block_size: int) -> list[int]:
        # A hash of any length, since seeding a generator for each block of 16 tokens would be slow.
        noise = b"".join(hashlib.shake_128(id_.to_bytes(8)).digest(4 * block_size) for id_ in hash_ids)
        return self._ordinary[np.frombuffer(noise, "<u4") % len(self._ordinary)].tolist()
