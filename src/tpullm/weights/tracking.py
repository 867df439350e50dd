"""Arrays that remember how they were made from a checkpoint's tensors.

A layer reshapes, transposes, slices and joins tensors with plain NumPy. Each such call on a `TrackedArray`
extends its `Recipe`, so the same calls can be made again on other values, and no layer describes them twice.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partialmethod
from operator import methodcaller
from typing import Any

import jax
import numpy as np

ReadTensor = Callable[[str], np.ndarray]


@dataclass(frozen=True, slots=True)
class Recipe:
    """How an array is made from stored tensors. It holds none of their values."""

    names: tuple[str, ...] = ()
    replay: Callable[[ReadTensor], np.ndarray] | None = None
    """None if a step was not recorded, as quantizing is not."""


def recipe_of(array: object) -> Recipe:
    return array.recipe if isinstance(array, TrackedArray) else Recipe()


def tracked(array: np.ndarray, recipe: Recipe) -> np.ndarray:
    view = array.view(TrackedArray)
    view.recipe = recipe
    if recipe.replay:  # a change in place would not be in the recipe
        view.flags.writeable = False
    return view


def _call(function: Callable, args: tuple, kwargs: Mapping[str, object]) -> Any:
    """Call a NumPy function on plain arrays, and give its result a recipe that makes the same call."""
    leaves, structure = jax.tree.flatten((args, kwargs))

    def call_with(arguments: list[object]) -> Any:
        new_args, new_kwargs = jax.tree.unflatten(structure, arguments)
        return function(*new_args, **new_kwargs)

    result = call_with([np.asarray(x) if isinstance(x, TrackedArray) else x for x in leaves])
    template = [x.recipe if isinstance(x, TrackedArray) else x for x in leaves]
    inputs = [x for x in template if isinstance(x, Recipe)]
    names = tuple(dict.fromkeys(name for recipe in inputs for name in recipe.names))
    is_repeatable = all(map(_is_repeatable, template)) and kwargs.get("out") is None

    def replay(read: ReadTensor) -> Any:
        return call_with([x.replay(read) if isinstance(x, Recipe) and x.replay else x for x in template])

    def track(output: object, make: Callable[[ReadTensor], np.ndarray]) -> object:
        if not isinstance(output, np.ndarray):
            return output
        return tracked(output, Recipe(names, make if is_repeatable else None))

    if type(result) in (list, tuple):  # as from np.split
        return type(result)(track(x, lambda read, i=i: replay(read)[i]) for i, x in enumerate(result))  # type: ignore[misc]
    return track(result, replay)


def _is_repeatable(argument: object) -> bool:
    """Untracked floats may have come from a tensor, as `x.max()` does, and would go stale in an update."""
    if isinstance(argument, Recipe):
        return argument.replay is not None
    is_numeric = isinstance(argument, float | np.generic | np.ndarray)
    return not is_numeric or np.asarray(argument).dtype.kind in "biu"


class TrackedArray(np.ndarray):
    recipe = Recipe()

    def __array_finalize__(self, parent: np.ndarray | None) -> None:
        """An array that is made in some way not listed below keeps only its tensors' names."""
        if isinstance(parent, TrackedArray):
            self.recipe = Recipe(parent.recipe.names)

    def __array_function__(self, function: Callable, types: object, args: Any, kwargs: Any) -> Any:
        return _call(function, args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return _call(getattr(ufunc, method), args, kwargs)

    def _method(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(argument, TrackedArray) for argument in args):
            return _call(getattr(np.ndarray, name), (self, *args), kwargs)
        # Each of thousands of experts comes this way, so it is kept cheaper than `_call`.
        step, before = methodcaller(name, *args, **kwargs), self.recipe.replay
        result = step(np.asarray(self))
        if not isinstance(result, np.ndarray):
            return result
        return tracked(result, Recipe(self.recipe.names, before and (lambda read: step(before(read)))))

    __getitem__: Any = partialmethod(_method, "__getitem__")
    copy: Any = partialmethod(_method, "copy")
    flatten: Any = partialmethod(_method, "flatten")
    ravel: Any = partialmethod(_method, "ravel")
    repeat: Any = partialmethod(_method, "repeat")
    reshape: Any = partialmethod(_method, "reshape")
    squeeze: Any = partialmethod(_method, "squeeze")
    swapaxes: Any = partialmethod(_method, "swapaxes")
    take: Any = partialmethod(_method, "take")
    transpose: Any = partialmethod(_method, "transpose")
    T: Any = property(lambda self: self.transpose())

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        result = self._method("astype", dtype, *args, **kwargs)
        # Widening changes no value, so saving has no step to undo.
        return tracked(result, self.recipe) if result.dtype in (np.float32, np.float64) else result
