"""Grammars that say which tokens may come next, their compiler, and the grammar of each request."""

import functools
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from jaxtyping import UInt32

from tpullm.errors import ConfigError, RequestError
from tpullm.params import GrammarKind, SamplingParams, StructuredOutputsParams
from tpullm.text.chat.call_formats import NAME, CallConstraint, PendingReasoning
from tpullm.text.grammar.vocabulary import GrammarVocabulary
from tpullm.text.replies import Reply, Turn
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

    def advance(self, token_id: int) -> bool:
        """Take a token, or return False and stay put if it does not continue the grammar's text."""

    def rollback(self, n: int) -> None:
        """Undo the last `n` tokens taken, an EOS included."""

    def accepted_prefix(self, token_ids: Sequence[int]) -> int:
        """Count how many of these tokens `advance` would take, without taking them."""

    def forced_tokens(self) -> list[int]:
        """Return the tokens that must come next, up to any EOS, without taking them."""

    def is_complete(self) -> bool:
        """Say whether the text so far is a whole match. It may still be able to go on."""

    def error(self) -> str | None:
        """Say why the matcher has failed for good, if it has: a dead end, or too much work for one step."""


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
        self.compile = functools.lru_cache(MAX_CACHED_GRAMMARS)(self._compile)

    def _compile(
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
        from tpullm.text.grammar.build import build  # It imports llguidance, which most runs never need.

        return Grammar(self._vocabulary, build(self._vocabulary, kind, source, pending, calls))

    @functools.cached_property
    def _vocabulary(self) -> GrammarVocabulary:
        return GrammarVocabulary(self._tokenizer, self._vocab_size, self._eos_token_ids)


def request_grammar(
    compile: Compile | None, params: SamplingParams, reply: Reply | None, stop_ids: Iterable[int]
) -> Grammar | None:
    """Return the request's grammar, or None if nothing constrains it."""
    structured = params.structured_outputs
    calls = _call_constraint(reply.turn, structured, stop_ids) if reply else None
    if compile is None:
        if structured or (calls and calls.choice != "auto"):
            feature = "structured_outputs" if structured else "a forced call"
            raise RequestError(f"{feature} needs a tokenizer and an EOS token, and this engine lacks one")
        return None
    if structured is None and calls is None:
        return None
    kind, source = structured.source if structured else (None, "")
    pending = reply.pending_reasoning() if reply else None
    # A grammar that has the reasoning's marks is for the reasoning too.
    if pending and kind in ("grammar", "structural_tag") and pending.marks.close in source:
        pending = None
    grammar = compile(kind, source, pending, calls)
    return _resumed(grammar, reply) if reply else grammar


def is_answer(structured: StructuredOutputsParams | None, turn: Turn) -> bool:
    """Say whether `structured` describes an answer alone. A tag or a grammar may write calls too."""
    if structured is None or structured.structural_tag is not None:
        return False
    syntax = turn.dialect.format.syntax
    marks = [trigger.partition(NAME)[0] for trigger in syntax.triggers] if syntax else []
    return not any(len(mark) > 1 and mark in (structured.grammar or "") for mark in marks)


def _call_constraint(
    turn: Turn, structured: StructuredOutputsParams | None, stop_ids: Iterable[int]
) -> CallConstraint | None:
    dialect, tools, choice = turn.dialect, turn.tools, turn.choice
    if not tools or not tools.schemas or choice == "none":
        return None
    syntax = dialect.format.syntax
    if choice != "auto" and structured:
        raise RequestError("structured_outputs and a tool_choice that forces a call each set the whole reply")
    if choice != "auto" and syntax is None:
        raise RequestError(
            "a tool_choice that forces a call needs to know how the model writes one, and its templates "
            "show no format that tpullm can write; pass tool_call_parser to Engine"
        )
    if syntax is None or (structured and not is_answer(structured, turn)):
        return None
    names = choice if isinstance(choice, tuple) else tools.schemas
    schemas = json.dumps({name: tools.schemas[name] for name in names})
    stops = map(dialect.tokenizer.token_text, (*dialect.eos_token_ids, *stop_ids))
    return CallConstraint(syntax, schemas, choice, tuple(stops))


def _resumed(grammar: Grammar, reply: Reply) -> Grammar:
    """Return the grammar after what the prompt has of the reply: a continued message, and sampled tokens."""
    turn, vocabulary = reply.turn, grammar.vocabulary
    continued = vocabulary.split(vocabulary.spelt(turn.continued)) if turn.continued else []
    if continued is None:
        raise RequestError("the message to continue has a character that this model's tokens cannot spell")
    token_ids = (*continued, *reply.sampled_ids)
    if not token_ids:
        return grammar

    def start() -> Matcher:
        matcher = grammar.start()
        for count, token_id in enumerate(token_ids):
            if not matcher.advance(token_id):
                text = "".join(map(turn.dialect.tokenizer.token_text, token_ids[: count + 1]))
                raise RequestError(
                    "the reply that this request continues does not fit its structured_outputs or its tools, "
                    f"at the end of {text[-80:]!r}; continue it as it was begun, or begin a new turn"
                )
        return matcher

    start()  # This refuses the request before it is added.
    return Grammar(vocabulary, start)
