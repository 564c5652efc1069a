"""A line on the terminal that says what a long compilation is doing."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PATIENCE, _LONGEST_PAUSE = 2.0, 0.5
"""In seconds. Jobs with no longer pause between them count as one compilation."""
_began = _ended = -_LONGEST_PAUSE


@contextmanager
def showing(describe: Callable[[], str]) -> Iterator[Callable[[], None]]:
    """Gives a function to call now and then. The line is erased at the end."""
    global _began, _ended
    if (now := time.monotonic()) - _ended >= _LONGEST_PAUSE:
        _began = now
    stream, width = sys.stderr, 0

    def show() -> None:
        global _ended
        nonlocal width
        _ended = time.monotonic()
        if _ended - _began >= _PATIENCE and stream and stream.isatty():
            text = f"adbridge: {_ended - _began:.0f} s: {describe()}"
            text = text[: shutil.get_terminal_size().columns - 1]
            print(f"\r{text:{width}}", end="", file=stream, flush=True)
            width = max(width, len(text))

    try:
        yield show
    finally:
        _ended = time.monotonic()
        if width:
            print(f"\r{'':{width}}\r", end="", file=stream, flush=True)
