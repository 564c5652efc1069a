"""Uniformity analysis: which values and which control flow a block's threads, or a warp's, share.

It is an optimistic fixed point: all is uniform until it is found to depend on the thread.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from ..._abi.jobs import WARP
from ..analysis.objects import Objects
from ..analysis.patterns import INTEGERS, UNIFORM, Pattern, Patterns, is_uniform, merged
from ..intrinsics.threads import REDUCTIONS, SHUFFLES, THREAD_ID, VOTES
from ..ir.function import Function
from ..ir.nodes import Instruction, Value
from ..ir.types import integer_of
from .nodes import Kernel, Loop, Region, is_pure

_OF_THE_BLOCK = {str(which) for which in range(3, 12)}
"""The operands of `THREAD_ID` for blockIdx, blockDim and gridDim."""


class Dependence:
    """What depends on some sources, through operands or through control flow."""

    def __init__(self, kernel: Kernel, sources: Iterable[str]) -> None:
        self.values = {*filter(None, sources)}
        self.controlled: set[Instruction] = set()
        """The instructions for which the sources decide whether they run, or how often."""
        known = -1
        while known != (known := len(self.values)):
            self._visit(kernel.body, False)

    def _note(self, x: Instruction, depends: bool = False) -> None:
        if x.name and (depends or not self.values.isdisjoint(x.uses)):
            self.values.add(x.name)

    def _visit(self, region: Region, is_controlled: bool) -> None:
        for node in region:
            if isinstance(node, Instruction):
                self._note(node)
                self.controlled.update([node] * is_controlled)
                continue
            depends = not self.values.isdisjoint(node.uses)
            for x in node.carried if isinstance(node, Loop) else ():
                self._note(x)
            for inner in node.regions:
                self._visit(inner, is_controlled or depends)
            for x in node.results:
                self._note(x, depends)


def divergence(kernel: Kernel, constant: Collection[str]) -> Dependence:
    """What may differ between a block's threads. The `constant` parameters are never written."""
    objects = Objects(kernel)

    def varies(x: Instruction) -> bool:
        if x.callee == THREAD_ID:
            return x.operands[0].name not in _OF_THE_BLOCK
        if x.opcode == "load":
            reached = objects.touched(x)
            return not reached or any(name not in constant for name in reached)
        return not (x.opcode == "phi" or x.callee == VOTES or is_pure(x))

    return Dependence(kernel, (x.name for x in kernel if varies(x)))


class WarpUniformity:
    """For a launch whose blocks are whole warps, as `Multiples` describes it. There, the lanes
    agree on `threadIdx.x / 32`."""

    def __init__(self, kernel: Kernel, function: Function, constant: Collection[str]) -> None:
        """The kernel was made from the `function`."""
        self._objects, self._constant = Objects(kernel), {*constant}
        self._rules, self._patterns = Patterns(function, WARP, (), self._of), dict[str, Pattern]()
        self.controlled: set[Instruction] = set()
        """What only some lanes may run, or some more often than others."""
        known = None
        while known != (known := dict(self._patterns)):
            self._visit(kernel.body, False)

    def is_uniform(self, name: str) -> bool:
        return is_uniform(self._patterns.get(name, UNIFORM))

    def line(self, name: str) -> tuple[int, int] | None:
        """An integer's stride from lane to lane, and its first value, both modulo 32."""
        (stride, residue), *others = self._patterns.get(name) or [(0, None)]
        return None if others or residue is None else (stride, residue)

    def _of(self, value: Value) -> Pattern:
        if value.type in INTEGERS and (number := integer_of(value.name)) is not None:
            return self._rules.constant(number)
        return self._patterns.get(value.name, UNIFORM)

    def _found(self, x: Instruction) -> Pattern:
        if x.callee == THREAD_ID and not x.operands[0].name.isdigit():
            return None
        if is_pure(x):
            return self._rules.computed(x)
        if x.opcode == "load":
            is_shared = set() < self._objects.touched(x) <= self._constant and self.is_uniform(
                x.operands[0].name
            )
        elif x.callee in SHUFFLES.values():
            is_shared = x.operands[0].name == "-1" and self.is_uniform(x.operands[2].name)
        else:
            is_shared = x.callee == VOTES or (
                x.callee in REDUCTIONS and x.operands[1].name == str(WARP)
            )
        return UNIFORM if is_shared else None

    def _note(self, name: str, *found: Pattern) -> None:
        self._patterns[name] = merged(*found, self._patterns.get(name, frozenset()))

    def _visit(self, region: Region, is_divergent: bool) -> None:
        for node in region:
            if isinstance(node, Instruction):
                self._note(node.name, self._found(node))
                self.controlled.update([node] * is_divergent)
                continue
            diverges = not all(map(self.is_uniform, node.uses))
            carried = node.carried if isinstance(node, Loop) else []
            for x in carried:
                self._note(x.name, self._of(x.operands[0]))
            for inner in node.regions:
                self._visit(inner, is_divergent or diverges)
            for x in carried:
                self._note(x.name, self._of(x.operands[1]))
            for x in node.results:
                self._note(x.name, *[None] if diverges else map(self._of, x.operands))
