"""A family's launch on the CPU, with other C scalars written into its table."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from .cpu import LaunchDescriptor
from .families import Family, Planned
from .plan import LaunchPlan, bits_of

_FORMATS = {
    "float32": "f",
    "float64": "d",
    "int32": "i",
    "uint32": "I",
    "int64": "q",
    "uint64": "Q",
}


class Numbers:
    """The bits of a launch's arguments. A caller knows each scalar by a key of its own."""

    def __init__(
        self, numbers: Sequence[Any], free: Mapping[Any, int], given: Mapping[Any, Any]
    ) -> None:
        """`numbers` has a NumPy number or `None` for each argument. `free` has the position of each
        that may change. The rest of the `given` must stay as they are."""
        self.bits = [*map(bits_of, numbers)]
        self._free = {
            key: (at, struct.Struct(f"<{_FORMATS[dtype]}").pack, type(given[key]))
            for key, at in free.items()
            if type(given.get(key)) in (int, float)
            if numbers[at] is not None and (dtype := numbers[at].dtype.name) in _FORMATS
        }
        self.fixed = {key: x for key, x in given.items() if key not in self._free}

    def with_values(self, given: Iterable[tuple[Hashable, Any]]) -> list[int] | None:
        """`None` if one does not fit, or is not free to change. To Triton, its type matters too."""
        bits = self.bits.copy()
        for key, value in given:
            if (free := self._free.get(key)) and type(value) is free[2]:
                try:
                    bits[free[0]] = int.from_bytes(free[1](value), "little")
                except (struct.error, OverflowError):
                    return None
            elif free or not _is_same(value, self.fixed[key]):
                return None
        return bits


def _is_same(one: Any, other: Any) -> bool:
    is_simple = type(one) is type(other) and type(one) in (int, float, str)
    return one is other or (is_simple and repr(one) == repr(other))


class Relaunch:
    def __init__(self, family: Family) -> None:
        self._family = family
        self._latest: tuple[Planned, LaunchDescriptor] | None = None

    def __call__(self, bits: Sequence[int]) -> tuple[LaunchPlan, Callable[..., None]] | None:
        """Gives a function of the buffers' addresses, which may raise `Alarmed`; unless these
        numbers have yet to be planned and checked."""
        if not (found := self._family.find(bits)) or (found.checker and found.checker.needs_sample):
            return None
        if not (latest := self._latest) or latest[0] is not found:
            latest = self._latest = found, LaunchDescriptor(found.plan)
        return found.plan, latest[1].with_numbers(bits)
