"""Runs a draft head over paged KV, on hidden states that never leave the device.

The head's KV for a position is in that position's slot, under the model's own block ids, so whatever the
prefix cache has is there for both. A chain head's entry also depends on the next token, so the last slot of a
shared block may be another text's. That can cost a draft, and nothing else.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Int32

from tpullm.batch.executor import DraftContext
from tpullm.batch.inputs import Batch, padded
from tpullm.batch.sampling import GREEDY, Loop, SamplingMetadata, SamplingSettings
from tpullm.executor.device_inputs import DeviceInputs, InputPacker, Piece
from tpullm.executor.devices import on_own_mesh
from tpullm.executor.executor import JaxExecutor
from tpullm.executor.loop import RowRules, RowState, decode_loop, later_passes
from tpullm.executor.paged import DeviceCaches, PagedContext, PoolKeeper, Pools
from tpullm.executor.programs import WHOLE, Compiler, Leaves, Packed
from tpullm.executor.sampler import padded_settings
from tpullm.kernels.backend import sizes_up_to
from tpullm.kernels.xla.sampling_ops import Logits, TokenIds
from tpullm.layers.decoder import Ends, Residual
from tpullm.layers.heads import BlockHead, ChainHead, DraftHead
from tpullm.layers.linear import with_live_rows

T = TypeVar("T")
Drafts = Sequence[Sequence[int]]


class PagedDrafter(PoolKeeper):
    """What all heads share: after each step, writing their KV for the tokens that the model computed."""

    def __init__(
        self, head: DraftHead, target: JaxExecutor, pools: Pools, compiler: Compiler, num_drafts: int
    ) -> None:
        super().__init__(pools)
        limits = pools.limits
        target.keep_on_device(head.hidden_layers)
        self.head, self._target = head, target
        self._limits, self._num_drafts, self._compiler = limits, num_drafts, compiler
        sizes, per_row = compiler.backend.tuning.logits_sizes, self._tokens_per_row(num_drafts)
        self._widths = sizes_up_to(sizes, max(per_row, min(limits.max_rows * per_row, sizes[-1])))
        self._flat: tuple[Ends, Leaves] | None = None
        self._packer = InputPacker(head.layers, pools, has_adapters=False, logits_chunk_size=1)
        self._absorb_program, self._draft_program = self._program(self._absorb), self._program(self._draft)

    @on_own_mesh
    def propose(self, contexts: Sequence[DraftContext]) -> Drafts:
        """Draft for the rows of the model's last step, which the contexts must follow in order."""
        batch = _batch_of_next_tokens(contexts, self._limits.block_size)
        # The newest token has not been computed, so the one before it is the last with hidden states.
        offsets = [len(context.token_ids) - 2 - context.row.start for context in contexts]
        last_tokens = batch.groups[0].query_starts[:-1] + np.array(offsets, np.int32)
        # Those with the most drafts come first, so that each depth's rows are the first so many.
        order = sorted(range(len(contexts)), key=lambda i: -contexts[i].max_drafts)
        rows_at_once = self._widths[-1] // self._tokens_per_row(contexts[order[0]].max_drafts)
        self._in_doubt, groups = True, []
        for piece, hidden_states in self._target.kept_hidden:
            rows = [i for i in order if contexts[i].max_drafts and int(last_tokens[i]) in piece]
            chunks = self._launch_absorb(batch, piece, hidden_states, last_tokens[rows] - piece.start)
            for start in range(0, len(rows), rows_at_once):
                groups.append((rows[start : start + rows_at_once], chunks[start // self._widths[-1]]))

        drafts: dict[int, Sequence[int]] = {}
        for rows, chunk in groups:
            num_tokens = sum(self._tokens_per_row(contexts[i].max_drafts) for i in rows)
            width = next(width for width in self._widths if width >= num_tokens)
            drafting = replace(batch, logits_indices=last_tokens[rows])
            proposed = self._drafts([contexts[i] for i in rows], drafting, chunk, width)
            drafts.update(zip(rows, proposed, strict=True))
        return [drafts.get(i, ()) for i in range(len(contexts))]

    @on_own_mesh
    def warmup(self) -> None:
        idle, whole = self._target.idle_batch, self._compiler.whole
        for size in self._target.token_sizes:
            zeros = jnp.zeros((size, self._target.model.hidden_size), jnp.float32, device=whole)
            hidden_states = [zeros] * len(self.head.hidden_layers)
            chunks = self._launch_absorb(idle, range(0), hidden_states, idle.logits_indices)
        for width in self._widths:
            self._drafts([], idle, chunks[0], width)
        self.warmup_copies()
        self._compiler.warmup_tables()

    def set_head(self, head: DraftHead) -> None:
        """Draft with other weights of the same shapes."""
        self.head, self._flat = head, None

    def close(self) -> None:
        self.release_pool()
        self._flat = None
        vars(self).pop("head", None)

    # Each kind of head has these of its own.

    def _tokens_per_row(self, num_drafts: int) -> int:
        """Return how many tokens a row has in each pass that drafts."""
        raise NotImplementedError

    def _drafts(self, contexts: Sequence[DraftContext], batch: Batch, x: Residual, width: int) -> Drafts:
        """Draft after the batch's `logits_indices`, at which `x` is the head's state."""
        raise NotImplementedError

    _draft: Callable

    # On the host

    def _launch_absorb(
        self, batch: Batch, tokens: range, hidden_states: list[Array], last_tokens: Int32[np.ndarray, "rows"]
    ) -> Sequence[Residual]:
        """Write the KV of one pass's tokens, and return the head's state at `last_tokens`, in chunks."""
        size, width = len(hidden_states[0]), self._widths[-1]
        num_chunks = -(-min(size, self._limits.max_rows) // width)
        inputs = self._packer.inputs(Piece(batch, tokens, size))
        by_chunk = padded(last_tokens, num_chunks * width).reshape(-1, width)
        packed = self._compiler.with_tables(Packed.of((inputs, by_chunk)))
        return self._run(self._absorb_program, (hidden_states, packed))

    def _run(self, program: Callable[..., tuple[T, DeviceCaches]], arguments: object) -> T:
        ends = self._target.model.ends  # new weights replace them
        if self._flat is None or self._flat[0] is not ends:
            self._flat = ends, jax.tree.leaves((self.head, ends))
        result, self._caches = program(self._flat[1], self._caches, arguments)
        return result

    def _program(self, function: Callable) -> Callable:
        """Compile `function((head, ends), caches, arguments)`, which returns a result and the caches."""
        spec, parts = self.pools.spec_of(0), (self.head, self._target.model.ends)
        stage = self._compiler.stage("draft", function, parts, [spec, WHOLE], (WHOLE, spec))
        return self._compiler.jit(stage, donate=(1,))

    # In a program

    def _absorb(
        self, parts: tuple[DraftHead, Ends], caches: DeviceCaches, operands: tuple[Sequence[Residual], Packed]
    ) -> tuple[list[Residual], DeviceCaches]:
        (head, ends), (hidden_states, packed) = parts, operands
        inputs, last_tokens = packed.unpack()
        head, contexts = with_live_rows(head, inputs.num_tokens), self._contexts(head, caches, inputs)
        x = head.absorb(ends, jnp.hstack(hidden_states), inputs.token_ids, contexts)
        return [x[chunk] for chunk in last_tokens], [ctx.cache for ctx in contexts]

    def _contexts(self, head: DraftHead, caches: DeviceCaches, inputs: DeviceInputs) -> list[PagedContext]:
        contexts, paging = [], self.pools.pagings[0]
        for layer, cache, index in zip(head.layers, caches, self._packer.metadata_indices, strict=True):
            rotations = {layer.mixer.rope: inputs.rotation(layer.mixer.rope)} if layer.mixer.rope else {}
            contexts.append(PagedContext(self.pools, paging, cache, inputs.metadata[index], rotations))
        return contexts

    def _sample(self, logits: Logits, settings: SamplingSettings[Array]) -> TokenIds:
        """Sample with the model's own random keys, so that the two tend to agree."""
        token_ids = self._compiler.backend.sample(logits, self._target.sampler.num_valid_ids, settings)
        return token_ids.astype(jnp.int32)


class ChainDrafter(PagedDrafter):
    """Drafts in the decode loop, each token from the last."""

    head: ChainHead

    def _tokens_per_row(self, num_drafts: int) -> int:
        return 1

    def _drafts(self, contexts: Sequence[DraftContext], batch: Batch, x: Residual, width: int) -> Drafts:
        loop = Loop.without_stops([context.max_drafts for context in contexts])
        rules = RowRules.of(loop, SamplingMetadata.of([context.settings for context in contexts]), width)
        passes = later_passes(self._packer, batch, loop, width, self._num_drafts, adapter_slots=())
        token_ids = self._run(self._draft_program, (x, self._compiler.with_tables(passes), Packed.of(rules)))
        return np.asarray(token_ids).T[: len(contexts)].tolist()

    def _draft(
        self, parts: tuple[ChainHead, Ends], caches: DeviceCaches, arguments: tuple[Residual, Packed, Packed]
    ) -> tuple[Int[Array, "drafts rows"], DeviceCaches]:
        (head, ends), (x, passes, packed_rules) = parts, arguments
        rules = packed_rules.unpack()

        def finish(x: Residual, num_rows: Int[Array, ""]) -> tuple[Residual, Logits]:
            return with_live_rows(head, num_rows).finish(with_live_rows(ends, num_rows), x)

        def next_tokens(state: RowState, latest: TokenIds, rules: RowRules) -> tuple[TokenIds, RowState]:
            assert state.features is not None
            inputs = passes.at(state.step - 1).unpack()
            (ctx,) = self._contexts(head, state.caches, inputs)
            x = with_live_rows(head, inputs.num_tokens).attend(ends, state.features, latest, ctx)
            features, logits = finish(x, inputs.num_tokens)
            return self._sample(logits, rules.settings), state._replace(caches=[ctx.cache], features=features)

        # The first draft needs no pass, since its position has been absorbed.
        features, logits = finish(x[: len(rules.num_steps)], (rules.num_steps > 0).sum(dtype=jnp.int32))
        state = RowState.after(self._sample(logits, rules.settings), self._num_drafts, caches)
        state = decode_loop(next_tokens, rules, state._replace(features=features))
        return state.token_ids, state.caches


class BlockDrafter(PagedDrafter):
    """Drafts in one pass, over each row's newest token and a mask for each draft."""

    head: BlockHead

    def _tokens_per_row(self, num_drafts: int) -> int:
        return 1 + num_drafts

    def _drafts(self, contexts: Sequence[DraftContext], batch: Batch, x: Residual, width: int) -> Drafts:
        token_ids, settings = [], []
        for context in contexts:
            token_ids += [context.token_ids[-1], *[self.head.mask_token_id] * context.max_drafts]
            counters = range(context.settings.counter, context.settings.counter + context.max_drafts)
            settings += [GREEDY, *(context.settings._replace(counter=counter) for counter in counters)]
        counts = np.array([1 + context.max_drafts for context in contexts], np.int32)
        layout = batch.continued(batch.logits_indices, 1, counts).groups[0]
        layout = replace(layout, ahead=(layout.seq_lens - 1).repeat(counts) - layout.positions)
        blocks = replace(batch, token_ids=np.array(token_ids, np.int32), groups=(layout,))
        inputs = self._packer.inputs(Piece.whole(blocks, width))
        packed = Packed.of((inputs, padded_settings(SamplingMetadata.of(settings), width)))
        sampled = np.asarray(self._run(self._draft_program, self._compiler.with_tables(packed))).tolist()
        return [sampled[start + 1 : end] for start, end in pairwise(layout.query_starts)]

    def _draft(
        self, parts: tuple[BlockHead, Ends], caches: DeviceCaches, packed: Packed
    ) -> tuple[Int[Array, "tokens"], DeviceCaches]:
        (head, ends), (inputs, settings) = parts, packed.unpack()
        contexts = self._contexts(head, caches, inputs)
        head, ends = with_live_rows(head, inputs.num_tokens), with_live_rows(ends, inputs.num_tokens)
        logits = head.fill(ends, inputs.token_ids, contexts)
        return self._sample(logits, settings), [ctx.cache for ctx in contexts]


def _batch_of_next_tokens(contexts: Sequence[DraftContext], block_size: int) -> Batch:
    """Lay out the model's last step again, with the token that follows in the place of each.

    Where none is known, as after a rejected draft, the head writes KV that is overwritten before it is read.
    """
    rows = []
    for context in contexts:
        row = context.row
        next_ids = context.token_ids[row.start + 1 : row.end + 1]
        next_ids += (0,) * (row.num_tokens - len(next_ids))
        rows.append(row._replace(token_ids=next_ids, tables=row.tables[:1], state=None))
    return Batch.of(rows, block_size)
