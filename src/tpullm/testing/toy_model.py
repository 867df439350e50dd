"""An executor with no model and no JAX, whose output any mistake in paging, caching or slots changes.

Its sampler and decode loop are plain NumPy. Tests also judge the device's sampler by them.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from jaxtyping import Bool, Float, Float32, Int, Integer, UInt32, UInt64

from tpullm.base.arguments import config_check
from tpullm.batch.compression import Entries, Slots
from tpullm.batch.executor import Executor
from tpullm.batch.inputs import Adapter, Batch, Ragged, later_pass
from tpullm.batch.interventions import RESID_POST, TracedFunction, layer_and_kind, query_site, site_name
from tpullm.batch.media import Features, Pixels
from tpullm.batch.plan import BlockCopy, Transfer
from tpullm.batch.results import with_loop
from tpullm.batch.sampling import NO_TOKEN, SamplerOutput, SamplingMetadata, SamplingSettings, Scores
from tpullm.config import Limits, ModelShape, ModelVocabulary
from tpullm.errors import RequestError, TpullmError
from tpullm.params import Edit

Hashes = UInt64[np.ndarray, "tokens"]
Captured = Mapping[str, Float32[np.ndarray, "tokens ..."]]
TOY_SHAPE = ModelShape(num_layers=2, hidden_size=1)

Digests = UInt64[np.ndarray, "logits_rows"]
"""The toy's final hidden states."""
Logits = Float32[np.ndarray, "logits_rows vocab"]


class ToyWeights:
    """The toy's weights are one integer, and so is an adapter."""

    model = score = None

    def __init__(self, params: int) -> None:
        self.params = params

    def conform(self, params: object) -> int:
        return config_check.integer("the toy's weights", params, 0, 2**32)

    def install(self, params: int) -> None:
        self.params = params

    def save(self, *arguments: object) -> None:
        raise TpullmError("this engine runs no model, so it has nothing to save")

    export = export_adapter = save

    def read_adapter(self, source: object) -> Adapter:
        value = config_check.integer("the toy's adapter", source, 1, 2**32)
        return Adapter(value.to_bytes(8), value)


class ToyTracer:
    """Its sites are its layers' outputs. A function is called once, on ones, and its result is mixed in."""

    sites: Mapping[str, tuple[int, ...]] = {site_name(layer, RESID_POST): (1,) for layer in range(2)}

    def edit(self, site: str, function: Callable) -> TracedFunction:
        arguments: list[object] = [np.ones((1, 1, 1)), np.zeros((1, 1), np.int32)]
        if isinstance(function, Edit):
            arguments.insert(1, dict.fromkeys(function.reads, arguments[0]))
            function = function.function
        result = function(*arguments[: len(inspect.signature(function).parameters)])
        return TracedFunction(np.float32(np.sum(result)).tobytes())

    def transform(self, function: Callable) -> TracedFunction:
        raise RequestError("the simulator has no device for a logits_transform; use logits_processors")


class ToyExecutor(Executor[Callable[[], SamplerOutput]]):
    """Two layers, each a hash of all that a token sees through its block tables.

    The first layer's pages hold token ids. The second's hold the first's hashes, so that, as with real KV,
    a block is only good after the same prefix. Whatever else a batch carries is mixed in, and so is a
    recurrent state, which sums every token so far.
    """

    kv_layers, kv_obstacle = range(TOY_SHAPE.num_layers), None

    def __init__(
        self, limits: Limits, vocabulary: ModelVocabulary, weights: ToyWeights, processed: bool = False
    ) -> None:
        """With `processed`, logprobs are those that tokens were sampled from."""
        self._limits, self._weights = limits, weights
        self._vocabulary, self._processed = vocabulary, processed
        self._token_keys = _scramble(np.arange(vocabulary.size) + 2**40)
        self.reset_pool()

    def encode(self, pixels: Pixels) -> Features:
        """Make a token of each pixel, with two levels of features."""
        red = pixels[..., 0].reshape(1, -1, 1).astype(np.float32).cumsum(axis=1) + self._weights.params
        return np.concatenate([red + 0.5, red + 0.25])

    def forward(self, batch: Batch) -> tuple[Digests, Captured]:
        layout = batch.groups[0]
        rows = np.repeat(np.arange(layout.num_rows), np.diff(layout.query_starts))
        values, outputs = self._embedded(batch), []
        factors = _factors(_key_positions(layout))
        for layer, pages in enumerate(self.pages):
            for ragged in batch.groups:
                pages.reshape(-1)[ragged.slots] = values
            seen = _scramble(batch.positions)
            for group, ragged in zip(self._limits.groups, batch.groups, strict=True):
                context = pages[ragged.block_tables].reshape(layout.num_rows, -1)
                sums = np.cumsum(context * factors, axis=1)
                seen = seen * np.uint64(31) + sums[rows, layout.positions]
                if group.lookback or ragged.floors is not None:
                    first = ragged.first_visible(group)
                    seen -= np.where(first > 0, sums[rows, first - 1], np.uint64(0))
            if batch.states is not None:
                seen += self._recur(layer, batch, rows, values)
            values = _scramble(seen)
            for tokens, site, function in batch.interventions.edits:
                if layer_and_kind(site)[0] == layer:
                    values[tokens] += np.frombuffer(function.key[:4], np.uint32)
            outputs.append(values.copy())
            _add_features(values, batch, layer + 1)
        captured = {
            site: _uniform(outputs[layer_and_kind(site)[0]][:, None]).astype(np.float32)
            for site in batch.interventions.captures
        }
        for site in captured.keys() & map(query_site, self.kv_layers):
            captured[site] = 8 * captured[site][:, None]
        return values[batch.logits_indices], captured

    def _recur(self, layer: int, batch: Batch, rows: Int[np.ndarray, "tokens"], values: Hashes) -> Hashes:
        """Write each row's state to its target slot, and return the state at each token."""
        assert batch.states is not None
        (num_kept, source, target), layout = batch.states.T, batch.groups[0]
        slots = self.states[layer]
        sums = np.cumsum(np.append(np.uint64(0), _scramble(values) * _factors(batch.positions)))
        before = np.where(source < 0, np.uint64(0), slots[source]) - sums[layout.query_starts[:-1]]
        slots[target[target >= 0]] = (before + sums[layout.query_starts[:-1] + num_kept])[target >= 0]
        return before[rows] + sums[1:]

    def _embedded(self, batch: Batch) -> Hashes:
        values = batch.token_ids.astype(np.uint64) + np.uint64(self._weights.params << 20)
        _add_features(values, batch, 0)
        if batch.rope_positions is not None:
            values += ((batch.rope_positions - batch.positions).T @ [3, 5, 7] << 10).astype(np.uint64)
        if batch.adapter_indices is not None:
            weights = np.array([*(adapter.weights for adapter in batch.adapters), 0], np.uint64)
            values += weights[batch.adapter_indices] << np.uint64(30)
        return values

    def launch(self, batch: Batch, sampling: SamplingMetadata) -> Callable[[], SamplerOutput]:
        return partial(self._sample, batch, sampling, *self.forward(batch))

    def collect(self, pending: Callable[[], SamplerOutput]) -> SamplerOutput:
        return pending()

    def _sample(
        self, batch: Batch, sampling: SamplingMetadata, digests: Digests, captured: Captured
    ) -> SamplerOutput:
        """Choose the tokens of a batch that has been run, and run the later passes of its loop."""
        first = replace(self._choose(batch, digests, sampling), captured=captured)
        if batch.loop is None:
            return first
        loop = batch.loop
        results = [first.token_ids, *(first.scores or ())]
        by_step = [result[loop.logits_rows, None].repeat(loop.num_steps[0], axis=1) for result in results]
        token_ids, *scores = by_step
        for step in range(1, loop.num_steps[0]):
            later = later_pass(batch, loop, step)
            count = len(later.token_ids)
            latest = token_ids[:count, step - 1]
            digests, _ = self.forward(replace(later, token_ids=np.maximum(latest, 0)))
            looped = sampling.take(loop.logits_rows[:count].tolist())
            new = self._choose(later, digests, _after(looped, token_ids[:count, :step]))
            # A row that meets a stop id repeats it, so that a wrong stop id shows.
            going = np.flatnonzero((latest[:, None] != loop.stop_ids[:count]).all(axis=1))
            for steps, values in zip(by_step, [new.token_ids, *(new.scores or ())], strict=True):
                steps[:count, step] = steps[:count, step - 1]
                steps[going, step] = values[going]
        finite = np.ones(token_ids.shape, bool)
        return with_loop(batch, first, token_ids, finite, Scores(*scores) if scores else None)

    def _choose(self, batch: Batch, digests: Digests, sampling: SamplingMetadata) -> SamplerOutput:
        raw = (6 * _uniform(digests[:, None] ^ self._token_keys)).astype(np.float32)
        logits, errors = _adjusted(raw, sampling)
        logits[:, self._vocabulary.num_tokens :] = -np.inf
        possible = (logits > -np.inf).any(axis=1)
        logits[~possible] = 0
        settings, is_chosen = sampling.settings, sampling.known_tokens == NO_TOKEN
        token_ids = np.where(possible, self._drawn(logits, settings), NO_TOKEN).astype(np.int32)
        if self._processed:
            with np.errstate(divide="ignore"):
                as_sampled = np.log(token_probabilities(logits, settings)).astype(np.float32)
            raw = np.where(is_chosen[:, None], as_sampled, raw)
        scored, num_top = np.where(is_chosen, token_ids, sampling.known_tokens), sampling.num_logprobs
        return SamplerOutput(
            batch.logits_indices,
            token_ids,
            finite=np.ones(len(token_ids), bool),
            scores=None if num_top is None else _scores(raw, scored, num_top),
            errors=errors,
            entropies=_entropies(raw) if sampling.wants_entropies else None,
            permitted=_permitted(logits, settings) if sampling.wants_permitted else None,
        )

    def _drawn(self, logits: Logits, settings: SamplingSettings) -> Int[np.ndarray, "logits_rows"]:
        if settings.temperature.any():
            seeds = settings.seeds.astype(np.uint64)
            streams = _scramble(_scramble(seeds[:, 0]) + seeds[:, 1])
            keys = _scramble(streams + settings.counters.astype(np.uint64))
            waits = -np.log(_uniform(keys[:, None] ^ self._token_keys))
            races = token_probabilities(logits, settings) / waits
            logits = np.where(settings.temperature[:, None] > 0, races, logits)
        return logits.argmax(axis=1)

    def copy_blocks(self, copies: Sequence[BlockCopy]) -> None:
        for source, target in copies:
            if target < self._limits.num_blocks:  # a draft model has only the first pool
                self.pages[:, target] = self.pages[:, source]

    def read_kv(self, layer: int, slots: Slots) -> tuple[Entries, Entries]:
        """It has one head of one dimension."""
        keys = _uniform(self.pages[layer].reshape(-1)[slots]).astype(np.float32)[None, :, None]
        return keys, 1 - keys

    def move_kv(self, layer: int, sources: Int[np.ndarray, "1 kept"], targets: Slots) -> None:
        entries = self.pages[layer].reshape(-1)
        entries[targets] = entries[sources[0]]

    def page_bytes(self, pool: int | None) -> int:
        return self.states[:, :1].nbytes if pool is None else self.pages[:, :1].nbytes

    def read_pages(self, transfers: Sequence[Transfer]) -> list[UInt64[np.ndarray, "..."]]:
        return [self._page(transfer).copy() for transfer in transfers]

    def write_pages(self, transfers: Sequence[Transfer], pages: Sequence[UInt64[np.ndarray, "..."]]) -> None:
        for transfer, page in zip(transfers, pages, strict=True):
            self._page(transfer)[:] = page

    def _page(self, transfer: Transfer) -> UInt64[np.ndarray, "..."]:
        """Return a view, which is empty for a block that a draft model does not have."""
        return (self.states if transfer.is_state else self.pages)[:, transfer.block : transfer.block + 1]

    def pool_lost(self) -> bool:
        return not self.pages.size

    def reset_pool(self) -> None:
        self.pages = np.zeros((2, self._limits.num_blocks, self._limits.block_size), np.uint64)
        self.states = np.zeros((2, self._limits.num_states), np.uint64)

    def release_pool(self) -> None:
        self.pages = self.pages[:, :0].copy()

    def close(self) -> None:
        self.release_pool()


def _key_positions(layout: Ragged) -> Int[np.ndarray, "_ keys"]:
    """Place each key in its text, as RoPE does. So dropping a block that no token sees changes nothing."""
    width, size = layout.block_tables.shape[1], layout.block_size
    blocks = [np.delete(np.arange(width + len(gone)), list(gone)) for gone in layout.dropped or [()]]
    return (np.array(blocks)[:, :, None] * size + np.arange(size)).reshape(len(blocks), -1)


def _factors(positions: Int[np.ndarray, "*shape"]) -> UInt64[np.ndarray, "*shape"]:
    return _scramble(positions) | np.uint64(1)


def _add_features(values: Hashes, batch: Batch, level: int) -> None:
    for insert in batch.inserts:
        for rows in batch.features_of(insert)[level : level + 1]:
            values[insert.tokens] += rows[:, 0].view(np.uint32)


def _after(sampling: SamplingMetadata, decoded: Int[np.ndarray, "rows steps"]) -> SamplingMetadata:
    """Return the metadata of some rows, once they have gained these tokens."""
    penalties = sampling.adjustments.penalties
    for row, before in penalties.items():
        output = np.append(before.seen.repeat(before.output_counts), np.maximum(decoded[row], 0))
        seen = np.union1d(before.seen, output)
        penalties[row] = replace(before, seen=seen, output_counts=(seen[:, None] == output).sum(axis=1))
    counters = sampling.settings.counters + np.int32(decoded.shape[1])
    return replace(sampling, settings=sampling.settings._replace(counters=counters))


def _adjusted(raw: Logits, sampling: SamplingMetadata) -> tuple[Logits, dict[int, str]]:
    """Apply masks, biases, processors and penalties. Also return the rows whose processors failed."""
    logits, errors = raw.copy(), {}
    adjustments = sampling.adjustments
    for row, mask in adjustments.masks.items():
        logits[row, np.unpackbits(mask.view(np.uint8), count=raw.shape[1], bitorder="little") == 0] = -np.inf
    for row, bias in adjustments.biases.items():
        logits[row, list(bias)] += np.array(list(bias.values()), np.float32)
    for row, call in adjustments.processors.items():
        result = call.run(logits[row])
        if isinstance(result, str):
            errors[row] = result
        else:
            logits[row] = result
    for row, penalties in adjustments.penalties.items():
        old, counts = logits[row, penalties.seen], penalties.output_counts.astype(np.float32)
        shift = np.where(counts > 0, -penalties.frequency * counts - penalties.presence, 0)
        repetition = penalties.repetition
        logits[row, penalties.seen] = np.where(old > 0, old / repetition, old * repetition) + shift
    return logits, errors


def token_probabilities(
    logits: Float[np.ndarray, "logits_rows vocab"], settings: SamplingSettings
) -> Float[np.ndarray, "logits_rows vocab"]:
    """Work out what each row samples from above temperature 0, the plain way, by sorting."""
    temperature = np.where(settings.temperature > 0, settings.temperature, 1).astype(float)[:, None]
    order = np.argsort(-logits, axis=1, kind="stable")
    ranked = np.take_along_axis(logits, order, axis=1).astype(float)

    def with_ties(kept: Bool[np.ndarray, "logits_rows vocab"]) -> Bool[np.ndarray, "logits_rows vocab"]:
        return ranked >= np.where(kept, ranked, np.inf).min(axis=1, keepdims=True)

    mass, top_k = np.exp((ranked - ranked[:, :1]) / temperature), settings.top_k[:, None]
    mass *= mass >= settings.min_p[:, None]
    mass *= with_ties((np.arange(logits.shape[1]) < top_k) | (top_k == 0))
    before = np.cumsum(mass, axis=1) - mass
    mass *= with_ties((before <= 0) | (before < settings.top_p[:, None] * mass.sum(axis=1, keepdims=True)))
    return np.take_along_axis(mass / mass.sum(axis=1, keepdims=True), np.argsort(order, axis=1), axis=1)


def _entropies(logits: Logits) -> Float32[np.ndarray, "logits_rows"]:
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    odds /= odds.sum(axis=1, keepdims=True)
    return -(odds * np.log(np.where(odds > 0, odds, 1))).sum(axis=1, dtype=np.float32)


def _permitted(logits: Logits, settings: SamplingSettings) -> UInt32[np.ndarray, "logits_rows words"]:
    flags = np.pad(token_probabilities(logits, settings) > 0, ((0, 0), (0, -logits.shape[1] % 32)))
    return np.packbits(flags, 1, "little").view("<u4")


def _scores(raw: Logits, token_ids: Int[np.ndarray, "logits_rows"], count: int) -> Scores[np.ndarray]:
    ids = np.column_stack([token_ids, np.argsort(-raw, axis=1, kind="stable")[:, :count]]).astype(np.int32)
    logits = np.take_along_axis(raw, ids, axis=1)
    ranks = 1 + (raw > logits[:, :1]).sum(axis=1, dtype=np.int32)
    return Scores(ids, logits - np.log(np.exp(raw).sum(axis=1, keepdims=True)), ranks)


def _scramble(x: Integer[np.ndarray, "*shape"]) -> UInt64[np.ndarray, "*shape"]:
    """Apply SplitMix64's output function."""
    x = x.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def _uniform(keys: UInt64[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    return ((_scramble(keys) >> np.uint64(12)) + 0.5) / 2**52
