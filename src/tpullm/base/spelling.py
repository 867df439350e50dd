"""Refuses a user's object whose optional method is misspelt, since nothing would ever call it."""

import re
from collections.abc import Collection
from difflib import SequenceMatcher

from tpullm.errors import ConfigError

_LEAST_SIMILARITY = 0.8


def refuse_misspelt(plugin: object, methods: Collection[str] = (), attributes: Collection[str] = ()) -> None:
    """Raise ConfigError if `plugin` lacks one of these optional members, and has a name much like it."""
    present = dir(plugin)
    unknown = [name for name in present if name not in (*methods, *attributes) and not name.startswith("_")]
    for wanted in (name for name in (*methods, *attributes) if name not in present):
        for name in unknown:
            if wanted in methods:
                # `drop` and `grant_tokens` are wrong too, but data may have any name.
                same_verb = _words(name)[0] == _words(wanted)[0]
                misspelt = (same_verb or _is_close(name, wanted)) and callable(getattr(plugin, name, None))
            else:
                misspelt = _is_close(name, wanted)
            if misspelt:
                raise ConfigError(
                    f"{type(plugin).__name__} has {name!r}, which the engine would ignore; did you mean "
                    f"{wanted!r}? If it is for the object's own use, name it '_{name}'"
                )


def _words(name: str) -> list[str]:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower().split("_")


def _is_close(name: str, wanted: str) -> bool:
    """Say whether a name is a slip for `wanted`. One with another initial means something else."""
    letters, wanted_letters = "".join(_words(name)), "".join(_words(wanted))
    similarity = SequenceMatcher(None, letters, wanted_letters).ratio()
    return letters[0] == wanted_letters[0] and similarity >= _LEAST_SIMILARITY
