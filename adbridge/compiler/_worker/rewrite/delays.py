"""Reads an input again, in the place of a value that a loop passes on from an earlier iteration.

A stencil that marches along an axis keeps its neighbours on that axis in such a *delay line*. Its
adjoint would be a chain through the reversed iterations, which no gather can enter in the middle.
"""

from __future__ import annotations

from contextlib import suppress

from ..analysis.objects import Objects
from ..autodiff.policy import Forward
from ..ir.types import float_in
from ..kernel.nodes import Builder, Kernel, Loop, instructions, walk
from ..thread import Thread
from .rematerialise import Declined, Rematerialiser, chosen, is_costly, is_visible

_LONGEST_LINE = 8


def read_delayed_values_again(thread: Thread, kernel: Kernel) -> bool:
    """Gives whether there were any. It is only for a loop that reads its input at other places too,
    which are likely to be other threads' elements; and only in threads that do not synchronise."""
    loops = (x for x in walk(kernel.body) if isinstance(x, Loop))
    due = [loop for loop in loops if any(float_in(x.type) for x in loop.carried)]
    found = False
    for loop in () if thread.has_barriers else due:
        with suppress(Declined):
            _Line(kernel, loop, {*thread.constant_parameters}).replace()
            found = True
    return found


class _Line:
    def __init__(self, kernel: Kernel, loop: Loop, constant: set[str]) -> None:
        self._kernel, self._loop, self._constant = kernel, loop, constant
        self._objects = Objects(kernel)
        self._sweep = Forward(kernel, self._objects, constant)
        self._carried = {x.name: x for x in loop.carried if float_in(x.type)}
        self._loads: set[str] = set()
        """Those in the loop that feed the line."""

    def replace(self) -> None:
        """All of the loop's carried floats, or none."""
        loop, build = self._loop, Builder(self._kernel, [])
        for x in self._carried.values():
            found = self._delayed(x.name, loop.index, 1, build)
            build.effect(f"{x.name} = freeze {x.type} {found}")
        loads = [x for x in instructions(loop.body) if x.opcode == "load"]
        fed = {o for x in loads if x.name in self._loads for o in self._objects.touched(x)}
        if not any(fed & self._objects.touched(x) for x in loads if x.name not in self._loads):
            raise Declined
        loop.carried = [x for x in loop.carried if x.name not in self._carried]
        loop.body[:0] = build.region

    def _delayed(self, name: str, index: str, depth: int, build: Builder) -> str:
        """A carried float, in the iteration with that `index`."""
        if depth > _LONGEST_LINE:
            raise Declined
        x, earlier = self._carried[name], build.value(f"sub i64 {index}, 1")
        first, later = (lambda arm, v=v: self._at(v.name, earlier, depth, arm) for v in x.operands)
        return chosen(build, build.value(f"icmp eq i64 {index}, 0"), x.type, first, later)

    def _at(self, name: str, index: str, depth: int, build: Builder) -> str:
        """A float from before the loop is computed again too. Its cotangent would be a sum."""
        sweep, loop = self._sweep, self._loop

        def given(name: str, build: Builder) -> str:
            if name in self._carried:
                return self._delayed(name, index, depth + 1, build)
            x = sweep.definitions.get(name)
            if not (x and float_in(x.type)):
                return name * is_visible(sweep, name, sweep.places[loop])
            if is_costly(x) or not self._objects.touched(x) <= self._constant:
                raise Declined
            self._loads.update([name] * (x.opcode == "load"))
            return ""

        return Rematerialiser(sweep, given).value(name, build, {loop.index: index})
