"""A pullback on tiles in which one program collects the terms that many would add to one tile.

A product's programs each add to a row of tiles of each gradient. Here a program has one of those
tiles, loops over the programs that would add to it, its *members*, and keeps the sum in registers.
That is the backward that a person writes, for a product as for attention's keys and values.

The kernel has several *parts*, and each of its launches runs one. Part 0 is the usual pullback. It
leaves out the sums that are gathered, and saves the costly values that those need. Which programs
are members depends on the sizes, so _runtime/tile_gathers.py passes that as the `TileNumbers`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial, reduce

from ...._abi.jobs import TileNumbers
from ...intrinsics.threads import THREAD_ID
from ...ir import parser
from ...ir.nodes import Instruction, Value
from ...ir.types import size_of
from ...kernel import simplify
from ...kernel.nodes import (
    Builder,
    If,
    Kernel,
    Loop,
    Region,
    copied,
    defined_in,
    instructions,
    phi,
    replace,
    zero,
)
from ...optimise.sums import is_sum
from .speculation import speculate
from .sums import PROGRAM_IDS, Level, Part

_PROGRAMS = 9
"""The operand of `THREAD_ID` for the grid's first size."""


def numbers(parts: Sequence[Part]) -> dict[int, str]:
    """The names of the integers that a launch gives the kernel, which reads each by `THREAD_ID`
    with this operand. A flag for each part comes last: those are constants, and not passed."""
    depth = max(len(x.counts) for x in parts)
    names = [f"programs_{axis}" for axis in range(3)] + [*TileNumbers._fields]
    names += [f"iterations_{at}" for at in range(depth)]
    return dict(enumerate(names + [f"GATHERS_{n}" for n, _ in enumerate(parts, 1)], _PROGRAMS))


def gathering(kernel: Kernel, parts: Sequence[Part]) -> Kernel:
    """It uses the kernel up."""
    found = Kernel(kernel.parameter_names, [], kernel.fresh, kernel.labels)
    build = Builder(found, found.body)
    given = {name: build.thread_id(which) for which, name in numbers(parts).items()}
    flags = [given[f"GATHERS_{number}"] for number, _ in enumerate(parts, 1)]
    savings = [_Saving(build, given, *pair) for pair in zip(parts, flags, strict=True)]
    for number, (part, saving) in enumerate(zip(parts, savings, strict=True), 1):
        is_due = build.value(f"icmp eq i32 {given['part']}, {number}")
        code = _Gather(found, part, given, saving).code()
        found.body.append(If(saving.is_on, [If(is_due, code, [])], []))
    takes = {x.name for x in found if x.operation == "xchg"}
    for part, saving in zip(parts, savings, strict=True):
        saving.store(kernel.body)
        replace(kernel.body, {x: [If(saving.is_on, [], [x])] for x in part.sums})
    found.body.append(If(build.value(f"icmp eq i32 {given['part']}, 0"), kernel.body, []))
    simplify.remove_dead_code(found, takes)
    pairs = zip(parts, savings, strict=True)
    speculate(found, True, {x.name: saving.is_on for part, saving in pairs for x in part.sums})
    return found


def _integer(build: Builder, operation: str, a: str, b: str) -> str:
    return build.value(f"{operation} i32 {a}, {b}")


class _Saving:
    """Each value that a part saves has an array, with a place for each program of part 0."""

    def __init__(self, build: Builder, given: Mapping[str, str], part: Part, flag: str) -> None:
        self._kernel, self._grid = build.kernel, [given[f"programs_{at}"] for at in range(3)]
        self.is_on, self._arrays = build.value(f"icmp ne i32 {flag}, 0"), dict[str, str]()
        places = reduce(partial(_integer, build, "mul"), [*self._grid, flag])
        places = build.value(f"zext i32 {places} to i64")
        for name, x in part.saved.items():
            size = build.value(f"mul i64 {places}, {size_of(x.result_type)}")
            self._arrays[name] = build.value(f"call ptr @malloc(i64 {size})")

    def _place(self, build: Builder, x: Instruction) -> str:
        of = partial(_integer, build)
        own, *others = (build.thread_id(int(which)) for which in PROGRAM_IDS[::-1])
        for index, size in zip(others, self._grid[1::-1], strict=True):
            own = of("add", of("mul", own, size), index)
        index = build.value(f"zext i32 {own} to i64")
        return build.value(
            f"getelementptr {x.result_type}, ptr {self._arrays[x.name]}, i64 {index}"
        )

    def store(self, region: Region) -> None:
        nodes, region[:] = [*region], []
        for node in nodes:
            region.append(node)
            for inner in () if isinstance(node, Instruction) else node.regions:
                self.store(inner)
            for x in [node] if isinstance(node, Instruction) else node.results:
                if x.name in self._arrays:
                    place = self._place(build := Builder(self._kernel, []), x)
                    build.effect(f"store {x.result_type} {x.name}, ptr {place}")
                    region.append(If(self.is_on, build.region, []))

    def loaded(self, nodes: Region) -> Region:
        """The nodes, with a load in place of each that gives a saved value. All that is needed of
        such a node is saved."""
        build = Builder(self._kernel, [])
        for node in nodes:
            values = [node] if isinstance(node, Instruction) else node.results
            if not (saved := [x for x in values if x.name in self._arrays]):
                build.region.append(node)
            for x in saved:
                build.effect(f"{x.name} = load {x.result_type}, ptr {self._place(build, x)}")
        return build.region


class _Gather:
    def __init__(
        self, kernel: Kernel, part: Part, given: Mapping[str, str], saving: _Saving
    ) -> None:
        self._kernel, self._part, self._given, self._saving = kernel, part, given, saving
        self._build = Builder(kernel, [])
        self._terms = [self._unmasked(part.region, x) for x in part.sums]
        of, left = partial(_integer, self._build), self._build.thread_id(int(PROGRAM_IDS[0]))
        self._indices: dict[str, str] = {}
        for at, loop in enumerate(x.node for x in part.levels if isinstance(x.node, Loop)):
            own, left = (of(x, left, given[f"iterations_{at}"]) for x in ("urem", "udiv"))
            self._indices[loop.index] = self._build.value(f"zext i32 {own} to i64")
        self._split, left = (of(x, left, given["splits"]) for x in ("urem", "udiv"))
        for digit in "low", "high":  # the first member's are 0
            stride, count = given[f"{digit}_stride"], given[f"{digit}_count"]
            above = of("mul", of("mul", of("udiv", left, stride), stride), count)
            left = of("add", above, of("urem", left, stride))
        self._first, *self._steps = map(
            self._on_the_grid, (left, given["low_stride"], given["high_stride"])
        )

    def _on_the_grid(self, number: str) -> list[str]:
        of = partial(_integer, self._build)
        width, height = self._given["programs_0"], self._given["programs_1"]
        row = of("udiv", number, width)
        return [of("urem", number, width), of("urem", row, height), of("udiv", row, height)]

    def _unmasked(self, region: Region, x: Instruction) -> str:
        """The sum's term, as a value of this region. Its masks apply when the total is added."""
        holder = next(node for node in region if x in instructions([node]))
        if not isinstance(holder, If):
            return x.operands[1].name
        side = int(x in instructions(holder.otherwise))
        if (term := self._unmasked(holder.regions[side], x)) not in defined_in([holder]):
            return term
        values = [term, zero(x.type)][:: -1 if side else 1]
        holder.results.append(phi(name := self._kernel.fresh(), x.type, *values))
        return name

    def _as_program(
        self,
        code: Region,
        ids: Sequence[str],
        totals: Mapping[Instruction, Value],
        names: dict[str, str] | None = None,
    ) -> Region:
        """A copy for the program with these indices, in this one's iteration. The sums that have
        `totals` add those, and the others go."""
        names = {} if names is None else names
        names |= self._indices
        found, changed = copied(self._kernel, code, names), dict[Instruction, Region]()
        own = dict(zip(PROGRAM_IDS, ids, strict=True))
        for x, copy in zip(instructions(code), instructions(found), strict=True):
            if is_sum(x):
                changed[copy] = [copy.with_operand(1, totals[x].name)] if x in totals else []
            elif x.callee == THREAD_ID and (index := own.get(x.operands[0].name)):
                changed[copy] = [parser.instruction(f"{copy.name} = add i32 {index}, 0")]
        replace(found, changed)
        return found

    def _nested(
        self, levels: Sequence[Level], inner: Region, values: list[Value], others: Sequence[str]
    ) -> tuple[Region, list[Value]]:
        """Code that runs `inner` if the levels are entered. It gives the `values` of that, or
        else the `others`."""
        for before, node, side in reversed(levels):
            build = Builder(self._kernel, self._saving.loaded(before))
            order = -1 if side else 1
            if isinstance(node, Loop):
                condition = build.value(f"icmp ult i64 {node.index}, {node.count}")
            else:
                condition = node.condition
            results = [
                phi(self._kernel.fresh(), x.type, *[x.name, other][::order])
                for x, other in zip(values, others, strict=True)
            ]
            arms = [inner, []][::order]
            branch = If(condition, arms[0], arms[1], results)
            inner, values = [*build.region, branch], [Value(x.type, x.name) for x in results]
        return inner, values

    def _flat(self, levels: Sequence[Level]) -> Region:
        return self._saving.loaded([node for x in levels for node in x.before])

    def _loop(self, build: Builder) -> list[Value]:
        """Over the members. It gives whether any came to the sums, and then their totals."""
        part, given, fresh = self._part, self._given, self._kernel.fresh
        of, loop = partial(_integer, build), Loop(fresh(), [])
        members = of("sub", of("mul", given["low_count"], given["high_count"]), self._split)
        count = of("add", of("udiv", of("sub", members, "1"), given["splits"]), "1")
        loop.count = build.value(f"zext i32 {count} to i64")
        with build.inside(loop.body):
            turn = build.value(f"trunc i64 {loop.index} to i32")
            member = of("add", of("mul", turn, given["splits"]), self._split)
            low, high = (of(x, member, given["low_count"]) for x in ("urem", "udiv"))
            ids = [
                of("add", first, of("add", of("mul", low, near), of("mul", high, far)))
                for first, near, far in zip(self._first, *self._steps, strict=True)
            ]
        earlier = [Value(kind, fresh()) for kind in ("i1", *(x.type for x in part.sums))]
        inner = Builder(self._kernel, self._saving.loaded(part.region))
        pairs = zip(earlier[1:], self._terms, strict=True)
        later = [Value(x.type, inner.value(f"fadd {x}, {term}")) for x, term in pairs]
        code, later = self._nested(
            part.levels[part.alike :],
            inner.region,
            [Value("i1", "true"), *later],
            [x.name for x in earlier],
        )
        code = self._flat(part.levels[: part.alike]) + code
        code = self._as_program(code, ids, {}, names := dict[str, str]())
        loop.body += code
        for x, y in zip(earlier, later, strict=True):
            loop.carried.append(phi(x.name, x.type, zero(x.type), names.get(y.name, y.name)))
            loop.results.append(phi(fresh(), x.type, names.get(y.name, y.name)))
        build.region.append(loop)
        return [Value(x.type, x.name) for x in loop.results]

    def code(self) -> Region:
        """The addresses and the masks follow from the keys, so the first member's serve, even if
        only another came to the sums."""
        part, inner = self._part, Builder(self._kernel, [])
        has_come, *totals = self._loop(inner)
        whole = self._flat(part.levels) + self._saving.loaded(part.region)
        last = self._as_program(whole, self._first, dict(zip(part.sums, totals, strict=True)))
        inner.region += last if part.alike == len(part.levels) else [If(has_come.name, last, [])]
        alike = part.levels[: part.alike]
        region = code = self._as_program(self._nested(alike, [], [], [])[0], self._first, {})
        for level in alike:
            branch = region[-1]
            assert isinstance(branch, If)
            region = branch.regions[level.side]
        region += inner.region
        return self._build.region + code
