"""Brings the lanes of a reversed loop into step.

A pullback counts each loop down from its last iteration. Where lanes made different numbers of
iterations, each would be at another row of its tape and of the arrays, all the way down. So they
share one counter, which starts at the highest, and each lane waits until that has come down to its
own start. Below the lowest start, that takes no test of each lane.
"""

from __future__ import annotations

from ...analysis.patterns import fits_32_bits
from ...intrinsics.threads import COLLECTIVES, MOST_IN_LANES, USUALLY_UNIFORM
from ...ir import cfg, parser
from ...ir.function import Function
from ...ir.nodes import Instruction, Value
from .flow import Flow


def align_countdowns(function: Function, flow: Flow) -> bool:
    """Gives whether there were any. The loops must be in LLVM's simplified and closed form."""
    found = [(loop, _counter(function, loop, flow)) for loop in cfg.loops(function)]
    for loop, counter in reversed(found):
        meets = any(x.callee in COLLECTIVES for block in loop for x in function.blocks[block])
        if counter:
            (_expect_one_start if meets else _align)(function, loop, counter)
    return any(counter for _, counter in found)


def _counter(function: Function, loop: list[str], flow: Flow) -> Instruction | None:
    """A phi that falls by 1 until it reaches a constant."""
    (head,), leaving = cfg.entries(function, loop), cfg.exits(function, loop)
    inside = {x.name: x for block in loop for x in function.blocks[block]}
    if len(leaving) != 1:
        return None
    test = inside.get(function.blocks[leaving[0][0]][-1].operands[0].name)
    if not test or test.operation not in ("eq", "ne") or test.operands[1].name not in ("0", "1"):
        return None
    for x in function.blocks[head]:
        if (
            x.opcode == "phi"
            and x.type == "i64"
            and x.name in flow.divergent
            and len(x.labels) == 2
        ):
            step = inside.get(next(v for v, block in x.incoming if block in loop))
            falls = (
                step and step.opcode == "add" and [v.name for v in step.operands] == [x.name, "-1"]
            )
            if step and falls and test.operands[0].name in (x.name, step.name):
                return x
    return None


def _expect_one_start(function: Function, loop: list[str], counter: Instruction) -> None:
    """Where lanes meet at a collective, none may wait for the counter."""
    ((start, before),) = [(v, block) for v, block in counter.incoming if block not in loop]
    call = f"{(name := function.fresh())} = call i64 @{USUALLY_UNIFORM}(i64 {start})"
    function.blocks[before].insert(-1, parser.instruction(call))
    head = next(code for block in loop if counter in (code := function.blocks[block]))
    head[head.index(counter)] = counter.with_operand(counter.labels.index(before), name)


def _align(function: Function, loop: list[str], counter: Instruction) -> None:
    blocks, t = function.blocks, function.fresh()
    head = next(block for block in loop if counter in blocks[block])
    ((start, before),) = [(v, block) for v, block in counter.incoming if block not in loop]
    phis = [x for x in blocks[head] if x.opcode == "phi" and x is not counter]
    latch = next(block for block in counter.labels if block != before)
    carried = [f"{t}.carried{n}" for n in range(len(phis))]

    def other_phi(x: Instruction, again: str) -> Instruction:
        first = x.operands[x.labels.index(before)]
        return x.but(operands=(first, Value(x.type, again)), labels=(before, f"{t}.latch"))

    ones = 2**32 - 1 if fits_32_bits(start, function.definitions()) else -1
    bounds = f"""{t}.top = call i64 @{MOST_IN_LANES}(i64 {start})
        {t}.flipped = xor i64 {start}, {ones}
        {t}.most = call i64 @{MOST_IN_LANES}(i64 {t}.flipped)
        {t}.least = xor i64 {t}.most, {ones}
        br label {t}"""
    blocks[before][-1:] = parser.instructions(bounds)
    blocks[head] = [x for x in blocks[head] if x.opcode != "phi"]
    blocks[latch][-1] = blocks[latch][-1].renamed({head: f"{t}.latch"})
    header = f"""{counter.name} = phi i64 [ {t}.top, {before} ], [ {t}.next, {t}.latch ]
        {t}.next = add i64 {counter.name}, -1
        {t}.all = icmp ule i64 {counter.name}, {t}.least
        br i1 {t}.all, label {head}, label {t}.some"""
    some = f"""{t}.runs = icmp ule i64 {counter.name}, {start}
        br i1 {t}.runs, label {head}, label {t}.latch"""
    ends = [
        f"{name} = phi {x.type} [ {x.name}, {t}.some ], [ {again}, {latch} ]"
        for name, x in zip(carried, phis, strict=True)
        for again, block in x.incoming
        if block == latch
    ]
    blocks[t] = [*map(other_phi, phis, carried), *parser.instructions(header)]
    blocks[f"{t}.some"] = parser.instructions(some)
    blocks[f"{t}.latch"] = parser.instructions(*ends, f"br label {t}")
