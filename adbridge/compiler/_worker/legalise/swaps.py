"""Raises a compare-and-swap loop that adds a float to the atomic sum that it stands for."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ..._abi.dtypes import FLOATS
from ..ir import cfg, parser
from ..ir.function import Function
from ..ir.nodes import Instruction, Value
from ..kernel.nodes import is_pure
from ..thread import Thread


def raise_swapping_sums(thread: Thread) -> None:
    function = thread.function
    if not any(x.opcode == "cmpxchg" for x in function):
        return
    raised = [_raise(function, loop) for loop in [*cfg.loops(function)] if len(loop) == 1]
    if any(raised):
        thread.optimise("aggressive_dce")


def _raise(function: Function, loop: list[str]) -> bool:
    (label,), known, users = loop, function.definitions(), function.users()
    *code, branch = function.blocks[label]
    effects = [x for x in code if not (x.opcode in ("phi", "load") or is_pure(x))]
    if [x.opcode for x in effects] != ["cmpxchg"] or len(set(branch.labels)) != 2:
        return False
    (swap,), inside = effects, {x.name for x in code}
    address, expected, desired = swap.operands
    found = _term(desired.name, expected.name, known, inside)
    if not found or address.name in inside:
        return False
    is_used_later = any(y not in (*code, branch) for x in code for y in users[x.name])
    repeats = branch.labels[0] == label
    outcomes = [_truth(branch.operands[0].name, swap, done, known) for done in (False, True)]
    if is_used_later or outcomes != [repeats, not repeats]:
        return False
    lines = f"{swap.name} = atomicrmw {found[0]} {address}, {found[1]} monotonic"
    after = f"br label {branch.labels[repeats]}"
    function.blocks[label] = [parser.instruction(line, swap.metadata) for line in (lines, after)]
    return True


def _before_cast(name: str, known: Mapping[str, Instruction]) -> str:
    x = known.get(name)
    return x.operands[0].name if x and x.opcode == "bitcast" else name


def _term(
    desired: str, expected: str, known: Mapping[str, Instruction], inside: Collection[str]
) -> tuple[str, Value] | None:
    """The operation and the float that take the `expected` bits to the `desired` ones."""
    total = known.get(_before_cast(desired, known))
    if not total or total.opcode not in ("fadd", "fsub") or total.type not in FLOATS:
        return None
    orders = [total.operands, total.operands[::-1]][: 1 + (total.opcode == "fadd")]
    for old, term in orders:
        if _before_cast(old.name, known) == _before_cast(expected, known):
            return None if term.name in inside else (total.opcode, term)
    return None


def _truth(
    name: str, swap: Instruction, done: bool, known: Mapping[str, Instruction]
) -> bool | None:
    """A condition's value, if the swap was `done` or was not. `None` if that does not decide it."""

    def field(name: str) -> str:
        x = known.get(name)
        is_field = x and x.opcode == "extractvalue" and x.uses == [swap.name]
        return ("found", "success")[int(x.options[0])] if x and is_field else ""

    def chosen(name: str) -> str:
        x = known.get(name)
        if x and x.opcode == "select" and (test := truth(x.operands[0].name)) is not None:
            return chosen(x.operands[2 - test].name)
        return name

    def truth(name: str) -> bool | None:
        if not (x := known.get(name := chosen(name))):
            return {"true": True, "false": False}.get(name)
        if field(name) == "success":
            return done
        if x.opcode == "icmp" and x.operation in ("eq", "ne"):
            sides = {field(side) or side for side in map(chosen, (v.name for v in x.operands))}
            if len(sides) == 1 or sides == {"found", swap.operands[1].name}:
                return (done or len(sides) == 1) == (x.operation == "eq")
        elif x.opcode in ("and", "or", "xor") and x.type == "i1":
            a, b = (truth(v.name) for v in x.operands)
            if a is not None and b is not None:
                return {"and": a and b, "or": a or b, "xor": a != b}[x.opcode]
        return None

    return truth(name)
