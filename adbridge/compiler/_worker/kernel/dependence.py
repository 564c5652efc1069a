"""Which values, and which instructions, depend on some sources."""

from __future__ import annotations

from collections.abc import Iterable

from ..ir.nodes import Instruction
from .nodes import Kernel, Loop, Region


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
