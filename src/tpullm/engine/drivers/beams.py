"""Beam search, as transformers does it.

Each round asks for one token after every beam. The beams share their blocks through the prefix cache, so
the scheduler knows nothing of them.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from tpullm.batch.media import Layout
from tpullm.engine.drivers.generation import Steppable, run_to_end
from tpullm.errors import RequestError
from tpullm.outputs import FinishReason, RequestOutput
from tpullm.params import SamplingParams
from tpullm.sched.request import RequestSpec
from tpullm.text.prompts import ParsedPrompt
from tpullm.text.tokenizers.detokenizer import Detokenizer
from tpullm.text.tokenizers.tokenizer import Tokenizer


@dataclass(frozen=True)
class Beam:
    token_ids: list[int]
    """The output, without the prompt."""
    cumulative_logprob: float
    score: float = 0.0
    """`cumulative_logprob / len(token_ids) ** length_penalty`."""
    finish_reason: FinishReason | None = None
    text: str = ""


@dataclass
class BeamSearch:
    """One prompt's search."""

    spec: RequestSpec
    width: int
    length_penalty: float
    eos_ids: Collection[int]
    live: list[Beam] = field(default_factory=lambda: [Beam([], 0.0)])
    finished: list[Beam] = field(default_factory=list)

    def prompt_of(self, beam: Beam) -> ParsedPrompt:
        layout = Layout((*self.spec.prompt_token_ids, *beam.token_ids), self.spec.spans, self.spec.positions)
        return ParsedPrompt(layout, cache_salt=self.spec.cache_salt)

    def with_text(self, beam: Beam, tokenizer: Tokenizer | None) -> Beam:
        if tokenizer is None:
            return beam
        decoder = Detokenizer(tokenizer, self.spec.prompt_token_ids, skip_special_tokens=True)
        spoken = beam.token_ids[:-1] if beam.finish_reason == "stop" else beam.token_ids
        return replace(beam, text="".join(map(decoder.push, spoken)) + decoder.flush())

    def extend(self, outputs: Sequence[RequestOutput]) -> None:
        """Take the likeliest next tokens of each live beam."""
        candidates = []
        for beam, output in zip(self.live, outputs, strict=True):
            (completion,) = output.outputs
            if not completion.logprobs:
                raise RequestError(f"a beam failed: {completion.error}")
            options = completion.logprobs[0].items()
            candidates += [(beam.cumulative_logprob + p.logprob, beam, token) for token, p in options]
        candidates.sort(key=lambda candidate: -candidate[0])

        length, self.live = len(self.live[0].token_ids) + 1, []
        for rank, (logprob, parent, token) in enumerate(candidates):
            reason: FinishReason | None = None
            if token in self.eos_ids:
                reason = "stop"
            elif length == self.spec.rules.max_tokens:
                reason = "length"
            # A beam may end only if it is among the best candidates, and go on only while there is room.
            has_room = rank < self.width if reason else len(self.live) < self.width
            if has_room:
                score = logprob / length**self.length_penalty
                beam = Beam([*parent.token_ids, token], logprob, score, reason)
                (self.finished if reason else self.live).append(beam)
        self.finished = sorted(self.finished, key=lambda beam: -beam.score)[: self.width]
        if self.live and len(self.finished) == self.width and self.live[0].score <= self.finished[-1].score:
            self.live = []


def beam_search(
    engine: Steppable,
    prompts: Sequence[object],
    width: int,
    max_tokens: int,
    length_penalty: float,
    ignore_eos: bool,
) -> list[list[Beam]]:
    validator, vocabulary = engine.validator, engine.core.model.vocabulary
    eos_ids = () if ignore_eos else vocabulary.eos_token_ids
    # A beam must offer enough tokens that `width` of them go on, even if every EOS is among the best.
    wanted = min(width + len(eos_ids), vocabulary.num_tokens)
    if wanted > validator.max_logprobs:
        raise RequestError(f"beam_width={width} needs an engine with max_logprobs of at least {wanted}")
    next_token = SamplingParams(max_tokens=1, temperature=0, logprobs=wanted, detokenize=False)
    specs = [validator.spec(prompt, SamplingParams(max_tokens=max_tokens)) for prompt in prompts]
    if any(spec.rules.grammar for spec in specs):
        raise RequestError('beam_search cannot constrain calls; pass conversation.with_tool_choice("none")')
    searches = [BeamSearch(spec, width, length_penalty, eos_ids) for spec in specs]
    while unfinished := [search for search in searches if search.live]:
        beams = [search.prompt_of(beam) for search in unfinished for beam in search.live]
        beam_specs = [validator.spec(beam, next_token) for beam in beams]
        outputs = iter(run_to_end(engine, beam_specs, use_tqdm=False))
        for search in unfinished:
            search.extend([next(outputs) for _ in search.live])
    tokenizer = engine.core.model.tokenizer
    return [[search.with_text(beam, tokenizer) for beam in search.finished] for search in searches]
