"""Where a value's bytes come from, and what each object really holds.

A kernel may move floats under any type: as `int4`, as `double`, or halves as `float4`. The
optimiser adds to that, by packing small structs into integers. Types then say little, so this
follows bytes through the instructions that only move them, back to the loads and the arithmetic.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

from ..._abi.dtypes import FLOATS, WIDER
from ..intrinsics.threads import SHUFFLES
from ..ir.nodes import Instruction, Value
from ..ir.syntax import split
from ..ir.types import element_of, float_in, integer_of, is_integer, size_of
from .objects import Objects, is_block_move

INTEGER = "integer"
"""Stands for all that is not a float, among the kinds of number."""


class Part(NamedTuple):
    """Some bytes of a value, the least significant first."""

    value: Value
    offset: int
    size: int


def is_bytes(kind: str) -> bool:
    """Whether it is a number or a vector of numbers, with a whole count of bytes in each."""
    lane = element_of(kind) or kind
    return bool(float_in(kind)) or (is_integer(kind) and int(lane[1:]) % 8 == 0)


def _bytes_of(constant: Value) -> bytes | None:
    number = 0 if constant.name == "zeroinitializer" else integer_of(constant.name)
    size = size_of(constant.type)
    return None if number is None else (number % 256**size).to_bytes(size, "little")


class Provenance:
    def __init__(self, objects: Objects, given: Mapping[str, set[str]]) -> None:
        """`given` has the kinds of number in the objects that are filled before the kernel runs."""
        self.objects, self.known = objects, objects.function.definitions()
        self.given = given
        self.zeros, self.sources = cache(self._zeros), cache(self._sources)
        self.contents = defaultdict(set, {name: set(kinds) for name, kinds in given.items()})
        """The kinds of number that may be in each object."""
        writes = [x for x in objects.function if x.stored or is_block_move(x)]
        count = None
        while count != (count := sum(map(len, self.contents.values()))):
            for x in writes:
                for name in objects(x.address or x.operands[0].name):
                    self.contents[name] |= self._written(x)

    def _written(self, x: Instruction) -> set[str]:
        if x.stored is None:
            return self.held(x.operands[1].name) if x.operands[1].type == "ptr" else set()
        if not is_bytes(x.stored.type):
            return {INTEGER}
        return {k for at in range(size_of(x.stored.type)) for k in self.kinds(x.stored, at)}

    def held(self, pointer: str) -> set[str]:
        return {kind for name in self.objects(pointer) for kind in self.contents[name]}

    def kinds(self, value: Value, offset: int) -> set[str]:
        """Of the numbers that this byte may be a part of. A constant fits any."""
        loaded = (x.address for x in self.sources(value, offset) if x.opcode == "load")
        return self.computed(value, offset).union(*(self.held(at) for at in loaded if at))

    def computed(self, value: Value, offset: int) -> set[str]:
        """As `kinds`, but without those that come from memory."""
        made = (x for x in self.sources(value, offset) if x.opcode != "load")
        return {float_in(x.type) or INTEGER for x in made}

    def _sources(self, value: Value, offset: int) -> tuple[Instruction, ...]:
        found, seen, due = [], set(), [Part(value, offset, 1)]
        while due:
            if (part := due.pop()) in seen or not (x := self.known.get(part.value.name)):
                continue
            seen.add(part)
            if moved := self.route(part):
                due.append(moved)
            elif choices := alternatives(x):
                due += [part._replace(value=choice) for choice in choices]
            elif part.offset not in self.zeros(part.value):
                found.append(x)
        return tuple(found)

    def route(self, part: Part) -> Part | None:
        """The same bytes in one operand, if the instruction only moved them."""
        x = self.known.get(part.value.name)
        found = self._routes(x, part) if x and x.operands and is_bytes(x.operands[0].type) else ()
        for value, offset in found:
            if offset >= 0 and offset + part.size <= size_of(value.type):
                return Part(value, offset, part.size)
        return None

    def _routes(self, x: Instruction, part: Part) -> Iterator[tuple[Value, int]]:
        (first, *_), offset = x.operands, part.offset
        last = integer_of(x.operands[-1].name)
        wanted = set(range(offset, offset + part.size))
        if x.opcode in ("bitcast", "freeze"):
            yield first, offset
        elif lane := element_of(first.type):
            yield from _vector_routes(x, size_of(lane), part)
        elif x.opcode in ("trunc", "zext", "sext"):
            yield first, offset
        elif x.opcode in ("lshr", "ashr", "shl") and last is not None and last % 8 == 0:
            yield first, offset + last // 8 * (-1 if x.opcode == "shl" else 1)
        elif x.intrinsic == "fshl" and last is not None and last % 8 == 0:
            yield first, offset - last // 8
            yield x.operands[1], offset - last // 8 + size_of(x.type)
        elif x.opcode in ("or", "xor") or (x.opcode == "add" and self._is_disjoint(x)):
            pairs = zip(x.operands, x.operands[::-1], strict=True)
            yield from ((value, offset) for value, other in pairs if wanted <= self.zeros(other))
        elif x.opcode == "and" and (mask := _bytes_of(x.operands[1])):
            yield from [(first, offset)] * all(mask[at] == 255 for at in wanted)

    def _is_disjoint(self, x: Instruction) -> bool:
        return len(self.zeros(x.operands[0]) | self.zeros(x.operands[1])) == size_of(x.type)

    def _zeros(self, value: Value) -> frozenset[int]:
        """The bytes of an integer that are 0 for certain."""
        x, every = self.known.get(value.name), frozenset(range(size_of(value.type)))
        if x is None:
            return frozenset(at for at, byte in enumerate(_bytes_of(value) or b"") if not byte)
        if x.opcode == "select":
            return self.zeros(x.operands[1]) & self.zeros(x.operands[2])
        if x.opcode not in ("zext", "trunc", "shl", "lshr", "and", "or") or element_of(x.type):
            return frozenset()
        if not is_bytes((first := x.operands[0]).type):
            return frozenset()
        if x.opcode in ("and", "or"):
            a, b = map(self.zeros, x.operands)
            return a | b if x.opcode == "and" else a & b
        bits = 0 if x.opcode in ("zext", "trunc") else integer_of(x.operands[1].name)
        if bits is None or bits % 8:
            return frozenset()
        shift, filled = bits // 8 * (1 if x.opcode == "shl" else -1), range(size_of(first.type))
        return every - {at + shift for at in filled if at not in self.zeros(first)}


def alternatives(x: Instruction) -> tuple[Value, ...]:
    """The values of which it gives one whole: its own, or another lane's."""
    if x.opcode == "select" and x.operands[0].type == "i1":
        return x.operands[1:]
    return x.operands[1:2] if x.callee in SHUFFLES.values() else x.operands * (x.opcode == "phi")


def _vector_routes(x: Instruction, size: int, part: Part) -> Iterator[tuple[Value, int]]:
    index, (lane, within) = integer_of(x.operands[-1].name), divmod(part.offset, size)
    if within + part.size > size:
        return
    if x.opcode == "extractelement" and index is not None:
        yield x.operands[0], index * size + part.offset
    elif x.opcode == "insertelement" and index is not None:
        yield (x.operands[1], within) if lane == index else (x.operands[0], part.offset)
    elif x.opcode == "shufflevector":
        mask = x.operands[2].name
        chosen = integer_of(split(mask[1:-1])[lane].split()[1]) if mask[0] == "<" else 0
        yield x.operands[0], (chosen or 0) * size + within
        yield x.operands[1], (chosen or 0) * size + within - size_of(x.operands[0].type)


def kind_to_move(kinds: set[str]) -> str | None:
    """The float type under which numbers of all these kinds can be moved, with their derivatives.

    A narrow float will do for a float32 too: once halves are widened, each has a float32's room.
    """
    floats = kinds & FLOATS.keys()
    narrow = floats & WIDER.keys()
    if narrow and floats - narrow <= {*WIDER.values()}:
        return min(narrow)
    return min(floats) if len(floats) == 1 else None
