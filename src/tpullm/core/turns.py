"""Who is using an engine: one thread at a time, whose call may be inside another.

Callbacks, signal handlers and finalizers all run in the middle of a call. Nothing here is a flag that a
`finally` must clear, because Ctrl-C can land in one. It is read from the stack and from generators' states,
which the interpreter keeps right.
"""

import inspect
import threading
import weakref
from collections.abc import Callable, Generator
from types import GeneratorType
from typing import Any, TypeVar, cast

from tpullm.errors import TpullmError
from tpullm.samples.request import Request

T = TypeVar("T")
Rule = Callable[[list[str]], bool]
"""Whether something may be done inside the turns of these names, which come innermost first."""


def never(outer: list[str]) -> bool:
    return False


class Turns:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.put_off: list[Callable[[], None]] = []
        self._owners: dict[weakref.ref[GeneratorType[Any, None, None]], list[Request]] = {}

    def take(self, name: str, action: Callable[[], T]) -> T:
        with self.lock:
            return action()

    def outer(self) -> list[str]:
        """The turns around the one that asks."""
        return names_on_stack(self)[1:]

    def require(self, allowed: Rule) -> None:
        name, *outer = names_on_stack(self)
        if outer and not allowed(outer):
            raise TpullmError(
                f"{name}() cannot run here, in the middle of another call to the same engine; "
                "call it between steps, or on another engine"
            )

    def soon(self, change: Callable[[], None], allowed: Rule) -> None:
        """Make a change now, or put it off. One that is interrupted is repeated."""
        if (outer := self.outer()) and not allowed(outer):
            self.put_off.append(change)
        else:
            change()

    def owning(self, owner: Generator[T, None, None], requests: list[Request]) -> Generator[T, None, None]:
        """Once `owner` has ended, however that was, whatever it put in `requests` is abandoned."""
        self._owners[weakref.ref(cast("GeneratorType[T, None, None]", owner))] = requests
        return owner

    def catch_up(self, discard: Callable[[list[Request]], None]) -> None:
        for reference in list(self._owners):
            if (owner := reference()) is None or owner.gi_frame is None:
                discard(self._owners[reference])
                del self._owners[reference]
        while self.put_off:
            self.put_off[0]()
            del self.put_off[:1]

    def forget(self) -> None:
        self.put_off, self._owners = [], {}


def names_on_stack(turns: Turns) -> list[str]:
    names, frame = [], inspect.currentframe()
    while frame:
        if frame.f_code is Turns.take.__code__ and frame.f_locals["self"] is turns:
            names.append(frame.f_locals["name"])
        frame = frame.f_back
    return names
