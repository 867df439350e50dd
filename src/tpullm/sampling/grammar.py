"""Grammars that say which tokens may come next, and their compiler."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np

from tpullm.errors import ConfigError, RequestError
from tpullm.inputs.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tpullm.sampling.matcher import GrammarVocabulary

GrammarKind = Literal["json", "json_object", "regex", "choice", "grammar"]

MAX_SOURCE_CHARACTERS = 200_000
MAX_CACHED_GRAMMARS = 64


class Matcher(Protocol):
    """One sample's place in a grammar."""

    def mask(self) -> np.ndarray:
        """A fresh uint32 array in which bit i % 32 of word i // 32 allows token i.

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
        """How many of these `advance` would take in turn. Nothing moves."""
        ...

    def forced_tokens(self) -> list[int]:
        """The tokens that must come next, without an EOS. Nothing moves."""
        ...

    def is_complete(self) -> bool:
        """Whether the text so far is a whole match. It may still be able to go on."""
        ...

    def error(self) -> str | None:
        """Why the matcher has failed for good, if it has: a dead end, or too much work for one step."""
        ...


class Grammar(Protocol):
    """A compiled grammar, shared by any number of samples."""

    def start(self) -> Matcher: ...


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
        self._cache: dict[tuple[GrammarKind, str], Grammar] = {}  # Least recently used first.

    def compile(self, kind: GrammarKind, source: str) -> Grammar:
        """The grammar of `source`, or a RequestError that says why there is none.

        `source` is JSON text for "json" (a schema) and "choice" (a list of strings), empty for
        "json_object", a pattern for "regex", and Lark or GBNF for "grammar".
        """
        if len(source) > MAX_SOURCE_CHARACTERS:
            raise RequestError(
                f"The {kind} constraint has {len(source):,} characters, and the limit is "
                f"{MAX_SOURCE_CHARACTERS:,}. Make it smaller."
            )
        grammar = self._cache.pop((kind, source), None) or self._compile(kind, source)
        self._cache[kind, source] = grammar
        if len(self._cache) > MAX_CACHED_GRAMMARS:
            del self._cache[next(iter(self._cache))]
        return grammar

    def _compile(self, kind: GrammarKind, source: str) -> Grammar:
        from tpullm.sampling.grammar_source import to_llguidance
        from tpullm.sampling.matcher import CompiledGrammar

        definition = to_llguidance(kind, source)
        return CompiledGrammar(self._vocabulary, definition, f"The {kind} constraint")

    @functools.cached_property
    def _vocabulary(self) -> "GrammarVocabulary":
        from tpullm.sampling.matcher import GrammarVocabulary

        return GrammarVocabulary(self._tokenizer, self._vocab_size, self._eos_token_ids)
