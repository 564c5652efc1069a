"""A thread's memory with its bounds, and code that works out where in it a pointer stands."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ..._abi.checks import Region, Space
from ..._abi.dtypes import DTYPES, FLOAT_DTYPES, FLOATS
from ..analysis.dependence import Dependences
from ..analysis.objects import UNKNOWN, Objects, is_block_move
from ..intrinsics.guards import DISTANCE, SLOT, WITHIN
from ..ir import cfg, optimiser
from ..ir.function import Line
from ..ir.module import Module
from ..ir.nodes import UNDEFINED, Instruction, Value
from ..ir.syntax import plain_name
from ..ir.types import element_of, integer_of, is_scalar, size_of
from ..thread import Thread
from ..toolchain import cpp

_CHOICES = "phi", "select", "freeze"
_NOWHERE = "null", "undef", "poison"


def bytes_of(module: Module, kind: str) -> int:
    return size_of(kind) if is_scalar(kind) else optimiser.allocation_size(module, kind)


def access_bytes(x: Instruction) -> str:
    """As an operand."""
    return x.operands[2].name if is_block_move(x) else str(size_of(x.type))


def local_regions(thread: Thread) -> dict[str, Region]:
    """Local arrays and constant tables, by the names of their objects."""
    module, found = thread.module, {}

    def region(name: str, kind: str, count: int = 1) -> Region:
        item = kind
        while item.startswith("["):
            item = element_of(item)
        size = count * bytes_of(module, kind)
        return Region(Space.LOCAL, name, size, max(bytes_of(module, item), 1))

    for x in thread.function:
        if x.opcode == "alloca":
            found[x.name] = region(plain_name(x.name).partition(".")[0], x.type, x.array_size)
        elif x.callee == "malloc" and not thread.instance.steps:  # and so it is no tape
            found[x.name] = Region(Space.LOCAL, plain_name(x.name).partition(".")[0], None, 1)
    used = {name for x in thread.function for name in x.uses}
    for name in sorted(used & module.globals.keys()):
        plain = cpp.variable_name(plain_name(name)).rpartition(".")[2]
        found[name] = region(plain, module.globals[name].type)
    return found


def kernel_regions(thread: Thread) -> dict[str, Region]:
    """Of the kernel itself, before it is numbered by slots. C scalars have a place in the order."""
    arguments = (
        Region(Space.ARGUMENT, arg.declared.name, None, DTYPES[arg.dtype].bytes)
        for arg in thread.instance.args
    )
    regions = [*arguments, *(variable.region for variable in thread.shared)]
    return dict(zip(thread.function.parameter_names, regions, strict=True)) | local_regions(thread)


def dependences_of(thread: Thread, objects: Objects) -> Dependences:
    """For the kernel itself, before it is numbered by slots."""
    floats = [arg.dtype in FLOAT_DTYPES for arg in thread.instance.args]
    floats += [bool(x.scalars) and x.scalars <= FLOATS.keys() for x in thread.shared]
    named = zip(thread.function.parameter_names, floats, strict=True)
    return Dependences(objects, thread.scalar_parameters, {name for name, on in named if on})


def _keeps_value(cast: Instruction) -> bool:
    """Whether it widens 32 bits as a signed number."""
    is_signed = cast.opcode == "sext" or (cast.opcode == "zext" and "nneg" in cast.flags)
    return is_signed and cast.operands[0].type == "i32"


class Position(NamedTuple):
    """Three operands of the type i64."""

    label: str
    """Whatever the caller wants to know of the object."""
    offset: str
    extent: str
    """Both are in bytes."""


class Locator:
    """Offsets are worked out in 64 bits, beside the pointers themselves. SIMD lanes address with
    32, in which a wild index could come round to a valid one."""

    def __init__(self, thread: Thread, objects: Objects) -> None:
        self._thread, self._function, self._objects = thread, thread.function, objects
        self._known = thread.function.definitions()
        self._starts: dict[str, Position] = {}
        self._found: dict[str, Position] = {}
        self._first: list[str] = []
        self._after: dict[Instruction, list[str]] = defaultdict(list)

    def slot(self, number: int) -> str:
        """An operand with the bits of one of the launch's slots."""
        self._first.append(f"{(name := self._function.fresh())} = call i64 @{SLOT}(i32 {number})")
        return name

    def add(self, name: str, region: Region, label: str, argument: int, offset: int = 0) -> None:
        """An object. If the launch gives its size, that is the size of this `argument`."""
        if region.bytes is not None:
            extent = str(region.bytes)
        elif region.space is Space.LOCAL:
            extent = self._known[name].operands[0].name
        else:
            extent = self.slot(self._thread.guard_slots.extent(argument))
        self._starts[name] = Position(label, str(offset), extent)

    def halve(self, name: str) -> None:
        """An array that is not widened, unlike the others of its argument."""
        extent, start = self._function.fresh(), self._starts[name]
        self._first.append(f"{extent} = lshr i64 {start.extent}, 1")
        self._starts[name] = start._replace(extent=extent)

    def candidates(self, pointer: str) -> list[str]:
        """The objects that it may point into. A pointer that was an integer may be in any."""
        found = self._objects(pointer)
        if found and UNKNOWN not in found:
            return sorted(found)
        is_null = not found and self._is_traceable(pointer)
        return [] if is_null else [n for n in self._starts if not self._is_allocated(n)]

    def _is_allocated(self, name: str) -> bool:
        return name in self._known and bool(self._known[name].callee)

    def locate(self, pointer: str, lines: list[Line]) -> Position | None:
        """It may add to the `lines`, which are to come before the access. `None` if the pointer may
        be in an object that was not added."""
        candidates = self.candidates(pointer)
        if not self._starts.keys() >= {*candidates}:
            return None
        if self._is_traceable(pointer):
            return self._traced(pointer)
        if not candidates or any(map(self._is_allocated, candidates)):
            return None
        found = None
        for name in reversed(candidates):
            t, start = self._function.fresh(), self._starts[name]
            lines.append(f"{t}.bytes = call i64 @{DISTANCE}(ptr {pointer}, ptr {name})")
            lines.append(f"{t}.offset = add i64 {t}.bytes, {start.offset}")
            own = start._replace(offset=f"{t}.offset")
            if found:
                lines.append(f"{t}.within = icmp ult i64 {t}.bytes, {own.extent}")
                lines += (
                    f"{t}.{i} = select i1 {t}.within, i64 {own[i]}, i64 {found[i]}"
                    for i in range(3)
                )
                own = Position(*(f"{t}.{i}" for i in range(3)))
            found = own
        return found

    def as_indexed(self, pointer: str, at: Position) -> tuple[str, Value, int, int]:
        """Its offset as a base, an index, the bytes that this counts, and a constant. SIMD lanes
        have most often one base, and a narrow index that follows a pattern."""
        constant = 0
        while pointer in self._found and (steps := self._steps(x := self._known[pointer])):
            *others, (index, step) = zip(x.operands[1:], steps, strict=True)
            if any(other.name != "0" for other, _ in others):
                break
            pointer = x.operands[0].name
            if (number := integer_of(index.name)) is None:
                if (cast := self._known.get(index.name)) and _keeps_value(cast):
                    index = cast.operands[0]
                if index.type in WITHIN:
                    return self._traced(pointer).offset, index, step, constant
                break
            constant += number * step
        return "0", Value("i64", at.offset), 1, 0

    def _sources(self, pointer: str) -> list[str]:
        x = self._known.get(pointer)
        is_derived = x and (x.opcode in _CHOICES or self._steps(x) is not None)
        return [v.name for v in x.operands if v.type == "ptr"] if x and is_derived else []

    def _is_traceable(self, pointer: str) -> bool:
        """Whether it comes from whole objects by sums and choices alone."""
        roots = (name for name in cfg.closure([pointer], self._sources) if not self._sources(name))
        return all(name in self._starts or name in _NOWHERE for name in roots)

    def _steps(self, x: Instruction) -> list[int] | None:
        """The bytes that each index of a getelementptr counts, unless one picks a field."""
        if x.opcode != "getelementptr" or x.type != "ptr":
            return None
        steps, element = [], x.element
        for _ in x.operands[1:]:
            if not element:
                return None
            steps.append(bytes_of(self._thread.module, element))
            element = element_of(element)
        return steps

    def _traced(self, pointer: str) -> Position:
        if pointer in self._starts or pointer in _NOWHERE:
            return self._starts.get(pointer, Position("-1", "0", "0"))
        if pointer not in self._found:
            x = self._known[pointer]
            self._found[pointer] = self._chosen(x) if x.opcode in _CHOICES else self._moved(x)
        return self._found[pointer]

    def _chosen(self, x: Instruction) -> Position:
        t = self._function.fresh()
        own = Position(*(f"{t}.{i}" for i in range(3)))
        sources = cfg.closure([x.name], self._sources) - UNDEFINED
        if len(roots := [name for name in sources if not self._sources(name)]) == 1:
            own = self._traced(roots[0])._replace(offset=own.offset)
        self._found[x.name] = own  # a loop's pointer comes back to this
        given = [self._traced(v.name) if v.type == "ptr" else None for v in x.operands]
        for i in (i for i in range(3) if own[i] == f"{t}.{i}"):
            pairs = zip(x.operands, given, strict=True)
            operands = tuple(v._replace(type="i64", name=at[i]) if at else v for v, at in pairs)
            chosen = x.but(name=own[i], type="i64", operands=operands, flags=(), metadata={})
            self._after[x].append(str(chosen))
        return own

    def _moved(self, x: Instruction) -> Position:
        start = self._traced(x.operands[0].name)
        if x.name in self._found:  # by way of a loop's pointer
            return self._found[x.name]
        total, lines = start.offset, self._after[x]
        for index, step in zip(x.operands[1:], self._steps(x) or (), strict=True):
            t, number = self._function.fresh(), integer_of(index.name)
            if number is not None and (before := integer_of(total)) is not None:
                total = str(before + number * step)
                continue
            lines.append(
                f"{t}.index = {'bitcast' if index.type == 'i64' else 'sext'} {index} to i64"
            )
            lines += [f"{t}.bytes = mul i64 {t}.index, {step}", f"{t} = add i64 {total}, {t}.bytes"]
            total = t
        return start._replace(offset=total)

    def rewrite(self, replacements: Mapping[Instruction, list[Line]]) -> None:
        """Once all has been located. An address outside its object must still be computed, so it
        loses the flags that say it is inside."""
        function = self._function
        first = next(x for x in function.entry if x.opcode != "alloca")

        def rewritten(x: Instruction) -> list[Line]:
            is_traced = x.opcode == "getelementptr" and x.name in self._found
            own = replacements.get(x) or [x.but(flags=()) if is_traced else x]
            return [*(self._first if x is first else ()), *own, *self._after.get(x, ())]

        function.rewrite(rewritten)
