"""What one request may say and when it ends, and a sample's text as it grows."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tpullm.batch.sampling import NO_TOKEN, NUM_STOP_IDS
from tpullm.outputs import Finish
from tpullm.params import SamplingParams
from tpullm.text.grammar.compiler import Grammar, Matcher
from tpullm.text.replies import Reply
from tpullm.text.tokenizers.detokenizer import Detokenizer

_FIRST_MARK = 0xD800  # Surrogates are in no decoded text.


class Text:
    """A sample's text. What may begin a stop string is held back, so that `pieces` is never taken back.

    A skipped special token is seen only if a stop string spells all of it. It then stands in the pending text
    as a mark of one character, so that no other stop string can match a part of its name.
    """

    def __init__(self, decoder: Detokenizer, stops: Sequence[str], include_stop: bool) -> None:
        self.pieces: list[str] = []
        self._decoder, self._include_stop = decoder, include_stop
        self._stops = {stop: stop for stop in stops}  # From each way to write one, with marks or without.
        self._marks: dict[str, str] = {}
        self._pending = ""

    def push(self, token_id: int, may_stop: bool) -> str | None:
        """Add a token. Returns the stop string that it completes, after which nothing may follow."""
        new = self._decoder.push(token_id)
        if not self._stops:
            self.pieces.append(new)
            return None
        text = self._pending + new + self._mark(token_id)
        if may_stop and (match := self._first_stop(text)):
            end, start = match
            stop = self._stops[text[start:end]]
            self._release(text[:start] + stop if self._include_stop else text[:start])
            return stop
        release = min(_start_of_partial(text, stop) for stop in self._stops)
        self._release(text[:release])
        self._pending = text[release:]
        return None

    def push_all(self, token_ids: Sequence[int]) -> None:
        """Add several tokens at once. There must be no stop strings."""
        self.pieces.append(self._decoder.push_all(token_ids))

    def flush(self) -> None:
        self._release(self._pending + self._decoder.flush())

    def _mark(self, token_id: int) -> str:
        name = self._decoder.skipped_text(token_id)
        if name and name not in self._marks and any(name in stop for stop in self._stops):
            mark = self._marks[name] = chr(_FIRST_MARK + len(self._marks))
            self._stops |= {form.replace(name, mark): stop for form, stop in self._stops.items()}
        return self._marks.get(name, "")

    def _release(self, text: str) -> None:
        for mark in self._marks.values():
            text = text.replace(mark, "")
        self.pieces.append(text)

    def _first_stop(self, text: str) -> tuple[int, int] | None:
        """Return the end and start of the match that ends first, however the text is tokenized."""
        starts = ((text.find(stop, max(0, len(self._pending) - len(stop) + 1)), stop) for stop in self._stops)
        return min(((start + len(stop), start) for start, stop in starts if start >= 0), default=None)


def _start_of_partial(text: str, stop: str) -> int:
    """Find where the longest ending of `text` begins that could grow into `stop`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)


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
    new_decoder: Callable[[], Detokenizer] | None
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
    def wants_notes(self) -> bool:
        return self.params.entropy or self.params.record_choices

    @cached_property
    def needs_only_ids(self) -> bool:
        """Whether a token is only an id: it brings no scores, and no text or grammar can end the sample."""
        may_end = self.grammar or self.params.stop or not self.max_tokens
        return self.params.logprobs is None and not self.wants_notes and not may_end

    @cached_property
    def logits_unadjusted(self) -> bool:
        """Whether the model's logits reach the temperature untouched, and give only a token."""
        params = self.params
        masked = params.min_tokens or params.allowed_token_ids or self.bad_sequences or self.grammar
        changed = params.logit_bias or params.logits_processors or params.logits_transform or self.penalized
        return not (masked or changed or self.wants_notes)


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
        """Take tokens that cannot end the sample, under rules with `needs_only_ids`."""
        self._count += len(token_ids)
        if self._text:
            self._text.push_all(token_ids)

    def flush(self) -> None:
        if self._text:
            self._text.flush()
