"""A conformance check for attention back ends, against dense attention in NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jaxtyping import Float, Int32

from tpullm.batch.inputs import Ragged
from tpullm.kernels import contract
from tpullm.kernels.backend import Backend


@dataclass(frozen=True)
class RaggedRow:
    num_computed: int
    num_new: int
    shared_blocks: int = 0
    """How many of its first blocks are those of the row before, as far as both have filled them."""
    poisoned: bool = False
    """Its new tokens are NaN, which must not reach another row."""
    stretches: tuple[int, ...] = ()
    """The last position of each bidirectional stretch, which must be among its new tokens."""
    dropped: tuple[int, ...] = ()
    """The blocks that were dropped from its text, before its new tokens. Nothing else counts them."""
    floor: int = 0
    """Its new tokens see no position before this, which lies in its first block."""


@dataclass(frozen=True)
class AttentionCase:
    """A layer and the steps to run through it. All steps of a case share one compilation."""

    spec: contract.AttentionSpec
    steps: tuple[tuple[RaggedRow, ...], ...]
    block_size: int = 16
    dtype: str = "float32"
    fp8_cache: bool = False
    sinks: bool = False
    seed: int = 0


_SPEC = contract.AttentionSpec(4, 2, 64, 0.125)
_STEP = (
    RaggedRow(70, 1),
    RaggedRow(66, 5, shared_blocks=4),
    RaggedRow(3, 2, poisoned=True),
    RaggedRow(0, 21),
)
FEATURES = {
    "shared blocks and a row of NaN": AttentionCase(_SPEC, (_STEP,)),
    "a window and sinks": AttentionCase(replace(_SPEC, window=9), (_STEP,), sinks=True),
    "a chunk and a soft cap": AttentionCase(replace(_SPEC, chunk=12, soft_cap=1.5), (_STEP,)),
    "bfloat16 and an fp8 cache with scales": AttentionCase(_SPEC, (_STEP,), 32, "bfloat16", fp8_cache=True),
}
_IMAGES = (
    RaggedRow(70, 1),
    RaggedRow(66, 3, shared_blocks=4, stretches=(67,)),
    RaggedRow(3, 2, poisoned=True),
    RaggedRow(9, 70, stretches=(12, 32, 70)),
)
_GAPS = (  # their windows begin before a dropped block, inside one, and after one
    RaggedRow(50, 1, dropped=(3,)),
    RaggedRow(64, 3, dropped=(1, 3)),
    RaggedRow(36, 60, dropped=(1, 2)),
)
EXTENSIONS = {
    "latent": AttentionCase(contract.AttentionSpec(4, 1, 40, 0.16, latent=32), (_STEP,)),
    "bidirectional": AttentionCase(replace(_SPEC, window=9, bidirectional=20), (_IMAGES,)),
    "gaps": AttentionCase(replace(_SPEC, window=34), (_GAPS,)),
}
_FLOORS = (  # the first three share blocks, which a back end may read once for all
    RaggedRow(150, 1, floor=5),
    RaggedRow(146, 3, shared_blocks=9, floor=15),
    RaggedRow(146, 1, shared_blocks=9),
    RaggedRow(20, 40, dropped=(0, 1), floor=9),
    RaggedRow(4, 1, dropped=(0,), floor=3),
)
FLOORS = AttentionCase(_SPEC, (_FLOORS,))
"""The rows of compressed samples. Only the built-in back ends are given any."""


def ragged_batches(max_rows: int = 6, max_length: int = 320) -> st.SearchStrategy[tuple[RaggedRow, ...]]:
    """Draw steps that mix decodes, drafts and prefill chunks, with shared prefixes."""
    row = st.builds(
        RaggedRow,
        num_computed=st.integers(0, 20) | st.integers(0, max_length // 2),
        num_new=st.just(1) | st.integers(2, 6) | st.integers(1, max_length // 2),
        shared_blocks=st.just(0) | st.integers(0, max_length),
        poisoned=st.sampled_from([False] * 7 + [True]),
    )
    return st.lists(row, min_size=1, max_size=max_rows).map(tuple)


@st.composite
def attention_cases(draw: st.DrawFn) -> AttentionCase:
    """Draw layers of every supported kind, each with a few ragged batches."""
    kv_heads, group = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 3, 4, 7]))
    head_dim = draw(st.sampled_from([64, 128, 8, 72, 256]))
    reach = draw(st.sampled_from([None, None, "window", "chunk"]))
    spec = contract.AttentionSpec(
        kv_heads * group,
        kv_heads,
        head_dim,
        scale=head_dim**-0.5,
        window=draw(st.integers(1, 100)) if reach == "window" else None,
        chunk=draw(st.integers(1, 100)) if reach == "chunk" else None,
        soft_cap=draw(st.sampled_from([None, None, 3.0])),
    )
    return AttentionCase(
        spec,
        steps=tuple(draw(st.lists(ragged_batches(), min_size=1, max_size=3))),
        block_size=draw(st.sampled_from([16, 32, 8])),
        dtype=draw(st.sampled_from(["float32", "bfloat16"])),
        fp8_cache=draw(st.booleans()),
        sinks=draw(st.booleans()),
        seed=draw(st.integers(0, 1000)),
    )


def check_attention_backend(backend: contract.AttentionBackend, *, max_examples: int = 25) -> None:
    """Raise AssertionError, with a shrunk case, if `backend` departs from the contract.

    Each feature has a case that always runs, before `max_examples` random ones. So has each extension
    that the back end names.
    """
    extensions = {f"{name} attention": EXTENSIONS[name] for name in sorted(contract.extensions_of(backend))}
    for feature, case in (FEATURES | extensions).items():
        try:
            check_attention_case(backend, case)
        except AssertionError as error:
            raise AssertionError(f"the back end fails with {feature}: {case}\n{error}") from None
    _Bench(backend, AttentionCase(_SPEC, (_STEP,))).check_copies()

    @settings(
        max_examples=max_examples,
        deadline=None,
        derandomize=True,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(attention_cases())
    def conforms(case: AttentionCase) -> None:
        check_attention_case(backend, case)

    conforms()


def check_attention_case(backend: contract.AttentionBackend, case: AttentionCase) -> None:
    """Run one case with shuffled blocks and NaN in every slot that it has not written."""
    bench = _Bench(backend, case)
    for rows in case.steps:
        bench.check_step(rows)


class _Bench:
    cache: jax.Array

    def __init__(self, backend: contract.AttentionBackend, case: AttentionCase) -> None:
        self.backend, self.case, self.spec = backend, case, case.spec
        self.qkv_shape = (self.spec.num_heads + 2 * self.spec.num_kv_heads, self.spec.head_dim)
        self.rng = np.random.default_rng(case.seed)
        blocks = [[-(-(r.num_computed + r.num_new) // case.block_size) for r in rows] for rows in case.steps]
        self.paging = contract.Paging(
            num_blocks=max(map(sum, blocks)) + 1,
            block_size=case.block_size,
            dtype=jnp.dtype("float8_e4m3fn" if case.fp8_cache else case.dtype),
            max_rows=max(map(len, blocks)) + 1,
            max_blocks_per_row=max(map(max, blocks)),
        )
        self.bucket = self.paging.num_blocks * case.block_size
        # Powers of two keep the division exact; small ones push some numbers out of fp8's range.
        self.scales = (2.0**-9, 2.0 ** (-9 if self.spec.latent else -8)) if case.fp8_cache else (1.0, 1.0)
        self.sinks = self.rng.normal(2, 2, self.spec.num_heads).astype(np.float32) if case.sinks else None
        self.params = contract.AttentionParams(
            None if self.sinks is None else jnp.asarray(self.sinks),
            *(jnp.float32(scale) for scale in self.scales if case.fp8_cache),
        )
        self.attend = jax.jit(partial(backend.attend, spec=self.spec, paging=self.paging), donate_argnums=0)

    def check_step(self, rows: tuple[RaggedRow, ...]) -> None:
        tables, sequences = self._lay_out(rows)
        size = self.case.block_size
        self._poison()
        for r, (row, sequence) in enumerate(zip(rows, sequences, strict=True)):
            if row.num_computed:
                self._run([0], [sequence[: row.num_computed]], tables[r : r + 1])
        starts = [row.num_computed for row in rows]
        dropped = [row.dropped for row in rows]
        firsts = Ragged.of(starts, [1] * len(rows), tables, size, dropped).first_visible(self.spec)
        for table, first in zip(tables, firsts, strict=True):
            table[: first // size] = self.unused_block  # the engine frees these
        ahead = [self._ahead(row) for row in rows]
        new = [[x[n:] for x, n in zip(whole, starts, strict=True)] for whole in (sequences, ahead)]
        outs = self._run(starts, new[0], tables, dropped, np.concatenate(new[1]), [row.floor for row in rows])
        tolerance = 1e-4 if self.case.dtype == "float32" else 3e-2
        for r, (row, sequence) in enumerate(zip(rows, sequences, strict=True)):
            if row.poisoned:
                continue
            expected = self._dense(sequence, ahead[r], row)[row.num_computed :]
            np.testing.assert_allclose(outs[r], expected, tolerance, tolerance, err_msg=f"row {r} of {rows}")
            # Reading back through the cache shows that the step wrote where it should have.
            (again,) = self._run(
                [len(sequence) - 1], [sequence[-1:]], tables[r : r + 1], [row.dropped], floors=[row.floor]
            )
            message = f"the cache of row {r} of {rows}"
            np.testing.assert_allclose(again, expected[-1:], tolerance, tolerance, err_msg=message)

    def check_copies(self) -> None:
        """Copy a sequence to other blocks, from where it must read the same."""
        size = self.case.block_size
        tables, (sequence,) = self._lay_out((RaggedRow(size, 1),))
        self._poison()
        (expected,) = self._run([0], [sequence], tables)
        sources = jnp.array(tables[0, :2])
        tables[0, :2] = np.setdiff1d(np.arange(self.paging.num_blocks), sources)[-2:]
        axis = contract.block_axis(self.backend, self.spec, self.paging)
        assert axis is not None, "the cache has no axis of blocks"
        copy_blocks = Backend(attention=self.backend).copy_blocks
        self.cache = copy_blocks(self.cache, sources, jnp.array(tables[0, :2]), self.spec, self.paging)
        (again,) = self._run([size], [sequence[-1:]], tables)
        message = "a copied block reads otherwise; one axis of the cache must run over the blocks in order"
        np.testing.assert_allclose(again, expected[-1:], 1e-4, 1e-4, err_msg=message)

    def _ahead(self, row: RaggedRow) -> Int32[np.ndarray, "length"]:
        ahead = np.zeros(row.num_computed + row.num_new, np.int32)
        for last in row.stretches:
            count = min(self.spec.bidirectional or 1, last + 1)
            ahead[last + 1 - count : last + 1] = np.arange(count)[::-1]
        return ahead

    def _lay_out(self, rows: tuple[RaggedRow, ...]) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return block tables, and each row's sequence as [position, Q + K + V heads, head_dim]."""
        spec, size = self.spec, self.case.block_size
        free = self.rng.permutation(self.paging.num_blocks).tolist()
        self.unused_block = free.pop()
        tables = np.full((len(rows), self.paging.max_blocks_per_row), self.unused_block, np.int32)
        sequences: list[np.ndarray] = []
        for r, row in enumerate(rows):
            length = row.num_computed + row.num_new
            sequence = self.rng.standard_normal((length, *self.qkv_shape))
            sequence[:, : spec.num_heads] *= 2  # far from uniform attention
            for i in range(-(-length // size)):
                tables[r, i] = free.pop()
            if r:
                shared = min(row.shared_blocks, row.num_computed // size, rows[r - 1].num_computed // size)
                tables[r, :shared] = tables[r - 1, :shared]
                sequence[: shared * size] = sequences[-1][: shared * size]
            if row.poisoned:
                sequence[row.num_computed :] = np.nan
            sequences.append(sequence.astype(jnp.dtype(self.case.dtype)))
        return tables, sequences

    def _poison(self) -> None:
        cache_type = self.backend.cache_type(self.spec, self.paging)
        self.cache = jnp.zeros(cache_type.shape, cache_type.dtype)
        width = self.paging.max_blocks_per_row
        for first in range(0, self.paging.num_blocks, width):
            table = np.arange(first, min(first + width, self.paging.num_blocks), dtype=np.int32)
            shape = (len(table) * self.case.block_size, *self.qkv_shape)
            self._run([0], [np.full(shape, np.nan, jnp.dtype(self.case.dtype))], table[None])

    def _run(
        self,
        starts: list[int],
        pieces: list[np.ndarray],
        tables: Int32[np.ndarray, "rows blocks"],
        dropped: Sequence[tuple[int, ...]] = (),
        ahead: Int32[np.ndarray, "tokens"] | None = None,
        floors: Sequence[int] = (),
    ) -> list[Float[np.ndarray, "tokens heads value_dim"]]:
        counts = [len(piece) for piece in pieces]
        ragged = Ragged.of(starts, counts, tables, self.case.block_size, dropped if any(dropped) else ())
        if any(floors):
            ragged = replace(ragged, floors=np.array(floors, np.int32))
        if ahead is not None and ahead.any():
            ragged = replace(ragged, ahead=ahead)
        qkv = np.full((self.bucket, *pieces[0].shape[1:]), np.nan, pieces[0].dtype)
        qkv[: ragged.num_tokens] = np.concatenate(pieces)
        metadata = self.backend.prepare(ragged, self.bucket, self.spec, self.paging)
        assert all(array.dtype == np.int32 for array in metadata), "prepare() must return int32 arrays"
        out, self.cache = self.attend(self.cache, *self._split(qkv), metadata, self.params)
        assert out.dtype == qkv.dtype, f"attend() returned {out.dtype} for queries of {qkv.dtype}"
        return np.split(np.asarray(out).astype(np.float32), ragged.query_starts[1:])[:-1]

    def _split(self, qkv: np.ndarray) -> list[np.ndarray]:
        q, k, v = np.split(qkv, [self.spec.num_heads, self.spec.num_heads + self.spec.num_kv_heads], axis=1)
        return [q, k, k[..., : self.spec.latent] if self.spec.latent else v]

    def _dense(
        self, sequence: np.ndarray, ahead: Int32[np.ndarray, "length"], row: RaggedRow
    ) -> Float[np.ndarray, "length heads value_dim"]:
        spec, dropped = self.spec, row.dropped
        q, k, v = self._split(sequence.astype(np.float64))
        if self.case.fp8_cache:
            k, v = (
                (x / scale).clip(-448, 448).astype(self.paging.dtype).astype(np.float64) * scale
                for x, scale in zip((k, v), self.scales, strict=True)
            )
        k, v = (x.repeat(spec.group, axis=1).swapaxes(0, 1) for x in (k, v))
        scores = q.swapaxes(0, 1) @ k.swapaxes(1, 2) * spec.scale
        if spec.soft_cap:
            scores = spec.soft_cap * np.tanh(scores / spec.soft_cap)
        i, j = np.ogrid[: len(q), : len(q)]
        visible = (j <= i + ahead[:, None]) & ((j >= row.floor) | (i < row.num_computed))
        text = np.arange(len(q) + len(dropped) * self.case.block_size)
        text = text[~np.isin(text // self.case.block_size, dropped)]
        i, j = text[i], text[j]
        if spec.window:
            visible &= i - j < spec.window
        if spec.chunk:
            visible &= i // spec.chunk <= j // spec.chunk
        weights = np.exp(scores) * visible
        total = weights.sum(-1, keepdims=True)
        if self.sinks is not None:
            total += np.exp(self.sinks)[:, None, None]
        return ((weights / total) @ v).swapaxes(0, 1)
