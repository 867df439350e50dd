"""A batch of token ids and its mask: the checks of both, and where each token lies in its text.

A mask is 0 on padding. Any other number is a segment id, and the tokens of a row that share one are a text.
"""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from tpullm.base.arguments import request_check
from tpullm.errors import RequestError
from tpullm.kernels.operands import Chunks, Texts
from tpullm.kernels.xla.recurrent import CHUNK

Matrix = Shaped[Array | np.ndarray, "batch length"]
Integers = Int[Array, "batch length"]

_INVALID = -1


def checked_batch(token_ids: object, mask: object, vocab_size: int) -> tuple[Matrix, Matrix]:
    """Return int32 token ids, of which those outside the vocabulary are negative, and segment ids."""
    ids = _matrix("token_ids", token_ids, "iu")
    segments = np.ones(ids.shape, np.int32) if mask is None else checked_segments(mask)
    if ids.shape != segments.shape:
        raise RequestError(
            f"token_ids has shape {ids.shape} and mask has shape {segments.shape}; they must agree"
        )
    if isinstance(ids, jax.Array):
        ids = ids.astype(np.int32)
        return jnp.where(ids < vocab_size, ids, _INVALID), segments
    known = (ids >= 0) & (ids < vocab_size)
    if isinstance(segments, np.ndarray) and (wrong := ids[~known & (segments > 0)]).size:
        raise request_check.refuse("token_ids", int(wrong[0]), f"from 0 to {vocab_size - 1}")
    return np.where(known, ids.astype(np.int32), _INVALID), segments


def checked_segments(mask: object) -> Matrix:
    """Return a mask as int32 segment ids. A traced one cannot be refused, so a wrong value is negative."""
    values = _matrix("mask", mask, "biuf")
    if isinstance(values, jax.Array):
        return _as_segments(values, jnp)
    with np.errstate(invalid="ignore"):
        segments = _as_segments(values, np)
    if (segments < 0).any():
        raise RequestError(
            f"mask holds {values[segments < 0][0]}, and must hold 0 on padding and 1 on real tokens, or a "
            "whole number below 2**31 for each packed text; it is not added to scores and weighs no loss"
        )
    for row, row_segments in enumerate(segments):
        ids = [int(row_segments[columns[0]]) for columns in columns_of_texts(row_segments)]
        if len(set(ids)) < len(ids):
            raise RequestError(
                f"in row {row} of mask, a segment id comes back after another, so it is unclear whether it "
                "is the same text; give each text an id of its own, and keep its tokens together"
            )
    return segments


def require_scorable(segments: Matrix) -> None:
    """Refuse a mask in which each token is a text, as it is if token ids or positions are given for one."""
    if isinstance(segments, np.ndarray) and segments.max() > 1:
        lengths = [len(columns) for row in segments for columns in columns_of_texts(row)]
        if max(lengths) == 1:
            raise RequestError(
                "each token has a segment id of its own in mask, so none follows another and nothing could "
                "be scored; give the tokens of one text the same number, such as 1"
            )


def columns_of_texts(segments: Int[Array | np.ndarray, "length"]) -> list[Int[np.ndarray, "_"]]:
    """Return the columns of each text in one row."""
    columns = np.flatnonzero(segments)
    return np.split(columns, np.flatnonzero(np.diff(segments[columns])) + 1) if len(columns) else []


@jax.jit
def prepared(ids: Integers, segments: Integers) -> tuple[Integers, Texts, Bool[Array, "batch"]]:
    """Return ids that can all be looked up, where they lie, and the rows that only tracing let through."""
    real, starts = segments > 0, _starts(segments)
    counts = jnp.cumsum(real, axis=1)
    counts_at_start = jax.lax.cummax(jnp.where(starts, counts, 0), axis=1)
    length = ids.shape[1]
    columns = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), ids.shape)
    before = jnp.pad(_latest_real(real)[:, :-1], ((0, 0), (1, 0)))
    later_starts = jnp.pad(
        jnp.where(starts, columns, length)[:, 1:], ((0, 0), (0, 1)), constant_values=length
    )
    texts = Texts(
        positions=counts - counts_at_start,  # padding has that of the real token before it
        parents=jnp.where(real & ~starts, before, -1),
        ends=jnp.where(real, jax.lax.cummin(later_starts, axis=1, reverse=True), 0),
        last_visible=columns,
        chunks=_chunks(jnp.where(real, columns, length)),
    )

    first_ids = jnp.sort(jnp.where(starts, segments, 0), axis=1)
    repeated = (first_ids[:, 1:] == first_ids[:, :-1]) & (first_ids[:, 1:] > 0)
    invalid = ((segments < 0) | real & (ids < 0)).any(axis=1) | repeated.any(axis=1)
    return jnp.where(real & (ids >= 0), ids, 0), texts, invalid


@jax.jit
def with_nan_in(rows: Bool[Array, "batch"], x: Float[Array, "batch *rest"]) -> Float[Array, "batch *rest"]:
    """Multiply these rows by NaN. Unlike a selection, that shows in the gradient too."""
    return x * jnp.where(rows, jnp.nan, 1).reshape(-1, *[1] * (x.ndim - 1))


def _chunks(columns: Integers) -> Chunks:
    """Cut each row's real tokens into runs, of which each goes on from the one before."""
    batch, length = columns.shape
    size = min(CHUNK, length)
    runs = jnp.pad(jnp.sort(columns, axis=1), ((0, 0), (0, -length % size)), constant_values=length)
    latest = jnp.zeros(runs.shape[1] // size, jnp.int32)
    return Chunks(runs.reshape(batch, -1, size), latest, latest)


def _as_segments(mask: Matrix, xp: ModuleType) -> Matrix:
    segments = mask.astype(np.int32)  # what it cannot hold changes, and a negative number stays invalid
    return xp.where(segments == mask, segments, _INVALID)


def _latest_real(real: Bool[Array, "batch length"]) -> Integers:
    """Return the column of the last real token up to each one, or 0 where there is none."""
    return jax.lax.cummax(jnp.where(real, jnp.arange(real.shape[1]), 0), axis=1)


def _starts(segments: Integers) -> Bool[Array, "batch length"]:
    """Return whether each token is the first of its text."""
    real = segments > 0
    latest = jnp.take_along_axis(segments, _latest_real(real), axis=1)
    return real & (segments != jnp.pad(latest[:, :-1], ((0, 0), (1, 0))))


def _matrix(name: str, value: object, kinds: str) -> Matrix:
    """Return a NumPy array if the values can be read here."""
    wanted = "a [batch, length] array of integers, with shorter rows padded"
    unreadable = isinstance(value, jax.core.Tracer) or (
        isinstance(value, jax.Array) and not value.is_fully_addressable
    )
    try:
        array = value if unreadable else np.asarray(value)
    except (ValueError, TypeError):
        raise request_check.refuse(name, value, wanted) from None
    if array.ndim != 2 or array.dtype.kind not in kinds:  # type: ignore[attr-defined]
        raise request_check.refuse(name, value, wanted)
    return array  # type: ignore[return-value]
