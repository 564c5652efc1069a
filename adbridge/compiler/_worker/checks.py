"""Checked mode: sends every access to an array or to shared memory through include/checks.h."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from .ir import size_of
from .legalise.objects import Objects, accesses, is_block_move
from .ssa import Function, Instruction, is_integer

READ, STORE, ATOMIC, INTEGER_STORE = range(4)
TABLE = "%adbridge.checks"
DECLARATION = "declare ptr @adbridge_check(ptr, i64, i64, i64, ptr, ptr)\n"
_ANY, _ANY_OR_NONE = -1, -2


def instrument(function: Function, is_array: Sequence[bool]) -> list[int]:
    """The function gets the table as one more parameter. Gives, for each of the others, the size
    of the pieces that it is accessed in; 0 if nothing writes to it."""
    objects = Objects(function)
    regions = {name: i for i, name in enumerate(function.parameters) if is_array[i]}
    pieces, written = [0] * len(is_array), set()
    spill = function.fresh()

    def checked(x: Instruction) -> list[str | Instruction] | None:
        if x.opcode == "getelementptr":
            return [f"{x.name} = getelementptr {re.sub(r'^((inbounds|nuw|nusw) )*', '', x.text)}"]
        lines: list[str | Instruction] = []
        for access in reversed([*accesses(x)]):  # a copy's source first
            found = objects(access.pointer)
            if not (reached := [regions[name] for name in found if name in regions]):
                continue
            region = (
                _ANY_OR_NONE if len(reached) < len(found) else _ANY if reached[1:] else reached[0]
            )
            size = x.operands[2].name if is_block_move(x) else str(size_of(x.type))
            kind, value = STORE if access.writes else READ, "null"
            if x.opcode in ("atomicrmw", "cmpxchg"):
                kind = ATOMIC
            elif x.opcode == "store" and int(size) <= 64:
                kind, value = INTEGER_STORE if is_integer(x.type) else STORE, spill
                lines.append(f"store {x.stored}, ptr {spill}, align 1")
            elif (
                access.writes and x.operands[1].type == "ptr" and size.isdigit() and int(size) <= 64
            ):
                value = x.operands[1].name
            for at in reached:
                pieces[at] = math.gcd(pieces[at], int(size) if size.isdigit() else 1, 4)
                written.update([at] * access.writes)
            t = function.fresh()
            given = f"ptr {access.pointer}, i64 {size}, i64 {region}, i64 {kind}, ptr {value}"
            lines.append(f"{t} = call ptr @adbridge_check({given}, ptr {TABLE})")
            x = Instruction(x.name, x.opcode, _replace_last(x.text, access.pointer, t))
            if is_block_move(x):  # the scratch memory is small: skip a bad block copy
                lines.append(f"{t}.same = icmp eq ptr {t}, {access.pointer}")
                lines.append(f"{t}.size = select i1 {t}.same, i64 {size}, i64 0")
                given = ", ".join([*map(str, x.operands[:2]), f"i64 {t}.size, i1 false"])
                x = Instruction("", "call", f"void @{x.callee}({given})")
        return [*lines, x]

    function.rewrite(checked)
    function.entry.insert(0, Instruction.parse(f"{spill} = alloca [64 x i8]"))
    function.parameters.append(TABLE)
    function.head = function.plain_head()
    return [piece if at in written else 0 for at, piece in enumerate(pieces)]


def _replace_last(text: str, name: str, other: str) -> str:
    return re.sub(rf"(.*){re.escape(name)}(?![-\w.$])", lambda m: m[1] + other, text, count=1)
