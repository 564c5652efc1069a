"""Which values differ between lanes, and where control goes when a branch divides them.

The blocks stand in one order, in which a loop's are together and end with a block that starts the
next pass. Lanes wait at their next block, and the earliest block where some may wait runs first.
A branch on which all lanes agree stays a branch. This is partial linearisation (Moll and Hack,
PLDI 2018).
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from graphlib import TopologicalSorter

from ..fast_path import ANY
from . import Unfit
from .listing import Blocks, Instruction, Operand

AGAIN = "again:"
"""Before a loop's first block, it names the one that goes back there."""


def _arrange(members: Sequence[str], first: str, edges: Mapping[str, Sequence[str]]) -> list[str]:
    """`first` is the function's entry, or the head of the loop that `members` make up."""
    inside = set(members) - {first}
    onward = {b: [s for s in edges[b] if s in inside] for b in members}

    def reach(start: str) -> set[str]:
        seen, due = set(), list(onward[start])
        while due:
            if (b := due.pop()) not in seen:
                seen.add(b)
                due += onward[b]
        return seen

    reached = {b: reach(b) for b in members}
    loop = {b: tuple(m for m in members if m in reached[b] and b in reached[m]) for b in members}
    sorter: TopologicalSorter[tuple[str, ...]] = TopologicalSorter({(first,): ()})
    heads: dict[tuple[str, ...], str] = {}
    for b in members:
        for s in onward[b]:
            if s not in loop[b]:
                sorter.add(loop[s] or (s,), loop[b] or (b,))
                if heads.setdefault(loop[s] or (s,), s) != s:
                    raise Unfit("a loop has two entries")
    order: list[str] = []
    for part in sorter.static_order():
        is_loop = loop[part[0]]
        order += [*_arrange(part, heads[part], edges), AGAIN + heads[part]] if is_loop else part
    return order


class Flow:
    def __init__(self, blocks: Blocks) -> None:
        self.blocks = dict(blocks)
        entry = next(iter(blocks))
        self.order = _arrange([*blocks], entry, {b: code[-1].labels for b, code in blocks.items()})
        self._place = {b: i for i, b in enumerate(self.order)}
        for b in self.order:
            if b.startswith(AGAIN):
                self.blocks[b] = [Instruction("", "br", "", [], labels=[b.removeprefix(AGAIN)])]
        self.varying: set[str] = set()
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
        return sum(map(len, [self.varying, self.guarded, self.joins, *self.waiting.values()]))

    def varies(self, operands: Sequence[Operand]) -> bool:
        return any(x.value in self.varying for x in operands)

    def stop(self, block: str, label: str) -> str:
        """Where lanes wait that branch from `block` to `label`."""
        back = self._place[label] <= self._place[block] and not block.startswith(AGAIN)
        return AGAIN + label if back else label

    def next(self, block: str, labels: Sequence[str]) -> str | None:
        """What runs after `block` has sent lanes to `labels`."""
        return min(self._stops(block, labels), key=self._place.__getitem__, default=None)

    def _stops(self, block: str, labels: Sequence[str]) -> set[str]:
        return self.waiting[block] | {self.stop(block, label) for label in labels}

    def _outcomes(self, block: str) -> Iterator[Sequence[str]]:
        branch = self.blocks[block][-1]
        if self.varies(branch.operands):
            self.guarded |= self._stops(block, branch.labels)
            yield branch.labels
        else:
            yield from ([label] for label in branch.labels)
        if block in self.guarded or not branch.labels:
            yield []

    def _visit(self, block: str) -> None:
        for x in self.blocks[block]:
            if (
                x.name
                and x.detail != ANY
                and (
                    self.varies(x.operands)
                    or x.opcode == "atomicrmw"
                    or (x.opcode == "phi" and block in self.joins)
                    or (x.detail == "adbridge_id" and x.operands[0].value == "0")
                )
            ):
                self.varying.add(x.name)
        for labels in self._outcomes(block):
            self.joins |= {s for s in labels if self.stop(block, s) in self.waiting[block]}
            if (following := self.next(block, labels)) is not None:
                self.waiting[following] |= self._stops(block, labels) - {following}
                self.guarded |= self.waiting[following]
