"""Grammars that say which tokens may come next, and their compiler."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from tpullm.errors import ConfigError, RequestError
from tpullm.params import GrammarKind
from tpullm.text.chat.call_formats import Reasoning, Syntax
from tpullm.text.tokenizers.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tpullm.text.grammar.vocabulary import GrammarVocabulary

MAX_SOURCE_CHARACTERS = 200_000
MAX_TOOLS_CHARACTERS = 2_000_000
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

    @property
    def vocabulary(self) -> "GrammarVocabulary": ...

    def start(self) -> Matcher: ...


class Wait(NamedTuple):
    """Reasoning that comes before a grammar's text."""

    reasoning: Reasoning
    has_begun: bool
    """Whether the prompt has opened it. If not, the model may."""


@dataclass(frozen=True)
class Calls:
    """The calls that a reply may make."""

    syntax: Syntax = field(hash=False)
    schemas: str
    """The schema of each tool's arguments, by the tool's name, as JSON text."""
    choice: str | tuple[str]
    """The request's `tool_choice`."""
    stops: tuple[str, ...]
    """How the tokens that end a reply are spelt."""


Compile = Callable[[GrammarKind | None, str, Wait | None, Calls | None], Grammar]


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
        self, kind: GrammarKind | None, source: str, wait: Wait | None = None, calls: Calls | None = None
    ) -> Grammar:
        """The grammar of `source`, or a RequestError that says why there is none.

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
        return self._compiled(kind, source, wait, calls)

    def _compile(
        self, kind: GrammarKind | None, source: str, wait: Wait | None, calls: Calls | None
    ) -> Grammar:
        from tpullm.text.grammar.source import build

        return build(self._vocabulary, kind, source, wait, calls)

    @functools.cached_property
    def _vocabulary(self) -> "GrammarVocabulary":
        from tpullm.text.grammar.vocabulary import GrammarVocabulary

        return GrammarVocabulary(self._tokenizer, self._vocab_size, self._eos_token_ids)
