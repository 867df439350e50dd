"""The host's side of speculative decoding. A guess is kept only if the model samples the same token."""

import numbers
import reprlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, islice, takewhile
from weakref import WeakKeyDictionary

from tpullm.base.arguments import config_check as check
from tpullm.batch.executor import DraftContext, DraftCosts, Drafter, Executor
from tpullm.batch.inputs import Batch
from tpullm.batch.interventions import RESID_POST, site_name
from tpullm.batch.plan import BlockCopy, BlockTable, Row, Transfer
from tpullm.batch.results import CheckedOutput
from tpullm.batch.sampling import GREEDY, Loop, RowSettings, SamplingMetadata
from tpullm.config import Limits, Speculation
from tpullm.engine.batching import row_settings
from tpullm.engine.model import LoadedModel
from tpullm.errors import ConfigError, TpullmError
from tpullm.sched.planner import Decision
from tpullm.sched.request import Sample


@dataclass(frozen=True)
class NgramDrafter:
    """Proposes what followed the last time that a sample's final tokens appeared, longest match first."""

    shortest: int
    longest: int

    def propose(self, contexts: Sequence[DraftContext]) -> Sequence[Sequence[int]]:
        return [self._lookup(c.token_ids, c.max_drafts) if c.max_drafts else () for c in contexts]

    def _lookup(self, token_ids: tuple[int, ...], count: int) -> Sequence[int]:
        # With a character for each id, the search is str.rfind.
        text = array("i", token_ids).tobytes().decode("utf-32-le", "surrogatepass")
        for length in range(min(self.longest, len(text) - 1), self.shortest - 1, -1):
            match = text.rfind(text[-length:], 0, len(text) - 1)
            if match >= 0:
                # A match that runs into the end is a repetition, which is taken to go on.
                return (token_ids[match + length : match + length + count] * count)[:count]
        return ()


class ModelDrafter:
    """A small model that keeps its KV under the same block ids as the large one.

    So whatever it has computed of a cached prefix is there for the next request. It samples with the large
    model's random keys, so the two tend to agree.
    """

    def __init__(self, executor: Executor, limits: Limits, *, keeps_up: bool) -> None:
        """Unless it `keeps_up` with every step, it computes a sample's tokens only when asked for drafts."""
        self._executor, self._limits, self._keeps_up = executor, limits, keeps_up
        self._filled: dict[int, int] = {}
        """By block, how many of its first slots hold the KV of the tokens that the large model has there."""

    def note_copies(self, copies: Sequence[BlockCopy]) -> None:
        for source, target in copies:
            self._filled[target] = self._filled.get(source, 0)

    def note_transfers(self, transfers: Sequence[Transfer]) -> None:
        """Count a block that comes from the host as empty, since it may have left before it was filled."""
        for transfer in transfers:
            if not transfer.is_state:
                self._filled.pop(transfer.block, None)

    def propose(self, contexts: Sequence[DraftContext]) -> Sequence[Sequence[int]]:
        longest = self._limits.max_model_len
        counts = [max(0, min(context.max_drafts, longest - len(context.token_ids))) for context in contexts]
        for context in contexts:
            for block, first_position in self._blocks_written(context.row):
                unchanged = max(0, context.row.start - first_position)
                self._filled[block] = min(self._filled.get(block, 0), unchanged)
        drafting = [(context, count) for context, count in zip(contexts, counts, strict=True) if count]
        if not self._keeps_up:
            for context, _ in drafting:
                self._catch_up(context)
        drafts = iter(self._draft(drafting) if drafting else ())
        if self._keeps_up:
            # Drafting leaves guesses in a recurrent state, so such rows are computed again without them.
            pairs = zip(contexts, counts, strict=True)
            behind = [context for context, count in pairs if not count or self._limits.num_states]
            rows = [self._row(c, c.row.start, c.row.kept_end) for c in behind if c.row.start < longest]
            self._compute(rows)
        return [list(islice(drafts, count)) for count in counts]

    def _draft(self, drafting: Sequence[tuple[DraftContext, int]]) -> list[int]:
        """Compute each sample's latest tokens and decode on from there. The drafts come end to end."""
        rows = [self._row(c, c.row.start, len(c.token_ids), count - 1) for c, count in drafting]
        counts = [count for _, count in drafting]
        loop = Loop.without_stops(counts) if max(counts) > 1 else None
        return self._compute(rows, [context.settings for context, _ in drafting], loop)

    def _catch_up(self, context: DraftContext) -> None:
        """Compute what it lacks before a sample's row. Those blocks may be shared, so each row runs alone."""
        row, size, budget = context.row, self._limits.block_size, self._limits.max_num_batched_tokens
        counts = (self._filled.get(block, 0) for block in row.block_ids)
        first = next((i * size + count for i, count in enumerate(counts) if count < size), row.start)
        for start in range(first, row.start, budget):
            self._compute([self._row(context, start, min(row.start, start + budget))])

    def _compute(
        self, rows: Sequence[Row], settings: Sequence[RowSettings] = (), loop: Loop | None = None
    ) -> list[int]:
        if not rows:
            return []
        batch = replace(Batch.of(rows, self._limits.block_size), loop=loop)
        sampling = SamplingMetadata.of(settings or [GREEDY] * len(rows))
        output = self._executor.collect(self._executor.launch(batch, sampling))
        for row in rows:
            for block, first_position in self._blocks_written(row):
                written = min(self._limits.block_size, row.end - first_position)
                self._filled[block] = max(self._filled.get(block, 0), written)
        return output.token_ids.tolist()

    def _blocks_written(self, row: Row) -> list[tuple[int, int]]:
        """List the blocks that a row writes, each with the position of its first slot."""
        size = self._limits.block_size
        indices = range(row.start // size, self._limits.blocks_for(row.end))
        return [(row.block_ids[index], index * size) for index in indices]

    def _row(self, context: DraftContext, start: int, end: int, room: int = 0) -> Row:
        """Return a row of known tokens, in the large model's blocks and state slots, with room for more."""
        token_ids = context.token_ids[start : min(end, self._limits.max_model_len)]
        table = BlockTable(context.row.block_ids[: self._limits.blocks_for(start + len(token_ids) + room)])
        state = context.row.state if self._limits.num_states else None
        return context.row._replace(
            start=start, token_ids=token_ids, tables=(table,), num_logits=1, num_drafts=0, state=state
        )


_MEMORY = 0.98
"""Counts fade by this each step. So drafts that stopped paying are tried again, now and then."""


@dataclass(slots=True)
class _Acceptance:
    accepted: float = 0.0
    rejected: float = 0.0

    def fade(self) -> None:
        self.accepted, self.rejected = _MEMORY * self.accepted, _MEMORY * self.rejected

    def chance(self, prior: float, weight: float) -> float:
        """Estimate the chance that a draft is accepted, once those before it have been."""
        return (self.accepted + weight * prior) / (self.accepted + self.rejected + weight)


class DraftLengthPolicy:
    """Chooses the number of drafts by counts and never by the clock, so that every run decides alike."""

    def __init__(self, costs: DraftCosts) -> None:
        self._costs, self._overall = costs, _Acceptance()
        self._by_sample: WeakKeyDictionary[Sample, _Acceptance] = WeakKeyDictionary()
        """Only the samples that have had drafts are here."""

    def record(self, rows: Sequence[Row], samples: Sequence[Sample]) -> None:
        """Count the drafts that a committed step accepted and rejected."""
        self._overall.fade()
        for row, sample in zip(rows, samples, strict=True):
            if acceptance := self._by_sample.get(sample):
                acceptance.fade()
            if row.num_drafts:
                sampled = sample.tokens(row.end - row.num_drafts, row.end)
                accepted = sum(map(int.__eq__, sampled, row.token_ids[-row.num_drafts :]))
                for acceptance in (self._overall, self._by_sample.setdefault(sample, _Acceptance())):
                    acceptance.accepted += accepted
                    acceptance.rejected += accepted < len(sampled)

    def counts(self, samples: Sequence[Sample], limits: Sequence[int]) -> list[int]:
        """Choose the numbers of drafts, within `limits`, that promise the next step's cheapest tokens."""
        costs, draft_cost = self._costs, self._costs.token * (1 + self._costs.drafter)
        usual = self._overall.chance(0.8 if costs.drafter else 1.0, 1)
        chances = [record.chance(usual, 2) if (record := self._by_sample.get(s)) else usual for s in samples]
        tokens = float(max(1, sum(not sample.finish for sample in samples)))
        cost = 1 + costs.token * tokens
        price = cost / tokens
        counts = best = [0] * len(samples)
        gains = [chance * price - draft_cost for chance in chances]
        going = [i for i, sample in enumerate(samples) if limits[i] and self._repays(sample, gains[i])]
        for depth in range(1, max(limits) + 1):
            going = [i for i in going if limits[i] >= depth and chances[i] ** depth * price >= draft_cost]
            if not going:
                break
            tokens += sum(chances[i] ** depth for i in going)
            cost += draft_cost * len(going) + (0 if costs.in_one_pass and depth > 1 else costs.drafter)
            counts = counts.copy()
            for i in going:
                counts[i] = depth
            if cost / tokens <= price:
                best, price = counts, cost / tokens
        return best

    def _repays(self, sample: Sample, gain: float) -> bool:
        """Tell whether a `gain` at each token still to come would repay the drafter's reading the sample."""
        if not self._costs.reads_prompt or sample in self._by_sample:
            return True
        reading = self._costs.drafter * self._costs.token * sample.num_tokens
        return gain * (sample.rules.max_tokens - len(sample.output_ids)) >= reading


class Speculator:
    """Asks a drafter for guesses after each step, and keeps those that the next step can verify."""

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

    def note_transfers(self, transfers: Sequence[Transfer]) -> None:
        if isinstance(self._drafter, ModelDrafter):
            self._drafter.note_transfers(transfers)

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
        position = len(sample.output_ids)
        settings = row_settings(sample, position, self._vocabulary.size) if max_drafts else GREEDY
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
        num_valid_ids, stop_tokens = self._vocabulary.num_tokens, sample.rules.stop_tokens
        ids = list(takewhile(lambda id_: 0 <= id_ < num_valid_ids and id_ not in stop_tokens, ids))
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
