"""Match tokens against one grammar, with llguidance."""

import functools
import re
from collections.abc import Sequence
from itertools import takewhile

import llguidance
import numpy as np
from jaxtyping import UInt32

from tpullm.errors import RequestError
from tpullm.text.grammar.vocabulary import GrammarVocabulary

# Bounds on the work of compiling, and of one mask. A unit of fuel is a step on a regular expression.
MAX_GRAMMAR_SYMBOLS = 500_000
MAX_COMPILE_FUEL = 1_000_000
MAX_STEP_FUEL = 200_000
MAX_STEP_ITEMS = 50_000
MAX_PARSER_BRANCHES = 2_000
# GBNF may be parsed a character at a time. The lower limit stops a Lark rule that forces text for ever.
MAX_GBNF_STEP_ITEMS = 2_000_000

_limits = functools.partial(
    llguidance.LLParserLimits,
    max_grammar_size=MAX_GRAMMAR_SYMBOLS,
    initial_lexer_fuel=MAX_COMPILE_FUEL,
    step_lexer_fuel=MAX_STEP_FUEL,
    step_max_items=MAX_STEP_ITEMS,
    max_items_in_row=MAX_PARSER_BRANCHES,
    verbose_errors=False,
)
LIMITS = _limits()
GBNF_LIMITS = _limits(step_max_items=MAX_GBNF_STEP_ITEMS)
# Where a call's arguments come before its name, the properties of every tool are open at once.
CALL_LIMITS = _limits(
    initial_lexer_fuel=20 * MAX_COMPILE_FUEL,
    step_lexer_fuel=20 * MAX_STEP_FUEL,
    step_max_items=MAX_GBNF_STEP_ITEMS,
    max_items_in_row=50 * MAX_PARSER_BRANCHES,
)
_MAX_LINE, _MAX_LINES = 200, 12
_INTERRUPTED = re.compile(r"panic: .*PyErr \{ type: <class '[\w.]*Interrupt'>")


class CompiledGrammar:
    def __init__(
        self,
        vocabulary: GrammarVocabulary,
        definition: str,
        name: str,
        limits: llguidance.LLParserLimits = LIMITS,
    ) -> None:
        self.vocabulary = vocabulary
        self._initial = llguidance.LLMatcher(
            vocabulary.llguidance_tokenizer, definition, log_level=0, limits=limits
        )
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
        return GrammarMatcher(self.vocabulary, self._initial.deep_copy())


class GrammarMatcher:
    """A Matcher for one grammar. It counts EOS ids itself, since llguidance does not always take them."""

    def __init__(self, vocabulary: GrammarVocabulary, parser: llguidance.LLMatcher) -> None:
        self._vocabulary = vocabulary
        self._parser = parser
        self._num_text = 0
        self._num_eos = 0

    def mask(self) -> UInt32[np.ndarray, "words"]:
        if self._num_eos:
            return self._vocabulary.eos_mask.copy()
        words = np.frombuffer(self._parser.compute_bitmask(), np.uint32, self._vocabulary.num_words)
        # On failure llguidance allows EOS, which would pass broken text off as finished.
        return np.zeros_like(words) if self._has_failed() else words.copy()

    def advance(self, token_id: int) -> bool:
        if token_id in self._vocabulary.eos_ids:
            complete = self.is_complete()
            self._num_eos += complete
            return complete
        if self._num_eos or not self._vocabulary.has(token_id):
            return False
        taken = self._parser.try_consume_tokens([token_id])
        self._num_text += taken
        return not self._has_failed() and taken == 1

    def rollback(self, n: int) -> None:
        if not 0 <= n <= self._num_text + self._num_eos:
            raise ValueError(f"Cannot roll back {n} tokens of {self._num_text + self._num_eos}.")
        num_text = max(0, n - self._num_eos)
        self._num_eos -= n - num_text
        self._num_text -= num_text
        if num_text:
            self._parser.rollback(num_text)

    def accepted_prefix(self, token_ids: Sequence[int]) -> int:
        text = [] if self._num_eos else list(takewhile(self._vocabulary.has, token_ids))
        ends = list(takewhile(self._vocabulary.eos_ids.__contains__, token_ids[len(text) :]))
        if not text:
            return len(ends) if self.is_complete() else 0
        count = self._parser.validate_tokens(text + ends[:1])
        if self._has_failed():
            return 0
        return count if count <= len(text) else len(text) + len(ends)

    def forced_tokens(self) -> list[int]:
        forced = [] if self._num_eos else self._parser.compute_ff_tokens()
        return [] if self._has_failed() else forced

    def is_complete(self) -> bool:
        return not self._has_failed() and self._parser.is_accepting()

    def error(self) -> str | None:
        return explain(self._parser.get_error()) if self._has_failed() else None

    def _has_failed(self) -> bool:
        if not self._parser.is_error():
            return False
        # llguidance calls Python to split forced text, and takes a Ctrl-C there for its own failure.
        if _INTERRUPTED.match(self._parser.get_error()):
            raise KeyboardInterrupt
        return True


def explain(error: str) -> str:
    """Trim an error of llguidance's of its internals, and of advice on options that tpullm lacks."""
    if error.startswith("NoExtensionBias"):
        return "it is unsatisfiable from here: the text is incomplete, and no token can continue it."
    if "grammar.symbols.len()" in error:
        return "it has more than 65,000 symbols. Give fewer tools, or a smaller grammar."
    lines = error.partition("<backtrace>")[0].replace("<non-verbose/>", "").strip().splitlines()
    # Errors quote the grammar, whose lines can be of any length.
    return "\n".join(line[:_MAX_LINE] + "..." * (len(line) > _MAX_LINE) for line in lines[:_MAX_LINES])
