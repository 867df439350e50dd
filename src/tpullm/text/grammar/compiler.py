"""Grammars that say which tokens may come next, and their compiler."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from jaxtyping import UInt32

from tpullm.errors import ConfigError, RequestError
from tpullm.params import GrammarKind
from tpullm.text.chat.call_formats import CallConstraint, PendingReasoning
from tpullm.text.grammar.vocabulary import GrammarVocabulary
from tpullm.text.tokenizers.tokenizer import Tokenizer

MAX_SOURCE_CHARACTERS = 200_000
MAX_TOOLS_CHARACTERS = 2_000_000
MAX_CACHED_GRAMMARS = 64


class Matcher(Protocol):
    """One sample's place in a grammar."""

    def mask(self) -> UInt32[np.ndarray, "words"]:
        """Return a fresh bitmask, in which bit i % 32 of word i // 32 allows token i.

        Every EOS id is off until the grammar is complete, and on once it is. A failed matcher allows
        nothing. Where the text is forced, only the tokenizer's own way to split it is offered.
        """
        ...

    def advance(self, token_id: int) -> bool:
        """Take a token, or return False and stay put if it does not continue the grammar's text."""
        ...

    def rollback(self, n: int) -> None:
        """Undo the last `n` tokens taken, an EOS included."""
        ...

    def accepted_prefix(self, token_ids: Sequence[int]) -> int:
        """Count how many of these tokens `advance` would take, without taking them."""
        ...

    def forced_tokens(self) -> list[int]:
        """Return the tokens that must come next, up to any EOS, without taking them."""
        ...

    def is_complete(self) -> bool:
        """Say whether the text so far is a whole match. It may still be able to go on."""
        ...

    def error(self) -> str | None:
        """Say why the matcher has failed for good, if it has: a dead end, or too much work for one step."""
        ...


@dataclass(frozen=True, eq=False)
class Grammar:
    """A compiled grammar, shared by any number of samples."""

    vocabulary: GrammarVocabulary
    start: Callable[[], Matcher]


Compile = Callable[[GrammarKind | None, str, PendingReasoning | None, CallConstraint | None], Grammar]


class GrammarCompiler:
    """Compiles grammars for one model, and keeps those used most recently."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        if not eos_token_ids or not all(0 <= id_ < vocab_size for id_ in eos_token_ids):
            raise ConfigError(
                f"A grammar ends with an EOS id from 0 to {vocab_size - 1}, and the model's are "
                f"{list(eos_token_ids)}. Correct eos_token_id in generation_config.json."
            )
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = tuple(eos_token_ids)
        self._compiled = functools.lru_cache(MAX_CACHED_GRAMMARS)(self._compile)

    def compile(
        self,
        kind: GrammarKind | None,
        source: str,
        pending: PendingReasoning | None = None,
        calls: CallConstraint | None = None,
    ) -> Grammar:
        """Return the grammar of `source`, or raise a RequestError that says why there is none.

        `source` is JSON text for "json" (a schema), "choice" (a list of strings) and "structural_tag",
        empty for "json_object", a pattern for "regex", and Lark or GBNF for "grammar". With `calls`, a
        text is either that or calls. With no `kind`, only the calls are constrained.
        """
        if len(source) > MAX_SOURCE_CHARACTERS:
            raise RequestError(
                f"The {kind} constraint has {len(source):,} characters, and the limit is "
                f"{MAX_SOURCE_CHARACTERS:,}. Make it smaller."
            )
        if calls and len(calls.schemas) > MAX_TOOLS_CHARACTERS:
            raise RequestError(
                f"The tools' schemas have {len(calls.schemas):,} characters, and the limit is "
                f"{MAX_TOOLS_CHARACTERS:,}. Give fewer tools."
            )
        return self._compiled(kind, source, pending, calls)

    def _compile(
        self,
        kind: GrammarKind | None,
        source: str,
        pending: PendingReasoning | None,
        calls: CallConstraint | None,
    ) -> Grammar:
        from tpullm.text.grammar.build import build  # It imports llguidance, which most runs never need.

        return Grammar(self._vocabulary, build(self._vocabulary, kind, source, pending, calls))

    @functools.cached_property
    def _vocabulary(self) -> GrammarVocabulary:
        return GrammarVocabulary(self._tokenizer, self._vocab_size, self._eos_token_ids)
