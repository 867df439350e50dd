"""Progress bars, which stay away unless the wait is long enough to notice. TQDM_DISABLE=1 hides them all."""

import os
import sys
import threading
import time
import warnings
from typing import ClassVar
from weakref import WeakSet

# In a notebook without ipywidgets it warns, and then draws text bars, which do as well.
with warnings.catch_warnings(action="ignore"):
    from tqdm.auto import tqdm

_STYLE = {"delay": 0.5, "miniters": 0, "dynamic_ncols": True}
_LONG_WAIT_SECONDS = 3.0


class _ThreadBar(tqdm):
    """A bar for other threads. It has its own lock, as Ctrl-C can leave the main thread holding tqdm's."""

    _lock = threading.RLock()
    _instances: ClassVar[WeakSet[tqdm]] = WeakSet()
    monitor_interval = 0


# The thread that held the lock does not survive a fork.
os.register_at_fork(after_in_child=lambda: _ThreadBar.set_lock(threading.RLock()))


def progress(label: str, total: int, unit: str, *, show: bool = True, initial: int = 0) -> tqdm:
    bar = tqdm if threading.current_thread() is threading.main_thread() else _ThreadBar
    return bar(
        desc=label, total=total, initial=initial, unit=unit, disable=not show or _all_hidden(), **_STYLE
    )


class Stopwatch:
    """Shows how long a call has taken that cannot report its progress. A thread draws it meanwhile."""

    _running: tuple[threading.Thread, threading.Event] | None = None

    def start(self, label: str) -> None:
        self.stop()
        if not _all_hidden():
            stopped = threading.Event()
            thread = threading.Thread(target=_show_time, args=(label, stopped), daemon=True)
            thread.start()
            self._running = thread, stopped

    def stop(self) -> None:
        if self._running:
            (thread, stopped), self._running = self._running, None
            stopped.set()
            thread.join()


def _show_time(label: str, stopped: threading.Event) -> None:
    began = time.monotonic()
    if stopped.wait(_LONG_WAIT_SECONDS):
        return

    # A bar would erase the line that the cursor is on, where an answer may be streaming.
    is_terminal = sys.stderr.isatty()
    with _ThreadBar(bar_format="{desc}", leave=False, disable=is_terminal) as bar:
        draw = _draw_below_cursor if is_terminal else bar.set_description_str
        draw(f"{label}: {time.monotonic() - began:.0f} s")
        while not stopped.wait(1):
            draw(f"{label}: {time.monotonic() - began:.0f} s")
        draw("")


def _draw_below_cursor(text: str) -> None:
    """Scroll if the cursor is on the last line, save its place, replace the next line, and go back."""
    print(f"\x1bD\x1bM\x1b7\r\n{text}\x1b[K\x1b8", end="", file=sys.stderr, flush=True)


def _all_hidden() -> bool:
    return os.environ.get("TQDM_DISABLE", "0") not in ("", "0")
