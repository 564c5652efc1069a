"""Raises a tree in shared memory to the block's reduction that it computes.

As for ladders of shuffles, no spelling is matched. The integer arithmetic is run for each of a
block's threads, which shows whose terms each element of the array has gathered. An array is given
up only if all that is ever read from it is such a total.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple, TypeAlias, TypeVar

from ..analysis.objects import Objects
from ..intrinsics.table import primitive_of
from ..intrinsics.threads import ACTIVEMASK, BARRIER, REDUCTIONS, SYNCWARP, THREAD_ID, reduction
from ..ir import parser
from ..ir.nodes import Instruction, Value
from ..ir.types import element_of, size_of
from . import simplify
from .constants import constant_of, folded, is_on_integers
from .nodes import If, Kernel, Loop, Node, Region, instructions, is_pure, named_after, remove
from .uniformity import Uniformity

_MOST_STEPS = 32


class _Total(NamedTuple):
    """It combines the floats that one instruction stored."""

    source: Instruction
    operation: str
    """Empty while nothing has been combined."""
    threads: int
    """A bit for each thread whose float it has."""


_Numbers: TypeAlias = tuple[int | None, ...]
_Totals: TypeAlias = tuple[_Total | None, ...]
"""Both have an item for each thread."""


_Item = TypeVar("_Item")


def _unless_unknown(items: Iterable[_Item | None]) -> tuple[_Item | None, ...]:
    """Empty if nothing is known for any thread."""
    found = tuple(items)
    return found if found.count(None) < len(found) else ()


class _NotATree(Exception):
    """A loop cannot be run step by step."""


def raise_trees(
    kernel: Kernel, array: str, uniformity: Uniformity, threads: int, size: Callable[[str], int]
) -> dict[str, int]:
    """For blocks of so many `threads`, in a row. `size` gives a type's bytes.

    The array is then free. For each float type, the result has an offset in it with room for one
    from each thread. If that is empty, the kernel is spoilt, and must be thrown away.
    """
    objects = Objects(kernel)
    run = _Run(kernel, objects, array, uniformity, threads, size)
    run.region(kernel.body, range(threads), True)
    run.apply(kernel.body)
    remove(
        kernel.body, {x for x in kernel if x.opcode == "store" and objects.touched(x) == {array}}
    )
    simplify.remove_dead_code(kernel, {x.name for y in run.reductions.values() for x in y.values()})
    is_free = not any(array in objects.touched(x) for x in kernel)
    return {x.type: run.starts[x] for x in run.reductions} if is_free else {}


class _Run:
    def __init__(
        self,
        kernel: Kernel,
        objects: Objects,
        array: str,
        uniformity: Uniformity,
        threads: int,
        size: Callable[[str], int],
    ) -> None:
        self._kernel, self._objects, self._array = kernel, objects, array
        self._uniformity, self._threads, self._size = uniformity, threads, size
        self._numbers: dict[str, _Numbers] = {array: (0,) * threads}
        """Integers, and the offsets of pointers into the array."""
        self._totals: dict[str, _Totals] = {}
        self._memory: dict[int, _Total | None] = {}
        self._is_stepping = False
        """Whether a loop is being run step by step, so that its values have several meanings."""
        self._visible: list[set[Instruction]] = []
        """For each region that is being run, the `starts` in it."""
        self._renamed: dict[Instruction, dict[int, str]] = defaultdict(dict)
        self.starts: dict[Instruction, int] = {}
        """The stores that give each thread's float a place, each with the first place."""
        self.reductions: dict[Instruction, dict[str, Instruction]] = defaultdict(dict)

    def _numbers_of(self, name: str) -> _Numbers:
        number = constant_of(name)
        return self._numbers.get(name, ()) if number is None else (number,) * self._threads

    def _integer(self, x: Instruction) -> _Numbers:
        if x.callee == THREAD_ID:
            known = {"1": 0, "2": 0, "6": self._threads, "7": 1, "8": 1}.get(x.operands[0].name)
            is_x = x.operands[0].name == "0"
            return tuple(range(self._threads)) if is_x else _unless_unknown([known] * self._threads)
        if not all(given := [self._numbers_of(v.name) for v in x.operands]):
            return ()
        function = self._offset if x.opcode == "getelementptr" else folded
        return _unless_unknown(map(cache(partial(function, x)), zip(*given, strict=True)))

    def _offset(self, x: Instruction, operands: Sequence[int | None]) -> int | None:
        total, element = operands[0], x.element
        for (kind, _), index in zip(x.operands[1:], operands[1:], strict=True):
            if total is None or index is None or not element:
                return None
            half = 1 << int(kind[1:]) - 1
            total += ((index + half) % (2 * half) - half) * self._size(element)
            element = element_of(element)
        return total

    def _float(self, x: Instruction) -> _Totals:
        names = [v.name for v in x.operands]
        if x.opcode == "select":
            return self._chosen(names[0], *(self._totals.get(name, ()) for name in names[1:]))
        operation = "fadd" if x.opcode == "fadd" else primitive_of(x) or ""
        if operation not in ("fadd", "maxnum", "minnum") or not all(map(self._totals.get, names)):
            return ()

        def combined(a: _Total | None, b: _Total | None) -> _Total | None:
            if not (a and b and a.source is b.source) or (
                operation == "fadd" and a.threads & b.threads
            ):
                return None
            is_alike = {a.operation, b.operation} <= {"", operation}
            return _Total(a.source, operation, a.threads | b.threads) if is_alike else None

        return tuple(map(combined, *(self._totals[name] for name in names)))

    def _chosen(self, condition: str, *sides: tuple[_Item | None, ...]) -> tuple[_Item | None, ...]:
        tests = self._numbers_of(condition) if any(sides) else ()
        return _unless_unknown(
            side[t] if test is not None and (side := sides[not test]) else None
            for t, test in enumerate(tests)
        )

    def _access(self, x: Instruction, active: Sequence[int], is_certain: bool) -> _Totals:
        """Unless it `is_certain`, some of the `active` threads may not come here."""
        places = self._numbers_of(x.address or "") or (None,) * self._threads
        if x.opcode == "load":
            found = (None if at is None else self._memory.get(at) for at in places)
            return tuple(y if y and y.source.type == x.type else None for y in found)
        if x.opcode != "store" or any(places[t] is None for t in active):
            self._memory.clear()
            return ()
        name, first, step = x.operands[0].name, places[0] or 0, size_of(x.type)
        totals = self._totals.get(name, ())
        is_start = x.type in ("float", "double") and is_certain and len(active) == self._threads
        is_start &= places == tuple(range(first, first + step * self._threads, step))
        if self._is_stepping and not totals:
            raise _NotATree
        if is_start and not totals:
            totals = self._totals[name] = tuple(_Total(x, "", 1 << t) for t in active)
            self.starts[x] = first
            self._visible[-1].add(x)
        for t in active:
            at = places[t] or 0
            for other in range(at - 7, at + step):  # all that it overlaps
                if (old := self._memory.get(other)) and other + size_of(old.source.type) > at:
                    del self._memory[other]
            self._memory[at] = totals[t] if totals and is_certain else None
        return ()

    def _use(self, x: Instruction, position: int, active: Sequence[int]) -> None:
        """If that operand is the whole block's total, a reduction takes its place."""
        kind, name = x.operands[position]
        totals = self._totals.get(name, ())
        total, *others = {totals[t] for t in active} if totals and active else {None}
        if self._is_stepping or others or not total or total.threads.bit_count() < self._threads:
            return
        if not any(total.source in sources for sources in self._visible):
            return
        made = self.reductions[total.source]
        if total.operation not in made:
            text = reduction(
                total.operation, Value(kind, total.source.operands[0].name), self._threads
            )
            own = named_after(self._kernel.fresh(), name)
            made[total.operation] = parser.instruction(f"{own} = {text}")
        self._renamed[x][position] = made[total.operation].name

    def _instruction(self, x: Instruction, active: Sequence[int], is_certain: bool) -> None:
        totals: _Totals = ()
        if self._array in self._objects.touched(x):
            totals = self._access(x, active, is_certain)
        elif x.type in ("float", "double") and x.name and not x.address:
            totals = self._float(x)
        is_integer = (is_on_integers(x) and x.operands) or x.opcode == "getelementptr"
        self._numbers[x.name] = self._integer(x) if is_integer else ()
        self._totals[x.name] = _unless_unknown(totals)
        for position in range(len(x.operands)):
            self._use(x, position, active)

    def region(
        self,
        region: Region,
        active: Sequence[int],
        is_certain: bool,
        phis: Sequence[Instruction] = (),
        side: int = -1,
    ) -> None:
        """At its end, those `phis` take their operands on that `side`."""
        self._visible.append(set())
        for node in region:
            if isinstance(node, Instruction):
                self._instruction(node, active, is_certain)
            elif isinstance(node, If):
                self._branch(node, active, is_certain)
            else:
                self._loop(node, active, is_certain)
        for x in phis:
            self._use(x, side, active)
        self._visible.pop()

    def _accesses(self, node: Node) -> set[str]:
        """The opcodes of those to the array."""
        return {x.opcode for x in instructions([node]) if self._array in self._objects.touched(x)}

    def _branch(self, branch: If, active: Sequence[int], is_certain: bool) -> None:
        tests = self._numbers_of(branch.condition)
        is_uniform = not self._uniformity.diverges(branch)
        is_known = bool(tests) and all(tests[t] is not None for t in active)
        has_barrier = any(x.callee == BARRIER for x in instructions([branch]))
        if not (is_uniform or (is_known and not has_barrier)):  # its arms run in no known order
            is_certain = False
            self._memory = {} if self._accesses(branch) - {"load"} else self._memory
        before, ends = self._memory, []
        for side, arm in enumerate(branch.regions):
            self._memory = before if is_known else dict(before)
            if own := [t for t in active if not is_known or tests[t] != side]:
                self.region(arm, own, is_certain, branch.results, side)
            ends.append(self._memory)
            before = self._memory if is_known else before
        self._memory = {at: y for at, y in ends[1].items() if is_known or ends[0].get(at) == y}
        for x in branch.results:
            names = [v.name for v in x.operands]
            self._numbers[x.name] = self._chosen(branch.condition, *map(self._numbers_of, names))
            sides = (self._totals.get(name, ()) for name in names)
            self._totals[x.name] = self._chosen(branch.condition, *sides)

    def _loop(self, loop: Loop, active: Sequence[int], is_certain: bool) -> None:
        if self._is_stepping:
            raise _NotATree
        accesses = self._accesses(loop)
        writes = bool(accesses - {"load"})
        state = dict(self._numbers), dict(self._totals), dict(self._memory), [*self._visible]
        self._is_stepping, is_tree = True, False
        with suppress(_NotATree):
            if accesses:
                self._step_through(loop, active, is_certain)
                is_tree = writes or any(self._totals[x.name] for x in loop.results)
        self._is_stepping = False
        if is_tree:
            return
        self._numbers, self._totals, memory, self._visible = state
        self._memory = {} if writes else memory
        for x in loop.carried:
            self._use(x, 0, active)
        phis = *loop.carried, *loop.results
        self.region(loop.body, active, is_certain and not self._uniformity.diverges(loop), phis)
        self._memory = {} if writes else self._memory

    def _step_through(self, loop: Loop, active: Sequence[int], is_certain: bool) -> None:
        phis, side = loop.carried, 0
        for _ in range(_MOST_STEPS):
            names = {x.name: x.operands[side].name for x in phis}
            self._numbers |= {new: self._numbers_of(old) for new, old in names.items()}
            self._totals |= {new: self._totals.get(old, ()) for new, old in names.items()}
            if phis is loop.results:
                return
            self.region(loop.body, active, is_certain)
            tests = self._numbers_of(loop.again)
            if not tests or (again := {tests[t] for t in active}) not in ({0}, {1}):
                break
            phis, side = loop.carried if 1 in again else loop.results, -1
        raise _NotATree

    def apply(self, region: Region) -> None:
        """Each reduction follows the store of its terms."""

        def renamed(x: Instruction) -> Instruction:
            for position, name in self._renamed.get(x, {}).items():
                x = x.with_operand(position, name)
            return x

        nodes, region[:] = [*region], []
        for node in nodes:
            if isinstance(node, Instruction):
                region += [renamed(node), *self.reductions.get(node, {}).values()]
                continue
            for inner in node.regions:
                self.apply(inner)
            node.results = [*map(renamed, node.results)]
            if isinstance(node, Loop):
                node.carried = [*map(renamed, node.carried)]
            region.append(node)


def merge_barriers(region: Region, uniformity: Uniformity) -> None:
    """What is left of a tree only synchronises, and one barrier does as much. All threads must come
    to the region, and none may vote."""

    def only_waits(node: Node) -> bool:
        code = [x for x in instructions([node]) if not (is_pure(x) or x.opcode == "phi")]
        is_closed = not (node.name if isinstance(node, Instruction) else node.results)
        calls = {x.callee for x in code}
        is_whole = not isinstance(node, Instruction) or node.callee == BARRIER
        if any(x.callee == BARRIER and x.operands[0].name != "1" for x in code):  # the grid's
            return False
        return is_closed and is_whole and set() < calls <= {BARRIER, SYNCWARP, ACTIVEMASK}

    nodes, region[:], has_waited = [*region], [], False
    for node in nodes:
        if only_waits(node):
            region += [parser.instruction(f"call void @{BARRIER}(i32 1)")] * (not has_waited)
            has_waited = True
            continue
        region.append(node)
        if isinstance(node, Instruction):
            has_waited &= is_pure(node) or node.callee in REDUCTIONS
            continue
        has_waited = False
        for inner in () if uniformity.diverges(node) else node.regions:
            merge_barriers(inner, uniformity)
