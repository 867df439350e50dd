"""Progress bars, which stay away unless the wait is long enough to notice. TQDM_DISABLE=1 hides them all."""

import os
import threading
import warnings
from typing import ClassVar
from weakref import WeakSet

# In a notebook without ipywidgets it warns, and then draws text bars, which do as well.
with warnings.catch_warnings(action="ignore"):
    from tqdm.auto import tqdm

_STYLE = {"delay": 0.5, "miniters": 0, "dynamic_ncols": True}


class _ThreadBar(tqdm):
    """A bar for other threads. It has its own lock, as Ctrl-C can leave the main thread holding tqdm's."""

    _lock = threading.RLock()
    _instances: ClassVar[WeakSet[tqdm]] = WeakSet()
    monitor_interval = 0


# The thread that held the lock does not survive a fork.
os.register_at_fork(after_in_child=lambda: _ThreadBar.set_lock(threading.RLock()))


def progress(label: str, total: int, unit: str, *, show: bool = True, initial: int = 0) -> tqdm:
    hidden = not show or os.environ.get("TQDM_DISABLE", "0") not in ("", "0")
    bar = tqdm if threading.current_thread() is threading.main_thread() else _ThreadBar
    return bar(desc=label, total=total, initial=initial, unit=unit, disable=hidden, **_STYLE)
