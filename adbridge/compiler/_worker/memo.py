"""What a job's process hands back to the one that forked it, for the next few jobs.

A kernel's jobs give clang the same few texts again and again.
"""

from __future__ import annotations

import pickle
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path

_FILE, _MOST_ENTRIES = "memo.pickle", 32
_known: dict[Hashable, str] = {}
_used: dict[Hashable, str] = {}


def recall(key: Hashable) -> str:
    """Empty if it is not known."""
    return _known.get(key, "")


def note(key: Hashable, text: str) -> None:
    _used[key] = text


def hand_back(folder: Path) -> None:
    (folder / _FILE).write_bytes(pickle.dumps(_used))


def take_over(folder: Path) -> None:
    """The entries that were used longest ago make room."""
    with suppress(FileNotFoundError):
        for key, text in pickle.loads((folder / _FILE).read_bytes()).items():
            _known.pop(key, None)
            _known[key] = text
    for key in [*_known][:-_MOST_ENTRIES]:
        del _known[key]
