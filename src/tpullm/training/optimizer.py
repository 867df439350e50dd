"""Steps an Optax optimizer in place, so that its state is never in memory twice."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from tpullm.training.weights import Tree


class Optimizer:
    def __init__(self, rule: optax.GradientTransformation, values: Tree, place: Callable[[Any], Any]) -> None:
        self._rule, self._step = rule, jax.jit(self._stepped, donate_argnums=(1, 2))
        seen = set(map(id, jax.tree.leaves(values)))

        def own(leaf: object) -> object:
            """Some optimizers start from the weights themselves, or hold one array twice."""
            if isinstance(leaf, jax.Array) and id(leaf) in seen:
                return jnp.copy(leaf)
            seen.add(id(leaf))
            return leaf

        self.state = place(jax.tree.map(own, rule.init(values)))

    def step(self, values: Tree, gradient: Tree) -> Tree:
        """Return the new values, which take the memory of `gradient`. The old ones stay as they are."""
        values, self.state = self._step(values, gradient, self.state)
        return values

    def _stepped(self, values: Tree, gradient: Tree, state: Any) -> tuple[Tree, Any]:
        updates, state = self._rule.update(gradient, state, values)
        return optax.apply_updates(values, updates), state
