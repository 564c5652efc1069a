"""A float that travels inside another type gets a way of its own, from its load to its store.

An integer has no tangent, and the tangent of a wider float is not those of its parts. So the
derivative would be lost, or wrong. Moving any bits as a float is harmless.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..._abi.dtypes import FLOATS, WIDER
from ..._abi.refusals import NoDerivative
from ..analysis.provenance import INTEGER, Part, Provenance, alternatives, is_bytes, kind_to_move
from ..intrinsics.threads import SHUFFLES
from ..ir.function import Line
from ..ir.nodes import Instruction, Value
from ..ir.positions import message_prefix
from ..ir.types import float_in, literal, size_of
from ..thread import Thread
from .activity import given_kinds

_NOTHING = "undef", "poison", "zeroinitializer", "0"


class _Pieces:
    def __init__(self, thread: Thread) -> None:
        self.thread, self.function, self.given = thread, thread.function, given_kinds(thread)
        self.provenance = Provenance(thread.objects(), self.given)
        self.made: dict[tuple[Part, str], str] = {}
        self.after: dict[str, list[str]] = defaultdict(list)
        """The lines that are to follow each definition. Those under "" start the function."""
        self.phis: dict[str, list[str]] = defaultdict(list)
        self.retyped: set[str] = set()
        """The shuffles that have been made again for their pieces."""

    def piece(self, value: Value, offset: int, kind: str) -> str:
        """The number of this type that starts at that byte of the value."""
        part = Part(value, offset, size_of(kind))
        while moved := self.provenance.route(part):
            part = moved
        if part.value.name in _NOTHING:
            return literal(kind, 0) if kind in FLOATS else "0"
        x = self.provenance.known.get(part.value.name)
        if part.value.type == kind:
            return part.value.name
        if (part, kind) not in self.made:
            t = self.made[part, kind] = self.function.fresh()  # first, as a phi may lead to itself
            lines = [*self._definition(t, x, part, kind)]
            if x and x.opcode == "phi":
                self.phis[x.name] += lines
            else:
                self.after[x.name if x else ""] += lines
        return self.made[part, kind]

    def _definition(self, t: str, x: Instruction | None, part: Part, kind: str) -> Iterator[str]:
        value, offset, size = part
        choices = [self.piece(v, offset, kind) for v in alternatives(x)] if x else []
        if x and x.opcode == "load":
            yield f"{t}.at = getelementptr i8, ptr {x.address}, i64 {offset}"
            yield f"{t} = load {kind}, ptr {t}.at"
        elif x and x.opcode == "phi":
            pairs = zip(choices, x.labels, strict=True)
            yield f"{t} = phi {kind} " + ", ".join(f"[ {v}, {label} ]" for v, label in pairs)
        elif x and choices and x.opcode == "select":
            yield f"{t} = select {x.operands[0]}, {kind} {choices[0]}, {kind} {choices[1]}"
        elif x and choices:
            self.retyped.add(x.name)
            wide = kind if kind in SHUFFLES else WIDER.get(kind, "i32")
            casts = ("fpext", "fptrunc") if kind in WIDER else ("zext", "trunc")
            up, down = ("bitcast", "bitcast") if wide == kind else casts
            mask, _, source, reader = x.operands
            yield f"{t}.own = {up} {kind} {choices[0]} to {wide}"
            given = f"{mask}, {wide} {t}.own, {source}, {reader}"
            yield f"{t}.got = call {wide} @{SHUFFLES[wide]}({given})"
            yield f"{t} = {down} {wide} {t}.got to {kind}"
        else:  # If these are the bits of a float that has a derivative, the verifier will object.
            whole, bits = f"i{8 * size_of(value.type)}", f"i{8 * size}"
            yield f"{t}.whole = bitcast {value} to {whole}"
            yield f"{t}.low = lshr {whole} {t}.whole, {8 * offset}"
            yield f"{t}.bits = {'bitcast' if whole == bits else 'trunc'} {whole} {t}.low to {bits}"
            yield f"{t} = bitcast {bits} {t}.bits to {kind}"

    def replacement(self, x: Instruction) -> list[str] | None:
        if x.opcode == "store" and is_bytes(x.type):
            return self._stores(x)
        if x.opcode not in ("bitcast", "extractelement") or x.type not in FLOATS:
            return None
        value, provenance = Value(x.type, x.name), self.provenance
        if x.type in provenance.kinds(value, 0) and provenance.route(
            Part(value, 0, size_of(x.type))
        ):
            return [f"{x.name} = bitcast {x.type} {self.piece(value, 0, x.type)} to {x.type}"]
        # A float's upper half is a bfloat16, so sources convert by a shift.
        is_shifted = x.type == "float" and x.opcode == "bitcast" and x.operands[0].type == "i32"
        is_shifted = is_shifted and {0, 1} <= provenance.zeros(x.operands[0])
        if is_shifted and provenance.kinds(value, 2) - {INTEGER} == {"bfloat"}:
            return [f"{x.name} = fpext bfloat {self.piece(value, 2, 'bfloat')} to float"]
        return None

    def _stores(self, x: Instruction) -> list[str] | None:
        assert x.stored is not None
        layout, offset, total = {}, 0, size_of(x.type)
        while offset < total:
            kind = self._kind_at(x, offset) or f"i{8 * self._integer_size(x, offset)}"
            if offset % size_of(kind) or offset + size_of(kind) > total:
                return None  # it is a part of a float
            layout[offset], offset = kind, offset + size_of(kind)
        if [*layout.values()] == [x.type] or FLOATS.keys().isdisjoint(layout.values()):
            return None
        lines = []
        for offset, kind in layout.items():
            at = self.function.fresh()
            lines.append(f"{at} = getelementptr i8, ptr {x.address}, i64 {offset}")
            lines.append(f"store {kind} {self.piece(x.stored, offset, kind)}, ptr {at}")
        return lines

    def _kind_at(self, x: Instruction, offset: int) -> str | None:
        """The float that a store is to write at this byte, if any."""
        assert x.stored is not None
        assert x.address is not None
        provenance, own = self.provenance, float_in(x.type)
        kinds = provenance.kinds(x.stored, offset)
        arrays = {k for name in provenance.objects(x.address) for k in self.given.get(name, ())}
        if len(made := provenance.computed(x.stored, offset) - {INTEGER}) == 1:
            return min(made)
        if len(arrays) == 1 and arrays <= FLOATS.keys() and (arrays <= kinds or kinds <= {INTEGER}):
            return min(arrays)
        if INTEGER in kinds and (kinds == {INTEGER} or arrays == {INTEGER}):
            return own
        # A constant must clear the derivatives of the floats that it overwrites.
        floats = (kinds or provenance.held(x.address)) & FLOATS.keys()
        if not kinds and INTEGER in provenance.held(x.address) and x.stored.name not in _NOTHING:
            return own
        if (kind := kind_to_move(floats)) or own or not floats or not kinds:
            return kind or own
        raise NoDerivative(
            f"{message_prefix(self.thread.module, x)}this copies bytes that may be "
            f"{' or '.join(sorted(floats))}. Copy them under their own type"
        )

    def _integer_size(self, x: Instruction, offset: int) -> int:
        """Up to the next float."""
        fitting = (n for n in (8, 4, 2, 1) if offset % n == 0 and offset + n <= size_of(x.type))
        return next(
            n for n in fitting if not any(self._kind_at(x, offset + i) for i in range(1, n))
        )

    def rewritten(self, x: Instruction, replaced: list[str] | None) -> list[Line]:
        start = self.after[""] if x is self.function.entry[0] else []
        own = self.after[x.name] if x.name else []
        middle: Sequence[Line] = replaced or [x]
        return [*start, *self.phis[x.name], *middle, *own]


def find_floats_in_integers(thread: Thread) -> None:
    pieces = _Pieces(thread)
    replaced = {x: pieces.replacement(x) for x in thread.function}
    if not any(replaced.values()):
        return
    thread.function.rewrite(lambda x: pieces.rewritten(x, replaced[x]))
    while True:
        # What is not needed any more must go, or the verifier would see it.
        same = (
            x for x in thread.function if x.opcode == "bitcast" and x.operands[0].type == x.type
        )
        copies = {x.name: x.operands[0].name for x in same}
        for name, origin in copies.items():
            while origin in copies:
                origin = copies[origin]
            copies[name] = origin
        thread.function.substitute(copies)
        thread.optimise("aggressive_dce")
        users = thread.function.users()
        if not (unused := {name for name in pieces.retyped if users.get(name) == []}):
            return
        thread.function.substitute(dict.fromkeys(unused, "poison"))
