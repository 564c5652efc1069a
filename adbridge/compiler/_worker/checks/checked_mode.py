"""Checked mode: sends every access and every assertion through include/checks.h."""

from __future__ import annotations

import math

from ..._abi.checks import Alarm, Space
from ..._abi.jobs import Watched
from ..analysis.objects import Objects, accesses, is_block_move
from ..intrinsics.guards import ALARM
from ..intrinsics.table import PRINTING
from ..intrinsics.threads import MASKED, SITE
from ..ir import parser
from ..ir.function import Line
from ..ir.nodes import Instruction, Parameter
from ..ir.positions import position_of
from ..ir.types import integer_of
from ..prepare.shared_memory import shared_layout
from ..thread import Thread
from .regions import Locator, access_bytes, dependences_of, kernel_regions

_TABLE = "%adbridge.checks"
_SPILL_BYTES = 64
"""The most bytes of a stored value that the check compares with what memory held."""
_DECLARATIONS = """
declare ptr @adbridge_check(ptr, ptr, i64, i64, i64, i64, i64, i64, ptr)
declare void @adbridge_check_failed(ptr, i64)
"""


def watched_regions(thread: Thread) -> tuple[Watched, ...]:
    objects, regions = Objects(thread.function), kernel_regions(thread)
    locator = _locator(thread, objects)
    granules, written, read = dict.fromkeys(regions, 0), set(), set()
    for x in thread.function:
        for access in accesses(x):
            for name in regions.keys() & locator.candidates(access.pointer):
                granules[name] = math.gcd(granules[name], integer_of(access_bytes(x)) or 1, 4)
                written.update([name] * (access.writes and regions[name].space is not Space.LOCAL))
                read.update([name] * (access.reads or not access.writes))
    shared = thread.function.parameter_names[len(thread.instance.args) :]
    starts = dict(zip(shared, shared_layout(thread.shared)[0], strict=True))
    return tuple(
        Watched(region, starts.get(name, 0), granules[name] * (name in written), name in read)
        for name, region in regions.items()
    )


def _locator(thread: Thread, objects: Objects) -> Locator:
    """An object's label is its region's number."""
    locator, scalars = Locator(thread, objects), thread.scalar_parameters
    for number, (name, region) in enumerate(kernel_regions(thread).items()):
        if name not in scalars:
            locator.add(name, region, str(number), min(number, len(thread.instance.args)))
    return locator


def check_accesses(thread: Thread) -> None:
    """The function gets the table of checks as one more parameter. It no longer prints."""
    function, objects = thread.function, Objects(thread.function)
    locator, dependences = _locator(thread, objects), dependences_of(thread, objects)
    spill, lines_seen = function.fresh(), dict[str, int]()

    def line_of(x: Instruction) -> int:
        return lines_seen.setdefault(position_of(thread.module, x), len(lines_seen))

    def checked(x: Instruction) -> list[Line]:
        if x.callee in PRINTING:
            return [f"{x.name or function.fresh()} = freeze i32 0"]
        if x.callee in MASKED:
            return [f"call void @{SITE}(i32 {line_of(x)})", x]
        if x.callee == ALARM:
            number = int(x.operands[0].name) - Alarm.ASSERTION
            return [f"call void @adbridge_check_failed(ptr {_TABLE}, i64 {number})"]
        lines: list[Line] = []
        original = x
        for access in reversed([*accesses(x)]):  # a copy's source first
            if not (at := locator.locate(access.pointer, lines)):
                continue
            size, use, value = access_bytes(x), dependences.use(original, access), "null"
            if size.isdigit() and int(size) <= _SPILL_BYTES and use.is_plain_store:
                if x.opcode == "store":
                    lines.append(f"store {x.stored}, ptr {(value := spill)}, align 1")
                elif x.operands[1].type == "ptr":
                    value = x.operands[1].name
            t = function.fresh()
            numbers = ", ".join(f"i64 {n}" for n in (*at, size, int(use), line_of(original)))
            given = f"ptr {_TABLE}, ptr {access.pointer}, {numbers}, ptr {value}"
            lines.append(f"{t} = call ptr @adbridge_check({given})")
            x = x.with_operand(access.position, t)
            x = (
                x.but(operand_attributes=(), metadata={})
                if is_block_move(x)
                else x.but(metadata={})
            )
        return [*lines, x]

    locator.rewrite({x: found for x in function if (found := checked(x)) != [x]})
    function.entry.insert(0, parser.instruction(f"{spill} = alloca [{_SPILL_BYTES} x i8]"))
    function.parameters.append(Parameter("ptr", _TABLE))
    function.reset_attributes(())
    thread.module.add(_DECLARATIONS)
    thread.lines = (*lines_seen,)
