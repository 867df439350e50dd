"""Who is using an engine: one thread at a time, whose call may be inside another.

Callbacks, signal handlers and finalizers all run in the middle of a call. Nothing here is a flag that a
`finally` must clear, because Ctrl-C can land in one. It is read from the stack and from generators' states,
which the interpreter keeps right.
"""

import inspect
import os
import threading
import weakref
from collections.abc import Callable, Generator
from types import GeneratorType
from typing import Any, TypeVar, cast

from tpullm.base.forking import fork_error
from tpullm.errors import TpullmError
from tpullm.sched.request import Request

T = TypeVar("T")
Rule = Callable[[list[str]], bool]
"""Whether something may be done inside the turns of these names, which come innermost first."""


def never(outer: list[str]) -> bool:
    return False


class CallGuard:
    def __init__(self) -> None:
        self.put_off: list[Callable[[], None]] = []
        self.fork_obstacle: str | None = None
        """Why a forked child could not go on with this engine, if it could not."""
        self._forked = False
        self._lock = threading.RLock()
        self._last_ticket = threading.RLock()
        self._owners: dict[weakref.ref[GeneratorType[Any, None, None]], list[Request]] = {}
        _all_turns.add(self)

    def take(self, name: str, action: Callable[[], T]) -> T:
        """Run `action` alone, after the calls of the threads that asked earlier.

        A lock alone is unfair: the thread that releases it takes it again before another has woken. So each
        caller holds a ticket until it is done, and first waits for the ticket of the one before it.
        """
        if self._forked and self.fork_obstacle:
            raise fork_error(f"the engine's {name}", self.fork_obstacle)
        ticket = ticket_ahead = threading.RLock()
        with ticket:
            if not self.outer():  # a call inside another must not wait for those who wait for that one
                ticket_ahead, self._last_ticket = self._last_ticket, ticket
            with ticket_ahead, self._lock:
                return action()

    def note_fork(self) -> None:
        """Take note, in a forked child, that every other thread is gone."""
        self._forked, self._last_ticket = True, threading.RLock()
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self.fork_obstacle = "another thread was in the middle of a call to this engine at the fork"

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


_all_turns: weakref.WeakSet[CallGuard] = weakref.WeakSet()


def _note_fork() -> None:
    for turns in _all_turns:
        turns.note_fork()


os.register_at_fork(after_in_child=_note_fork)


def names_on_stack(turns: CallGuard) -> list[str]:
    names, frame = [], inspect.currentframe()
    while frame:
        if frame.f_code is CallGuard.take.__code__ and frame.f_locals["self"] is turns:
            names.append(frame.f_locals["name"])
        frame = frame.f_back
    return names
