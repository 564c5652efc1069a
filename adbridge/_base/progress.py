"""A line on the terminal that says what a long job is doing."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Callable

_PATIENCE, _INTERVAL = 2.0, 0.1
"""In seconds: before the line first shows, and between two of its texts."""


class Progress:
    def __init__(self, began: float | None = None) -> None:
        self._began = time.monotonic() if began is None else began
        self._due, self._width, self._stream = self._began + _PATIENCE, 0, sys.stderr

    def show(self, describe: Callable[[], str]) -> None:
        """Cheap enough for each step of a loop."""
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + _INTERVAL
        if self._stream and self._stream.isatty():
            text = f"adbridge: {now - self._began:.0f} s: {describe()}"
            text = text[: shutil.get_terminal_size().columns - 1]
            print(f"\r{text:{self._width}}", end="", file=self._stream, flush=True)
            self._width = max(self._width, len(text))

    def erase(self) -> None:
        if self._width:
            print(f"\r{'':{self._width}}\r", end="", file=self._stream, flush=True)
            self._width = 0
