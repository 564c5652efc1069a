"""Uniformity analysis: which values, and which control flow, a block's threads have in common.

It is an optimistic fixed point: all is uniform until it is found to depend on the thread.
"""

from __future__ import annotations

from collections.abc import Collection

from ..analysis.objects import Objects
from ..intrinsics.threads import THREAD_ID, VOTES
from ..ir.nodes import Instruction
from .nodes import Kernel, Loop, Region, is_pure

_OF_THE_BLOCK = {str(which) for which in range(3, 12)}
"""The operands of `THREAD_ID` for blockIdx, blockDim and gridDim."""


class Uniformity:
    def __init__(self, kernel: Kernel, constant: Collection[str]) -> None:
        """The `constant` parameters are never written."""
        self._objects, self._constant = Objects(kernel), constant
        self.divergent: set[str] = set()
        """The values that may differ between threads."""
        self.under_divergent_control: set[Instruction] = set()
        """What only some threads may run, or some more often than others."""
        known = -1
        while known != (known := len(self.divergent)):
            self._visit(kernel.body, False)

    def _varies_by_itself(self, x: Instruction) -> bool:
        if x.callee == THREAD_ID:
            return x.operands[0].name not in _OF_THE_BLOCK
        if x.opcode == "load":
            reached = self._objects.touched(x)
            return not reached or any(name not in self._constant for name in reached)
        return not (x.opcode == "phi" or x.callee == VOTES or is_pure(x))

    def _note(self, x: Instruction, diverges: bool = False) -> None:
        if diverges or self._varies_by_itself(x) or not self.divergent.isdisjoint(x.uses):
            self.divergent.add(x.name)

    def _visit(self, region: Region, is_divergent: bool) -> None:
        for node in region:
            if isinstance(node, Instruction):
                self._note(node)
                self.under_divergent_control.update([node] * is_divergent)
                continue
            diverges = not self.divergent.isdisjoint(node.uses)
            for x in node.carried if isinstance(node, Loop) else ():
                self._note(x)
            for inner in node.regions:
                self._visit(inner, is_divergent or diverges)
            for x in node.results:
                self._note(x, diverges)
