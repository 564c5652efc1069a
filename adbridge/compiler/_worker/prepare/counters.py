"""Gives a loop's test a counter of its own to look at, so that the loop has a trip count.

Without one it would need tapes that grow, and a launch could prove nothing of its accesses.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..ir import cfg, parser
from ..ir.function import Function, Line
from ..ir.nodes import Instruction
from ..thread import Thread

_EXTENSIONS = {"sext": "s", "zext": "u"}


class _Counter(NamedTuple):
    phi: Instruction
    start: str
    update: Instruction
    step: str


class _Loop:
    """One with a single way in, and a single way back."""

    def __init__(self, function: Function, blocks: list[str], before: str, back: cfg.Edge) -> None:
        self.function, self.before, (self.latch, self.header) = function, before, back
        self.inside = {x.name: x for block in blocks for x in function.blocks[block] if x.name}
        self.exits = cfg.exits(function, blocks)
        self.phis = [x for x in function.blocks[self.header] if x.opcode == "phi"]
        self.counters = [*self._counters()]

    def ends(self, phi: Instruction) -> tuple[str, str]:
        """Its first value, and its next."""
        values = {block: name for name, block in phi.incoming}
        return values[self.before], values[self.latch]

    def _counters(self) -> Iterator[_Counter]:
        for x in self.phis:
            start, later = self.ends(x)
            if (update := self.inside.get(later)) and update.opcode == "add":
                steps = [v.name for v in update.operands if v.name != x.name]
                if len(steps) == 1 and steps[0] not in self.inside and x.type in ("i32", "i64"):
                    yield _Counter(x, start, update, steps[0])

    def tests(self) -> Iterator[tuple[Instruction, int]]:
        """The comparisons that end it, each with the position of its only operand that changes."""
        for block, _ in self.exits:
            test = self.inside.get(next(iter(self.function.blocks[block][-1].uses), ""))
            if test and test.opcode == "icmp" and len(changing := self.changing(test)) == 1:
                yield test, changing[0]

    def changing(self, x: Instruction) -> list[int]:
        return [at for at, v in enumerate(x.operands) if v.name in self.inside]

    def start_with(self, *code: Instruction) -> None:
        """After the header's phis."""
        header = self.function.blocks[self.header]
        at = sum(x.opcode == "phi" for x in header)
        header[at:at] = code

    def compute_before(self, x: Instruction | str) -> str:
        name = self.function.fresh()
        line = x.but(name=name, flags=()) if isinstance(x, Instruction) else None
        self.function.blocks[self.before].insert(-1, line or parser.instruction(f"{name} = {x}"))
        return name


def _loops(function: Function) -> Iterator[_Loop]:
    for blocks in [*cfg.loops(function)]:
        entries = [b for b, t in cfg.edges(function) if t in blocks and b not in blocks]
        if len(entries) == len(backs := cfg.back_edges(function, blocks)) == 1:
            yield _Loop(function, blocks, entries[0], backs[0])


def simplify_counters(thread: Thread) -> None:
    """The optimiser must see a new counter, to find the variables that are equal to it."""
    if any([_reduce_strength(loop) for loop in _loops(thread.function)]):
        thread.optimise("simplify_gently" if thread.is_for_people else "simplify")
    for loop in _loops(thread.function):
        _narrow_test(loop)
        _extend_counters(loop)


def _chain(loop: _Loop, name: str) -> tuple[_Counter, list[Instruction]] | None:
    """The steps by which a value follows from a counter, if it is an affine function of that."""
    for counter in loop.counters:
        if name in (counter.phi.name, counter.update.name):
            return counter, []
    x = loop.inside[name]
    is_sum = x.is_addition or x.opcode == "sub"
    if not (is_sum or x.opcode in ("mul", "shl", "trunc")) or x.type not in ("i32", "i64"):
        return None
    if len(changing := loop.changing(x)) != 1 or (x.opcode == "shl" and changing != [0]):
        return None
    found = _chain(loop, x.operands[changing[0]].name)
    return found and (found[0], [*found[1], x])


def _reduce_strength(loop: _Loop) -> bool:
    """In `for (int k = 0; i + 32 * k < n; k++)`, the sum becomes a counter that rises by 32."""
    for test, at in loop.tests():
        tested = loop.inside[test.operands[at].name]
        name = tested.operands[0].name if tested.opcode in _EXTENSIONS else tested.name
        found = _chain(loop, name) if name in loop.inside else None
        if found and any(x.opcode in ("mul", "shl") for x in found[1]):
            counter, chain = found
            for x in loop.inside.values():  # the optimiser may have widened an `int`
                if (x.opcode, x.type, x.uses) == ("trunc", "i32", [name]):
                    _replace_by_counter(loop, counter, [*chain, x])
            _replace_by_counter(loop, counter, chain)
            return True
    return False


def _replace_by_counter(loop: _Loop, counter: _Counter, chain: list[Instruction]) -> None:
    start, step = counter.start, counter.step
    for x in chain:
        (at,) = loop.changing(x)
        x = x.but(opcode="add") if x.opcode == "or" else x
        start = loop.compute_before(x.with_operand(at, start))
        if x.opcode in ("mul", "shl", "trunc"):
            step = loop.compute_before(x.with_operand(at, step))
        elif (x.opcode, at) == ("sub", 1):
            step = loop.compute_before(f"sub {x.type} 0, {step}")
    function, last, t = loop.function, chain[-1], loop.function.fresh()
    is_exact = all({"nsw", "disjoint"} & {*x.flags} for x in (counter.update, *chain))
    phi = f"{t} = phi {last.type} [ {start}, {loop.before} ], [ {t}.next, {loop.latch} ]"
    update = f"{t}.next = add {'nsw' * is_exact} {last.type} {t}, {step}"
    loop.start_with(*map(parser.instruction, (phi, update)))
    function.substitute({last.name: f"{t}.next" if counter.update.name in chain[0].uses else t})


def _narrow_test(loop: _Loop) -> None:
    """An `int` is compared with a `long` in 32 bits. If the bound did not fit, the loop would never
    have ended."""
    for test, at in loop.tests() if len(loop.exits) == 1 else ():
        wide = loop.inside[test.operands[at].name]
        if not (sign := _EXTENSIONS.get(wide.opcode)) or test.operation[:-2] not in (sign, "s"):
            continue
        (value,), bound = wide.operands, test.operands[1 - at].name
        is_counter = any(value.name in (x.phi.name, x.update.name) for x in loop.counters)
        if not is_counter or (value.type, wide.type) != ("i32", "i64"):
            continue
        goes_on = loop.function.blocks[loop.exits[0][0]][-1].labels[0] != loop.exits[0][1]
        if test.operation[1:] != [["ge", "le"], ["lt", "gt"]][goes_on][at]:
            continue
        least, own = -(2**31) * (sign == "s"), test.operation[0]
        for extreme, limit in ("min", least + 2**32 - 1), ("max", least):
            bound = loop.compute_before(
                f"call i64 @llvm.{own}{extreme}.i64(i64 {bound}, i64 {limit})"
            )
        sides = [value.name, loop.compute_before(f"trunc i64 {bound} to i32")][:: -1 if at else 1]
        line: list[Line] = [f"{test.name} = icmp {sign}{test.operation[1:]} i32 {', '.join(sides)}"]
        loop.function.rewrite({test: line}.get)


def _extend_counters(loop: _Loop) -> None:
    """A variable that is always a counter's extension is computed as that."""
    known, header = loop.function.definitions(), loop.function.blocks[loop.header]
    for x in loop.phis:
        start, later = loop.ends(x)
        if not (last := loop.inside.get(later)) or last.opcode not in _EXTENSIONS:
            continue
        first = known.get(start)
        is_alike = first and (first.opcode == last.opcode or "nneg" in first.flags)
        for counter in (y for y in loop.counters if y.update.name in last.uses):
            is_extended = is_alike and first and first.uses == [counter.start]
            if is_extended or (start.isdigit() and start == counter.start):
                header.remove(x)
                loop.start_with(last.but(name=x.name, flags=()).with_operand(0, counter.phi.name))
