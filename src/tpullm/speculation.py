"""Asks a drafter for guesses after each step, and keeps those that the next step can verify."""

import numbers
import reprlib
from collections.abc import Sequence
from itertools import takewhile

from tpullm.config import Speculation
from tpullm.errors import TpullmError
from tpullm.model_source import LoadedModel
from tpullm.plan import Row
from tpullm.request import Sample
from tpullm.sampling.drafters import DraftContext, Drafter, ModelDrafter, NgramDrafter
from tpullm.sampling.sampler import Sampler
from tpullm.sched.planner import Decision


class Speculator:
    def __init__(self, speculation: Speculation, model: LoadedModel, sampler: Sampler) -> None:
        self._drafter = _drafter(speculation, model)
        self._max_drafts, self._sampler = speculation.num_speculative_tokens, sampler
        self._block_size, self._num_tokens = model.limits.block_size, model.vocabulary.num_tokens

    def propose(self, decision: Decision) -> None:
        """Give drafts to the samples of a step that has been committed."""
        contexts = [self._context(*pair) for pair in zip(decision.plan.rows, decision.samples, strict=True)]
        answer = self._drafter.propose(contexts)
        try:
            for sample, context, guesses in zip(decision.samples, contexts, answer, strict=True):
                if context.max_drafts:
                    sample.drafts = self._usable(sample, list(guesses), context.max_drafts)
        except (TypeError, ValueError) as error:
            raise TpullmError(
                f"{type(self._drafter).__name__}.propose must return a list of token ids for each of its "
                f"{len(contexts)} contexts, got {reprlib.repr(answer)}"
            ) from error

    def _context(self, row: Row, sample: Sample) -> DraftContext:
        length, made = sample.num_tokens, len(sample.output_ids)
        room = min(
            self._max_drafts,
            sample.rules.max_tokens - made - 1,
            len(row.block_ids) * self._block_size - length,
        )
        # A processor may keep state, so it must not be called for a token that is then rejected.
        if room < 0 or not made or sample.num_computed < length - 1 or sample.rules.params.logits_processors:
            room = 0
        settings = [self._sampler.settings(sample, made + ahead) for ahead in range(room)]
        return DraftContext(sample.tokens(0, length), room, row, settings)

    def _usable(self, sample: Sample, guesses: Sequence[object], limit: int) -> tuple[int, ...]:
        matcher = sample.progress.matcher
        if matcher and (forced := matcher.forced_tokens()) and guesses[: len(forced)] != forced:
            guesses = forced
        ids = [int(guess) if isinstance(guess, numbers.Integral) else -1 for guess in guesses[:limit]]
        # The draw before a stop token ends the sample if it agrees, so that draft would gain nothing.
        ids = list(
            takewhile(lambda id_: 0 <= id_ < self._num_tokens and id_ not in sample.rules.stop_tokens, ids)
        )
        return tuple(ids[: matcher.accepted_prefix(ids)] if matcher and ids else ids)


def _drafter(speculation: Speculation, model: LoadedModel) -> Drafter:
    if model.draft:
        return ModelDrafter(model.draft.executor, model.draft.limits)
    if speculation.method == "ngram":
        return NgramDrafter(speculation.prompt_lookup_min, speculation.prompt_lookup_max)
    assert isinstance(speculation.method, Drafter)
    return speculation.method
