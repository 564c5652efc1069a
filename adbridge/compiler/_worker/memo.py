"""What a job's process hands back to the one that forked it, for the next few jobs.

A kernel's jobs give clang the same few texts, and prepare the same function, again and again.
"""

from __future__ import annotations

import pickle
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

_FILE, _MOST_ENTRIES = "memo.pickle", 64
_known: dict[Hashable, Any] = {}
_used: dict[Hashable, Any] = {}


def recall(key: Hashable) -> Any:
    """`None` if it is not known."""
    return _used.get(key) or _known.get(key)


def note(key: Hashable, value: object) -> None:
    _used[key] = value


def hand_back(folder: Path) -> None:
    (folder / _FILE).write_bytes(pickle.dumps(_used))


def take_over(folder: Path) -> None:
    """The entries that were used longest ago make room."""
    with suppress(FileNotFoundError):
        for key, value in pickle.loads((folder / _FILE).read_bytes()).items():
            _known.pop(key, None)
            _known[key] = value
    for key in [*_known][:-_MOST_ENTRIES]:
        del _known[key]
