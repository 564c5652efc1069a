"""A search that runs twice: once with no derivative, to find the iterations that matter; and then
over those alone. Only the second loop is linearised and reversed.

Both round alike, as prepare/fusion.py has seen to.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

from ..._abi.dtypes import FLOATS
from ..analysis.objects import Objects
from ..intrinsics.table import call, primitive_of
from ..ir.cfg import closure
from ..ir.nodes import Instruction, Value
from ..ir.types import float_in
from ..kernel.dependence import Dependence
from ..kernel.induction import inductions, note_last
from ..kernel.nodes import (
    Builder,
    If,
    Kernel,
    Loop,
    Region,
    copied,
    instructions,
    phi,
    substitute,
    walk,
)

_MOST_NOTED = 256
"""After so many iterations that matter, the second loop runs all the rest."""
_WINS = {"minnum": "olt", "maxnum": "ogt"}


class Replay:
    """For a loop with no effect, whose `fmin` or `fmax` shares a derivative among ties."""

    def __init__(self, kernel: Kernel, loop: Loop, active: Collection[str]) -> None:
        self._kernel, self.loop, self._active = kernel, loop, active
        self._counters = inductions(loop)
        self._state = [x for x in loop.carried if x.name not in self._counters]
        self._best = [x for x in self._state if x.name in active]
        self._known = {x.name: x for x in instructions(loop.body)}
        branches = (node for node in walk(loop.body) if isinstance(node, If))
        self._owners = {x.name: branch for branch in branches for x in branch.results}
        self.allocations: Region = []

    def _choices(self, name: str) -> list[str]:
        """The values that this one is chosen among, if it is."""
        x = self._known.get(name)
        if x and (x.opcode == "select" or name in self._owners or primitive_of(x) in _WINS):
            return [v.name for v in x.operands[-2:]]
        return []

    def _leaves(self, name: str, depth: int = 8) -> set[str]:
        choices = self._choices(name) if depth else []
        return {leaf for other in choices for leaf in self._leaves(other, depth - 1)} or {name}

    def is_one(self) -> bool:
        """Whether it only chooses among floats, by comparing them with its best so far."""
        loop, best = self.loop, {x.name for x in self._best}
        code, later = [*self._known.values()], {x.operands[1].name for x in self._best}
        if any(x.name in self._active and x.operands[0].name not in later for x in loop.results):
            return False
        body = Kernel([], loop.body, self._kernel.fresh)
        derived = Dependence(body, best).values
        for x in self._state:
            leaves = self._leaves(x.operands[1].name)
            if x.name not in leaves or (x.name in best and leaves & derived - best):
                return False
        return any(x.type == "i1" or primitive_of(x) in _WINS for x in code if x.name in derived)

    def extremum(self) -> tuple[str, Value, Value] | None:
        """If it carries one maximum or minimum: the comparison by which a rival wins, the best so
        far, and the rival. What else it carries, such as the winner's index, is no part of that."""
        step = self._known[self._best[0].operands[1].name]
        if self._best[1:] or not (wins := _WINS.get(primitive_of(step) or "")):
            return None
        own, rival = step.operands[:: 1 if step.operands[0].name == self._best[0].name else -1]
        body = Kernel([], self.loop.body, self._kernel.fresh)
        derived = Dependence(body, [x.name for x in self._state]).values
        return (
            (wins, own, rival)
            if own.name == self._best[0].name and rival.name not in derived
            else None
        )

    def _leaves_memory_alone(self, region: Region) -> str:
        """Whether a thread has gone through it and stored nothing."""
        found, build = "true", Builder(self._kernel, region)
        for node in [node for node in region if any(x.stored for x in instructions([node]))]:
            if not isinstance(node, If):
                return "false"
            node.results.append(
                own := phi(build.fresh(), "i1", *map(self._leaves_memory_alone, node.regions))
            )
            found = build.value(f"and i1 {found}, {own.name}")
        return found

    def _is_kept(self, variable: str, name: str, build: Builder) -> str:
        """Whether this value is still the variable, with its very derivative."""
        if name == variable or variable not in self._leaves(name):
            return str(name == variable).lower()
        x, sides = self._known[name], self._choices(name)
        if branch := self._owners.get(name):
            arms = (Builder(self._kernel, arm) for arm in branch.regions)
            kept = [self._is_kept(variable, *pair) for pair in zip(sides, arms, strict=True)]
            branch.results.append(found := phi(build.fresh(), "i1", *kept))
            return found.name
        one, other = (self._is_kept(variable, side, build) for side in sides)
        if x.opcode == "select":
            return build.value(f"select {x.operands[0]}, i1 {one}, i1 {other}")
        own, rival = x.operands[:: 1 if other == "false" else -1]
        wins = build.value(f"fcmp {_WINS[primitive_of(x) or '']} {own}, {rival.name}")
        return build.value(f"and i1 {wins}, {one if other == 'false' else other}")

    def split(self, after: Builder) -> None:
        loop, names = self.loop, {x.name: after.fresh() for x in self.loop.carried}
        names[loop.index] = after.fresh()
        body, inside = copied(self._kernel, loop.body, names), Builder(self._kernel, loop.body)
        is_kept, extremum = self._leaves_memory_alone(loop.body), self.extremum()
        for x in self._best if extremum else self._state:
            own = self._is_kept(x.name, x.operands[1].name, inside)
            is_kept = inside.value(f"and i1 {is_kept}, {own}")
        last = note_last(loop, is_kept, False, after, 0)
        second = Loop(after.fresh(), [], is_search=True)
        build = Builder(self._kernel, second.body)
        count, index = (
            self._ties(*extremum, last, second, after)
            if extremum
            else self._noted(is_kept, last, second, after)
        )
        second.count = after.value(f"call i64 @llvm.umin.i64(i64 {count}, i64 {loop.count})")
        build.effect(f"{names[loop.index]} = add i64 {index}, 0")
        for name, counter in self._counters.items():
            value = counter.at(build, index, counter.start.name, counter.step.name)
            build.effect(f"{names[name]} = freeze {counter.start.type} {value}")
        second.body += body
        second.carried = [x.renamed(names).but(name=names[x.name]) for x in self._state]
        second.results = [x.renamed(names) for x in loop.results if x.name in self._active]
        loop.results = [x for x in loop.results if x.name not in self._active]
        after.region.append(second)

    def _ties(
        self, wins: str, own: Value, rival: Value, last: str, second: Loop, after: Builder
    ) -> tuple[str, str]:
        """The second loop's count and the iteration that it is at, for an `extremum`. Nothing
        before the last outright winner matters."""
        loop = self.loop
        inside = Builder(self._kernel, loop.body)
        has_won = inside.value(f"fcmp {wins} {rival}, {own.name}")
        first = note_last(loop, has_won, True, after, 0)
        count = after.value(f"add i64 {after.value(f'sub i64 {last}, {first}')}, 1")
        return count, Builder(self._kernel, second.body).value(f"add i64 {first}, {second.index}")

    def _noted(self, is_kept: str, last: str, second: Loop, after: Builder) -> tuple[str, str]:
        """As `_ties`, from a list of the iterations that change anything. It starts with 0."""
        loop, build = self.loop, Builder(self._kernel, second.body)
        notes = Builder(self._kernel, self.allocations).value(f"alloca [{_MOST_NOTED} x i64]")
        inside = Builder(self._kernel, loop.body)

        def place(build: Builder, number: str) -> str:
            return f"ptr {build.value(f'getelementptr inbounds i64, ptr {notes}, i64 {number}')}"

        def noted(count: str) -> str:
            has_room = inside.value(f"icmp ult i32 {count}, {_MOST_NOTED}")
            is_first = inside.value(f"icmp eq i64 {loop.index}, 0")
            changes = inside.value(f"select i1 {is_kept}, i1 {is_first}, i1 {has_room}")
            arm = Builder(self._kernel, (branch := If(changes, [], [])).then)
            at = place(arm, arm.value(f"zext i32 {count} to i64"))
            arm.effect(f"store i64 {loop.index}, {at}")
            more = arm.value(f"add nuw nsw i32 {count}, 1")
            branch.results.append(found := phi(arm.fresh(), "i32", more, count))
            loop.body.append(branch)
            return found.name

        later = noted(own := after.fresh())
        loop.carried.append(phi(own, "i32", "0", later))
        loop.results.append(result := phi(after.fresh(), "i32", later))
        count = after.value(f"zext i32 {result.name} to i64")
        highest = after.value(f"add i64 {count}, -1")
        latest = after.value(f"load i64, {place(after, highest)}")
        number = build.value(f"call i64 @llvm.umin.i64(i64 {second.index}, i64 {highest})")
        beyond = build.value(f"sub i64 {second.index}, {number}")
        index = build.value(f"add i64 {build.value(f'load i64, {place(build, number)}')}, {beyond}")
        return after.value(f"add i64 {count}, {after.value(f'sub i64 {last}, {latest}')}"), index


class ListReplay(Replay):
    """For a loop that keeps its best few in local arrays. The first loop gets copies of those."""

    def __init__(
        self,
        kernel: Kernel,
        loop: Loop,
        active: Collection[str],
        objects: Objects,
        size_of: Callable[[str], int],
    ) -> None:
        super().__init__(kernel, loop, active)
        self._objects, self._size_of = objects, size_of
        self._outside = {x.name: x for x in kernel if x.name not in self._known}
        self._code = [*instructions(loop.body)]
        self._arrays = {o for x in self._code if x.stored for o in self._objects.touched(x)}
        used = (n for x in [*self._code, *loop.carried] for n in x.uses if n not in self._known)
        self._pointers = closure(
            filter(self._is_in_arrays, used),
            lambda name: filter(
                self._is_in_arrays, self._outside[name].uses if name in self._outside else ()
            ),
        )

    def _is_in_arrays(self, name: str) -> bool:
        return not self._objects(name).isdisjoint(self._arrays)

    def extremum(self) -> None:
        return None

    def is_one(self) -> bool:
        """Whether it only moves floats into those, if they compare well with what it has there."""
        loop, later = self.loop, {x.operands[1].name for x in self._state}
        kinds = {x.opcode if (x := self._outside.get(name)) else "" for name in self._pointers}
        if not kinds <= {"alloca", "getelementptr"}:
            return False
        if any(x.name in self._active and x.operands[0].name not in later for x in loop.results):
            return False
        if self._arrays.isdisjoint(self._active) or any(
            self._bytes(name) % 4 for name in self._arrays
        ):
            return False
        best = [x.name for x in self._code if x.name and self._is_in_arrays(x.address or "")]
        found = Dependence(
            Kernel([], loop.body, self._kernel.fresh), [*best, *(x.name for x in self._best)]
        )
        floats = (x for x in self._code if x.name in found.values and float_in(x.type))
        stores = [x for x in self._code if x.stored]
        return (
            all(x.opcode in ("load", "phi", "select") for x in floats)
            and all(x.type in FLOATS or not float_in(x.type) for x in stores)
            and all(
                isinstance(x, If) for x in loop.body if any(y.stored for y in instructions([x]))
            )
            and any(x in found.controlled for x in stores)
            and all(x.name in self._leaves(x.operands[1].name) for x in self._state)
        )

    def _bytes(self, array: str) -> int:
        return self._size_of((x := self._outside[array]).type) * x.array_size

    def split(self, after: Builder) -> None:
        """The loop is the last in the region that `after` writes."""
        at, before = len(after.region) - 1, Builder(self._kernel, [])
        super().split(after)
        names = {name: after.fresh() for name in sorted(self._pointers)}
        for x in (x for x in self._outside.values() if x.name in names):
            copy = x.renamed(names).but(name=names[x.name])
            if x.name in self._arrays:
                self.allocations.append(copy)
            before.region.append(
                self._copying(x.name, copy.name) if x.name in self._arrays else copy
            )
        substitute([self.loop], names)
        self._detach_stores(self.loop.body)
        after.region[at:at], self.loop.is_search = before.region, True

    def _copying(self, array: str, copy: str) -> Loop:
        """As integers, which have no derivative."""
        loop = Loop(self._kernel.fresh(), [], count=str(self._bytes(array) // 4))
        build = Builder(self._kernel, loop.body)
        source, target = (
            build.value(f"getelementptr inbounds i32, ptr {x}, i64 {loop.index}")
            for x in (array, copy)
        )
        build.effect(f"store i32 {build.value(f'load i32, ptr {source}')}, ptr {target}")
        return loop

    def _detach_stores(self, region: Region) -> None:
        nodes, region[:], build = [*region], [], Builder(self._kernel, region)
        for node in nodes:
            if not isinstance(node, Instruction):
                for inner in node.regions:
                    self._detach_stores(inner)
            elif node.stored and node.type in FLOATS:
                node = node.with_operand(0, build.value(call("detach", [node.stored])))
            region.append(node)
