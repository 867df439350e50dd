"""An executor with no model and no JAX, whose output any mistake in paging, caching or slots changes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float32, Int, UInt64

from tpullm.base.arguments import config_check
from tpullm.batch.adapters import Adapter
from tpullm.batch.inputs import Batch
from tpullm.batch.media import Features, Pixels
from tpullm.batch.plan import BlockCopy
from tpullm.batch.sampling import SamplerOutput, SamplingMetadata
from tpullm.batch.sites import RESID_POST, TracedFunction, layer_and_kind, site_name
from tpullm.config import Limits, ModelShape, ModelVocabulary
from tpullm.errors import RequestError, TpullmError
from tpullm.testing.toy_sampler import ToySampler, scramble, uniform

Hashes = UInt64[np.ndarray, "tokens"]
Hidden = tuple[UInt64[np.ndarray, "logits_rows"], Batch, Mapping[str, Float32[np.ndarray, "tokens 1"]]]
TOY_SHAPE = ModelShape(num_layers=2, hidden_size=1)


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

    export = save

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
        self._limits, self._weights = limits, weights
        self._sampler = ToySampler(vocabulary, processed_logprobs)
        self._factors = scramble(np.arange(limits.max_blocks_per_row * limits.block_size)) | np.uint64(1)
        self.reset_pool()

    def encode(self, pixels: Pixels) -> Features:
        """Make a token of each pixel, with two levels of features."""
        red = pixels[..., 0].reshape(1, -1, 1).astype(np.float32).cumsum(axis=1) + self._weights.params
        return np.concatenate([red + 0.5, red + 0.25])

    def forward(self, batch: Batch) -> Hidden:
        layout = batch.groups[0]
        rows = np.repeat(np.arange(layout.num_rows), np.diff(layout.query_starts))
        values, outputs = self._embedded(batch), []
        for layer, pages in enumerate(self.pages):
            for ragged in batch.groups:
                pages.reshape(-1)[ragged.slots] = values
            seen = scramble(batch.positions)
            for group, ragged in zip(self._limits.groups, batch.groups, strict=True):
                context = pages[ragged.block_tables].reshape(layout.num_rows, -1)
                sums = np.cumsum(context * self._factors[: context.shape[1]], axis=1)
                seen = seen * np.uint64(31) + sums[rows, layout.positions]
                if group.reach:
                    first = ragged.first_visible(group)
                    seen -= np.where(first > 0, sums[rows, first - 1], np.uint64(0))
            if batch.states is not None:
                seen += self._recur(self.states[layer], batch, rows, values)
            values = scramble(seen)
            for tokens, site, function in batch.interventions.edits:
                if layer_and_kind(site)[0] == layer:
                    values[tokens] += np.frombuffer(function.key[:4], np.uint32)
            outputs.append(values.copy())
            _add_features(values, batch, layer + 1)
        captured = {
            site: uniform(outputs[layer_and_kind(site)[0]][:, None]).astype(np.float32)
            for site in batch.interventions.captures
        }
        return values[batch.logits_indices], batch, captured

    def _recur(
        self,
        slots: UInt64[np.ndarray, "slots"],
        batch: Batch,
        rows: Int[np.ndarray, "tokens"],
        values: Hashes,
    ) -> Hashes:
        """Write each row's state to its target slot, and return the state at each token."""
        assert batch.states is not None
        (num_kept, source, target), layout = batch.states.T, batch.groups[0]
        sums = np.cumsum(np.append(np.uint64(0), scramble(values) * self._factors[layout.positions]))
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

    def launch(self, batch: Batch, sampling: SamplingMetadata) -> tuple[Hidden, SamplingMetadata]:
        return self.forward(batch), sampling

    def collect(self, pending: tuple[Hidden, SamplingMetadata]) -> SamplerOutput:
        (digests, batch, captured), sampling = pending
        output = self._sampler.sample(lambda later: self.forward(later)[0], batch, sampling, digests)
        return replace(output, captured=captured)

    def copy_blocks(self, copies: Sequence[BlockCopy]) -> None:
        for source, target in copies:
            if target < self._limits.num_blocks:  # a draft model has only the first pool
                self.pages[:, target] = self.pages[:, source]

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
