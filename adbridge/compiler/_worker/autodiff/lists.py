"""A search that keeps its best few in local arrays, and only moves floats into and within those.

As in selections.py, each float gets an origin. An array's are in another array, twice as large.
The loop works on copies that have no derivative. Afterwards each element is computed again.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

from ..._abi.dtypes import FLOATS
from ..analysis.objects import Objects
from ..intrinsics.table import call
from ..ir.cfg import closure
from ..ir.nodes import Instruction, Value
from ..ir.types import size_of
from ..kernel.dependence import Dependence
from ..kernel.nodes import (
    Builder,
    Kernel,
    Loop,
    Region,
    instructions,
    replace,
    substitute,
    zero,
)
from .selections import Selection

_LONGEST = 1024
"""Elements, in all the arrays."""


class _Elements(Builder):
    """Writes the body of a loop over a list's elements, or over their origins."""

    def __init__(self, kernel: Kernel, loop: Loop, kind: str) -> None:
        super().__init__(kernel, loop.body)
        self.index, self._kind = loop.index, kind

    def _pointer(self, kind: str, array: str) -> str:
        step = f"[{1 if kind in FLOATS else 2} x {self._kind}]"
        return self.value(f"getelementptr inbounds {step}, ptr {array}, i64 {self.index}")

    def load(self, kind: str, array: str) -> Value:
        return Value(kind, self.value(f"load {kind}, ptr {self._pointer(kind, array)}"))

    def store(self, x: Value, array: str) -> None:
        self.effect(f"store {x}, ptr {self._pointer(x.type, array)}")


class ListSelection(Selection):
    def __init__(
        self,
        kernel: Kernel,
        loop: Loop,
        active: Collection[str],
        objects: Objects,
        size_of: Callable[[str], int],
    ) -> None:
        """The loop has only ordinary accesses, and writes only to local arrays."""
        self._objects, self._size_of = objects, size_of
        self._all = {x.name: x for x in kernel if x.name}
        self._code = [*instructions([loop])]
        written = {o for x in self._code if x.stored for o in self._objects.touched(x)}
        self._arrays = sorted(written.intersection(active))
        self._accesses = [x for x in self._code if self._is_in_lists(x.address or "")]
        self._loads = [x.name for x in self._code if x.name and self._objects.touched(x) & written]
        self._stored = [x.stored.name for x in self._accesses if x.stored]
        self._moved = {x.name: self._stored for x in self._accesses if x.name}
        used = (name for x in self._code for name in x.uses)
        self._pointers = closure(
            filter(self._is_in_lists, used),
            lambda name: filter(self._is_in_lists, self._all[name].uses),
        )
        self._types = {x.type for x in kernel if self._objects.touched(x) & {*self._arrays}}
        self.allocations: Region = []
        super().__init__(kernel, loop, active, self._loads, self._moved, self._stored)

    def _is_in_lists(self, pointer: str) -> bool:
        return not self._objects(pointer).isdisjoint(self._arrays)

    def _length(self, array: str) -> int:
        x = self._all[array]
        return self._size_of(x.type) * x.array_size // size_of(min(self._types))

    def is_one(self) -> bool:
        inside = {x.name for x in self._code}
        has_plain_pointers = all(
            self._objects(name) <= {*self._arrays}
            and self._all[name].opcode
            in ("alloca", "getelementptr", *["phi", "select"] * (name in inside))
            for name in self._pointers
        )
        if not has_plain_pointers:
            return False
        if len(self._types) != 1 or not self._types <= {"float", "double"} or not self._stored:
            return False
        found = Dependence(Kernel([], self.loop.body, self._kernel.fresh), self._loads)
        compares = any(x.type == "i1" and x.name in found.values for x in self._code)
        is_short = sum(map(self._length, self._arrays)) <= _LONGEST
        return compares and is_short and self._has_few_candidates(len(self._arrays))

    def split(self, after: Builder) -> None:
        """The loop is the last in the region that `after` writes."""
        (kind,), at, before = self._types, len(after.region) - 1, Builder(self._kernel, [])
        lengths = [*map(self._length, self._arrays)]
        *starts, self._first_inner = itertools.accumulate(lengths, initial=len(self._outer))
        kinds, origins = self._follow_origins(after)
        copies, *tables = (
            {name: after.fresh() for name in sorted(self._pointers)} for _ in range(1 + len(kinds))
        )
        outside = [self._all[n] for n in self._all if n in self._pointers and n not in self._known]
        for x in outside:
            region = self.allocations if x.opcode == "alloca" else before.region
            region.append(x.renamed(copies).but(name=copies[x.name]))
            region += (y for table in tables for y in self._doubled(x, table))

        for array, start in zip(self._arrays, starts, strict=True):
            each = self._each(array, before)
            value = each.value(call("detach", [each.load(kind, array)]))
            each.store(Value(kind, value), copies[array])
            numbers = [each.value(f"add i64 {each.index}, {start}"), *"0" * len(kinds)]
            for table, own, number in zip(tables, kinds, numbers, strict=False):
                number = each.value(f"trunc i64 {number} to i32") if own == "i32" else number
                each.store(Value(own, number), table[array])
        self._derive_results(kinds, origins, after)
        results = {array: after.fresh() for array in self._arrays}
        for array, result in results.items():
            self.allocations.append(self._all[array].but(name=result))
            each = self._each(array, after)
            origin = [
                each.load(own, table[array]) for own, table in zip(kinds, tables, strict=True)
            ]
            again = Value(kind, self._recomputed(kind, self._stored, origin, each))
            value = each.value(call("carry", [each.load(kind, copies[array]), again]))
            each.store(Value(kind, value), result)
        for array, result in results.items():  # only now, as any element may come from any other
            each = self._each(array, after)
            each.store(each.load(kind, result), array)
        self._carry_origins(kinds, origins)
        self._move_origins(kinds, origins, tables)
        substitute([self.loop], {x.name: copies[x.name] for x in outside})
        after.region[at:at] = before.region

    def _each(self, array: str, into: Builder) -> _Elements:
        loop = Loop(into.fresh(), [], count=str(self._length(array)), is_search=True)
        into.region.append(loop)
        return _Elements(self._kernel, loop, min(self._types))

    def _from_before(self, kind: str, first: str, build: Builder) -> str:
        value, start = zero(kind), len(self._outer)
        for array in self._arrays if {kind} == self._types else ():
            place = build.value(f"sub i64 {first}, {start}")
            is_it = build.value(f"icmp ult i64 {place}, {(length := self._length(array))}")
            place = build.value(f"select i1 {is_it}, i64 {place}, i64 0")
            pointer = build.value(f"getelementptr inbounds {kind}, ptr {array}, i64 {place}")
            found = build.value(f"load {kind}, ptr {pointer}")
            value = build.value(f"select i1 {is_it}, {kind} {found}, {kind} {value}")
            start += length
        return value

    def _doubled(self, x: Instruction, table: dict[str, str]) -> Iterator[Instruction]:
        """An array that is twice as large, or an offset into that."""
        twin = x.renamed(table).but(name=table[x.name], flags=())
        if x.opcode == "alloca":
            yield twin.but(type=f"[2 x {x.type}]", options=("align 8",))
        else:
            yield (halfway := twin.but(name=self._kernel.fresh()))
            yield twin.with_operand(0, halfway.name)

    def _move_origins(
        self, kinds: Sequence[str], origins: dict[str, list[str]], tables: Sequence[dict[str, str]]
    ) -> None:
        code: dict[Instruction, Region] = {}
        for x in self._code:
            if x.name in self._pointers and x.opcode == "getelementptr":
                code[x] = [x, *(y for table in tables for y in self._doubled(x, table))]
            elif x.name in self._pointers:
                for table in tables:
                    twin = x.renamed(table).but(name=table[x.name])
                    self._choose_likewise(x, twin.but(opcode="phi", operands=twin.operands[-2:]))
        for x in self._accesses:
            build, value = Builder(self._kernel, []), x.stored.name if x.stored else x.name
            for kind, origin, table in zip(kinds, origins.get(value, ()), tables, strict=False):
                pointer = f"ptr {table[x.address or '']}"
                store, load = (
                    f"store {kind} {origin}, {pointer}",
                    f"{origin} = load {kind}, {pointer}",
                )
                build.effect(store if x.stored else load)
            y = x.with_operand(0, build.value(call("detach", [x.stored]))) if x.stored else x
            code[x] = [*build.region, y]
        replace(self.loop.body, code)
