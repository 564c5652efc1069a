"""A thread's own memory in lanes: its local arrays, and a pullback's tapes.

As on a GPU, the lanes take turns word by word, so those that are at one offset use one row of
memory. An allocation serves all lanes at once, with the size of the largest. An array that
is the same in all lanes is stored once, with no rows.
"""

from __future__ import annotations

from collections.abc import Iterator

from ...ir.function import Line
from ...ir.nodes import Instruction, Value
from ...ir.types import size_of
from ...optimise.sums import is_sum_or_exchange, without_atomic
from ...thread import Thread
from . import NotVectorizable
from .helpers import LIKELY, Helpers
from .offsets import WORD, Address, addresses, is_private


def split_into_words(thread: Thread) -> None:
    """Each access to private memory then moves one whole word."""
    function, where = thread.function, addresses(thread.function)

    def plain(x: Instruction) -> list[str] | None:
        if x not in where or not is_private(where[x].array) or x.opcode != "atomicrmw":
            return None
        if not is_sum_or_exchange(x):
            raise NotVectorizable("it has an atomic operation on a local array")
        return without_atomic(x, function.fresh())

    def split(x: Instruction) -> list[Line] | None:
        if x not in where or not is_private(where[x].array):
            return None
        size = size_of(x.type)
        if (x.alignment or size) < min(size, WORD):
            raise NotVectorizable("it has an unaligned access to a local array")
        way = _part_of_a_word if size < WORD else _two_words
        return None if size == WORD else [*way(x, where[x], function.fresh())]

    function.rewrite(plain)
    where = addresses(function)
    function.rewrite(split)


def _cast(name: str, value: Value, kind: str) -> Iterator[str]:
    """Between a number and an integer of any size, by its bits."""
    own, other = (t if t == "i1" else f"i{8 * size_of(t)}" for t in (value.type, kind))
    way = "bitcast" if own == other else "zext" if int(own[1:]) < int(other[1:]) else "trunc"
    yield f"{name}.bits = bitcast {value} to {own}"
    yield f"{name}.sized = {way} {own} {name}.bits to {other}"
    yield f"{name} = bitcast {other} {name}.sized to {kind}"


def _part_of_a_word(x: Instruction, address: Address, t: str) -> Iterator[str]:
    array, offset = address
    yield f"{t}.start = and {offset}, {-WORD}"
    yield f"{t}.byte = and {offset}, {WORD - 1}"
    yield f"{t}.shift = shl i32 {t}.byte, 3"
    yield f"{t}.at = getelementptr i8, ptr {array}, i32 {t}.start"
    yield f"{t}.word = load i32, ptr {t}.at"
    if not x.stored:
        yield f"{t}.moved = lshr i32 {t}.word, {t}.shift"
        yield from _cast(f"{t}.found", Value("i32", f"{t}.moved"), x.type)
        yield f"{x.name} = bitcast {x.type} {t}.found to {x.type}"
        return
    yield f"{t}.defined = freeze {x.stored}"  # poison would spread to the rest of the word
    yield from _cast(f"{t}.new", Value(x.type, f"{t}.defined"), "i32")
    yield f"{t}.placed = shl i32 {t}.new, {t}.shift"
    yield f"{t}.field = shl i32 {256 ** size_of(x.type) - 1}, {t}.shift"
    yield f"{t}.rest = xor i32 {t}.field, -1"
    yield f"{t}.kept = and i32 {t}.word, {t}.rest"
    yield f"{t}.both = or i32 {t}.kept, {t}.placed"
    yield f"store i32 {t}.both, ptr {t}.at"


def _two_words(x: Instruction, address: Address, t: str) -> Iterator[str]:
    array, offset = address
    yield f"{t}.next = add {offset}, {WORD}"
    yield f"{t}.at = getelementptr i8, ptr {array}, i32 {t}.next"
    if x.stored:
        yield f"{t}.bits = bitcast {x.stored} to i64"
        yield f"{t}.upper = lshr i64 {t}.bits, 32"
        for half, whole, at in ("low", "bits", x.address), ("high", "upper", f"{t}.at"):
            yield f"{t}.{half} = trunc i64 {t}.{whole} to i32"
            yield f"store i32 {t}.{half}, ptr {at}"
        return
    for half, at in ("low", x.address), ("high", f"{t}.at"):
        yield f"{t}.{half} = load i32, ptr {at}"
        yield f"{t}.{half}.long = zext i32 {t}.{half} to i64"
    yield f"{t}.upper = shl i64 {t}.high.long, 32"
    yield f"{t}.bits = or i64 {t}.upper, {t}.low.long"
    yield f"{x.name} = bitcast i64 {t}.bits to {x.type}"


class Private:
    """Its accesses take what those of memory.py take."""

    def __init__(self, ir: Helpers) -> None:
        self.ir = ir

    def allocate(self, by_lane: bool, size: str) -> str:
        """The call, which gives an offset. `size` is an i64."""
        name = "adbridge_allocate_rows" if by_lane else "adbridge_allocate_once"
        self.ir.definitions[name] = f"declare i32 @{name}(ptr, i64)\n"
        return f"call i32 @{name}(ptr %storage, i64 {size})"

    @staticmethod
    def start(array: str, by_lane: bool) -> str:
        """Defines the array, from one of the first two fields of include/storage.h."""
        field = f"{array}.at = getelementptr ptr, ptr %storage, i32 {not by_lane:d}"
        return f"{field}\n{array} = load ptr, ptr {array}.at"

    def copy(self, by_lane: bool) -> str:
        """Whole rows, idle lanes too, as nobody has used the new memory yet."""
        count, extend = (self.ir.width, "zext") if by_lane else (1, "sext")
        lines = [
            f"""%{x}.long = {extend} i32 %{x} to i64
            %{x}.at = getelementptr [{count} x i8], ptr %array, i64 %{x}.long"""
            for x in ("to", "from")
        ]
        lines.append(
            f"""%all = mul i64 %bytes, {count}
            call void @llvm.memcpy.p0.p0.i64(ptr %to.at, ptr %from.at, i64 %all, i1 false)
            ret void"""
        )
        parameters = "ptr %array, i32 %to, i32 %from, i64 %bytes"
        return self.ir.define(f"lanes.copy.{count}", "void", parameters, False, "\n".join(lines))

    def _parameters(self, kind: str, offset: str) -> str:
        values = self.ir.wide(kind)
        return f"ptr %array, {offset}, {values} %new, {self.ir.masks} %mask, ptr %touched"

    def row(self, opcode: str, kind: str, is_full: bool) -> str:
        """At one offset."""
        values = self.ir.wide(kind)
        body = f"""%long = zext i32 %offset to i64
            %at = getelementptr [{self.ir.width} x i8], ptr %array, i64 %long
            %old = load {values}, ptr %at, align {WORD}\n"""
        if opcode == "store":
            # The freeze keeps LLVM from making a masked store of it, which is slow before AVX-512.
            kept = "bitcast" if self.ir.always_masks else "freeze"
            body += f"""%kept = {kept} {values} %old{f" to {values}" * self.ir.always_masks}
                %both = select {self.ir.masks} %mask, {values} %new, {values} %kept
                store {values} {"%new" if is_full else "%both"}, ptr %at, align {WORD}\n"""
        name = f"lanes.private.{opcode}.{kind}.{is_full}"
        parameters = self._parameters(kind, "i32 %offset")
        return self.ir.define(name, values, parameters, True, f"{body}ret {values} %old")

    def access(self, opcode: str, kind: str, is_full: bool) -> str:
        """At any offsets. Most often, the lanes turn out to have the same one."""
        values, offsets, name = self.ir.wide(kind), self.ir.offsets, self.row(opcode, kind, is_full)
        parameters = self._parameters(kind, f"{offsets} %given")
        step = f"""%long = zext i32 %given.one to i64
            %row = getelementptr [{self.ir.width} x i8], ptr %array, i64 %long
            %at = getelementptr {kind}, ptr %row, i32 %lane
            %result = load {kind}, ptr %at"""
        step += f"\nstore {kind} %new.one, ptr %at" * (opcode == "store")
        each = self.ir.each_lane([Value(offsets, "%given"), Value(values, "%new")], kind, step)
        apart = self.ir.define(f"{name}.apart", values, parameters, False, each)
        body = f"""{self.ir.all_alike("%given", "%offset", "%alike")}
            br i1 %alike, label %row, label %apart, {LIKELY}
            row:
            %found = call {values} @{name}({self._parameters(kind, "i32 %offset")})
            ret {values} %found
            apart:
            %each = call {values} @{apart}({parameters})
            ret {values} %each"""
        return self.ir.define(f"{name}.any", values, parameters, False, body)
