"""What one request may say and when it ends."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tpullm.batch.sampling import NO_TOKEN, NUM_STOP_IDS
from tpullm.outputs import Finish
from tpullm.params import SamplingParams
from tpullm.sched.output_text import Text, TextDecoder
from tpullm.text.grammar.compiler import Grammar, Matcher
from tpullm.text.replies import Reply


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
    new_decoder: Callable[[], TextDecoder] | None
    reply: Reply | None = None
    """The reader of a sample as a message, in a chat."""

    @property
    def penalties(self) -> tuple[float, float, float]:
        return self.params.repetition_penalty, self.params.frequency_penalty, self.params.presence_penalty

    @cached_property
    def penalized(self) -> bool:
        return self.penalties != (1, 0, 0)

    @cached_property
    def packed_stop_ids(self) -> bytes:
        """Its row of `Loop.stop_ids`."""
        return array("i", [*self.stop_tokens, *[NO_TOKEN] * NUM_STOP_IDS][:NUM_STOP_IDS]).tobytes()

    @cached_property
    def noted(self) -> bool:
        return self.params.entropy or self.params.record_choices

    @cached_property
    def ids_suffice(self) -> bool:
        """Whether a token is only an id: it brings no scores, and no text or grammar can end the sample."""
        params = self.params
        return params.logprobs is None and not (
            self.noted or self.grammar or params.stop or not self.max_tokens
        )

    @cached_property
    def plain(self) -> bool:
        """Whether the model's logits reach the temperature untouched, and give only a token."""
        params = self.params
        masked = params.min_tokens or params.allowed_token_ids or self.bad_sequences or self.grammar
        changed = params.logit_bias or params.logits_processors or params.logits_transform or self.penalized
        return not (masked or changed or self.noted)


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
        """Say why the grammar cannot take this token next, if it cannot."""
        matcher = self.matcher
        if matcher is None:
            return None
        is_stop = token_id in self._rules.stop_tokens
        if matcher.is_complete() if is_stop else matcher.accepted_prefix([token_id]):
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
            if text and rules.params.include_stop_str_in_output and not rules.params.structured_outputs:
                text.push(token_id, may_stop=False)
        elif text and (stop := text.push(token_id, may_stop=self._count > rules.params.min_tokens)):
            return Finish("stop", stop)
        elif self._count >= rules.max_tokens:
            finish = rules.at_max_tokens
        if finish:
            self.flush()
        return finish

    def pass_over(self, token_ids: Sequence[int]) -> None:
        """Take tokens that cannot end the sample, under rules whose `ids_suffice`."""
        self._count += len(token_ids)
        if self._text:
            self._text.push_all(token_ids)

    def flush(self) -> None:
        if self._text:
            self._text.flush()
