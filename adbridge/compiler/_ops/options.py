"""Options that all of the compiler's public functions take."""

from __future__ import annotations

from typing import Any

from ..._base.errors import RuleError


def as_checked(owner: str, checked: Any) -> bool | None:
    if checked is not None and checked not in (True, False):
        raise RuleError(f"{owner}: checked={checked!r} must be True, False or None.")
    return None if checked is None else bool(checked)
