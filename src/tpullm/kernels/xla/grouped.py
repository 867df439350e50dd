"""Runs each expert on its own rows, and gives that a gradient.

This is a loop with an iteration for each `tile` rows of a group, and none for an empty group.
`lax.ragged_dot` would multiply every row by every expert on a CPU, and would need them all dequantized.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jaxtyping import Array, Float, Int, Shaped

from tpullm.kernels.operands import DeviceMatrix

Rows = Float[Array, "rows hidden"]
Counts = Int[Array, "groups"]
Index = Int[Array, ""]
Experts = Callable[[Rows, Index | None], Rows]
"""A pytree of stacks. It is called with None if its arrays are already one expert's."""
Unflatten = Callable[[list[Array]], Experts]
State = TypeVar("State")
LOOP = "each_expert"
"""The loop's name, in a profile and in a count of bytes."""


def dispatch(
    run: Callable[[Rows, Counts, Int[Array, "rows"]], Rows],
    x: Float[Array, "tokens hidden"],
    experts: Int[Array, "tokens k"],
    num_experts: int,
    weights: Float[Array, "tokens k"] | None,
) -> Float[Array, "tokens k hidden"]:
    """Call `run(rows, counts, tokens)` with a row for each choice, sorted by expert, and undo the sort.

    Rows whose expert is `num_experts` sort last, and are not run. `weights` multiply the rows beforehand.
    """
    order = jnp.argsort(experts.ravel())
    tokens = order // experts.shape[1]
    rows = x[tokens] if weights is None else x[tokens] * weights.ravel()[order, None]
    counts = (experts.reshape(-1, 1) == jnp.arange(num_experts)).sum(axis=0)
    return run(rows, counts, tokens)[jnp.argsort(order)].reshape(*experts.shape, -1)


def run_experts(experts: Experts, rows: Rows, counts: Counts, tile: int) -> Rows:
    """Run `grouped` on experts. JAX cannot reverse a loop of unknown length, so its gradient is by hand."""
    stacks, structure = jax.tree.flatten(experts)
    return _run(partial(jax.tree.unflatten, structure), tile, stacks, rows, counts)


def grouped(run: Callable[[Rows, Index], Rows], rows: Rows, counts: Counts, tile: int) -> Rows:
    """Call `run(rows, group)` over rows sorted by group. Rows past the last group come back as anything."""
    padded = jnp.pad(rows, ((0, tile), (0, 0)))

    def run_tile(group: Index, start: Index, results: Rows) -> Rows:
        # A tile may run over into later groups' rows. Their own tiles come later and overwrite them.
        result = run(jax.lax.dynamic_slice_in_dim(padded, start, tile), group)
        return jax.lax.dynamic_update_slice_in_dim(results, result, start, 0)

    return _each_tile(run_tile, counts, tile, jnp.zeros_like(padded))[: len(rows)]


def product(
    x: Float[Array, "rows in"], stack: Float[Array, "count _ _"], counts: Counts | None, *, transposed: bool
) -> Float[Array, "rows out"]:
    """Multiply each group's rows by its matrix, or by the transpose, in float32. Later rows become zeros."""
    stack = (stack.swapaxes(1, 2) if transposed else stack).astype(jnp.float32)
    if counts is None:
        return x @ stack[0]
    rows, ends = jnp.arange(len(x))[:, None], jnp.cumsum(counts)
    return jnp.einsum("rg,ri,gio->ro", (ends - counts <= rows) & (rows < ends), x, stack)


def picked(stack: Shaped[Array, "count *shape"], index: Int[Array, ""]) -> Shaped[Array, "*shape"]:
    """Take `stack[index]`, for which XLA's CPU compiler would widen a whole stack of narrow floats."""

    def as_integers(stack: Array, index: Array) -> Array:
        stack, index = jax.lax.optimization_barrier((stack, index))  # keeps the cast inside a loop
        return stack.view(f"u{stack.dtype.itemsize}")[index].view(stack.dtype)

    return jax.lax.platform_dependent(stack, index, cpu=as_integers, default=operator.getitem)


def picked_matrix(stack: DeviceMatrix, expert: Int[Array, ""]) -> DeviceMatrix:
    """Take one expert's weight, with its scales, bias and order."""
    return DeviceMatrix(stack.form, *jax.tree.map(partial(picked, index=expert), stack[1:]))


def owners(counts: Counts, num_rows: int) -> Int[Array, "rows"]:
    """Return each row's group. Rows past the last group are given to it."""
    return (jnp.arange(num_rows)[:, None] >= jnp.cumsum(counts)[:-1]).sum(axis=1)


def _each_tile(run: Callable[[Index, Index, State], State], counts: Counts, tile: int, state: State) -> State:
    tiles = -(-counts // tile)
    tile_ends, starts = jnp.cumsum(tiles), jnp.cumsum(counts) - counts

    def body(index: Index, state: State) -> State:
        group = (tile_ends <= index).sum()
        return run(group, starts[group] + (index - tile_ends[group] + tiles[group]) * tile, state)

    with jax.named_scope(LOOP):
        return jax.lax.fori_loop(0, tile_ends[-1], body, state)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _run(build: Unflatten, tile: int, stacks: list[Array], rows: Rows, counts: Counts) -> Rows:
    return grouped(build(stacks), rows, counts, tile)


def _forward(
    build: Unflatten, tile: int, stacks: list[CustomVJPPrimal], rows: CustomVJPPrimal, counts: CustomVJPPrimal
) -> tuple[Rows, tuple]:
    values = [stack.value for stack in stacks]
    trained = {i: stack.value for i, stack in enumerate(stacks) if stack.perturbed}  # none, under LoRA
    return _run(build, tile, values, rows.value, counts.value), (values, trained, rows.value, counts.value)


def _backward(build: Unflatten, tile: int, saved: tuple, slopes: Rows) -> tuple:
    stacks, trained, rows, counts = saved
    if isinstance(slopes, SymbolicZero):
        return [None] * len(stacks), None, None
    padded, slopes = (jnp.pad(array, ((0, tile), (0, 0))) for array in (rows, slopes))
    ends = jnp.cumsum(counts)

    def run_tile(group: Index, start: Index, totals: tuple[dict[int, Array], Rows]) -> tuple:
        def tile_of(array: Rows) -> Float[Array, "tile hidden"]:
            in_group = start + jnp.arange(tile) < ends[group]
            return jnp.where(in_group[:, None], jax.lax.dynamic_slice_in_dim(array, start, tile), 0)

        def expert(weights: dict[int, Array], x: Rows) -> Rows:
            return build([weights.get(i, array) for i, array in enumerate(arrays)])(x, None)

        arrays = [picked(stack, group) for stack in stacks]
        _, pull_back = jax.vjp(expert, {i: arrays[i] for i in trained}, tile_of(padded))
        by_weight, by_row = pull_back(tile_of(slopes))
        by_stack = {i: total.at[group].add(by_weight[i]) for i, total in totals[0].items()}
        return by_stack, jax.lax.dynamic_update_slice_in_dim(totals[1], by_row, start, 0)

    zeros = {i: jnp.zeros(stack.shape, jnp.float32) for i, stack in trained.items()}
    by_stack, by_row = _each_tile(run_tile, counts, tile, (zeros, jnp.zeros_like(padded)))
    narrowed = [by_stack[i].astype(stack.dtype) if i in trained else None for i, stack in enumerate(stacks)]
    return narrowed, by_row[: len(rows)], None


_run.defvjp(_forward, _backward, symbolic_zeros=True)
