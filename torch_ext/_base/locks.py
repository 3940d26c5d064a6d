"""Locks that a forked child can use, although the thread that held one does not exist there."""

import os
import threading
import weakref
from typing import Any, TypeVar

_Lock = TypeVar("_Lock")
_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def fork_safe(lock: _Lock) -> _Lock:
    """Registers a lock to be freed in a forked child."""
    _locks.add(lock)
    return lock


def lock_that_delays_fork() -> "threading.Lock":
    """Returns a lock that a fork waits for. It guards native state, which the child could not use half changed."""
    lock = threading.Lock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def _free_all() -> None:
    for lock in _locks:
        lock._at_fork_reinit()


os.register_at_fork(after_in_child=_free_all)
