"""Divergence analysis: which values differ between lanes, and where control goes at a branch on
one of them.

The blocks stand in one order, in which a loop's are together and end with a latch that starts the
next iteration. Lanes wait at their next block, and the earliest block where some may wait runs
first. A uniform branch stays a branch. This is partial linearisation (Moll and Hack, PLDI 2018).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...intrinsics.threads import (
    ACTIVEMASK,
    ALLOCATE,
    ANY_LANE,
    COLLECTIVES,
    SHUFFLES,
    THREAD_ID,
    UNSHUFFLES,
)
from ...ir.cfg import LATCH, Irreducible, arrange
from ...ir.function import Function
from ...ir.nodes import Instruction, Value
from . import NotVectorizable
from .offsets import PRIVATE, addresses


def _branch(terminator: Instruction) -> Instruction:
    labels = tuple(dict.fromkeys(terminator.labels))
    return Instruction("", "br", "void", terminator.operands if labels[1:] else (), labels=labels)


class Flow:
    def __init__(self, function: Function) -> None:
        self.blocks = blocks = {b: [*x[:-1], _branch(x[-1])] for b, x in function.blocks.items()}
        """The function's, and the latches. Each ends in a branch to 0, 1 or 2 different blocks."""
        entry = next(iter(blocks))
        try:
            self.order = arrange([*blocks], entry, {b: x[-1].labels for b, x in blocks.items()})
        except Irreducible:
            raise NotVectorizable("a loop has two entries") from None
        self._place = {b: i for i, b in enumerate(self.order)}
        for b in self.order:
            if b.startswith(LATCH):
                self.blocks[b] = [Instruction("", "br", "void", labels=(b.removeprefix(LATCH),))]
        private = (x for x, at in addresses(function).items() if at.array == PRIVATE)
        self.divergent = {x.name for x in private if x.name}
        self.waiting: dict[str, set[str]] = {b: set() for b in self.order}
        """Where other lanes may wait while a block runs."""
        self.guarded: set[str] = set()
        """Blocks that control may reach with no lane."""
        self.joins: set[str] = set()
        """Blocks whose phis are filled for some lanes at a time."""
        known = None
        while known != (known := self._facts()):
            for b in self.order:
                self._visit(b)

    def _facts(self) -> int:
        return sum(map(len, [self.divergent, self.guarded, self.joins, *self.waiting.values()]))

    def diverges(self, operands: Sequence[Value]) -> bool:
        return any(x.name in self.divergent for x in operands)

    def stop(self, block: str, label: str) -> str:
        """Where lanes wait that branch from `block` to `label`."""
        back = self._place[label] <= self._place[block] and not block.startswith(LATCH)
        return LATCH + label if back else label

    def next(self, block: str, labels: Sequence[str]) -> str | None:
        """What runs after `block` has sent lanes to `labels`."""
        return min(self._stops(block, labels), key=self._place.__getitem__, default=None)

    def _stops(self, block: str, labels: Sequence[str]) -> set[str]:
        return self.waiting[block] | {self.stop(block, label) for label in labels}

    def _outcomes(self, block: str) -> Iterator[Sequence[str]]:
        branch = self.blocks[block][-1]
        if self.diverges(branch.operands):
            self.guarded |= self._stops(block, branch.labels)
            yield branch.labels
        else:
            yield from ([label] for label in branch.labels)
        # At a meeting, the lanes that wait elsewhere may go on without those that are here.
        meets = any(x.callee in COLLECTIVES for x in self.blocks[block])
        if block in self.guarded or meets or not branch.labels:
            yield []

    def _varies(self, x: Instruction, block: str) -> bool:
        if x.callee in (ANY_LANE, ALLOCATE, ACTIVEMASK):
            return False
        if x.callee in SHUFFLES.values():  # by its mask and its source
            return self.diverges(x.operands[::2])
        if x.callee in COLLECTIVES:
            return x.callee in UNSHUFFLES.values() or self.diverges(x.operands[:1])
        return (
            self.diverges(x.operands)
            or x.opcode == "atomicrmw"
            or (x.opcode == "phi" and block in self.joins)
            or (x.callee == THREAD_ID and x.operands[0].name == "0")
        )

    def _visit(self, block: str) -> None:
        for x in self.blocks[block]:
            if x.name and self._varies(x, block):
                self.divergent.add(x.name)
        for labels in self._outcomes(block):
            self.joins |= {s for s in labels if self.stop(block, s) in self.waiting[block]}
            if (following := self.next(block, labels)) is not None:
                self.waiting[following] |= self._stops(block, labels) - {following}
                self.guarded |= self.waiting[following]
