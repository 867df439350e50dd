"""Loops that bound a gradient's memory and its time to compile. Each turn is recomputed on the way back."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

Item = TypeVar("Item")
Carry = TypeVar("Carry")


def through(apply: Callable[[Item, Carry], Carry], items: Sequence[Item], x: Carry) -> Carry:
    """`x = apply(item, x)` for each pytree in turn. A pattern of like ones is compiled once, as a loop."""
    flat = [jax.tree.flatten(item) for item in items]
    kinds = [(structure, *((a.shape, a.dtype) for a in leaves)) for leaves, structure in flat]
    numbers = {kind: number for number, kind in enumerate(kinds)}
    for start, period, stop in _repeats([numbers[kind] for kind in kinds]):
        structures = [structure for _, structure in flat[start : start + period]]

        def turn(x: Carry, leaves: list[list[Array]], structures: list = structures) -> tuple[Carry, None]:
            for structure, own in zip(structures, leaves, strict=True):
                x = jax.checkpoint(apply)(jax.tree.unflatten(structure, own), x)
            return x, None

        turns = [[leaves for leaves, _ in flat[at : at + period]] for at in range(start, stop, period)]
        if len(turns) == 1:
            x, _ = turn(x, turns[0])
        else:
            x, _ = jax.lax.scan(turn, x, jax.tree.map(lambda *arrays: jnp.stack(arrays), *turns))
    return x


def _repeats(kinds: Sequence[Hashable]) -> Iterator[tuple[int, int, int]]:
    """Stretches as (start, period, stop). Each has the pattern whose repeats save the most."""
    start = 0
    while start < len(kinds):
        best = (1, start + 1)
        for period in range(1, (len(kinds) - start) // 2 + 1):
            stop = start + period
            while kinds[stop : stop + period] == kinds[start : start + period]:
                stop += period
            best = max(best, (period, stop), key=lambda stretch: stretch[1] - stretch[0])
        yield start, *best
        start = best[1]
