"""Turns the kernel IR back into a control-flow graph. Each loop has its test at its end."""

from __future__ import annotations

from ..ir import parser
from ..ir.function import Function
from ..ir.nodes import Instruction, Parameter
from .nodes import If, Kernel, Loop, Region, phi


def lower(kernel: Kernel, function: Function) -> None:
    """It replaces the function's parameters and body."""
    function.parameters = [Parameter("ptr", name) for name in kernel.parameter_names]
    lower_body(kernel, function)


def lower_body(kernel: Kernel, function: Function) -> None:
    """The parameters keep their attributes."""
    lowering = _Lowering(kernel)
    lowering.region(kernel.body)
    lowering.add("ret void")
    function.blocks = lowering.blocks


class _Lowering:
    def __init__(self, kernel: Kernel) -> None:
        self._fresh = kernel.fresh
        self.blocks: parser.Blocks = {}
        self._begin(self._fresh())

    def _begin(self, label: str) -> None:
        self._current, self.blocks[label] = label, []

    def add(self, *lines: str) -> None:
        self.blocks[self._current] += map(parser.instruction, lines)

    def _phis(self, phis: list[Instruction], block: str, *sources: str) -> None:
        self.blocks[block][:0] = [x.but(labels=sources) for x in phis]

    def region(self, region: Region) -> None:
        for node in region:
            if isinstance(node, Instruction):
                self.blocks[self._current].append(node)
            elif isinstance(node, If):
                self._branch(node)
            else:
                self._loop(node)

    def _branch(self, branch: If) -> None:
        t, ends = self._fresh(), []
        self.add(f"br i1 {branch.condition}, label {t}.then, label {t}.else")
        for label, arm in zip((f"{t}.then", f"{t}.else"), branch.regions, strict=True):
            self._begin(label)
            self.region(arm)
            self.add(f"br label {t}")
            ends.append(self._current)
        self._begin(t)
        self._phis(branch.results, t, *ends)

    def _loop(self, loop: Loop) -> None:
        t, before, index = self._fresh(), self._current, loop.index
        self.add(*[f"{t}.last = add nsw i64 {loop.count}, -1"] * loop.is_reversed, f"br label {t}")
        self._begin(t)
        self.region(loop.body)
        if loop.is_reversed:
            self.add(f"{t}.next = add nsw i64 {index}, -1", f"{t}.more = icmp ne i64 {index}, 0")
        else:
            self.add(f"{t}.next = add nuw nsw i64 {index}, 1")
            self.add(*[f"{t}.more = icmp ne i64 {t}.next, {loop.count}"] * (not loop.again))
        self.add(f"br i1 {loop.again or f'{t}.more'}, label {t}, label {t}.end")
        counter = phi(index, "i64", f"{t}.last" if loop.is_reversed else "0", f"{t}.next")
        self._phis([counter, *loop.carried], t, before, latch := self._current)
        self._begin(f"{t}.end")
        self._phis(loop.results, f"{t}.end", latch)
