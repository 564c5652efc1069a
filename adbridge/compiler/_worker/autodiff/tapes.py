"""Keeps a value of the forward sweep for the reverse sweep.

A value in a loop has a *tape*: an array with an element for each iteration. Counted loops inside
one another share one. A loop with no count doubles its tapes when they are full. A value outside
all loops just leaves its branches as a result.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..intrinsics.threads import DOUBLING, RARE
from ..ir.nodes import Instruction
from ..ir.types import integer_of
from ..kernel.nodes import Builder, If, Kernel, Loop, Node, Region, phi, zero
from .policy import Forward, Path

_FIRST_CAPACITY = 8
"""A power of 2."""


class Tape(NamedTuple):
    """These are values of the forward sweep."""

    array: str
    slot: str


class _Layout(NamedTuple):
    outermost: Loop
    """The tapes are allocated just before it."""
    length: str
    slot: str


class Tapes:
    def __init__(self, kernel: Kernel, forward: Forward, size_of: Callable[[str], int]) -> None:
        self._kernel, self._forward, self._size_of = kernel, forward, size_of
        self._before: dict[Node, Region] = defaultdict(list)
        self._after: dict[Node, Region] = defaultdict(list)
        self._first: dict[Loop, Region] = defaultdict(list)
        self._growth: dict[Loop, If] = {}
        self._layouts: dict[Loop, _Layout] = {}
        self._tapes: dict[str, Tape] = {}
        self._exported: dict[str, str] = {}

    def _value(self, region: Region, path: Path, text: str) -> str:
        self._forward.define(x := Builder(self._kernel, region).add(text), path)
        return x.name

    def _type(self, name: str) -> str:
        x = self._forward.definitions[name]
        return x.result_type

    def exported(self, name: str) -> str:
        """The name that a value outside all loops has at the top level."""
        if name not in self._exported:
            kind, found = self._type(name), name
            for branch, side in reversed(self._forward.paths[name]):
                values = [found, zero(kind)][:: -1 if side else 1]
                branch.results.append(phi(found := self._kernel.fresh(), kind, *values))
            self._exported[name] = found
        return self._exported[name]

    def tape(self, name: str) -> Tape:
        if name not in self._tapes:
            forward, kind = self._forward, self._type(name)
            layout = self._layout(loop := forward.loops(name)[-1])
            writing, array = self._allocate(layout, self._size_of(kind))
            if label := self._kernel.labels.get(name):
                self._kernel.labels |= dict.fromkeys((writing, array), f"{label}_tape")
            x, owner = forward.definitions[name], forward.owners.get(name)
            code = self._first[loop] if owner is loop else self._after[owner or x]
            build = Builder(self._kernel, code)
            at = build.value(f"getelementptr inbounds {kind}, ptr {writing}, i64 {layout.slot}")
            build.effect(f"store {kind} {name}, ptr {at}")
            self._tapes[name] = Tape(array, layout.slot)
        return self._tapes[name]

    def _layout(self, loop: Loop) -> _Layout:
        if loop not in self._layouts:
            self._layouts[loop] = self._nested(loop) or _Layout(loop, loop.count, loop.index)
        return self._layouts[loop]

    def _nested(self, loop: Loop) -> _Layout | None:
        """As a further axis of the tapes of the loop around it."""
        forward, path = self._forward, self._forward.places[loop]
        around = [node for node, _ in path if isinstance(node, Loop)]
        if not (loop.count and around and around[-1].count):
            return None
        outer = self._layout(around[-1])
        outside = forward.places[outer.outermost]
        # Where its branch is not taken, a loop's count may be anything.
        guards = [(node, side) for node, side in path[len(outside) :] if isinstance(node, If)]
        guards = guards if integer_of(loop.count) is None else []
        needed = loop.count, *(branch.condition for branch, _ in guards)
        if any(len(forward.paths.get(name, ())) > len(outside) for name in needed):
            return None
        count, before = loop.count, self._before[outer.outermost]
        for branch, side in reversed(guards):
            sides = ", ".join([f"i64 {count}", "i64 0"][:: -1 if side else 1])
            count = self._value(before, outside, f"select i1 {branch.condition}, {sides}")
        length = self._value(before, outside, f"mul i64 {outer.length}, {count}")
        row = self._value(self._before[loop], path, f"mul nuw nsw i64 {outer.slot}, {loop.count}")
        inside = (*path, (loop, 0))
        slot = self._value(self._first[loop], inside, f"add nuw nsw i64 {row}, {loop.index}")
        return _Layout(outer.outermost, length, slot)

    def _allocate(self, layout: _Layout, size: int) -> tuple[str, str]:
        """Gives the array inside the loop, and after it."""
        loop, fresh = layout.outermost, self._kernel.fresh
        before, path = self._before[loop], self._forward.places[loop]
        length = layout.length or str(_FIRST_CAPACITY)
        is_known = length.isdigit()
        wanted = (
            int(length) * size
            if is_known
            else self._value(before, path, f"mul i64 {length}, {size}")
        )
        around = (node for node, _ in (*path, (loop, 0)) if isinstance(node, Loop))
        rare = RARE * any(node.is_search for node in around)
        first = self._value(before, path, f"call ptr @malloc(i64 {wanted}) {rare}")
        if loop.count:
            return first, first
        growth, old, current = self._growing(loop), fresh(), fresh()
        build = Builder(self._kernel, growth.then)
        full, larger = (build.value(f"mul nuw nsw i64 {loop.index}, {n * size}") for n in (1, 2))
        new = build.value(f"call ptr @malloc(i64 {larger}) {DOUBLING} {rare}")
        arrays = ", ".join(f"ptr align 8 {name}" for name in (new, old))
        build.effect(f"call void @llvm.memcpy.p0.p0.i64({arrays}, i64 {full}, i1 false)")
        growth.results.append(phi(current, "ptr", new, old))
        loop.carried.append(phi(old, "ptr", first, current))
        loop.results.append(last := phi(fresh(), "ptr", current))
        self._forward.define(last, path, loop)
        return current, last.name

    def _growing(self, loop: Loop) -> If:
        if loop not in self._growth:
            build, index = Builder(self._kernel, []), loop.index
            ones = build.value(f"call i64 @llvm.ctpop.i64(i64 {index})")
            is_power = build.value(f"icmp eq i64 {ones}, 1")
            is_later = build.value(f"icmp uge i64 {index}, {_FIRST_CAPACITY}")
            self._growth[loop] = If(build.value(f"and i1 {is_power}, {is_later}"), [], [])
            self._first[loop][:0] = [*build.region, self._growth[loop]]
        return self._growth[loop]

    def insert(self, region: Region) -> None:
        """Puts the allocations and the stores into the forward sweep."""
        region[:] = [x for node in region for x in self._with_additions(node)]

    def _with_additions(self, node: Node) -> Iterator[Node]:
        """An inner loop's allocation is itself saved, so what is added may have additions too."""
        if isinstance(node, Loop):
            node.body[:0] = self._first[node]
        for inner in () if isinstance(node, Instruction) else node.regions:
            self.insert(inner)
        for x in (*self._before.get(node, ()), node, *self._after.get(node, ())):
            yield from [x] if x is node else self._with_additions(x)
