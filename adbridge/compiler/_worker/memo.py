"""What a job leaves for the next few.

A kernel's jobs give clang the same few texts, and prepare the same function, again and again.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

_MOST_ENTRIES = 64
_known: dict[Hashable, Any] = {}


def recall(key: Hashable) -> Any:
    """`None` if it is not known."""
    return _known.get(key)


def note(key: Hashable, value: object) -> None:
    """The entry that was noted longest ago makes room."""
    _known.pop(key, None)
    _known[key] = value
    if len(_known) > _MOST_ENTRIES:
        del _known[next(iter(_known))]
