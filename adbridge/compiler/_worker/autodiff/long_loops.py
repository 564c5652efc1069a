"""The loops that a pullback would run again only to learn a few numbers: searches, and sums.

Each can be *split*: into a loop with no derivative, which finds those numbers, and code after it
that has the derivative. This comes before legalising, so any float may have one.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from ..._abi.dtypes import FLOAT_DTYPES, FLOATS
from ..analysis.objects import Objects
from ..intrinsics.opaque import is_opaque
from ..intrinsics.table import call, primitive_of
from ..ir.cfg import closure
from ..ir.nodes import Instruction, Value
from ..ir.types import float_in, is_integer, is_scalar
from ..kernel.dependence import Dependence
from ..kernel.nodes import Builder, Kernel, Loop, Region, copied, instructions, walk
from ..thread import Thread
from .replays import Replay
from .searches import as_search, has_no_effect
from .selections import Selection

_LINEAR = {"identity", "add_rn", "round_to_half", "round_to_bfloat"}
_FACTORS = {"mul": 2, "mul_rn": 2, "fma": 2, "fmuladd": 2, "div": 1, "fast_div": 1}
"""These are linear in any one of so many of their first operands."""


class Sum:
    """The derivative comes from a copy of the loop. A sum's tangent needs none of its values, so
    the pullback's forward sweep drops that copy."""

    def __init__(self, kernel: Kernel, loop: Loop) -> None:
        self._kernel, self.loop = kernel, loop

    def split(self, after: Builder) -> None:
        loop, names = self.loop, dict[str, str]()
        after.region += copied(self._kernel, [loop], names)
        for at, x in enumerate(loop.results):
            if x.type in FLOATS:
                loop.results[at] = x.but(name=after.fresh())
                both = (Value(x.type, name) for name in (loop.results[at].name, names[x.name]))
                after.effect(f"{x.name} = {call('carry', [*both])}")


class LongLoop(NamedTuple):
    region: Region
    """The one that it stands in."""
    around: tuple[Loop, ...]
    splitter: Selection | Replay | Sum


def long_loops(thread: Thread, kernel: Kernel) -> list[LongLoop]:
    """The outermost ones, in the order of the text."""
    finder = _Finder(thread, kernel)

    def visit(region: Region, around: tuple[Loop, ...]) -> Iterator[LongLoop]:
        for node in region:
            if isinstance(node, Loop) and (splitter := finder.splitter(node)):
                yield LongLoop(region, around, splitter)
            elif not isinstance(node, Instruction):
                for inner in node.regions:
                    yield from visit(inner, (*around, node) if isinstance(node, Loop) else around)

    return [*visit(kernel.body, ())]


class _Finder:
    def __init__(self, thread: Thread, kernel: Kernel) -> None:
        self._kernel, self._objects = kernel, Objects(kernel)
        self._known = {x.name: x for x in kernel}
        self._floats = {name for name, x in self._known.items() if float_in(x.type)}
        args = [*zip(kernel.parameter_names, thread.instance.args, strict=False)]
        self._active = self._objects.active([name for name, arg in args if arg.is_active])
        given = ((name, arg) for name, arg in args if not arg.is_output)
        self._integers = {name for name, arg in given if arg.dtype not in FLOAT_DTYPES}

    def splitter(self, loop: Loop) -> Selection | Replay | Sum | None:
        if not (has_no_effect(loop) and all(map(self._is_number, loop.results))):
            return None
        search = as_search(self._kernel, loop, self._floats)
        if isinstance(search, Selection) or (search and search.extremum()):
            return search
        sums = [x.name for x in loop.results if x.name in self._active]
        return Sum(self._kernel, loop) if _only_adds(loop) and self._is_needed(sums) else None

    def _is_number(self, result: Instruction) -> bool:
        """An integer must not be a float's bits, whose derivative would be lost."""

        def sources(name: str) -> list[str]:
            x = self._known.get(name)
            is_end = not x or x.type == "i1" or x.address or is_opaque(x)
            return [] if not x or is_end else [v.name for v in x.operands]

        def is_plain(x: Instruction) -> bool:
            return is_integer(x.type) and self._objects.touched(x) <= self._integers

        used = (self._known[n] for n in closure([result.name], sources) if n in self._known)
        return result.type in FLOATS or (is_scalar(result.type) and all(map(is_plain, used)))

    def _is_needed(self, sums: Collection[str]) -> bool:
        """Whether a slope or a branch depends on them. Only speed depends on this guess."""
        derived = self._objects.active(sums)

        def needs(x: Instruction) -> bool:
            name, places = (
                primitive_of(x),
                {at for at, v in enumerate(x.operands) if v.name in derived},
            )
            if not places or not name or name in _LINEAR:
                return bool(places) and is_opaque(x)
            if name not in _FACTORS:
                return True
            first, second = (v.name in self._active for v in x.operands[:2])
            return (min(places) < 2 and first and second) or (1 in places and _FACTORS[name] == 1)

        return any(map(needs, self._kernel))


def _only_adds(loop: Loop) -> bool:
    """To the floats that it and its inner loops carry."""
    loops = (node for node in walk([loop]) if isinstance(node, Loop))
    totals = [x.name for one in loops for x in one.carried if float_in(x.type)]
    derived = Dependence(Kernel([], [loop], str), totals).values

    def adds(x: Instruction) -> bool:
        if name := primitive_of(x):
            is_addend = name in ("fma", "fmuladd") and derived.isdisjoint(
                v.name for v in x.operands[:2]
            )
            return is_addend or name in _LINEAR
        return x.opcode in ("fadd", "fsub", "phi", "select", "fpext", "fptrunc")

    return all(adds(x) for x in instructions([loop]) if x.name in derived)
