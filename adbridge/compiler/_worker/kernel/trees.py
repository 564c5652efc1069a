"""Raises a tree in shared memory to the block's reduction that it computes.

As for ladders of shuffles, no spelling is matched. The integer arithmetic is run for each of a
block's threads, which shows whose terms each element of the array has gathered: by loads and
stores, by atomic sums, or first within each warp. An array is given up only if all that is ever
read from it is such a total, or a float that each thread can compute from totals.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, cast

from ..._abi.jobs import WARP
from ..analysis.objects import Objects
from ..intrinsics.table import call, primitive_of
from ..intrinsics.threads import REDUCTIONS, SHUFFLES, reduction
from ..ir import parser
from ..ir.nodes import Instruction, Value
from ..ir.types import number_of, size_of
from . import simplify
from .barriers import has_barrier
from .nodes import (
    If,
    Kernel,
    Loop,
    Node,
    Region,
    copied,
    instructions,
    is_pure,
    named_after,
    remove,
    walk,
)
from .numbers import BlockNumbers, Numbers, unless_unknown
from .totals import OPERATIONS, Broadcast, Total, Totals, combined, reduced
from .uniformity import Uniformity

_MOST_STEPS, _MOST_ROUNDS = 32, 4
_FLOATS = "float", "double"


class Raised(NamedTuple):
    kinds: set[str]
    """The float types of the new reductions."""
    room: int
    """The array has at least so many bytes."""


class _NotATree(Exception):
    """A loop cannot be run step by step."""


def raise_trees(
    kernel: Kernel,
    array: str,
    uniformity: Callable[[], Uniformity],
    threads: int,
    size: Callable[[str], int],
) -> Raised | None:
    """For blocks of so many `threads`, in a row. `size` gives a type's bytes.

    The array is then free. With no result, the kernel is spoilt, and must be thrown away.
    """
    found, passive = Raised(set(), 0), set[str]()
    for _ in range(_MOST_ROUNDS):  # what is computed from a total is uniform in the next
        run = _Run(kernel, objects := Objects(kernel), array, uniformity(), threads, size)
        run.region(kernel.body, range(threads), True)
        if not (run.reductions or run.copies):
            return None
        run.apply(kernel.body)
        found = Raised(found.kinds | {x.type for x in run.reductions}, max(found.room, run.room))
        passive |= run.collectives
        trial = Kernel(kernel.parameter_names, copied(kernel, kernel.body, {}, False), kernel.fresh)
        writes = (x for x in trial if x.stored and x.name not in run.used)
        remove(trial.body, {x for x in writes if objects.touched(x) == {array}})
        simplify.remove_dead_code(trial, passive)
        if not any(array in objects.touched(x) for x in trial):
            kernel.body = trial.body
            return found
    return None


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
        self._uniformity, self._threads = uniformity, threads
        self._known = {x.name: x for x in kernel}
        self._numbers = BlockNumbers((threads, 1, 1), [array], size)
        self._totals: dict[str, Totals] = {}
        """Of the floats that have passed between threads."""
        self._memory: dict[int, Total | Broadcast | None] = {}
        self._is_stepping = False
        """Whether a loop is being run step by step, so that its values have several meanings."""
        self._visible: list[dict[str, bool]] = []
        """For each region that is being run, its values, and whether all threads compute them."""
        self._renamed: dict[Instruction, dict[int, str]] = defaultdict(dict)
        self._names: dict[Total, str] = {}
        self.reductions: dict[Value, list[Instruction]] = defaultdict(list)
        """The code that is to follow each source."""
        self.copies: dict[Instruction, Region] = {}
        """The code in the place of each load of a broadcast."""
        self.used = {name for node in walk(kernel.body) for name in node.uses}
        self.collectives: set[str] = set()
        """Those that go once nothing reads them."""
        self.room = 0

    def _is_convergent(self, name: str) -> bool:
        return any(scope.get(name) for scope in self._visible)

    def _totals_of(self, value: Value) -> Totals:
        if found := self._totals.get(value.name):
            return found
        if value.type in _FLOATS and number_of(value.name) is not None:
            return (Total(Value(value.type, ""), 0, "", value.name),) * self._threads
        is_source = value.type in _FLOATS and self._is_convergent(value.name)
        return tuple(Total(value, 1 << t) for t in range(self._threads * is_source))

    def _float(self, x: Instruction, active: Sequence[int], is_certain: bool) -> Totals:
        if x.callee in REDUCTIONS or x.callee in SHUFFLES.values():
            found = self._in_warps(x, {*active}) if is_certain else ()
            self.collectives.update([x.name] * (any(found) and x.name in self.used))
            return found
        if not any(self._totals.get(v.name) for v in x.operands):
            return ()
        if x.opcode == "select":
            return self._numbers.chosen(x.operands[0].name, *map(self._totals_of, x.operands[1:]))
        operation = "fadd" if x.opcode == "fadd" else primitive_of(x) or ""
        sides = map(self._totals_of, x.operands) if operation in OPERATIONS else [()]
        return tuple(combined(operation, *pair) for pair in zip(*sides, strict=False))

    def _in_warps(self, x: Instruction, active: set[int]) -> Totals:
        value = x.operands[x.callee not in REDUCTIONS]
        totals = tuple(y if t in active else None for t, y in enumerate(self._totals_of(value)))
        if x.callee in REDUCTIONS:
            width = int(x.operands[1].name)
            return reduced(REDUCTIONS[x.callee], totals, width) if width <= WARP else ()
        masks, lanes = (self._numbers[v.name] for v in x.operands[:3:2])
        return tuple(
            totals[t - t % WARP + lane] if lane is not None and (mask or 0) >> lane & 1 else None
            for t, (mask, lane, _) in enumerate(zip(masks, lanes, totals, strict=False))
        )

    def _access(self, x: Instruction, active: Sequence[int], is_certain: bool) -> Totals:
        """Unless it `is_certain`, some of the `active` threads may not come here."""
        places = self._numbers[x.address or ""] or (None,) * self._threads
        if x.opcode == "load":
            return self._load(x, places, active)
        is_sum = x.operation == "fadd" and x.name not in self.used
        reached = {places[t] for t in active}
        if not (x.stored and (is_sum or x.opcode == "store")) or None in reached:
            self._memory.clear()
            return ()
        step, items = size_of(x.type), self._stored(x.stored, reached, is_sum)
        if self._is_stepping and not items:
            raise _NotATree
        for t in active:
            at, item = places[t] or 0, items[t] if items and is_certain else None
            if is_sum:
                old = self._memory.get(at)
                is_alike = isinstance(old, Total) and old.source.type == x.type
                item = combined("fadd", cast(Total, old), cast(Total, item)) if is_alike else None
            for other in range(at - 7, at + step):  # all that it overlaps
                if (old := self._memory.get(other)) and other + size_of(old.source.type) > at:
                    del self._memory[other]
            self._memory[at], self.room = item, max(self.room, (at + step) * is_certain)
        return ()

    def _stored(
        self, value: Value, places: set[int | None], is_sum: bool
    ) -> Sequence[Total | Broadcast | None]:
        is_alike = value.name in self._known and self._uniformity.is_uniform(value.name)
        is_plain = not (is_sum or self._is_stepping or self._totals.get(value.name))
        if is_alike and is_plain and len(places) == 1:
            return (Broadcast(value),) * self._threads
        return self._totals_of(value)

    def _load(self, x: Instruction, places: Numbers, active: Sequence[int]) -> Totals:
        found = [None if at is None else self._memory.get(at) for at in places]
        found = [y if y and y.source.type == x.type else None for y in found]
        item, *others = {found[t] for t in active}
        if isinstance(item, Broadcast) and not (others or self._is_stepping):
            with suppress(_NotATree):
                names = dict[str, str]()
                code = copied(self._kernel, [*self._slice(item.source.name, set())], names)
                value = Value(x.type, names.get(item.source.name, item.source.name))
                self.copies[x] = [*code, parser.instruction(f"{x.name} = freeze {value}")]
        return tuple(y if isinstance(y, Total) else None for y in found)

    def _slice(self, name: str, done: set[str]) -> Iterator[Instruction]:
        """What computes a uniform value from those that are visible. Its loads are of constants."""
        is_visible = any(name in scope for scope in self._visible)
        if is_visible or name in done or name in self._kernel.parameter_names or name[0] == "@":
            return
        if not ((x := self._known.get(name)) and (is_pure(x) or x.opcode == "load")):
            raise _NotATree
        done.add(name)
        for other in x.uses:
            yield from self._slice(other, done)
        yield x

    def _use(self, x: Instruction, position: int, active: Sequence[int]) -> None:
        """If that operand is the whole block's total, a reduction takes its place."""
        totals = self._totals.get(name := x.operands[position].name, ())
        total, *others = {totals[t] for t in active} if totals and active else {None}
        if self._is_stepping or others or not total or total.threads.bit_count() < self._threads:
            return
        if self._is_convergent(total.source.name):
            self._renamed[x][position] = self._reduction(total, name)

    def _reduction(self, total: Total, name: str) -> str:
        """Gives a value for it, which is named after that one."""
        if total not in self._names:
            text = reduction(total.operation, total.source, self._threads)
            if total.constant:
                parts = self._reduction(total._replace(constant=""), name), total.constant
                text = call(total.operation, [Value(total.source.type, part) for part in parts])
            own = self._names[total] = named_after(self._kernel.fresh(), name)
            self.reductions[total.source].append(parser.instruction(f"{own} = {text}"))
        return self._names[total]

    def _instruction(self, x: Instruction, active: Sequence[int], is_certain: bool) -> None:
        totals: Totals = ()
        if self._array in self._objects.touched(x):
            totals = self._access(x, active, is_certain)
        elif x.type in _FLOATS and x.name and not x.address:
            totals = self._float(x, active, is_certain)
        self._numbers.run(x)
        self._totals[x.name] = unless_unknown(totals)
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
        self._visible.append(scope := dict[str, bool]())
        is_convergent = is_certain and len(active) == self._threads and not self._is_stepping
        for node in region:
            if isinstance(node, Instruction):
                self._instruction(node, active, is_certain)
            elif isinstance(node, If):
                self._branch(node, active, is_certain)
            else:
                self._loop(node, active, is_certain)
            scope |= {x.name: is_convergent for x in _values_of(node)}
        for x in phis:
            self._use(x, side, active)
        self._visible.pop()

    def _accesses(self, node: Node) -> set[str]:
        """The opcodes of those to the array."""
        return {x.opcode for x in instructions([node]) if self._array in self._objects.touched(x)}

    def _branch(self, branch: If, active: Sequence[int], is_certain: bool) -> None:
        tests = self._numbers[branch.condition]
        is_uniform = not self._uniformity.diverges(branch)
        is_known = bool(tests) and all(tests[t] is not None for t in active)
        if not (is_uniform or (is_known and not has_barrier(branch))):  # its arms are in no order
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
            self._numbers.join(branch.condition, x)
            sides = map(self._totals_of, x.operands) if any(map(self._totals.get, names)) else ()
            self._totals[x.name] = self._numbers.chosen(branch.condition, *sides)

    def _loop(self, loop: Loop, active: Sequence[int], is_certain: bool) -> None:
        if self._is_stepping:
            raise _NotATree
        accesses = self._accesses(loop)
        writes = bool(accesses - {"load"})
        state = dict(self._numbers.known), dict(self._totals), dict(self._memory), [*self._visible]
        self._is_stepping, is_tree = True, False
        with suppress(_NotATree):
            if accesses or any(x.callee in SHUFFLES.values() for x in instructions(loop.body)):
                self._step_through(loop, active, is_certain)
                is_tree = writes or any(self._totals[x.name] for x in loop.results)
        self._is_stepping = False
        if is_tree:
            return
        self._numbers.known, self._totals, memory, self._visible = state
        self._memory = {} if writes else memory
        for x in loop.carried:
            self._use(x, 0, active)
        phis = *loop.carried, *loop.results
        self.region(loop.body, active, is_certain and not self._uniformity.diverges(loop), phis)
        self._memory = {} if writes else self._memory

    def _step_through(self, loop: Loop, active: Sequence[int], is_certain: bool) -> None:
        phis, side = loop.carried, 0
        for _ in range(_MOST_STEPS):
            self._numbers.copy(phis, side)
            self._totals |= {x.name: self._totals_of(x.operands[side]) for x in phis}
            if phis is loop.results:
                return
            self.region(loop.body, active, is_certain)
            tests = self._numbers[loop.again]
            if not tests or (again := {tests[t] for t in active}) not in ({0}, {1}):
                break
            phis, side = loop.carried if 1 in again else loop.results, -1
        raise _NotATree

    def apply(self, region: Region) -> None:
        """Each reduction follows the value that it reduces."""

        def renamed(x: Instruction) -> Instruction:
            for position, name in self._renamed.get(x, {}).items():
                x = x.with_operand(position, name)
            return x

        nodes, region[:] = [*region], []
        for node in nodes:
            if isinstance(node, Instruction):
                region += self.copies.get(node) or [renamed(node)]
            else:
                for inner in node.regions:
                    self.apply(inner)
                node.results = [*map(renamed, node.results)]
                if isinstance(node, Loop):
                    node.carried = [*map(renamed, node.carried)]
                region.append(node)
            for x in _values_of(node):
                region += self.reductions.get(Value(x.type, x.name), ())


def _values_of(node: Node) -> list[Instruction]:
    return [node] if isinstance(node, Instruction) else node.results
