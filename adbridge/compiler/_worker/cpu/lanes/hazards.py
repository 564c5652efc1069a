"""Code that works while threads take turns, but not in lockstep."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ...._abi.dtypes import FLOATS
from ...intrinsics.threads import ANY_LANE
from ...ir import cfg
from ...ir.function import Function
from ...ir.nodes import Instruction
from .flow import Flow
from .offsets import Address, is_private

_KEEP_LANES_APART = "add", "sub", "mul", "shl", "sext", "zext", "trunc", "freeze", "phi"


def has_lock(function: Function, is_derivative: bool) -> bool:
    """Whether a loop may wait on an atomic. The lane that holds the lock would wait for the others
    to leave the loop. In a derivative, an atomic on a float only takes or adds a cotangent."""
    for loop in cfg.loops(function):
        inside = {x.name: x for b in loop for x in function.blocks[b] if x.callee != ANY_LANE}
        tests = [n for block in loop for n in function.blocks[block][-1].uses]
        used = cfg.closure(tests, lambda n: inside[n].uses if n in inside else [])  # noqa: B023
        kinds = {inside[n].type for n in used & inside.keys() if inside[n].opcode == "atomicrmw"}
        if kinds.difference(FLOATS if is_derivative else ()):
            return True
    return False


def contended_updates(
    function: Function, flow: Flow, where: Mapping[Instruction, Address]
) -> Iterator[str]:
    """The arrays with a plain update, such as `+=`, of an element that lanes may share. In lockstep
    it would lose terms. That is a race, so a GPU loses them too."""
    known, above = function.definitions(), cfg.dominators(function)
    scattered = {name for name in flow.divergent if not flow.patterns[name]}

    def is_apart(offset: str) -> bool:
        """Whether it comes from `threadIdx.x` by sums and products alone."""
        used = cfg.closure([offset], lambda n: known[n].uses if n in scattered else [])
        steps = (known[name].opcode for name in used & scattered)
        return bool(used & flow.divergent - scattered) and {*steps} <= {*_KEEP_LANES_APART}

    def picks_a_lane(name: str, holds: bool) -> bool:
        """As `threadIdx.x == 0` does."""
        if not (x := known.get(name)) or name not in flow.divergent:
            return False
        if x.opcode == "icmp":
            return x.operation == ("eq" if holds else "ne")
        joins = x.opcode in ("select", "and" if holds else "or")
        return joins and any(picks_a_lane(operand, holds) for operand in x.uses)

    alone = {
        target
        for *_, x in function.blocks.values()
        if x.opcode == "br" and x.operands
        for target, holds in zip(x.labels, (True, False), strict=True)
        if picks_a_lane(x.operands[0].name, holds)
    }
    entered = [target for _, target in cfg.edges(function)]
    alone = {block for block in alone if entered.count(block) == 1}
    for block in (b for b in above if alone.isdisjoint(above[b])):
        for x in function.blocks[block]:
            if x.opcode != "store" or is_private(where[x].array) or is_apart(where[x].offset.name):
                continue
            inside = {y.name: y for y in function.blocks[block] if y.opcode != "phi"}
            used = cfg.closure(x.uses, lambda n: inside[n].uses if n in inside else [])  # noqa: B023
            if any(where.get(inside[name]) == where[x] for name in used & inside.keys()):
                yield where[x].array
