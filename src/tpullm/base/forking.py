"""Refuses JAX in a forked child of a process that had started it.

A child has none of its parent's threads, so JAX would wait for ever for its own.
"""

import os
import sys
import threading

import psutil

from tpullm.errors import TpullmError


def refuse_inherited_jax(what: str) -> None:
    """Raise if `what`, which needs JAX, would hang in this process."""
    if _inherited_jax:
        raise fork_error(what, "JAX had already started in the parent, and its threads do not survive a fork")


def fork_error(what: str, reason: str) -> TpullmError:
    return TpullmError(
        f"{what} cannot run in this forked process, because {reason}. Start processes with "
        'multiprocessing.get_context("spawn"), and build an engine in each.'
    )


def _jax_has_started() -> bool:
    # JAX's own function for this takes a lock, which another thread may have held at the fork.
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bridge is not None and bool(vars(bridge).get("_backends"))


def _note_fork() -> None:
    global _inherited_jax  # noqa: PLW0603
    _inherited_jax = _jax_has_started()


# The fork may have come before this import. JAX has then started, and yet every thread is Python's.
_inherited_jax = _jax_has_started() and psutil.Process().num_threads() <= threading.active_count()
os.register_at_fork(after_in_child=_note_fork)
