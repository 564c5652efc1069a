"""Uniformity analysis: which values and which control flow a block's threads, or a warp's, share.

It is an optimistic fixed point: all is uniform until it is found to depend on the thread. The rule
for each instruction is in analysis/patterns.py, which the SIMD lanes follow too.
"""

from __future__ import annotations

from collections.abc import Collection

from ..._abi.jobs import WARP
from ..analysis.objects import Objects
from ..analysis.patterns import INTEGERS, UNIFORM, Pattern, Patterns, is_uniform, merged
from ..intrinsics.threads import (
    ACTIVEMASK,
    BARRIER,
    COLLECTIVES,
    JOIN,
    REDUCTIONS,
    THREAD_ID,
    VOTES,
    is_for_whole_warp,
)
from ..ir.function import Function
from ..ir.nodes import Instruction, Value
from ..ir.types import integer_of
from .nodes import If, Kernel, Loop, Node, Region, is_pure, walk

_OF_THE_BLOCK = {str(which) for which in range(3, 12)}
"""The operands of `THREAD_ID` for blockIdx, blockDim and gridDim."""


def _meets(node: Node) -> bool:
    """Whether a lane that enters one of its regions is sure to come to an operation for its whole
    warp. If all come to that together, they agree on the branch or on the loop's length."""

    def is_sure(region: Region) -> bool:
        return any(
            is_for_whole_warp(x) if isinstance(x, Instruction) else all(map(is_sure, x.regions))
            for x in region
        )

    return not isinstance(node, Instruction) and any(map(is_sure, node.regions))


class Uniformity:
    def __init__(
        self,
        kernel: Kernel,
        function: Function,
        constant: Collection[str],
        in_warps: bool = False,
        converges: bool = False,
        assumed: Collection[str] = (),
    ) -> None:
        """The kernel was made from the `function`, and never writes the `constant` parameters.

        By default it is about all of a block's threads. `in_warps`, it is about each warp's, in a
        launch whose blocks are whole warps, as `Instance` describes it. There, the lanes agree on
        `threadIdx.x / 32`. `converges` is as in `Instance` too. The `assumed` values are uniform.
        """
        self._assumed = assumed
        self._meeting = {*filter(_meets, walk(kernel.body))} if converges and in_warps else set()
        self._objects, self._constant, self._in_warps = Objects(kernel), {*constant}, in_warps
        self._rules = Patterns(function, WARP, in_warps, self._of)
        self._patterns: dict[str, Pattern] = {}
        self._shifts = {x.name: x for x in kernel if x.opcode in ("lshr", "ashr")}
        self.controlled: set[Instruction] = set()
        """What only some threads may run, or some more often than others."""
        known = None
        while known != (known := dict(self._patterns)):
            self._visit(kernel.body, False)

    def is_uniform(self, name: str) -> bool:
        return is_uniform(self._patterns.get(name, UNIFORM))

    def diverges(self, node: If | Loop) -> bool:
        """Whether threads may take different arms, or leave in different iterations."""
        return node not in self._meeting and not all(map(self.is_uniform, node.uses))

    @property
    def waits_apart(self) -> bool:
        """Whether only some threads may come to a barrier, or some more often than others."""
        return any(x.callee == BARRIER for x in self.controlled)

    def line(self, name: str) -> tuple[int, int] | None:
        """An integer's stride from lane to lane, and its first value, both modulo 32."""
        (stride, residue), *others = self._patterns.get(name) or [(0, None)]
        return None if others or residue is None else (stride, residue)

    def _of(self, value: Value) -> Pattern:
        if value.type in INTEGERS and (number := integer_of(value.name)) is not None:
            return self._rules.constant(number)
        return self._patterns.get(value.name, UNIFORM)

    def _is_multiple_of_the_warp(self, x: Instruction) -> bool:
        """The optimiser writes `i / 32 * 2` as `i >> 4 & -2`."""
        shift = self._shifts.get(x.operands[0].name) if x.opcode == "and" else None
        if not shift or self.line(shift.operands[0].name) != (1, 0):
            return False
        by, mask = (integer_of(y.operands[1].name) for y in (shift, x))
        return by is not None and mask is not None and not mask & (WARP - 1) >> by % 64

    def _found(self, x: Instruction) -> Pattern:
        if x.name in self._assumed or (self._in_warps and self._is_multiple_of_the_warp(x)):
            return UNIFORM
        which = x.operands[0].name if x.callee == THREAD_ID else "3"
        if not (which in _OF_THE_BLOCK or (self._in_warps and which.isdigit())):
            return None
        if is_pure(x) or (self._in_warps and x.callee in COLLECTIVES - {ACTIVEMASK, JOIN}):
            return self._rules.computed(x)
        is_constant = x.opcode == "load" and set() < self._objects.touched(x) <= self._constant
        is_shared = is_constant and self.is_uniform(x.operands[0].name)
        is_of_the_block = x.callee in REDUCTIONS and int(x.operands[1].name) > WARP
        return UNIFORM if is_shared or is_of_the_block or x.callee == VOTES else None

    def _note(self, name: str, *found: Pattern) -> None:
        self._patterns[name] = merged(*found, self._patterns.get(name, frozenset()))

    def _visit(self, region: Region, is_divergent: bool) -> None:
        for node in region:
            if isinstance(node, Instruction):
                self._note(node.name, self._found(node))
                self.controlled.update([node] * is_divergent)
                continue
            diverges = self.diverges(node)
            carried = node.carried if isinstance(node, Loop) else []
            for x in carried:
                self._note(x.name, self._of(x.operands[0]))
            for inner in node.regions:
                self._visit(inner, is_divergent or diverges)
            for x in carried:
                self._note(x.name, self._of(x.operands[1]))
            for x in node.results:
                self._note(x.name, *[None] if diverges else map(self._of, x.operands))
