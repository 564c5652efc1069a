"""Divergence analysis: which values differ between lanes, and where control goes at a branch on
one of them.

The blocks stand in one order, in which a loop's are together and end with a latch that starts the
next iteration. Lanes wait at their next block, and the earliest block where some may wait runs
first. A uniform branch stays a branch. This is partial linearisation (Moll and Hack, PLDI 2018).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...analysis.patterns import INTEGERS, UNIFORM, Pattern, Patterns, is_uniform, merged
from ...intrinsics.threads import (
    ACTIVEMASK,
    ALLOCATE,
    ANY_LANE,
    COLLECTIVES,
    MOST_IN_LANES,
    THREAD_ID,
)
from ...ir.cfg import LATCH, Irreducible, arrange
from ...ir.function import Function
from ...ir.nodes import UNDEFINED, Instruction, Value
from ...ir.syntax import derived_name
from ...ir.types import integer_of, signed
from . import NotVectorizable
from .offsets import addresses, is_private


def first_lane(name: str) -> str:
    """The name of a value with a pattern, in lane 0."""
    return derived_name(name, "first")


def is_rare(block: str) -> bool:
    """Whether it is for a NaN in a product, or for an access that a guard has stopped."""
    return block.endswith((".slow", ".outside"))


def _branch(terminator: Instruction) -> Instruction:
    labels = tuple(dict.fromkeys(terminator.labels))
    return Instruction("", "br", "void", terminator.operands if labels[1:] else (), labels=labels)


class Flow:
    """An optimistic fixed point: all is uniform until it is found to diverge."""

    def __init__(self, function: Function, width: int, is_whole: bool) -> None:
        """If it `is_whole`, so is every vector: the block's width is a multiple of `width`."""
        self._width = width
        self.blocks = blocks = {b: [*x[:-1], _branch(x[-1])] for b, x in function.blocks.items()}
        """The function's, and the latches. Each ends in a branch to 0, 1 or 2 different blocks."""
        entry = next(iter(blocks))
        if any(x.callee == THREAD_ID and not x.operands[0].name.isdigit() for x in function):
            raise NotVectorizable("it chooses between a thread's indices")
        try:
            self.order = arrange([*blocks], entry, {b: x[-1].labels for b, x in blocks.items()})
        except Irreducible:
            raise NotVectorizable("a loop has two entries") from None
        self._place = {b: i for i, b in enumerate(self.order)}
        self._home = {x.name: self._place[b] for b in self.order for x in blocks.get(b, ())}
        self._loops: list[range] = []
        for b in self.order:
            if (head := b.removeprefix(LATCH)) != b:
                self.blocks[b] = [Instruction("", "br", "void", labels=(head,))]
                self._loops.append(range(self._place[head], self._place[b] + 1))
        self._where = addresses(function)
        self._rules = Patterns(function, width, is_whole, self._pattern)
        self.patterns: dict[str, Pattern] = {}
        self.divergent: set[str] = set()
        self.lane_numbers: set[str] = set()
        self.in_each_lane: dict[str, str] = {}
        """The constant vectors that some values are."""
        self.by_lane: set[str] = set()
        """The private arrays that may differ between lanes. One copy of any other serves all."""
        self.waiting: dict[str, set[str]] = {b: set() for b in self.order}
        """Where other lanes may wait while a block runs."""
        self.guarded: set[str] = set()
        """Blocks that control may reach with no lane."""
        self.joins: set[str] = set()
        """Blocks whose phis are filled for some lanes at a time."""
        self._parted = len(self.order) if is_whole else 0
        """From this place on, some lanes may have ended, or be in a copy of the coroutine."""
        known = None
        while known != (known := self._facts()):
            for b in self.order:
                self._visit(b)

    def _facts(self) -> object:
        sets = self.by_lane, self.guarded, self.joins, *self.waiting.values()
        return sum(map(len, sets)), self._parted, dict(self.patterns)

    def diverges(self, operands: Sequence[Value]) -> bool:
        return any(x.name in self.divergent for x in operands)

    def is_full(self, block: str) -> bool:
        """Whether all lanes run it together."""
        return not self.waiting[block] and self._place[block] < self._parted

    def stop(self, block: str, label: str) -> str:
        """Where lanes wait that branch from `block` to `label`."""
        back = self._place[label] <= self._place[block] and not block.startswith(LATCH)
        return LATCH + label if back else label

    def next(self, block: str, labels: Sequence[str]) -> str | None:
        """What runs after `block` has sent lanes to `labels`."""
        return min(self._stops(block, labels), key=self._place.__getitem__, default=None)

    def add_first_lanes(self) -> dict[str, int]:
        """Adds the scalar instruction for the first lane of each divergent value with a pattern.
        What is uniform takes those. Gives the strides that are certain."""
        lines = {name: found for name in self.divergent if (found := self.patterns[name])}

        def in_first_lane(x: Instruction) -> Instruction:
            return x.renamed({name: first_lane(name) for name in x.uses if name in lines})

        for code in self.blocks.values():
            for x, following in [(x, code.index(x)) for x in reversed(code) if x.name]:
                if x.name in lines:
                    first = in_first_lane(x).but(name=first_lane(x.name))
                    # Told each lane's number, LLVM sees what a shuffle does.
                    is_low = x.opcode == "and" and x.operands[1].name == str(self._width - 1)
                    is_lane = is_low and lines[x.name] == {(1, 0)}
                    self.lane_numbers.update([x.name] * is_lane)
                    code.insert(following, first.with_operand(0, "0") if is_lane else first)
                elif x.name in self.divergent and (vector := self._low_bits(x)):
                    self.in_each_lane[x.name] = vector
                    self.lane_numbers.add(x.name)
                elif x.name not in self.divergent and x.opcode != "call" and not x.address:
                    code[following] = in_first_lane(x)
        kinds = {x.name: x.type for code in self.blocks.values() for x in code}
        return {
            name: stride
            for name, (line, *others) in lines.items()
            if not others and (kinds[name] == "i32" or line.residue is not None)
            if (stride := signed(line.stride, kinds[name]))
        }

    def _low_bits(self, x: Instruction) -> str:
        """As in `(threadIdx.x + 1) % 32`. Empty unless they are known."""
        mask = integer_of(x.operands[1].name) if x.opcode == "and" else None
        if mask is None or not 0 <= mask < self._width or x.type not in INTEGERS:
            return ""
        (stride, residue), *others = self._pattern(x.operands[0]) or [(0, None)]
        if others or residue is None:
            return ""
        numbers = (residue + lane * stride & mask for lane in range(self._width))
        return f"<{', '.join(f'{x.type} {n}' for n in numbers)}>"

    def _stops(self, block: str, labels: Sequence[str]) -> set[str]:
        return self.waiting[block] | {self.stop(block, label) for label in labels}

    def _outcomes(self, block: str) -> Iterator[Sequence[str]]:
        branch = self.blocks[block][-1]
        if self.diverges(branch.operands):
            self.guarded |= self._stops(block, branch.labels)
            yield branch.labels
        else:
            yield from ([label] for label in branch.labels)
        # At a collective, the lanes that wait elsewhere may go on without those that are here.
        parts = not branch.labels or any(x.callee in COLLECTIVES for x in self.blocks[block])
        if parts and self.waiting[block]:
            here = self._place[block]
            self._parted = min(self._parted, here, *(x.start for x in self._loops if here in x))
        if block in self.guarded or parts:
            yield []

    def _pattern(self, value: Value) -> Pattern:
        if value.type in INTEGERS and (number := integer_of(value.name)) is not None:
            return self._rules.constant(number)
        return self.patterns.get(value.name, UNIFORM)

    def is_in_loop(self, block: str) -> bool:
        return any(self._place[block] in loop for loop in self._loops)

    def is_exit(self, phi: Instruction, block: str) -> bool:
        """Whether it takes a value out of a loop's iteration."""
        here, homes = self._place[block], {self._home.get(name) for name in phi.uses}
        left = (loop for loop in self._loops if here == loop.start or here not in loop)
        return any(home in loop for loop in left for home in homes)

    def _of_phi(self, x: Instruction, block: str) -> Pattern:
        given = {v for v in x.operands if v.name not in UNDEFINED}
        if block in self.joins and (len(given) > 1 or self.is_exit(x, block)):
            return None  # lanes come at different times, and only one value will do
        seen = (v for v in given if v.name in self.patterns or v.name not in self._home)
        return merged(*map(self._pattern, seen)) or (None if self.diverges(x.operands) else UNIFORM)

    def _found(self, x: Instruction, block: str) -> Pattern:
        if x.opcode == "phi":
            return self._of_phi(x, block)
        if x.callee in (ANY_LANE, MOST_IN_LANES, ALLOCATE, ACTIVEMASK):
            varies = False
        elif x.address:
            array, offset = self._where[x]
            varies = x.opcode != "load" or array in self.by_lane or self.diverges([offset])
        else:
            return self._rules.computed(x)
        return None if varies else UNIFORM

    def _visit(self, block: str) -> None:
        for x in self.blocks[block]:
            differs = self.diverges(x.operands) or (x.stored and not self.is_full(block))
            if x.address and differs and is_private(array := self._where[x].array):
                self.by_lane.add(array)
            if x.name:
                found = merged(self._found(x, block), self.patterns.get(x.name, frozenset()))
                self.patterns[x.name] = found
                self.divergent.update([] if is_uniform(found) else [x.name])
        for labels in self._outcomes(block):
            self.joins |= {s for s in labels if self.stop(block, s) in self.waiting[block]}
            if (following := self.next(block, labels)) is not None:
                self.waiting[following] |= self._stops(block, labels) - {following}
                self.guarded |= self.waiting[following]
