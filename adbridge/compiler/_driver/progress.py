"""The line that a long compilation shows, over all its jobs."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..._base.progress import Progress

_LONGEST_PAUSE = 0.5
"""In seconds. Jobs with no longer pause between them count as one compilation."""
_began = _ended = -_LONGEST_PAUSE


@contextmanager
def showing(describe: Callable[[], str]) -> Iterator[Callable[[], None]]:
    """Gives a function to call now and then. The line is erased at the end."""
    global _began, _ended
    if (now := time.monotonic()) - _ended >= _LONGEST_PAUSE:
        _began = now
    progress = Progress(_began)

    def show() -> None:
        global _ended
        _ended = time.monotonic()
        progress.show(describe)

    try:
        yield show
    finally:
        _ended = time.monotonic()
        progress.erase()
