"""Asks a drafter for guesses after each step, and keeps those that the next step can verify."""

import numbers
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, takewhile

import numpy as np

from tpullm.base.arguments import config_check as check
from tpullm.batch.inputs import Batch
from tpullm.batch.plan import Row
from tpullm.batch.results import CheckedOutput
from tpullm.batch.sites import RESID_POST, site_name
from tpullm.config import Speculation
from tpullm.engine.drafting.draft_length import DraftLengthPolicy
from tpullm.engine.drafting.drafters import DraftContext, Drafter, ModelDrafter, NgramDrafter
from tpullm.engine.model import LoadedModel
from tpullm.engine.sampling import SamplingMetadataBuilder
from tpullm.errors import ConfigError, TpullmError
from tpullm.sched.planner import Decision
from tpullm.sched.request import Sample


class Speculator:
    def __init__(
        self, speculation: Speculation, model: LoadedModel, sampler: SamplingMetadataBuilder
    ) -> None:
        self._drafter = _drafter(speculation, model)
        self._max_drafts, self._sampler = speculation.num_speculative_tokens, sampler
        self._block_size, self._num_tokens = model.limits.block_size, model.vocabulary.num_tokens
        self._pace = DraftLengthPolicy(model.draft_costs) if speculation.adaptive else None
        layers = check.items(
            "a drafter's hidden_layers", getattr(self._drafter, "hidden_layers", ()), "a list"
        )
        last = model.shape.num_layers - 1
        self._layers = {
            check.integer("each of a drafter's hidden_layers", layer, 0, last) for layer in layers
        }

    def tapped(self, batch: Batch) -> Batch:
        """With the layers that the drafter reads."""
        sites = [site_name(layer, RESID_POST) for layer in self._layers]
        return replace(batch, interventions=batch.interventions.with_captures(sites)) if sites else batch

    def propose(self, decision: Decision, results: CheckedOutput) -> None:
        """Give drafts to the samples of a step that has been committed."""
        rows, samples = decision.plan.rows, decision.samples
        counts = list(map(self._room, rows, samples))
        if self._pace:
            self._pace.note(rows, samples)
            counts = self._pace.counts(samples, counts)
        states = {layer: results.captured[site_name(layer, RESID_POST)] for layer in self._layers}
        places = accumulate((row.num_tokens for row in rows), initial=0)
        contexts = [self._context(*each, states) for each in zip(rows, samples, counts, places, strict=False)]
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
        length, made = sample.num_tokens, len(sample.output_ids)
        behind = sample.num_computed < length - 1 and not row.num_drafts
        # A processor may keep state, so it must not be called for a token that is then rejected.
        if sample.finish or not made or behind or sample.rules.params.logits_processors:
            return 0
        slots = len(row.block_ids) * self._block_size - length
        return max(0, min(self._max_drafts, sample.rules.max_tokens - made - 1, slots))

    def _context(
        self, row: Row, sample: Sample, count: int, at: int, states: Mapping[int, np.ndarray]
    ) -> DraftContext:
        length, made = sample.num_tokens, len(sample.output_ids)
        settings = [self._sampler.settings(sample, made + ahead) for ahead in range(count)]
        kept = (min(row.end, length - 1) if row.num_drafts else row.end) - row.start
        own = {layer: values[at : at + kept] for layer, values in states.items()}
        return DraftContext(sample.tokens(0, length), count, row, settings, own)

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
    if model.head:
        if model.limits.drops_blocks:
            raise ConfigError(f"a policy's drop_blocks cannot be used with {speculation.method} drafts")
        return model.head
    if model.draft:
        keeps_up = bool(model.draft.limits.num_states) or model.limits.drops_blocks
        return ModelDrafter(model.draft.executor, model.draft.limits, keeps_up=keeps_up)
    if speculation.method == "ngram":
        return NgramDrafter(speculation.prompt_lookup_min, speculation.prompt_lookup_max)
    if not isinstance(speculation.method, Drafter):
        raise ConfigError(f"{speculation.method} drafts need a real model")
    return speculation.method
