"""Checked mode: sends every access to an array or to shared memory through include/checks.h."""

from __future__ import annotations

import math

from ..analysis.objects import Objects, accesses, is_block_move
from ..ir import parser
from ..ir.function import Line
from ..ir.nodes import Instruction, Parameter
from ..ir.types import integer_of, is_integer, size_of
from ..thread import Thread

_READ, _STORE, _ATOMIC, _INTEGER_STORE = range(4)
_TABLE = "%adbridge.checks"
_ANY_REGION, _ANY_REGION_OR_NONE = -1, -2
_SPILL_BYTES = 64
"""The most bytes of a stored value that the check compares with what memory held."""


def _regions(thread: Thread) -> dict[str, int]:
    """The parameters that are memory, each with its position."""
    is_array = [arg.is_array for arg in thread.instance.args] + [True] * len(thread.shared)
    return {name: i for i, name in enumerate(thread.function.parameter_names) if is_array[i]}


def _size(x: Instruction) -> str:
    return x.operands[2].name if is_block_move(x) else str(size_of(x.type))


def race_granules(thread: Thread) -> tuple[int, ...]:
    """For each parameter, the bytes that it is accessed by; 0 if nothing writes to it."""
    objects, regions = Objects(thread.function), _regions(thread)
    granules, written = [0] * len(thread.function.parameters), set()
    for x in thread.function:
        for access in accesses(x):
            for at in (regions[name] for name in objects(access.pointer) if name in regions):
                size = integer_of(_size(x))
                granules[at] = math.gcd(granules[at], 1 if size is None else size, 4)
                written.update([at] * access.writes)
    return tuple(granule if at in written else 0 for at, granule in enumerate(granules))


def check_accesses(thread: Thread) -> None:
    """The function gets the table of checks as one more parameter."""
    function, objects, regions = thread.function, Objects(thread.function), _regions(thread)
    spill = function.fresh()

    def checked(x: Instruction) -> list[Line] | None:
        if x.opcode == "getelementptr":  # an address that is out of bounds must still be computed
            return [x.but(flags=())]
        lines: list[Line] = []
        for access in reversed([*accesses(x)]):  # a copy's source first
            found = objects(access.pointer)
            if not (reached := [regions[name] for name in found if name in regions]):
                continue
            region = _ANY_REGION if reached[1:] else reached[0]
            region = _ANY_REGION_OR_NONE if len(reached) < len(found) else region
            size = _size(x)
            is_small = size.isdigit() and int(size) <= _SPILL_BYTES
            kind, value = _STORE if access.writes else _READ, "null"
            if x.opcode in ("atomicrmw", "cmpxchg"):
                kind = _ATOMIC
            elif x.opcode == "store" and is_small:
                kind, value = _INTEGER_STORE if is_integer(x.type) else _STORE, spill
                lines.append(f"store {x.stored}, ptr {spill}, align 1")
            elif is_block_move(x) and access.writes and x.operands[1].type == "ptr" and is_small:
                value = x.operands[1].name
            t = function.fresh()
            given = f"ptr {access.pointer}, i64 {size}, i64 {region}, i64 {kind}, ptr {value}"
            lines.append(f"{t} = call ptr @adbridge_check({given}, ptr {_TABLE})")
            x = x.with_operand(access.position, t).but(operand_attributes=(), metadata={})
            if is_block_move(x):  # the scratch memory is small: skip a bad block copy
                lines.append(f"{t}.same = icmp eq ptr {t}, {access.pointer}")
                lines.append(f"{t}.size = select i1 {t}.same, i64 {size}, i64 0")
                x = x.with_operand(2, f"{t}.size")
        return [*lines, x]

    function.rewrite(checked)
    function.entry.insert(0, parser.instruction(f"{spill} = alloca [{_SPILL_BYTES} x i8]"))
    function.parameters.append(Parameter("ptr", _TABLE))
    function.reset_attributes(())
    thread.module.declare("declare ptr @adbridge_check(ptr, i64, i64, i64, ptr, ptr)")
