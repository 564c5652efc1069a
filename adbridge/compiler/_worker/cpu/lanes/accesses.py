"""Chooses how the lanes carry out each load, store and atomic operation."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from ...ir.nodes import Instruction, Value
from ...ir.types import size_of
from .memory import UNUSED_SUMS, Memory, Write
from .offsets import Address, is_private
from .private import Private
from .values import ALL, Values


class Accesses:
    def __init__(
        self,
        values: Values,
        where: Mapping[Instruction, Address],
        writes: Mapping[Instruction, Write],
        unread: Collection[str],
        taggable: Collection[str],
    ) -> None:
        """`writes` says how each atomic is done. Writes to the `unread` are left out.
        A launch may tag the `taggable`, as sums.py describes."""
        self._values, self.where, self._writes = values, where, writes
        self._unread, self._taggable = unread, taggable
        self._memory, self.private = Memory(values.ir), Private(values.ir)

    def one(self, x: Instruction) -> str | None:
        """Gives what memory held."""
        values, memory, (array, offset) = self._values, self._memory, self.where[x]
        stride, write = values.stride(offset.name), self._writes.get(x)
        is_plain = array not in values.flow.by_lane if is_private(array) else x.opcode == "load"
        if stride == 0 and is_plain:
            at = values.emit(f"getelementptr i8, ptr {array}, {values.use(offset)}")
            if x.stored:
                values.lines.append(f"  store {values.use(x.stored)}, ptr {at}, align 1")
                return None
            found = Value(x.type, values.emit(f"load {x.type}, ptr {at}, align 1"))
            return found.name if values.held_as(x.name, x.type) == x.type else values.splat(found)
        if array in self._unread:
            return None
        new = values.use(x.stored, True).name if x.stored else "poison"
        if is_private(array):
            way = self.private.row if stride == 0 else self.private.access
            return self._call(way(x.opcode, x.type, values.mask == ALL), x, values.use(offset), new)
        if write in UNUSED_SUMS and stride == 0:
            total = partial(memory.total, x.operation, x.type, write=write)
            helper = total(x.type)
            if array in self._taggable:
                helper = memory.either(helper, total("double"), "i32", converts=False)
            return self._call(helper, x, values.use(offset), new)
        if write is Write.ATOMIC or not stride or not (stride == size_of(x.type) or self._is_full):
            return self._by(memory.access, x, values.use(offset, True), new)
        if stride == size_of(x.type):
            return self._by(
                partial(memory.row, is_full=self._is_full), x, values.first(offset), new
            )
        return self._by(partial(memory.strided, stride, x.type), x, values.first(offset), new)

    @property
    def _is_full(self) -> bool:
        return self._values.mask == ALL

    def _by(self, way: Callable[..., str], x: Instruction, offset: Value, new: str) -> str:
        memory, kind, write = self._memory, x.type, self._writes.get(x)
        helper = way(operation := x.operation or x.opcode, kind, write)
        if self.where[x].array in self._taggable and operation == "xchg":
            helper = memory.unless_tagged(helper, way("load", kind, None), kind, offset.type)
        elif self.where[x].array in self._taggable:
            helper = memory.either(helper, way(operation, "double", write), offset.type, True)
        return self._call(helper, x, offset, new)

    def _call(self, helper: str, x: Instruction, offset: Value, new: str) -> str:
        values, kind = self._values, self._values.ir.wide(x.type)
        given = f"{offset}, {kind} {new}, {values.ir.masks} {values.mask}, ptr %touched"
        return values.emit(f"call {kind} @{helper}(ptr {self.where[x].array}, {given})")

    def may_join(self, group: Sequence[Instruction]) -> bool:
        ways = {self._writes.get(x) for x in group}
        takes = all(x.stored and x.stored.name[0] != "%" for x in group)
        is_simple = {None: not group[0].operation, Write.PLAIN: takes, Write.ATOMIC: False}
        is_wanted = self.where[group[0]].array not in self._unread
        return is_wanted and len(ways) == 1 and is_simple.get(ways.pop(), True)

    def together(self, group: Sequence[Instruction], here: Instruction) -> None:
        """An interleaved group, at the place of one of its members."""
        values, count, kind = self._values, len(group), here.type
        ir, size, offset = values.ir, size_of(kind), self.where[here].offset
        start = values.emit(f"sub {values.first(offset)}, {group.index(here) * size}")
        given = [values.use(x.stored, True).name for x in group if x.stored]
        fields, rows = self._joined(given, kind), []
        for row in range(count):
            places = range(row * ir.width, (row + 1) * ir.width)
            new = self._chosen(fields, [n % count * ir.width + n // count for n in places])
            at = Value("i32", values.emit(f"add i32 {start}, {row * ir.width * size}"))
            rows.append(self._by(partial(self._memory.row, is_full=True), here, at, new))
        whole = self._joined(rows, kind)
        for field, x in enumerate(group):
            if x.name:
                found = self._chosen(whole, range(field, count * ir.width, count))
                values.define(x.name, kind, found)

    def _joined(self, vectors: Sequence[str], kind: str) -> Value | None:
        """End to end, and filled up to a power of 2."""
        length, parts = self._values.ir.width, [*vectors]
        while parts[1:]:
            own, order = f"<{length} x {kind}>", self._values.ir.ramp(1, 0, length := 2 * length)
            parts = [
                self._values.emit(f"shufflevector {own} {a}, {own} {b}, <{length} x i32> {order}")
                for a, b in zip(parts[::2], [*parts[1::2], "poison"], strict=False)
            ]
        return Value(f"<{length} x {kind}>", parts[0]) if parts else None

    def _chosen(self, whole: Value | None, places: Sequence[int]) -> str:
        if not whole:
            return "poison"
        order = f"{self._values.ir.offsets} <{', '.join(f'i32 {n}' for n in places)}>"
        return self._values.emit(f"shufflevector {whole}, {whole.type} poison, {order}")
