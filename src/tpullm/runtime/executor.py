"""The executor that runs a model with JAX."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.profiler import annotate_function
from jaxtyping import Array, Float, Float32, Int32

from tpullm.config import EngineConfig, Limits
from tpullm.errors import TpullmError
from tpullm.executor import NO_TOKEN, Batch, Edits, Insert, Masks, Scores, Selected, Selection, Steer
from tpullm.kernels.contract import AttentionBackend, Paging
from tpullm.layers.decoder import Decoder, VisionDecoder
from tpullm.media import Features, Pixels
from tpullm.progress import progress
from tpullm.ragged import Ragged, padded
from tpullm.runtime.adapters import AdapterSlots
from tpullm.runtime.encoder import Encoder
from tpullm.runtime.forward import Forward, LayerDeltas, Leaves, Weights, draws_in, weights_of
from tpullm.runtime.groups import CacheLayout
from tpullm.runtime.platform import sizes_up_to
from tpullm.runtime.probe import Probe, needs_probe
from tpullm.runtime.programs import Compiler
from tpullm.runtime.selector import NOT_FINITE, Selector, Turn, top_of


@dataclass(frozen=True)
class Hidden:
    turns: Sequence[tuple[Turn, int]]
    """Each with the number of its draws that are real."""
    draw_indices: Int32[np.ndarray, "draws"]
    tapped: Float32[np.ndarray, "taps tokens hidden"] | None = None


class Arguments(NamedTuple):
    """A model and its adapters, and the same flattened for the programs. They change together."""

    model: Decoder
    deltas: LayerDeltas
    weights: Weights
    top: Leaves

    @classmethod
    def of(cls, model: Decoder, deltas: LayerDeltas) -> "Arguments":
        return cls(model, deltas, weights_of(model, deltas), top_of(model, deltas).leaves)


def paging_for(limits: Limits, dtype: np.dtype) -> Paging:
    return Paging(limits.num_blocks, limits.block_size, dtype, limits.max_rows, limits.max_blocks_per_row)


class JaxExecutor:
    """Call `reset_pool` before the first step."""

    def __init__(
        self,
        model: Decoder,
        layout: CacheLayout,
        backend: AttentionBackend,
        compiler: Compiler,
        limits: Limits,
        kv_dtype: np.dtype,
        num_tokens: int,
        config: EngineConfig,
    ) -> None:
        platform = compiler.platform
        longest = min(limits.max_num_batched_tokens, platform.longest_pass)
        self.token_sizes = sizes_up_to(platform.token_sizes, longest)
        self._probed_sizes = [
            s
            for s in self.token_sizes
            if s in platform.probed_sizes or s >= min(longest, platform.probed_sizes[-1])
        ]
        draw_sizes = sizes_up_to(platform.draw_sizes, min(longest, platform.draw_sizes[-1]))
        self._replicated, self._shift_shape = compiler.replicated, (draw_sizes[-1], model.hidden_size)

        self.adapters = (
            AdapterSlots(model, compiler, limits.max_loras, config.max_lora_rank)
            if limits.max_loras
            else None
        )
        self.encoder = (
            Encoder(model, compiler, limits.encoder_budget) if isinstance(model, VisionDecoder) else None
        )
        deltas: LayerDeltas = self.adapters.deltas if self.adapters else [(None, None)] * len(model.layers)
        self.arguments = Arguments.of(model, deltas)
        paging = paging_for(limits, kv_dtype)
        self.model_pass = Forward(model, deltas, layout, backend, paging, compiler, draw_sizes[-1])
        self.selector = Selector(top_of(model, deltas), compiler, draw_sizes, num_tokens, config)
        self.idle_batch = _idle_batch(len(layout.groups))
        self._caches: list[Array] = []
        self._in_doubt = False

    @property
    def model(self) -> Decoder:
        return self.arguments.model

    def set_model(self, model: Decoder) -> None:
        """Other weights of the same shapes."""
        self.arguments = Arguments.of(model, self.arguments.deltas)
        if self.encoder and isinstance(model, VisionDecoder):
            self.encoder.set_model(model)

    @annotate_function
    def encode(self, pixels: Pixels) -> Features:
        assert self.encoder
        return self.encoder.encode(pixels)

    @annotate_function
    def forward(self, batch: Batch) -> Hidden:
        slots = self.adapters.load(batch.adapters) if self.adapters else ()
        if self.adapters and self.adapters.deltas is not self.arguments.deltas:
            self.arguments = Arguments.of(self.model, self.adapters.deltas)
        sizes, count = self._probed_sizes if needs_probe(batch) else self.token_sizes, len(batch.token_ids)
        turns, tapped = [], []
        for start in range(0, count, sizes[-1]):
            piece = range(start, min(start + sizes[-1], count))
            own, probe = self._pass(batch, piece, next(size for size in sizes if size >= len(piece)), slots)
            turns += own
            if probe and probe.taps:
                tapped.append(np.stack(probe.tapped)[:, : len(piece)])
        return Hidden(turns, batch.draw_indices, np.concatenate(tapped, axis=1) if tapped else None)

    def _pass(
        self, batch: Batch, piece: range, size: int, slots: Sequence[int]
    ) -> tuple[list[tuple[Turn, int]], Probe | None]:
        inputs, draws = self.model_pass.pack(batch, piece, size, slots), draws_in(batch, piece)
        probe = Probe(batch, piece, size, self._shift_shape[1]) if needs_probe(batch) else None
        self._in_doubt = True
        try:
            states, self._caches = self.model_pass.run(self.arguments.weights, self._caches, inputs, probe)
        except (RuntimeError, ValueError) as error:
            if any(array.is_deleted() for array in jax.tree.leaves(self.model)):
                raise TpullmError(
                    "the engine's weights have been deleted, as they are when engine.params is donated to a "
                    "jitted function; give it new ones with update_weights"
                ) from error
            raise
        turns, width = [], self._shift_shape[0]
        for state, at in zip(states, range(0, max(len(draws), not piece), width), strict=False):
            own = draws[at : at + width]
            shift = probe.added_after(len(self.arguments.deltas) - 1, own) if probe else None
            turns.append((Turn(*state, self._no_shift if shift is None else self._placed(shift)), len(own)))
        return turns, probe

    @cached_property
    def _no_shift(self) -> Float[Array, "turn hidden"]:
        return self._placed(np.zeros(self._shift_shape, np.float32))

    def _placed(self, shift: Float32[np.ndarray, "draws hidden"]) -> Float[Array, "turn hidden"]:
        rows = padded(shift, *self._shift_shape)
        return jax.make_array_from_callback(rows.shape, self._replicated, rows.__getitem__)

    @annotate_function
    def select(self, hidden: Hidden, selection: Selection) -> Selected:
        errors: dict[int, str] = {}
        parts, at = [], 0
        for turn, count in hidden.turns:
            # Each turn is fetched before the next begins, so that only one turn's logits exist at a time.
            found = self.selector.select(self.arguments.top, turn, selection, range(at, at + count), errors)
            parts.append(jax.tree.map(lambda array, count=count: np.asarray(array)[:count], found))
            at += count
        self._in_doubt = False
        tokens, scores = parts[0] if len(parts) == 1 else jax.tree.map(lambda *xs: np.concatenate(xs), *parts)
        if scores is not None:
            ids, logprobs, ranks = scores
            columns = 1 + (selection.num_logprobs or 0)
            scores = Scores(ids[:, :columns].astype(np.int32), logprobs[:, :columns], ranks.astype(np.int32))
        tokens = tokens.astype(np.int32)
        finite = tokens != NOT_FINITE
        return Selected(
            hidden.draw_indices, np.maximum(tokens, NO_TOKEN), finite, scores, errors, hidden.tapped
        )

    def pool_lost(self) -> bool:
        if self._in_doubt:
            try:
                jax.block_until_ready(self._caches)
            except (RuntimeError, ValueError):  # donated to a call that never returned, or that failed
                return True
            self._in_doubt = False
        return not self._caches

    def reset_pool(self) -> None:
        self._caches, self._in_doubt = [], False
        self._caches = [jnp.zeros(t.shape, t.dtype, device=t.sharding) for t in self.model_pass.cache_types()]

    def warmup(self) -> None:
        probed = _with_every_probe(self.idle_batch, len(self.model.layers), self.model.hidden_size)
        passes = [(self.idle_batch, size) for size in self.token_sizes] + [
            (probed, size) for size in self._probed_sizes
        ]
        with progress("Compiling", len(passes) + len(self.selector.sizes), "shape") as bar:
            for batch, size in passes:
                [(turn, _)], _ = jax.block_until_ready(self._pass(batch, range(0), size, ()))
                bar.update()
            for size in self.selector.sizes:
                for selection in every_kind_of_selection(size, self.model.vocab_size):
                    self.select(Hidden([(turn, size)], np.zeros(size, np.int32)), selection)
                bar.update()
        for part in (self.adapters, self.encoder):
            if part:
                part.warmup()

    def close(self) -> None:
        """The weights are let go, not deleted, since the user may hold them too."""
        for array in self._caches:
            if not array.is_deleted():
                array.delete()
        self.adapters = self.encoder = None
        for name in ("arguments", "_no_shift"):
            vars(self).pop(name, None)


def _idle_batch(num_groups: int) -> Batch:
    """No rows: it is all padding, and so writes nothing."""
    nothing = np.zeros(0, np.int32)
    return Batch(nothing, (Ragged.of([], [], np.zeros((0, 1), np.int32), 1),) * num_groups, nothing)


def _with_every_probe(batch: Batch, num_layers: int, hidden_size: int) -> Batch:
    nothing = np.zeros((1, 0, hidden_size), np.float32)
    steer = Steer(range(0), num_layers - 1, np.zeros(hidden_size, np.float32))
    inserts = (Insert(range(0), b"", 0),)
    return replace(
        batch,
        inserts=inserts,
        features={b"": nothing},
        steering=(steer, steer._replace(layer=0)),
        taps=(steer.layer,),
    )


def every_kind_of_selection(size: int, vocab_size: int) -> Iterator[Selection]:
    ints, ones = np.zeros(size, np.int32), np.ones(size, np.float32)
    greedy = Selection(
        0 * ones, ones, 0 * ones, ints, np.zeros((size, 2), np.int32), ints, ints, num_logprobs=0
    )
    masks = Masks(ints[:1], np.ones((1, -(-vocab_size // 32)), np.uint32))
    yield replace(greedy, masks=masks, bias=Edits(ints[:1], ints[:1], ones[:1], ones[:1]))
    yield replace(greedy, temperature=ones)
