"""Ops by name. Packages add theirs through the entry-point group `adbridge.rules`."""

from __future__ import annotations

import threading
from importlib import import_module
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from ._errors import DuplicateError, UnknownOpError

if TYPE_CHECKING:
    from ._op import KernelOp, Op

__all__ = ["get", "names"]

_claimed: dict[str, KernelOp] = {}
# Weak, so that a factory's ops, and what they close over, can be freed.
_implicit: WeakValueDictionary[str, KernelOp] = WeakValueDictionary()
_overridden: set[str] = set()
_lock = threading.Lock()


def get(name: str) -> Op:
    """The op that has this name now."""
    _load_plugins()
    found = _claimed.get(name) or _implicit.get(name)
    if found is None:
        from difflib import get_close_matches

        close = get_close_matches(name, [*_claimed, *_implicit])
        hint = f"Did you mean {close[0]!r}?" if close else "Import the module that defines it."
        raise UnknownOpError(f"No op is named {name!r}. {hint}")
    return found


def names() -> list[str]:
    """The names of all ops, sorted."""
    _load_plugins()
    return sorted({*_claimed, *_implicit})


def _load_plugins() -> None:
    from importlib.metadata import entry_points

    import_module("adbridge.rules")  # by name: it is found with nothing installed, too
    for entry in entry_points(group="adbridge.rules"):
        entry.load()


def _register(op: KernelOp, explicit: bool, override: bool) -> None:
    with _lock:
        if not explicit:
            _implicit[op.name] = op
            return
        earlier = _claimed.get(op.name)
        if earlier and not override and _home(earlier) != _home(op):
            if op.name in _overridden:
                return  # the order of imports must not decide whether override= counts
            raise DuplicateError(
                f"The name {op.name!r} is claimed by module {earlier.__module__} "
                f"({earlier._kernel.place}) and by module {op.__module__} ({op._kernel.place}). "
                "Rename one, or give the second override=True."
            )
        _claimed[op.name] = op
        if override:
            _overridden.add(op.name)


def _home(op: KernelOp) -> str:
    # A spawned worker imports its main script under this second name.
    return "__main__" if op.__module__ == "__mp_main__" else op.__module__
