"""Lets one call at a time into an engine, in order of arrival, and tells a call that it is inside another.

Callbacks, signal handlers and finalizers all run in the middle of a call, and Ctrl-C can land on any line,
even in a `finally`. So clean-up written in Python might be skipped. Instead, each call holds a lock of its
own, which the interpreter itself releases as the `with` block ends.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext

from tpullm.base.forking import fork_error
from tpullm.errors import TpullmError

# The stages of a step that run a user's code. What that code may ask of the engine depends on the stage.
PLANNING, EXECUTING, DRAFTING = "planning", "executing", "drafting"
SHARING = "shared step"
"""Keeps other threads out between the decision to step and the step. It does not count as an outer call."""


class CallGuard:
    def __init__(self) -> None:
        self.num_calls = 0
        self.fork_obstacle: str | None = None
        """Why a forked child could not go on with this engine, if it could not."""
        self._is_forked = False
        self._queue: dict[weakref.ref[threading.RLock], str] = {}
        """The lock and the name of each call that runs or waits, in order of arrival.

        A call leaves when its lock is freed, which happens even if a debugger quit before releasing it.
        """
        _guards.add(self)

    def call(self, name: str) -> GuardedCall:
        self.num_calls += 1
        return GuardedCall(self, name)

    def stage(self, name: str) -> GuardedCall:
        """Guard a part of a step. Unlike a call, it is no sign that another thread has work to add."""
        return GuardedCall(self, name)

    def outer_calls(self) -> list[str]:
        """Return the calls and stages around the one that asks, outermost first."""
        return self._open_calls()[:-1]

    def refusal(self) -> TpullmError:
        return TpullmError(
            f"{self._open_calls()[-1]}() cannot run here, in the middle of another call to the same engine; "
            "call it between steps, or on another engine"
        )

    def wait_in_queue(self, call: GuardedCall) -> None:
        """Wait for every call that came before this thread's outermost one."""
        if self._is_forked and self.fork_obstacle:
            raise fork_error(f"the engine's {call.name}", self.fork_obstacle)
        # When the lock is freed, its weak reference pops this entry. `pop` is C, so Ctrl-C cannot stop it.
        self._queue[weakref.ref(call.lock, self._queue.pop)] = call.name
        ahead = []
        for reference in self._queue.copy():
            if _is_held_here(reference):
                break
            ahead.append(reference)
        for reference in reversed(ahead):  # the nearest ends last, so the thread sleeps only once
            with reference() or nullcontext():
                pass

    def note_fork(self) -> None:
        """Take note, in a forked child, that every other thread is gone."""
        self._is_forked = True
        for lock in filter(None, [reference() for reference in self._queue.copy()]):
            if lock.acquire(blocking=False):
                lock.release()
            else:
                self.fork_obstacle = "another thread was in the middle of a call to this engine at the fork"

    def _open_calls(self) -> list[str]:
        return [name for lock, name in self._queue.copy().items() if name != SHARING and _is_held_here(lock)]


class GuardedCall:
    """A `with` block in which no other thread uses the engine."""

    def __init__(self, guard: CallGuard, name: str) -> None:
        self._guard, self.name, self.lock = guard, name, threading.RLock()

    def __enter__(self) -> None:
        self.lock.acquire()
        try:
            self._guard.wait_in_queue(self)
        except BaseException:
            self.lock.release()
            del self.lock  # or the traceback would keep it in the queue
            raise

    @property
    def __exit__(self) -> Callable[..., None]:  # noqa: PLE0302
        """The lock's own method is written in C, so Ctrl-C cannot cut it short."""
        return self.lock.__exit__


def _is_held_here(reference: weakref.ref[threading.RLock]) -> bool:
    # No variable holds the lock, or the traceback of an interrupt here would keep it in the queue.
    return (reference() or threading.RLock())._is_owned()  # type: ignore[attr-defined]


def _note_fork() -> None:
    for guard in _guards:
        guard.note_fork()


_guards: weakref.WeakSet[CallGuard] = weakref.WeakSet()
os.register_at_fork(after_in_child=_note_fork)
