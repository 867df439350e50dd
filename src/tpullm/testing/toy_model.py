"""An executor with no model and no JAX, whose output any mistake in paging, caching or slots changes."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Float, Float32, Int, Integer, UInt64

from tpullm.base.arguments import config_check
from tpullm.batch.adapters import Adapter
from tpullm.batch.inputs import Batch
from tpullm.batch.loop import later_pass, selection_at, with_loop
from tpullm.batch.media import Features, Pixels
from tpullm.batch.sampling import NO_TOKEN, LogitAdjustments, Loop, SamplerOutput, SamplingMetadata, Scores
from tpullm.batch.sites import RESID_POST, TracedFunction, layer_and_kind, site_name
from tpullm.config import Limits, ModelShape, ModelVocabulary
from tpullm.errors import RequestError

Hashes = UInt64[np.ndarray, "tokens"]
Hidden = tuple[UInt64[np.ndarray, "draws"], Batch, Float32[np.ndarray, "taps tokens 1"]]
TOY_SHAPE = ModelShape(num_layers=2, hidden_size=1)


class ToyWeights:
    """The toy's weights are one integer, and so is an adapter."""

    module = model = score = None

    def __init__(self, params: int) -> None:
        self.params = params

    def conform(self, params: object) -> int:
        return config_check.integer("the toy's weights", params, 0, 2**32)

    def install(self, params: int) -> None:
        self.params = params

    def read_adapter(self, source: object) -> Adapter:
        value = config_check.integer("the toy's adapter", source, 1, 2**32)
        return Adapter(value.to_bytes(8), value)


class ToyHooks:
    """Its sites are its layers' outputs. A function is called once, on ones, and its result is mixed in."""

    sites: Mapping[str, tuple[int, ...]] = {site_name(layer, RESID_POST): (1,) for layer in range(2)}

    def edit(self, site: str, function: Callable) -> TracedFunction:
        arguments = np.ones((1, 1, 1)), np.zeros((1, 1), np.int32)
        result = function(*arguments[: len(inspect.signature(function).parameters)])
        return TracedFunction(np.float32(np.sum(result)).tobytes())

    def transform(self, function: Callable) -> TracedFunction:
        raise RequestError("the simulator has no device for a logits_transform; use logits_processors")


class ToyExecutor:
    """Two layers, each a hash of all that a token sees through its block tables.

    The first layer's pages hold token ids. The second's hold the first's hashes, so that, as with real KV,
    a block is only good after the same prefix. Whatever else a batch carries is mixed in, and so is a
    recurrent state, which sums every token so far.
    """

    def __init__(
        self,
        limits: Limits,
        vocabulary: ModelVocabulary,
        weights: ToyWeights,
        processed_logprobs: bool = False,
    ) -> None:
        self._limits, self._vocabulary, self._weights = limits, vocabulary, weights
        self._processed_logprobs = processed_logprobs
        self._factors = _scramble(np.arange(limits.max_blocks_per_row * limits.block_size)) | np.uint64(1)
        self._token_keys = _scramble(np.arange(vocabulary.size) + 2**40)
        self.reset_pool()

    def encode(self, pixels: Pixels) -> Features:
        """A token for each pixel, with two levels."""
        red = pixels[..., 0].reshape(1, -1, 1).astype(np.float32).cumsum(axis=1) + self._weights.params
        return np.concatenate([red + 0.5, red + 0.25])

    def forward(self, batch: Batch) -> Hidden:
        layout = batch.groups[0]
        rows = np.repeat(np.arange(layout.num_rows), np.diff(layout.query_starts))
        values, outputs = self._embedded(batch), []
        for layer, pages in enumerate(self.pages):
            for ragged in batch.groups:
                pages.reshape(-1)[ragged.slots] = values
            seen = _scramble(batch.positions)
            for group, ragged in zip(self._limits.groups, batch.groups, strict=True):
                context = pages[ragged.block_tables].reshape(layout.num_rows, -1)
                sums = np.cumsum(context * self._factors[: context.shape[1]], axis=1)
                seen = seen * np.uint64(31) + sums[rows, layout.positions]
                if group.reach:
                    first = np.array([group.first_visible(p) for p in layout.positions.tolist()])
                    seen -= np.where(first > 0, sums[rows, first - 1], np.uint64(0))
            if batch.states is not None:
                seen += self._recur(self.states[layer], batch, rows, values)
            values = _scramble(seen)
            for tokens, steered, vector in batch.steering:
                values[tokens] += vector.view(np.uint32) * (steered == layer)
            for tokens, site, function in batch.edits:
                values[tokens] += np.frombuffer(function.key, np.uint32) * (layer_and_kind(site)[0] == layer)
            outputs.append(values.copy())
            _add_features(values, batch, layer + 1)
        tapped = _uniform(np.array(outputs)[list(batch.taps), :, None]).astype(np.float32)
        return values[batch.logits_indices], batch, tapped

    def _recur(
        self,
        slots: UInt64[np.ndarray, "slots"],
        batch: Batch,
        rows: Int[np.ndarray, "tokens"],
        values: Hashes,
    ) -> Hashes:
        """Each token's state."""
        assert batch.states is not None
        (num_kept, source, target), layout = batch.states.T, batch.groups[0]
        sums = np.cumsum(np.append(np.uint64(0), _scramble(values) * self._factors[layout.positions]))
        before = np.where(source < 0, np.uint64(0), slots[source]) - sums[layout.query_starts[:-1]]
        slots[target[target >= 0]] = (before + sums[layout.query_starts[:-1] + num_kept])[target >= 0]
        return before[rows] + sums[1:]

    def _embedded(self, batch: Batch) -> Hashes:
        values = batch.token_ids.astype(np.uint64) + np.uint64(self._weights.params << 20)
        _add_features(values, batch, 0)
        if batch.rope_positions is not None:
            values += ((batch.rope_positions - batch.positions).T @ [3, 5, 7] << 10).astype(np.uint64)
        if batch.adapter_indices is not None:
            own = np.array([*(adapter.weights for adapter in batch.adapters), 0], np.uint64)
            values += own[batch.adapter_indices] << np.uint64(30)
        return values

    def start_sampling(self, hidden: Hidden, sampling: SamplingMetadata) -> Hidden:
        return hidden

    def sample(self, hidden: Hidden, sampling: SamplingMetadata) -> SamplerOutput:
        _, batch, _ = hidden
        first = self._select_draws(hidden, sampling)
        return self._go_on(batch, batch.loop, first) if batch.loop else first

    def _go_on(self, batch: Batch, loop: Loop, first: SamplerOutput) -> SamplerOutput:
        """A single step after another. A row that meets a stop id repeats it, so a wrong one shows."""
        shape = (len(loop.rows), loop.num_steps[0])
        spread = np.broadcast_to(loop.draws[:, None], shape)
        tokens, scores = first.token_ids[spread], first.scores
        columns = [scores.token_ids[spread], scores.logprobs[spread], scores.ranks[spread]] if scores else []
        counts = np.zeros((shape[0], self._vocabulary.size), np.float32)
        if loop.seen:
            counts[loop.seen.draws, loop.seen.token_ids] = loop.seen.shift
        for step in range(1, shape[1]):
            later = later_pass(batch, loop, step)
            rows = np.arange(len(later.token_ids))
            latest = tokens[rows, step - 1]
            counts[rows, latest] += 1
            sampling = selection_at(loop.sampling, rows)
            sampling = replace(
                sampling,
                counters=sampling.counters + step,
                penalties=_penalties(counts[rows], loop.penalties),
            )
            new = self._select_draws(self.forward(replace(later, token_ids=np.maximum(latest, 0))), sampling)
            going = (latest[:, None] != loop.stop_ids[rows]).all(axis=1)
            news = [new.scores.token_ids, new.scores.logprobs, new.scores.ranks] if new.scores else []
            for column, values in zip([tokens, *columns], [new.token_ids, *news], strict=True):
                column[rows, step] = column[rows, step - 1]
                column[rows[going], step] = values[going]
        return with_loop(batch, first, tokens, np.ones(shape, bool), Scores(*columns) if scores else None)

    def _select_draws(self, hidden: Hidden, sampling: SamplingMetadata) -> SamplerOutput:
        digests, batch, tapped = hidden
        raw = (6 * _uniform(digests[:, None] ^ self._token_keys)).astype(np.float32)
        logits, errors = adjusted_logits(raw, sampling)
        logits[:, self._vocabulary.num_tokens :] = -np.inf
        possible = (logits > -np.inf).any(axis=1)
        logits[~possible] = 0
        adjusted = logits
        keys = sampling.seeds.astype(np.uint64)
        keys = _scramble(_scramble(_scramble(keys[:, 0]) + keys[:, 1]) + sampling.counters.astype(np.uint64))
        if self._processed_logprobs:
            with np.errstate(divide="ignore"):
                sampled = np.log(token_probabilities(logits, sampling)).astype(np.float32)
            raw = np.where(sampling.given[:, None] == NO_TOKEN, sampled, raw)
        if sampling.temperature.any():
            races = -np.log(_uniform(keys[:, None] ^ self._token_keys))
            logits = np.where(
                sampling.temperature[:, None] > 0, token_probabilities(logits, sampling) / races, logits
            )
        tokens = np.where(possible, logits.argmax(axis=1), NO_TOKEN).astype(np.int32)
        scored = np.where(sampling.given == NO_TOKEN, tokens, sampling.given)
        scores = None if sampling.num_logprobs is None else _scores(raw, scored, sampling.num_logprobs)
        sampler_output = SamplerOutput(
            batch.logits_indices, tokens, np.ones(len(tokens), bool), scores, errors, tapped
        )
        if not (sampling.wants_entropies or sampling.wants_permitted):
            return sampler_output
        odds = np.exp(raw - raw.max(axis=1, keepdims=True))
        odds /= odds.sum(axis=1, keepdims=True)
        entropies = -(odds * np.log(np.where(odds > 0, odds, 1))).sum(axis=1, dtype=np.float32)
        flags = np.pad(token_probabilities(adjusted, sampling) > 0, ((0, 0), (0, -raw.shape[1] % 32)))
        return replace(
            sampler_output, entropies=entropies, permitted=np.packbits(flags, 1, "little").view("<u4")
        )

    def pool_lost(self) -> bool:
        return not self.pages.size

    def reset_pool(self) -> None:
        self.pages = np.zeros((2, self._limits.num_blocks, self._limits.block_size), np.uint64)
        self.states = np.zeros((2, self._limits.num_states), np.uint64)

    def warmup(self) -> None:
        """There is nothing to compile."""

    def release_pool(self) -> None:
        self.pages = self.pages[:, :0].copy()

    def close(self) -> None:
        self.release_pool()


def _add_features(values: Hashes, batch: Batch, level: int) -> None:
    for insert in batch.inserts:
        for rows in batch.features_of(insert)[level : level + 1]:
            values[insert.tokens] += rows[:, 0].view(np.uint32)


def adjusted_logits(
    raw: Float32[np.ndarray, "draws vocab"], sampling: SamplingMetadata
) -> tuple[Float32[np.ndarray, "draws vocab"], dict[int, str]]:
    """After masks, bias, processors and penalties; and the draws whose processors failed."""
    logits, errors = raw.copy(), {}
    if masks := sampling.masks:
        allowed = np.unpackbits(masks.bits.view(np.uint8), axis=1, count=raw.shape[1], bitorder="little")
        logits[masks.draws] = np.where(allowed, logits[masks.draws], -np.inf)
    _edit(logits, sampling.bias)
    for job in sampling.processing:
        result = job.run(logits[job.draw])
        if isinstance(result, str):
            errors[job.draw] = result
        else:
            logits[job.draw] = result
    _edit(logits, sampling.penalties)
    return logits, errors


def token_probabilities(
    logits: Float[np.ndarray, "draws vocab"], sampling: SamplingMetadata
) -> Float[np.ndarray, "draws vocab"]:
    """What a draw above temperature 0 samples from, worked out the plain way, by sorting."""
    temperature = np.where(sampling.temperature > 0, sampling.temperature, 1).astype(float)[:, None]
    order = np.argsort(-logits, axis=1, kind="stable")
    ranked = np.take_along_axis(logits, order, axis=1).astype(float)
    mass = np.exp((ranked - ranked[:, :1]) / temperature)
    mass *= mass >= sampling.min_p[:, None]
    mass *= _down_to(
        ranked, (np.arange(logits.shape[1]) < sampling.top_k[:, None]) | (sampling.top_k == 0)[:, None]
    )
    before = np.cumsum(mass, axis=1) - mass
    mass *= _down_to(
        ranked, (before <= 0) | (before < sampling.top_p[:, None] * mass.sum(axis=1, keepdims=True))
    )
    return np.take_along_axis(mass / mass.sum(axis=1, keepdims=True), np.argsort(order, axis=1), axis=1)


def _down_to(
    ranked: Float[np.ndarray, "draws vocab"], kept: Bool[np.ndarray, "draws vocab"]
) -> Bool[np.ndarray, "draws vocab"]:
    """`kept`, and whatever ties with the last of them."""
    return ranked >= np.where(kept, ranked, np.inf).min(axis=1, keepdims=True)


def _edit(logits: Float32[np.ndarray, "draws vocab"], edits: LogitAdjustments | None) -> None:
    if edits:
        old = logits[edits.draws, edits.token_ids]
        logits[edits.draws, edits.token_ids] = (
            np.where(old > 0, old / edits.penalty, old * edits.penalty) + edits.shift
        )


def _penalties(
    seen: Float32[np.ndarray, "draws vocab"], penalties: Float32[np.ndarray, "looped 3"]
) -> LogitAdjustments:
    draws, token_ids = np.array(np.nonzero(seen), np.int32)
    (repetition, frequency, presence), counts = penalties[draws].T, np.floor(seen[draws, token_ids])
    return LogitAdjustments(
        draws, token_ids, repetition, np.where(counts > 0, -frequency * counts - presence, 0)
    )


def _scores(
    raw: Float32[np.ndarray, "draws vocab"], token_ids: Int[np.ndarray, "draws"], count: int
) -> Scores:
    ids = np.column_stack([token_ids, np.argsort(-raw, axis=1, kind="stable")[:, :count]]).astype(np.int32)
    logits = np.take_along_axis(raw, ids, axis=1)
    ranks = 1 + (raw > logits[:, :1]).sum(axis=1, dtype=np.int32)
    return Scores(ids, logits - np.log(np.exp(raw).sum(axis=1, keepdims=True)), ranks)


def _scramble(x: Integer[np.ndarray, "*shape"]) -> UInt64[np.ndarray, "*shape"]:
    """SplitMix64's output function."""
    x = x.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def _uniform(keys: UInt64[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    return ((_scramble(keys) >> np.uint64(12)) + 0.5) / 2**52
