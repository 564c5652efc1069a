"""Functions with global state run one at a time, as a replay sets that state back meanwhile."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_lock = threading.Lock()
_is_held = ContextVar("adbridge turn", default=False)
"""Not by thread: a guest may hand its work, with the context, to a thread of its own."""


@contextmanager
def turn(is_needed: bool) -> Iterator[None]:
    """Holds the lock, or lets go of it for a nested function that needs none. That one may wait for
    XLA's threads, which may be waiting for the lock."""
    if _is_held.get() == is_needed:
        yield
        return
    enter, leave = (_lock.acquire, _lock.release) if is_needed else (_lock.release, _lock.acquire)
    enter()
    token = _is_held.set(is_needed)
    try:
        yield
    finally:
        _is_held.reset(token)
        leave()
