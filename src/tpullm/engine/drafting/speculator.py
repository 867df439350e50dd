"""Asks a drafter for guesses after each step, and keeps those that the next step can verify."""

import numbers
import reprlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, takewhile

from tpullm.base.arguments import config_check as check
from tpullm.batch.inputs import Batch
from tpullm.batch.plan import Row
from tpullm.batch.results import CheckedOutput
from tpullm.batch.sampling import GREEDY
from tpullm.batch.sites import RESID_POST, site_name
from tpullm.config import Speculation
from tpullm.engine.drafting.draft_length import DraftLengthPolicy
from tpullm.engine.drafting.drafters import DraftContext, Drafter, ModelDrafter, NgramDrafter
from tpullm.engine.model import LoadedModel
from tpullm.engine.sampling import row_settings
from tpullm.errors import ConfigError, TpullmError
from tpullm.sched.planner import Decision
from tpullm.sched.request import Sample


class Speculator:
    def __init__(self, speculation: Speculation, model: LoadedModel) -> None:
        self._drafter, self._max_drafts = _drafter(speculation, model), speculation.num_speculative_tokens
        self._block_size, self._vocabulary = model.limits.block_size, model.vocabulary
        self._lengths = DraftLengthPolicy(model.draft_costs) if speculation.adaptive else None
        layers = getattr(self._drafter, "hidden_layers", ())  # a user's drafter may leave it out
        self._sites = {}
        for layer in check.items("a drafter's hidden_layers", layers, "a list"):
            index = check.integer("each of a drafter's hidden_layers", layer, 0, model.shape.num_layers - 1)
            self._sites[index] = site_name(index, RESID_POST)

    def with_captures(self, batch: Batch) -> Batch:
        """Make a batch capture the layers that a user's drafter reads."""
        if not self._sites:
            return batch
        return replace(batch, interventions=batch.interventions.with_captures(self._sites.values()))

    def propose(self, decision: Decision, results: CheckedOutput) -> None:
        """Give drafts to the samples of a step that has been committed."""
        rows, samples = decision.plan.rows, decision.samples
        counts = list(map(self._room, rows, samples))
        if self._lengths:
            self._lengths.record(rows, samples)
            counts = self._lengths.counts(samples, counts)
        if isinstance(self._drafter, ModelDrafter):
            self._drafter.note_copies(decision.plan.copies)
        row_starts = accumulate((row.num_tokens for row in rows), initial=0)
        contexts = list(map(partial(self._context, results), rows, samples, counts, row_starts))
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

    def _room(self, row: Row, sample: Sample) -> int:
        """Return the most drafts that a sample can take."""
        length, num_output = sample.num_tokens, len(sample.output_ids)
        behind = sample.num_computed < length - 1 and not row.num_drafts
        # A processor may keep state, so it must not be called for a token that is then rejected.
        if sample.finish or not num_output or behind or sample.rules.params.logits_processors:
            return 0
        slots = len(row.block_ids) * self._block_size - length
        return max(0, min(self._max_drafts, sample.rules.max_tokens - num_output - 1, slots))

    def _context(
        self, results: CheckedOutput, row: Row, sample: Sample, max_drafts: int, row_start: int
    ) -> DraftContext:
        """`row_start` is where the row begins among the step's tokens."""
        settings = (
            row_settings(sample, len(sample.output_ids), self._vocabulary.size) if max_drafts else GREEDY
        )
        end = min(row.end, sample.num_tokens - 1) if row.num_drafts else row.end
        kept = slice(row_start, row_start + end - row.start)
        hidden_states = {layer: results.captured[site][kept] for layer, site in self._sites.items()}
        return DraftContext(sample.tokens(0, sample.num_tokens), max_drafts, row, settings, hidden_states)

    def _usable(self, sample: Sample, guesses: Sequence[object], limit: int) -> tuple[int, ...]:
        """Keep the guesses up to the first that cannot be accepted. What a grammar forces comes first."""
        matcher = sample.progress.matcher
        if matcher and (forced := matcher.forced_tokens()) and guesses[: len(forced)] != forced:
            guesses = forced
        ids = [int(guess) if isinstance(guess, numbers.Integral) else -1 for guess in guesses[:limit]]
        # The logits before a stop token end the sample if they agree, so that draft would gain nothing.
        num_tokens, stop_tokens = self._vocabulary.num_tokens, sample.rules.stop_tokens
        ids = list(takewhile(lambda id_: 0 <= id_ < num_tokens and id_ not in stop_tokens, ids))
        return tuple(ids[: matcher.accepted_prefix(ids)] if matcher and ids else ids)


def _drafter(speculation: Speculation, model: LoadedModel) -> Drafter:
    if model.head:
        return model.head
    if model.draft:
        # It could not go back for a recurrent state, or for blocks that have been dropped.
        keeps_up = bool(model.draft.limits.num_states) or model.limits.drops_blocks
        return ModelDrafter(model.draft.executor, model.draft.limits, keeps_up=keeps_up)
    if speculation.method == "ngram":
        return NgramDrafter(speculation.prompt_lookup_min, speculation.prompt_lookup_max)
    if not isinstance(speculation.method, Drafter):
        raise ConfigError(f"{speculation.method} drafts need a real model")
    return speculation.method
