"""Ops by name."""

from __future__ import annotations

import threading
from importlib import import_module
from weakref import WeakValueDictionary

from .._base.errors import DuplicateError, UnknownOpError
from .op import Op, definition_of

_claimed: dict[str, tuple[Op, str]] = {}
"""Each op that was given a name=, with the module that defined it."""
# Weak, so that a factory's ops, and what they close over, can be freed.
_implicit: WeakValueDictionary[str, Op] = WeakValueDictionary()
_overridden: set[str] = set()
_lock = threading.Lock()


def get(name: str) -> Op:
    """The op that has this name now."""
    _load_plugins()
    found = _claimed[name][0] if name in _claimed else _implicit.get(name)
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


def register(op: Op, explicit: bool, override: bool) -> None:
    with _lock:
        if not explicit:
            _implicit[op.name] = op
            return
        # A spawned worker imports its main script under this second name.
        module = "__main__" if op.__module__ == "__mp_main__" else op.__module__
        earlier, claimant = _claimed.get(op.name, (op, module))
        if claimant != module and not override:
            if op.name in _overridden:
                return  # the order of imports must not decide whether override= counts
            first, second = (definition_of(x).implementation.kernel.place for x in (earlier, op))
            raise DuplicateError(
                f"The name {op.name!r} is claimed by module {claimant} ({first}) and by module "
                f"{module} ({second}). Rename one, or give the second override=True."
            )
        _claimed[op.name] = op, module
        if override:
            _overridden.add(op.name)


def is_claimed(name: str) -> bool:
    """Whether an op has this name by its name=, which makes the name unique."""
    return name in _claimed
