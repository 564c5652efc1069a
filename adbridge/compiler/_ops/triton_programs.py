"""The CUDA sources of one Triton function: one for each set of dtypes and constants."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

from ..._base.errors import ArgumentError
from ..._base.static import static_key
from .._abi.checks import Place, Space
from .._driver.source import Source, read_source
from .._languages.triton.function import Completed, Function
from .._languages.triton.translate import ENTRY, translate


class Specialised(NamedTuple):
    source: Source
    """Its arguments have their Python names."""
    threads: int
    written: frozenset[str]


def is_shared(place: Place) -> bool:
    """All shared memory is the translator's, which orders the accesses to it by barriers."""
    return place.space is Space.SHARED


class TritonSources:
    def __init__(self, owner: str, function: Function, outputs: Collection[str] = ()) -> None:
        self._owner, self._function, self._outputs = owner, function, outputs
        self._known: dict[Hashable, Specialised] = {}

    def find(self, completed: Completed, num_warps: Any, may_overlap: bool = False) -> Specialised:
        owner, function = self._owner, self._function
        num_warps = completed.num_warps if num_warps is None else num_warps
        if num_warps not in (1, 2, 4, 8, 16, 32):
            raise ArgumentError(f"{owner}: num_warps={num_warps!r} must be a power of 2, up to 32.")
        types, constants = function.split(owner, completed.arguments)
        key = *types.items(), static_key(owner, constants), num_warps, may_overlap
        if key not in self._known:
            functions = function.lowered(owner, types, constants, int(num_warps))
            text, threads, written = translate(
                owner, functions, types, int(num_warps), self._outputs, may_overlap
            )
            parsed = read_source(text, ENTRY, None, None, (), owner=owner).parsed
            args = (replace(arg, name=name) for arg, name in zip(parsed.args, types, strict=True))
            source = Source(owner, function.place, replace(parsed, args=tuple(args)))
            self._known[key] = Specialised(source, threads, written)
        return self._known[key]
