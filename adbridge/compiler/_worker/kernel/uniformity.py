"""Uniformity analysis: which values, and which control flow, a block's threads have in common.

It is an optimistic fixed point: all is uniform until it is found to depend on the thread.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from ..analysis.objects import Objects
from ..intrinsics.threads import THREAD_ID, VOTES
from ..ir.nodes import Instruction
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
