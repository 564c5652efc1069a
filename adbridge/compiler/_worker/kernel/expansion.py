"""A reduction as shuffles, barriers and shared memory, such that all threads get the same bits."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..._abi.jobs import WARP
from ..intrinsics.table import call
from ..intrinsics.threads import BARRIER, REDUCTIONS, SHUFFLES, THREAD_ID
from ..ir.nodes import Instruction, Value
from ..ir.types import size_of

_BARRIER = f"call void @{BARRIER}(i32 1)"


class Scratch(NamedTuple):
    """A shared array, with room for a float from each warp at least."""

    array: str
    bytes: int


def expanded(x: Instruction, t: str, scratch: Scratch | None) -> Iterator[str]:
    """`t` is a fresh name. Only a block's reduction needs the `scratch`."""
    operation, value, width = REDUCTIONS[x.callee], x.operands[0], int(x.operands[1].name)
    yield from (f"{t}.thread = call i32 @{THREAD_ID}(i32 0)", f"{t}.lane = and i32 {t}.thread, 31")
    if width <= WARP:
        yield from _butterfly(x.name, operation, value, width, t)
        return
    assert scratch
    form = _in_first_warp if scratch.bytes >= width * size_of(x.type) else _in_two_levels
    yield from form(x.name, operation, value, width, t, scratch.array)


def _in_first_warp(
    result: str, operation: str, value: Value, width: int, t: str, array: str
) -> Iterator[str]:
    """That warp gathers all terms, which spares the others their shuffles."""
    kind = value.type
    yield f"{t}.own = getelementptr {kind}, ptr {array}, i32 {t}.thread"
    yield from (_BARRIER, f"store {value}, ptr {t}.own", _BARRIER)
    yield f"{t}.is_first = icmp ult i32 {t}.thread, {WARP}"
    yield from (f"br i1 {t}.is_first, label {t}.first, label {t}.done", f"{t}.first:")
    for start in range(WARP, width, WARP):
        s = f"{t}.from{start}"
        yield f"{s}.at = getelementptr {kind}, ptr {t}.own, i32 {start}"
        yield f"{s}.term = load {kind}, ptr {s}.at"
        yield f"{s} = {_combined(operation, value, f'{s}.term')}"
        value = Value(kind, s)
    yield from _butterfly(f"{t}.total", operation, value, WARP, t)
    yield from (f"store {kind} {t}.total, ptr {t}.own", f"br label {t}.done", f"{t}.done:")
    yield from (_BARRIER, f"{result} = load {kind}, ptr {array}")


def _in_two_levels(
    result: str, operation: str, value: Value, width: int, t: str, array: str
) -> Iterator[str]:
    """Each warp reduces its own terms, and then all the warps' totals."""
    kind, warps = value.type, width // WARP
    yield from _butterfly(f"{t}.part", operation, value, WARP, t)
    yield f"{t}.warp = lshr i32 {t}.thread, 5"
    yield f"{t}.own = getelementptr {kind}, ptr {array}, i32 {t}.warp"
    yield from (_BARRIER, f"{t}.is_first = icmp eq i32 {t}.lane, 0")
    yield from (f"br i1 {t}.is_first, label {t}.first, label {t}.done", f"{t}.first:")
    yield from (f"store {kind} {t}.part, ptr {t}.own", f"br label {t}.done", f"{t}.done:", _BARRIER)
    lanes = 1 << (warps - 1).bit_length()
    yield f"{t}.place = and i32 {t}.lane, {lanes - 1}"
    yield f"{t}.other = call i32 @llvm.umin.i32(i32 {t}.place, i32 {warps - 1})"
    yield f"{t}.at = getelementptr {kind}, ptr {array}, i32 {t}.other"
    yield f"{t}.found = load {kind}, ptr {t}.at"
    yield f"{t}.counts = icmp ult i32 {t}.place, {warps if operation == 'fadd' else lanes}"
    yield f"{t}.term = select i1 {t}.counts, {kind} {t}.found, {kind} 0.0"
    yield from _butterfly(result, operation, Value(kind, f"{t}.term"), lanes, t, 2)


def _combined(operation: str, one: Value, other: str) -> str:
    pair = one, Value(one.type, other)
    return f"fadd {one}, {other}" if operation == "fadd" else call(operation, pair)


def _butterfly(
    result: str, operation: str, value: Value, width: int, t: str, level: int = 1
) -> Iterator[str]:
    for by in (1 << n for n in reversed(range(width.bit_length() - 1))):
        s = f"{t}.level{level}.{by}"
        name = result if by == 1 else s
        yield f"{s}.partner = xor i32 {t}.lane, {by}"
        given = f"i32 -1, {value}, i32 {s}.partner, i32 {s}.partner"
        yield f"{s}.other = call {value.type} @{SHUFFLES[value.type]}({given})"
        yield f"{name} = {_combined(operation, value, f'{s}.other')}"
        value = Value(value.type, name)
