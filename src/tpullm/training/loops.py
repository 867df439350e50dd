"""Runs a list of layers as scans, which bounds a gradient's memory and its time to compile."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef
from jaxtyping import Array

Item = TypeVar("Item")
Carry = TypeVar("Carry")


def scan_repeats(apply: Callable[[Item, Carry], Carry], items: Sequence[Item], x: Carry) -> Carry:
    """Compute `x = apply(item, x)` for each pytree. A pattern of like ones is compiled once, as a scan."""

    def one_period(structure: PyTreeDef, x: Carry, leaves: list[Array]) -> tuple[Carry, None]:
        for item in jax.tree.unflatten(structure, leaves):
            x = jax.checkpoint(apply)(item, x)
        return x, None

    flat = map(jax.tree.flatten, items)
    kinds = [(structure, *((leaf.shape, leaf.dtype) for leaf in leaves)) for leaves, structure in flat]
    numbers = {kind: number for number, kind in enumerate(kinds)}
    for start, period, stop in _repeats([numbers[kind] for kind in kinds]):
        step = partial(one_period, jax.tree.structure(items[start : start + period]))
        repeats = [jax.tree.leaves(items[first : first + period]) for first in range(start, stop, period)]
        if len(repeats) == 1:
            x, _ = step(x, repeats[0])
        else:
            x, _ = jax.lax.scan(step, x, jax.tree.map(lambda *arrays: jnp.stack(arrays), *repeats))
    return x


def _repeats(kinds: Sequence[Hashable]) -> Iterator[tuple[int, int, int]]:
    """Cut the list into stretches, as (start, period, stop), each with the pattern that saves the most."""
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
