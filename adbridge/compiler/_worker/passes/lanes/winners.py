"""Narrows the number of a loop's winning pass to 32 bits.

For a running minimum or maximum, Enzyme keeps no tape. It notes which pass won, and the reverse
sweep compares each pass with that. In 64 bits, a vector of those takes twice the registers.
"""

from __future__ import annotations

from collections.abc import Mapping

from ...ir import cfg
from ...ir.function import Function, Line
from ...ir.nodes import Instruction, Value
from ...thread import Thread


def narrow_winners(thread: Thread) -> None:
    function = thread.function
    known, users = function.definitions(), function.users()
    small = {x.name for x in function if _is_widened(x)}
    small |= _counters(function, known, small)
    # The choices among small numbers that are only chosen from again, or tested for equality.
    found = {x.name for x in function if x.type == "i64" and x.opcode in ("phi", "select")}
    while unfit := {
        name
        for name in found
        if not all(y.name in found or y.operation == "eq" for y in users[name])
        or not all(_is_small(v, found | small) for v in known[name].operands if v.type == "i64")
    }:
        found -= unfit

    def narrow(x: Value) -> Value:
        return Value("i32", names.get(x.name, x.name)) if x.type == "i64" else x

    leaves = sorted({name for x in found for name in known[x].uses} & small)
    names = {name: function.fresh() for name in leaves}

    def narrowed(x: Instruction) -> list[Line] | None:
        if x.name in found:
            return [x.but(type="i32", operands=tuple(map(narrow, x.operands)))]
        if x.name in names:
            return [x, f"{names[x.name]} = trunc i64 {x.name} to i32"]
        if found.isdisjoint(x.uses):
            return None
        (own, other), t = sorted(x.operands, key=lambda v: v.name not in found), function.fresh()
        if other.name in found:
            return [x.but(operands=(narrow(own), narrow(other)))]
        return [  # no number in `found` is -1
            f"{t}.low = call i64 @llvm.umin.i64({other}, i64 {2**32 - 1})",
            f"{t} = trunc i64 {t}.low to i32",
            f"{x.name} = icmp eq i32 {own.name}, {t}",
        ]

    function.rewrite(narrowed)


def _is_widened(x: Instruction) -> bool:
    return (
        x.opcode == "zext" and x.type == "i64" and "nneg" in x.flags and x.operands[0].type == "i32"
    )


def _is_small(x: Value, names: set[str]) -> bool:
    return x.name in names or (x.name.isdigit() and int(x.name) < 2**31)


def _counters(function: Function, known: Mapping[str, Instruction], limits: set[str]) -> set[str]:
    """The next values of the counters that rise by 1 from 0, until they equal a small number."""
    found = set()
    for loop in cfg.loops(function):
        (latch, head), *others = cfg.back_edges(function, loop)
        branch = function.blocks[latch][-1]
        test = known.get(branch.operands[0].name) if branch.operands and not others else None
        if not test or test.operation != "eq" or branch.labels[0] in loop:
            continue
        step, limit = known.get(test.operands[0].name), test.operands[1]
        if step and step.opcode == "add" and step.type == "i64" and _is_small(limit, limits):
            for phi in (x for x in function.blocks[head] if x.opcode == "phi"):
                starts = {v.name for v in phi.operands} == {"0", step.name}
                if starts and [v.name for v in step.operands] == [phi.name, "1"]:
                    found.add(step.name)
    return found
