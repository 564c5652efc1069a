"""Floats move as floats, one at a time.

Enzyme reverses an overlapping move as if it were a copy, and loses the derivative of a float that
is copied as an integer. Moving any bits as a float is harmless, so where an object holds one float
type, all plain moves into or out of it take that type.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping

from ...._abi.dtypes import FLOATS
from ...analysis.objects import Objects, floats_held, is_block_move
from ...ir.cfg import closure
from ...ir.nodes import Instruction
from ...ir.syntax import derived_name
from ...ir.types import float_in, is_integer, literal, size_of
from ...thread import Thread
from .activity import declared_types

_MOST_UNROLLED = 16


def restore_pointers(thread: Thread) -> None:
    """A pointer that was rounded as an integer becomes an offset from the original."""
    function = thread.function
    known = function.definitions()

    def arithmetic(name: str) -> list[str]:
        return known[name].uses if name in known and known[name].opcode != "ptrtoint" else []

    def restored(x: Instruction) -> list[str] | None:
        if x.opcode != "inttoptr":
            return None
        steps = [known[name] for name in closure(x.uses, arithmetic) if name in known]
        starts = [step for step in steps if step.opcode == "ptrtoint"]
        if len(starts) != 1 or starts[0].type != "i64" or any(s.opcode == "phi" for s in steps):
            return None
        offset = function.fresh()
        return [
            f"{offset} = sub {x.operands[0]}, {starts[0].name}",
            f"{x.name} = getelementptr i8, {starts[0].operands[0]}, i64 {offset}",
        ]

    function.rewrite(restored)


class _Moves:
    def __init__(self, objects: Objects, declared: Mapping[str, set[str]]) -> None:
        self.function, self.objects = objects.function, objects
        self.known, self.users = self.function.definitions(), self.function.users()
        self.floats, self.declared = floats_held(objects, declared), declared
        pairs = [pair for x in self.function if (pair := self._ends(x))]
        count = None
        while count != (count := sum(map(len, self.floats.values()))):
            for ends in pairs:  # a staging buffer of integers holds what is moved through it
                kinds = self._kinds(*ends)
                for name in objects(ends[0]) | objects(ends[1]):
                    self.floats[name] |= kinds if not self.floats[name] else set()

    def _is_only_moved(self, x: Instruction) -> bool:
        return x.opcode == "load" and all(user.opcode == "store" for user in self.users[x.name])

    def _ends(self, x: Instruction) -> tuple[str, str] | None:
        """The destination and the source of a move whose type says nothing about its contents."""
        if is_block_move(x):
            return x.operands[0].name, x.operands[x.operands[1].type == "ptr"].name
        if x.opcode == "store" and x.type != "ptr":
            load = self.known.get(x.operands[0].name)
            if load and self._is_only_moved(load):
                return x.operands[1].name, load.operands[0].name
        return None

    def _kinds(self, *pointers: str) -> set[str]:
        return {k for p in pointers for name in self.objects(p) for k in self.floats[name]}

    def _element(self, size: int | None, *pointers: str) -> str | None:
        """The float type to move `size` bytes as, if there is just one."""
        touched = {name for p in pointers for name in self.objects(p)}
        kinds = self._kinds(*pointers)
        if len(kinds) != 1 or any("ptr" in self.declared.get(name, ()) for name in touched):
            return None
        (kind,) = kinds
        return None if size is not None and size % size_of(kind) else kind

    def _load_element(self, x: Instruction) -> str | None:
        if not self._is_only_moved(x) or not (is_integer(x.type) or float_in(x.type)):
            return None
        ends = [x.operands[0].name, *(user.operands[1].name for user in self.users[x.name])]
        # Floats that are copied as doubles were counted as doubles too.
        declared = [self.declared.get(name, {""}) for p in ends for name in self.objects(p)]
        plain = {kind for kinds in declared if len(kinds) == 1 for kind in kinds & FLOATS.keys()}
        if len(plain) == 1 and not size_of(x.type) % size_of(min(plain)):
            return None if x.type in plain else min(plain)
        return self._element(size_of(x.type), *ends) if is_integer(x.type) else None

    def __call__(self, x: Instruction) -> list[str] | None:
        if is_block_move(x):
            return self._block(x)
        if x.opcode not in ("load", "store") or x.address is None:
            return None
        value = x.name or x.operands[0].name
        load = self.known.get(value)
        if load and (kind := self._load_element(load)):
            names = [
                derived_name(value, f"part {i}") for i in range(size_of(x.type) // size_of(kind))
            ]
            return [*self._each(x.opcode, kind, x.address, names)]
        if x.type[0] == "<" and (kind := float_in(x.type)):
            return [*self._vector(x, kind)]
        constant = x.opcode == "store" and x.type[0] == "i" and value.lstrip("-").isdigit()
        if constant and (kind := self._element(size_of(x.type), x.address)):
            packed = (int(value) % 256 ** size_of(x.type)).to_bytes(size_of(x.type), "little")
            if numbers := _as_floats(packed, kind):
                return [*self._each("store", kind, x.address, numbers)]
        return None

    def _each(self, opcode: str, kind: str, pointer: str, values: list[str]) -> Iterator[str]:
        for i, value in enumerate(values):
            yield f"{(at := self.function.fresh())} = getelementptr {kind}, ptr {pointer}, i64 {i}"
            yield (
                f"{value} = load {kind}, ptr {at}"
                if opcode == "load"
                else f"store {kind} {value}, ptr {at}"
            )

    def _vector(self, x: Instruction, kind: str) -> Iterator[str]:
        names = [self.function.fresh() for _ in range(size_of(x.type) // size_of(kind))]
        assert x.address is not None
        if x.opcode == "store":
            yield from (f"{n} = extractelement {x.stored}, i32 {i}" for i, n in enumerate(names))
        yield from self._each(x.opcode, kind, x.address, names)
        partial = "zeroinitializer"
        for i, name in enumerate(names if x.opcode == "load" else ()):
            whole = x.name if name == names[-1] else f"{name}.vector"
            yield f"{whole} = insertelement {x.type} {partial}, {kind} {name}, i32 {i}"
            partial = whole

    def _block(self, x: Instruction) -> list[str] | None:
        into, source, length = x.operands[:3]
        size, copies = int(length.name) if length.name.isdigit() else None, source.type == "ptr"
        if not (kind := self._element(size, into.name, (source if copies else into).name)):
            return None
        whole = all(self.declared.get(o) == {kind} for o in self.objects(into.name))
        whole |= all(self.declared.get(o) == {kind} for o in self.objects(source.name) or [""])
        if size is None and not whole:  # it may end in the middle of a float
            return None
        filler = []
        if not copies and source.name.lstrip("-").isdigit():
            filler = _as_floats(bytes([int(source.name) % 256]) * size_of(kind), kind)
        if not copies and not filler:
            return None
        if size is not None and (count := size // size_of(kind)) <= _MOST_UNROLLED:
            names = filler * count or [self.function.fresh() for _ in range(count)]
            loads = self._each("load", kind, source.name, names) if copies else ()
            return [*loads, *self._each("store", kind, into.name, names)]
        t = self.function.fresh()
        # Where the two overlap, start at the end that the move would otherwise overwrite.
        down = f"icmp ugt {into}, {source.name}" if x.intrinsic == "memmove" else "icmp ne i1 0, 0"
        fetch = [f"{t}.from = getelementptr {kind}, {source}, {length.type} {t}.at"]
        fetch += [f"{t}.value = load {kind}, ptr {t}.from"]
        index = length.type
        return [
            f"{t}.count = udiv {length}, {size_of(kind)}",
            f"{t}.last = sub {index} {t}.count, 1",
            f"{t}.down = {down}",
            f"br label {t}.start",
            f"{t}.start:",
            f"br label {t}.test",
            f"{t}.test:",
            f"{t}.i = phi {index} [ 0, {t}.start ], [ {t}.next, {t}.move ]",
            f"{t}.more = icmp ne {index} {t}.i, {t}.count",
            f"br i1 {t}.more, label {t}.move, label {t}.done",
            f"{t}.move:",
            f"{t}.back = sub {index} {t}.last, {t}.i",
            f"{t}.at = select i1 {t}.down, {index} {t}.back, {index} {t}.i",
            *(fetch if copies else []),
            f"{t}.to = getelementptr {kind}, {into}, {index} {t}.at",
            f"store {kind} {filler[0] if filler else f'{t}.value'}, ptr {t}.to",
            f"{t}.next = add {index} {t}.i, 1",
            f"br label {t}.test",
            f"{t}.done:",
        ]


def _as_floats(packed: bytes, kind: str) -> list[str]:
    """The constants that have these bytes. Empty if one is a NaN, whose bits might change."""
    numbers = [n for (n,) in struct.iter_unpack(FLOATS[kind].struct_code, packed)]
    return [literal(kind, n) for n in numbers] if all(n == n for n in numbers) else []


def move_floats_as_floats(thread: Thread) -> None:
    thread.function.rewrite(_Moves(thread.objects(), declared_types(thread)))
