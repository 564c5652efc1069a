"""A launch on the CPU for other values of the keywords that are just C scalars."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from typing import Any

from ..._base.static import static_key
from .._runtime.checks.inspection import Alarmed
from .._runtime.cpu import LaunchDescriptor
from .._runtime.families import Family, Planned
from .._runtime.plan import bits_of
from .invocation import Invocation

_FORMATS = {
    "float32": "f",
    "float64": "d",
    "int32": "i",
    "uint32": "I",
    "int64": "q",
    "uint64": "Q",
}


class VaryingLaunch:
    """A `Varying`. `static` has the keywords that the invocation was made for."""

    def __init__(self, invocation: Invocation, family: Family, static: Mapping[str, Any]) -> None:
        names, self._family = [arg.name for arg in invocation.program.args], family
        self._free = {
            name: (at, struct.Struct(f"<{_FORMATS[dtype]}").pack)
            for at, (name, dtype) in enumerate(zip(names, invocation.types.args, strict=True))
            if name in invocation.free and dtype in _FORMATS
        }
        self._fixed = {name: x for name, x in static.items() if name not in self._free}
        self._bits = [*map(bits_of, invocation.numbers)]
        self._latest: tuple[Planned, LaunchDescriptor] | None = None
        self.key = family, static_key(invocation.program.owner, self._fixed)

    def __call__(self, keywords: Mapping[str, Any]) -> Callable[..., bool] | None:
        bits = self._bits.copy()
        for name, value in keywords.items():
            if (free := self._free.get(name)) and type(value) in (int, float):
                try:
                    bits[free[0]] = int.from_bytes(free[1](value), "little")
                except (struct.error, OverflowError):
                    return None
            elif free or not _is_same(value, self._fixed[name]):
                return None
        if not (found := self._family.find(bits)) or (found.checker and found.checker.needs_sample):
            return None
        if not (latest := self._latest) or latest[0] is not found:
            latest = self._latest = found, LaunchDescriptor(found.plan)
        launch = latest[1].with_numbers(bits)

        def tried(*addresses: int) -> bool:
            try:
                launch(*addresses)
            except Alarmed:  # the usual way looks into it
                return False
            return True

        return tried


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in (int, str) and one == other)
