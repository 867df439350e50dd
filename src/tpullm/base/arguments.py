"""Checks on what users pass, with errors that name the value and the limit."""

import difflib
import functools
import inspect
import math
import numbers
import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

import numpy as np

from tpullm.errors import ConfigError, RequestError, TpullmError

P = ParamSpec("P")
R = TypeVar("R")
_LEAST_SIMILARITY = 0.8
_WORD_BREAK = re.compile(r"_|(?<=[a-z])(?=[A-Z])")


@dataclass(frozen=True)
class Checks:
    """Each check returns its value as a built-in type, or raises `error`."""

    error: type[TpullmError]

    def refuse(self, name: str, value: object, wanted: str) -> TpullmError:
        return self.error(f"{name} must be {wanted}, got {reprlib.repr(value)}")

    def integer(self, name: str, value: object, low: float = -math.inf, high: float = math.inf) -> int:
        if isinstance(value, numbers.Integral) and type(value) is not bool and low <= int(value) <= high:
            return int(value)
        raise self.refuse(name, value, "an integer" + _range(low, high))

    def number(
        self, name: str, value: object, low: float = -1e30, high: float = 1e30, *, above: bool = False
    ) -> float:
        real = isinstance(value, (int, float, np.integer, np.floating)) and not isinstance(value, bool)
        if not real or not low <= value <= high or (above and value == low):  # type: ignore[operator]
            raise self.refuse(name, value, "a number" + _range(low, high, above))
        return float(value)  # type: ignore[arg-type]

    def flag(self, name: str, value: object) -> bool:
        if not isinstance(value, (bool, np.bool_)):
            raise self.refuse(name, value, "True or False")
        return bool(value)

    def choice(self, name: str, value: object, choices: Sequence[str | None]) -> None:
        if not (value is None or isinstance(value, str)) or value not in choices:
            raise self.refuse(name, value, "one of " + ", ".join(map(repr, choices)))

    def optional_text(self, name: str, value: object) -> str | None:
        if value is None or isinstance(value, str):
            return value
        raise self.refuse(name, value, "a string")

    def items(self, name: str, value: object, wanted: str) -> tuple:
        if isinstance(value, (str, bytes, Mapping)) or not isinstance(value, Iterable):
            raise self.refuse(name, value, wanted)
        try:
            return tuple(value)
        except TypeError:  # an array with no axes claims to be iterable
            raise self.refuse(name, value, wanted) from None

    def texts(self, name: str, value: object) -> tuple[str, ...]:
        wanted = "a string or a list of strings, none of them empty"
        items = (value,) if isinstance(value, str) else self.items(name, value, wanted)
        if not all(isinstance(item, str) and item for item in items):
            raise self.refuse(name, value, wanted)
        return items

    def function(self, name: str, value: object) -> Callable:
        if not callable(value):
            raise self.refuse(name, value, "a function")
        return value

    def functions(self, name: str, value: object) -> dict[str, Callable]:
        if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
            raise self.refuse(name, value, "a dict from names to functions")
        return {key: self.function(f"{name}[{key!r}]", item) for key, item in value.items()}

    def token_ids(self, name: str, value: object, vocab_size: float = math.inf) -> tuple[int, ...]:
        if is_array(value):
            value = np.asarray(value).tolist()
        ids = self.items(name, value, "a list of token ids")
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocab_size:
            return ids
        return tuple(self.integer(f"{name}[{i}]", id_, 0, vocab_size - 1) for i, id_ in enumerate(ids))

    def floats(self, name: str, value: object, *axes: str) -> np.ndarray:
        """Return a finite float32 copy, with one dimension for each of `axes`."""
        wanted = f"an array of numbers, [{', '.join(axes)}]"
        try:
            with np.errstate(over="ignore"):
                array = np.asarray(value).astype(np.float32, casting="same_kind")
        except (TypeError, ValueError, RuntimeError) as error:
            raise self.error(f"{name} must be {wanted}: {error}") from None
        if array.ndim != len(axes):
            raise self.error(f"{name} must be {wanted}, got shape {array.shape}")
        if not np.isfinite(array).all():
            raise self.error(f"{name} holds NaN, an infinity or a number too large for float32")
        return array

    def names(
        self, owner: str, names: Iterable[object], known: Sequence[str], advice: Mapping[str, str]
    ) -> None:
        """Refuse a name that `owner` does not take, with `advice` for it or else the closest known name."""
        for name in map(str, names):
            if name not in known:
                close = difflib.get_close_matches(name, known, 1)
                guess = f"did you mean {close[0]!r}?" if close else "it takes " + ", ".join(known)
                raise self.error(f"{owner} does not take {name!r}: {advice.get(name, guess)}")

    def keywords(self, advice: Mapping[str, str]) -> Callable[[Callable[P, R]], Callable[P, R]]:
        """Decorate a method, so that an unknown keyword gets the right name or `advice`."""

        def decorate(method: Callable[P, R]) -> Callable[P, R]:
            known = list(inspect.signature(method).parameters)[1:]
            suffix = "" if method.__name__ == "__init__" else f".{method.__name__}"

            @functools.wraps(method)
            def checked(*args: P.args, **kwargs: P.kwargs) -> R:
                self.names(type(args[0]).__name__ + suffix, kwargs, known, advice)
                return method(*args, **kwargs)

            return checked

        return decorate


config_check = Checks(ConfigError)
request_check = Checks(RequestError)


def is_array(value: object) -> bool:
    """Recognize NumPy's, JAX's and PyTorch's arrays, without importing the last two."""
    return hasattr(value, "__array__")


def _range(low: float, high: float, above: bool = False) -> str:
    limits = [f"{'above' if above else 'at least'} {low}"] if low > -math.inf else []
    limits += [f"at most {high}"] if high < math.inf else []
    return f" ({' and '.join(limits)})" if limits else ""


def refuse_misspelt(plugin: object, methods: Collection[str] = (), attributes: Collection[str] = ()) -> None:
    """Refuse a user's object whose optional member is misspelt, since nothing would ever use it."""
    present = dir(plugin)
    unknown = [name for name in present if name not in (*methods, *attributes) and not name.startswith("_")]
    for wanted in (name for name in (*methods, *attributes) if name not in present):
        for name in unknown:
            if wanted in methods:
                # `drop` and `grant_tokens` are wrong too, but data may have any name.
                same_verb = _WORD_BREAK.split(name)[0].lower() == wanted.split("_")[0]
                misspelt = (same_verb or _is_close(name, wanted)) and callable(getattr(plugin, name, None))
            else:
                misspelt = _is_close(name, wanted)
            if misspelt:
                raise ConfigError(
                    f"{type(plugin).__name__} has {name!r}, which the engine would ignore; did you mean "
                    f"{wanted!r}? If it is for the object's own use, name it '_{name}'"
                )


def bare_name(name: str) -> str:
    """Return a name without case or punctuation, so that `maxTokens` is `max_tokens`."""
    return re.sub(r"[\W_]", "", name).lower()


def _is_close(name: str, wanted: str) -> bool:
    """Say whether a name is a slip for `wanted`. One with another initial means something else."""
    letters, wanted_letters = bare_name(name), bare_name(wanted)
    similarity = difflib.SequenceMatcher(None, letters, wanted_letters).ratio()
    return letters.startswith(wanted_letters[0]) and similarity >= _LEAST_SIMILARITY
