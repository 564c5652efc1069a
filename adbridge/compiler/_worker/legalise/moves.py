"""Block moves become moves of floats, one at a time.

Differentiation follows loads and stores of floats, and cannot tell what bytes hold.
"""

from __future__ import annotations

from collections.abc import Iterator

from ..._abi.dtypes import FLOATS
from ..analysis.objects import is_block_move
from ..analysis.provenance import INTEGER, Provenance, kind_to_move
from ..intrinsics.threads import DOUBLING
from ..ir import optimiser, parser
from ..ir.cfg import closure
from ..ir.nodes import Instruction
from ..ir.syntax import map_words, names_in
from ..ir.types import float_in, literal, size_of
from ..thread import Thread
from .activity import declared_types, given_kinds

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
    def __init__(self, thread: Thread) -> None:
        self.function, self.objects = thread.function, thread.objects()
        self.declared = declared_types(thread)
        self.provenance = Provenance(self.objects, given_kinds(thread))
        calls = (x for x in self.function if x.callee == "malloc")
        self.tapes = {x.name for x in calls if DOUBLING in thread.module.attributes_of(x)}
        """Those that grow. Each holds one type, whatever else was in the memory that fed it."""

    def _stored_as(self, pointer: str) -> set[str]:
        """For memory that only gets constants. One that was shuffled has a derivative all the same,
        as the lane that sent it may be at another call."""
        stores = (
            x for x in self.function if x.stored and self.objects.touched(x) & self.objects(pointer)
        )
        return {float_in(x.type) or INTEGER for x in stores}

    def _element(self, size: int | None, into: str, source: str) -> str | None:
        """The float type to move `size` bytes as, if there is one."""
        if any("ptr" in self.declared.get(o, ()) for p in (into, source) for o in self.objects(p)):
            return None
        moved, given = self.provenance.held(source), self.provenance.given
        moved = moved if moved and into not in self.tapes else self._stored_as(source)
        arrays = {kind for name in self.objects(into) for kind in given.get(name, ())}
        kind = kind_to_move(arrays & moved or moved) or kind_to_move(self.provenance.held(into))
        is_whole = kind and (
            size % size_of(kind) == 0 if size is not None else {kind} in (moved, arrays)
        )
        return kind if is_whole else None  # else it may end in the middle of a float

    def _each(self, opcode: str, kind: str, pointer: str, values: list[str]) -> Iterator[str]:
        for i, value in enumerate(values):
            yield f"{(at := self.function.fresh())} = getelementptr {kind}, ptr {pointer}, i64 {i}"
            yield (
                f"{value} = load {kind}, ptr {at}"
                if opcode == "load"
                else f"store {kind} {value}, ptr {at}"
            )

    def __call__(self, x: Instruction) -> list[str] | None:
        if not is_block_move(x):
            return None
        into, source, length = x.operands[:3]
        size, copies = int(length.name) if length.name.isdigit() else None, source.type == "ptr"
        if not (kind := self._element(size, into.name, (source if copies else into).name)):
            return None
        filler = []
        if not copies and source.name.lstrip("-").isdigit():
            filler = _repeated(int(source.name) % 256, kind)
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


def _repeated(byte: int, kind: str) -> list[str]:
    """The constant that is made of this byte. None if it is a NaN, whose bits might change."""
    number = FLOATS[kind].unpack(bytes([byte]) * size_of(kind))
    return [literal(kind, number)] * (number == number)


def move_floats_as_floats(thread: Thread) -> None:
    thread.function.rewrite(_Moves(thread))


def copy_constants_for_rules(thread: Thread) -> None:
    """A rule is given a derivative beside each pointer to floats, and a constant table has none. So
    the thread uses a local copy of the table."""
    module, function = thread.module, thread.function
    tables = (module.globals.get(name) for name in sorted(thread.objects().in_rules))
    copies = {
        table.name: (table.type, function.fresh())
        for table in tables
        if table and module.scalars_of(table.type) & FLOATS.keys()
    }
    names, start = {name: local for name, (_, local) in copies.items()}, list[str]()
    for name, (kind, local) in copies.items():
        size = f"i64 {optimiser.allocation_size(module, kind)}"
        start += [
            f"{local} = alloca {kind}, align 16",
            f"call void @llvm.memcpy.p0.p0.i64(ptr {local}, ptr {name}, {size}, i1 false)",
        ]
    for text in sorted({v.name for x in function for v in x.operands if v.type == "ptr"}):
        if text.startswith("getelementptr") and not copies.keys().isdisjoint(names_in(text)):
            operands = map_words(text.partition("(")[2][:-1], lambda word: names.get(word, word))
            names[text] = function.fresh()
            start.append(f"{names[text]} = getelementptr {operands}")
    function.rewrite(lambda x: [x.renamed(names)])
    function.entry[:0] = map(parser.instruction, start)
