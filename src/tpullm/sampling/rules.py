"""What one request may say and when it ends."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from tpullm.outputs import Finish
from tpullm.params import SamplingParams
from tpullm.sampling.grammar import Grammar, Matcher
from tpullm.sampling.text import Decoder, Text


@dataclass(frozen=True)
class Rules:
    """A request's SamplingParams, resolved against one model, tokenizer and pool."""

    params: SamplingParams
    max_tokens: int
    at_max_tokens: Finish
    stop_tokens: Mapping[int, Finish]
    ending_ids: tuple[int, ...]
    """Every EOS id and stop id, which `min_tokens` and an unfinished grammar hold off."""
    bad_sequences: tuple[tuple[int, ...], ...]
    grammar: Grammar | None
    new_decoder: Callable[[], Decoder] | None

    @cached_property
    def penalized(self) -> bool:
        params = self.params
        return (params.repetition_penalty, params.frequency_penalty, params.presence_penalty) != (1, 0, 0)

    @cached_property
    def plain(self) -> bool:
        """Whether the model's logits reach the temperature untouched."""
        params = self.params
        masked = params.min_tokens or params.allowed_token_ids or self.bad_sequences or self.grammar
        return not (masked or params.logit_bias or params.logits_processors or self.penalized)


class Progress:
    """Follows one sample's tokens through its rules: its text, its place in a grammar, its end."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._count = 0
        self._text = None
        if rules.new_decoder:
            params = rules.params
            self._text = Text(rules.new_decoder(), params.stop or (), params.include_stop_str_in_output)
        self.pieces = self._text.pieces if self._text else []

    @cached_property
    def matcher(self) -> Matcher | None:
        return self._rules.grammar.start() if self._rules.grammar else None

    def objection(self, token_id: int) -> str | None:
        """Why the grammar cannot take this token next, if it cannot."""
        matcher = self.matcher
        if matcher is None:
            return None
        if (
            matcher.is_complete()
            if token_id in self._rules.stop_tokens
            else matcher.accepted_prefix([token_id])
        ):
            return None
        return f"the grammar does not allow token {token_id}: {matcher.error() or 'its mask was overridden'}"

    def follow(self, token_id: int) -> Finish | None:
        """Take the next token. Returns the finish, if it is the last."""
        rules, text = self._rules, self._text
        self._count += 1
        finish = rules.stop_tokens.get(token_id)
        if self.matcher and not finish:
            self.matcher.advance(token_id)
        if finish:
            if text and rules.params.include_stop_str_in_output and not self.matcher:
                text.push(token_id, may_stop=False)
        elif text and (stop := text.push(token_id, may_stop=self._count > rules.params.min_tokens)):
            return Finish("stop", stop)
        elif self._count >= rules.max_tokens:
            finish = rules.at_max_tokens
        if finish:
            self.flush()
        return finish

    def flush(self) -> None:
        if self._text:
            self._text.flush()
