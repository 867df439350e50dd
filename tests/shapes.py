"""Holds the package to its jaxtyping annotations while the tests run.

jaxtyping's own import hook checks every annotation of every function at every call. That would answer bad
input before the package could, and multiply the time of a step. This one checks arrays' shapes and dtypes.
"""

import ast
import functools
import inspect
import re
import sys
import types
import typing
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.machinery import PathFinder, SourceFileLoader
from typing import Any, NamedTuple

from jaxtyping import AbstractArray, AnnotationError, jaxtyped

CALLS_CHECKED = 50
"""Of each function, in each test."""
MALFORMED_ON_PURPOSE = {"SamplerOutput", "Scores"}
"""The engine must refuse these itself, when an executor gets them wrong."""

calls = Counter()
violations = []
"""They are not raised, since the engine would take an exception for one request's failure."""


class Described(NamedTuple):
    shape: tuple
    dtype: Any


def install():
    assert "tpullm" not in sys.modules, "it is too late to check its shapes"
    sys.meta_path.insert(0, _Finder)


def checked(target):
    """A function, a dataclass or a NamedTuple, whose calls are checked if its annotations have arrays."""
    if not isinstance(target, type):
        return _checked_function(target, target)
    if target.__name__ not in MALFORMED_ON_PURPOSE:
        if issubclass(target, tuple) and "__new__" in vars(target):
            target.__new__ = staticmethod(_checked_function(target.__new__, target))
        elif "__dataclass_fields__" in vars(target) and "__init__" in vars(target):
            target.__init__ = _checked_function(target.__init__, target)
    return target


def _checked_function(function, owner):
    hints = {key: hint for key, hint in function.__annotations__.items() if _has_arrays(hint)}
    if not hints:
        return function
    where, signature = f"{owner.__module__}.{owner.__qualname__}", inspect.signature(function)

    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        result = function(*arguments, **keywords)
        calls[where] += 1
        if calls[where] <= CALLS_CHECKED and not _is_rebuilt_by_jax(function):
            values = signature.bind(*arguments, **keywords).arguments | {"return": result}
            together, apart = [], []
            for key, hint in hints.items():
                for own, array, is_item in _arrays(hint, values.get(key)):
                    (apart if is_item else together).append((key, own, array))
            # The items of a list or a dict need not be of one size.
            for arrays in [tuple(together), *((entry,) for entry in apart)]:
                if problem := _first_misfit(arrays):
                    violations.append(f"{where}: {problem}")
        return result

    return wrapper


def _is_rebuilt_by_jax(function):
    """`vmap`, `scan` and `tree.map` put arrays with other axes into the records that they are given."""
    caller = sys._getframe(2).f_globals.get("__name__", "")
    return function.__name__ in ("__new__", "__init__") and caller.startswith("jax")


def _is_array(hint):
    return isinstance(hint, type) and issubclass(hint, AbstractArray)


def _has_arrays(hint):
    return _is_array(hint) or any(map(_has_arrays, typing.get_args(hint)))


def _arrays(hint, value, is_item=False):
    """Each array in `value`, after its annotation and before whether it is an item of a collection."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if _is_array(hint):
        if hasattr(value, "shape") and hasattr(value, "dtype"):
            yield hint, Described(tuple(value.shape), value.dtype), is_item
    elif origin in (typing.Union, types.UnionType):
        # Which of several shapes is meant cannot be told.
        if len({getattr(part, "dim_str", part) for part in parts if _has_arrays(part)}) == 1:
            yield from _arrays(next(filter(_has_arrays, parts)), value, is_item)
    elif origin is tuple and isinstance(value, tuple) and ... not in parts:
        for part, item in zip(parts, value, strict=False):
            yield from _arrays(part, item, is_item)
    elif origin in (tuple, list, Sequence) and isinstance(value, (tuple, list)):
        for item in value:
            yield from _arrays(parts[0], item, is_item=True)
    elif origin in (dict, Mapping) and isinstance(value, Mapping):
        for item in value.values():
            yield from _arrays(parts[1], item, is_item=True)


@functools.cache
def _first_misfit(arrays):
    with jaxtyped("context"):
        # Axes such as "tokens+1" come last, when their names are known.
        for key, hint, array in sorted(arrays, key=lambda entry: bool(_FORMULA.search(entry[1].dim_str))):
            try:
                fits = isinstance(array, hint.dtype[Any, hint.dim_str])
            except (AnnotationError, SyntaxError):  # no other axis has those names, so the formula is a name
                named = _FORMULA.sub(lambda found: "n" + re.sub(r"\W", "_", found[0]), hint.dim_str)
                fits = isinstance(array, hint.dtype[Any, named])
            if not fits:
                others = ", ".join(f"{key} {array.shape}" for key, _, array in arrays)
                return f"{key} is {array.dtype}{array.shape}, not {hint.__name__}, among {others}"
    return None


_FORMULA = re.compile(r"\S*\w[-+*/]\S+")


class _Loader(SourceFileLoader):
    def get_code(self, name):
        """Never from the cached bytecode, nor into it."""
        tree = ast.parse(self.get_source(name), self.path)
        decorator = "__import__('tests.shapes').shapes.checked"
        for node in list(ast.walk(tree)):
            if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                added = ast.parse(decorator, mode="eval").body
                for part in ast.walk(added):
                    ast.copy_location(part, node)
                # It wraps a function before anything else does, and a class when it is complete.
                node.decorator_list.insert(
                    0 if isinstance(node, ast.ClassDef) else len(node.decorator_list), added
                )
        return compile(tree, self.path, "exec", dont_inherit=True)


class _Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        spec = super().find_spec(name, path, target) if name.startswith("tpullm.") else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _Loader(name, spec.origin)
        return spec
