"""The Grammar and Matcher protocols on top of llguidance."""

from collections.abc import Sequence
from itertools import takewhile

import llguidance
import numpy as np

from tpullm.errors import RequestError
from tpullm.inputs.tokenizer import Tokenizer

# Bounds on the work of compiling, and of one mask. A unit of fuel is a step on a regular expression.
MAX_GRAMMAR_SYMBOLS = 500_000
MAX_COMPILE_FUEL = 1_000_000
MAX_STEP_FUEL = 200_000
MAX_STEP_ITEMS = 50_000
MAX_PARSER_BRANCHES = 2_000

_LIMITS = llguidance.LLParserLimits(
    max_grammar_size=MAX_GRAMMAR_SYMBOLS,
    initial_lexer_fuel=MAX_COMPILE_FUEL,
    step_lexer_fuel=MAX_STEP_FUEL,
    step_max_items=MAX_STEP_ITEMS,
    max_items_in_row=MAX_PARSER_BRANCHES,
    verbose_errors=False,
)
_MAX_LINE, _MAX_LINES = 200, 12


class GrammarVocabulary:
    """A model's tokens as llguidance sees them. Tokens that are not text have no bytes, so none matches."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self.eos_ids = frozenset(eos_token_ids)
        reserved = tokenizer.special_token_ids | self.eos_ids
        # UTF-8 never has the byte 0xFF, which llguidance reads as the mark of a special token.
        self.tokens = [
            b"" if id_ in reserved or b"\xff" in (data := tokenizer.token_bytes(id_)) else data
            for id_ in range(vocab_size)
        ]
        self.num_words = -(-vocab_size // 32)
        self.eos_mask = np.zeros(self.num_words, np.uint32)
        for id_ in self.eos_ids:
            self.eos_mask[id_ // 32] |= 1 << id_ % 32
        self.backend = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(_Splitter(tokenizer, self.tokens, eos_token_ids[0])),
            n_vocab=vocab_size,
            eos_token=sorted(self.eos_ids),
        )

    def is_text(self, token_id: int) -> bool:
        return 0 <= token_id < len(self.tokens) and bool(self.tokens[token_id])


class _Splitter:
    """Splits forced text into tokens, in the shape that llguidance's TokenizerWrapper expects."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, tokens: list[bytes], eos_token_id: int) -> None:
        self.tokens, self.eos_token_id = tokens, eos_token_id
        self._tokenizer = tokenizer
        self._ids = {data: id_ for id_, data in enumerate(tokens) if data}
        self._longest = max(map(len, self._ids))

    def __call__(self, data: bytes) -> list[int]:
        text = data.decode(errors="replace")
        # SentencePiece puts a space before a text. A line break in front takes it, and is then dropped.
        for lead in ("", "\n"):
            if ids := self._spelling(self._tokenizer.encode(lead + text, add_special_tokens=False), data):
                return ids
        # The text spells a special token, or the tokenizer normalizes it into another.
        return self._longest_first(data)

    def _spelling(self, ids: list[int], data: bytes) -> list[int]:
        """The last of `ids` if they are text that spells exactly `data`, or none."""
        start, end = len(ids), len(data)
        while start and end:
            start -= 1
            token = self.tokens[ids[start]] if ids[start] < len(self.tokens) else b""
            if not token or not data.endswith(token, 0, end):
                return []
            end -= len(token)
        return [] if end else ids[start:]

    def _longest_first(self, data: bytes) -> list[int]:
        """Tokens for as much of `data` as the vocabulary can spell."""
        ids, start = [], 0
        while start < len(data):
            ends = range(min(len(data), start + self._longest), start, -1)
            end = next((end for end in ends if data[start:end] in self._ids), None)
            if end is None:
                break
            ids.append(self._ids[data[start:end]])
            start = end
        return ids


class CompiledGrammar:
    def __init__(self, vocabulary: GrammarVocabulary, definition: str, name: str) -> None:
        self._vocabulary = vocabulary
        self._initial = llguidance.LLMatcher(vocabulary.backend, definition, log_level=0, limits=_LIMITS)
        problems = self._initial.get_grammar_warnings() if not self._initial.is_error() else []
        # Some dead ends and excesses show only in a mask, so take the first that involves a choice.
        trial = self.start()
        trial.mask()
        for token_id in trial.forced_tokens():
            trial.advance(token_id)
        trial.mask()
        if problem := trial.error() or "; ".join(problems):
            raise RequestError(f"{name} cannot be enforced: {problem}")

    def start(self) -> "GrammarMatcher":
        return GrammarMatcher(self._vocabulary, self._initial.deep_copy())


class GrammarMatcher:
    """EOS ids are counted here and never fed to llguidance, which takes them in some states only."""

    def __init__(self, vocabulary: GrammarVocabulary, parser: llguidance.LLMatcher) -> None:
        self._vocabulary = vocabulary
        self._parser = parser
        self._num_text = 0
        self._num_eos = 0

    def mask(self) -> np.ndarray:
        if self._num_eos:
            return self._vocabulary.eos_mask.copy()
        words = np.frombuffer(self._parser.compute_bitmask(), np.uint32, self._vocabulary.num_words)
        # On failure llguidance allows EOS, which would pass broken text off as finished.
        return np.zeros_like(words) if self._parser.is_error() else words.copy()

    def advance(self, token_id: int) -> bool:
        if token_id in self._vocabulary.eos_ids:
            complete = self.is_complete()
            self._num_eos += complete
            return complete
        if self._num_eos or not self._vocabulary.is_text(token_id):
            return False
        taken = self._parser.try_consume_tokens([token_id])
        self._num_text += taken
        return taken == 1

    def rollback(self, n: int) -> None:
        if not 0 <= n <= self._num_text + self._num_eos:
            raise ValueError(f"Cannot roll back {n} tokens of {self._num_text + self._num_eos}.")
        num_text = max(0, n - self._num_eos)
        self._num_eos -= n - num_text
        self._num_text -= num_text
        if num_text:
            self._parser.rollback(num_text)

    def accepted_prefix(self, token_ids: Sequence[int]) -> int:
        text = [] if self._num_eos else list(takewhile(self._vocabulary.is_text, token_ids))
        ends = list(takewhile(self._vocabulary.eos_ids.__contains__, token_ids[len(text) :]))
        if not text:
            return len(ends) if self.is_complete() else 0
        count = self._parser.validate_tokens(text + ends[:1])
        return count if count <= len(text) else len(text) + len(ends)

    def forced_tokens(self) -> list[int]:
        return [] if self._num_eos else self._parser.compute_ff_tokens()

    def is_complete(self) -> bool:
        return not self._parser.is_error() and self._parser.is_accepting()

    def error(self) -> str | None:
        return explain(self._parser.get_error()) if self._parser.is_error() else None


def explain(error: str) -> str:
    """An error of llguidance's, without its internals and its advice on options that tpullm does not have."""
    if error.startswith("NoExtensionBias"):
        return "it is unsatisfiable from here: the text is incomplete, and no token can continue it."
    if "coerce_one_of" in error:
        return 'the branches of a "oneOf" may overlap. Use "anyOf", or give them distinct types or constants.'
    if "min/maxProperties" in error:
        return '"minProperties" and "maxProperties" need every key in "properties" to be required.'
    if "Unable to determine if regex is empty" in error:
        return 'a string combines "pattern", "format" and lengths in a way too hard to check. Use fewer.'
    lines = error.partition("<backtrace>")[0].replace("<non-verbose/>", "").strip().splitlines()
    # Errors quote the grammar, whose lines can be of any length.
    return "\n".join(line[:_MAX_LINE] + "..." * (len(line) > _MAX_LINE) for line in lines[:_MAX_LINES])
