"""Leaves only scalars that processors have vectors of."""

from __future__ import annotations

from collections.abc import Iterator

from ...ir.function import Line
from ...ir.nodes import BINARY, CASTS, COMPARISONS, UNDEFINED, Instruction, Value
from ...ir.syntax import derived_name, sequence_parts, split
from ...ir.types import integer_of, is_vector, size_of
from ...thread import Thread
from . import NotVectorizable

_ELEMENTWISE = BINARY | CASTS | COMPARISONS | {"fneg", "freeze", "select", "phi"}
_MOVES = "load", "store", "select", "phi", "freeze", "bitcast"


def _elements(x: Value) -> list[Value]:
    count, kind = sequence_parts(x.type) or (0, "")
    if not is_vector(x.type):
        return [x]
    if x.name[0] == "%":
        return [Value(kind, derived_name(x.name, f"element {n}")) for n in range(count)]
    if x.name[0] == "<":
        return [Value(*item.split(maxsplit=1)) for item in split(x.name[1:-1])]
    if x.name.startswith("splat"):
        return [Value(*x.name[len("splat (") : -1].split(maxsplit=1))] * count
    return [Value(kind, x.name if x.name in UNDEFINED else "zeroinitializer")] * count


def split_vectors(thread: Thread) -> None:
    """Clang passes a `float4` as two vectors, as the host's calling convention has it."""
    function, same = thread.function, dict[str, str]()

    def each(x: Instruction) -> Iterator[Line]:
        own, given = _elements(Value(x.type, x.name or "undef")), [*map(_elements, x.operands)]
        chosen, t = integer_of(x.operands[-1].name), function.fresh()
        if x.opcode == "extractelement" and chosen is not None:
            same[x.name] = given[0][chosen].name
        elif x.opcode == "insertelement" and chosen is not None:
            given[0][chosen] = x.operands[1]
            same.update((a.name, b.name) for a, b in zip(own, given[0], strict=True))
        elif x.opcode == "shufflevector":
            both = given[0] + given[1]
            places = (0 if v.name in UNDEFINED else integer_of(v.name) or 0 for v in given[2])
            same.update((a.name, both[at].name) for a, at in zip(own, places, strict=True))
        elif x.opcode in ("load", "store"):
            for n, v in enumerate(given[0] if x.stored else own):
                yield f"{t}.{n} = getelementptr {v.type}, ptr {x.address}, i32 {n}"
                access = f"store {v}" if x.stored else f"{v.name} = load {v.type}"
                yield f"{access}, ptr {t}.{n}, align {min(x.alignment or 1, size_of(v.type))}"
        elif x.opcode == "bitcast" and len(own) != len(given[0]):
            yield from _recut(t, given[0], own)
        elif x.opcode in _ELEMENTWISE:
            for n, (kind, name) in enumerate(own):
                operands = tuple(parts[n % len(parts)] for parts in given)
                yield x.but(name=name, type=kind, operands=operands)
        else:
            raise NotVectorizable(f"it has LLVM's '{x.intrinsic or x.opcode}' on a vector")

    def lowered(x: Instruction) -> list[Line] | None:
        kinds = x.type, *(v.type for v in x.operands)
        return [*each(x)] if x.opcode != "alloca" and any(map(is_vector, kinds)) else None

    function.rewrite(lowered)
    function.substitute(same)


def _recut(t: str, given: list[Value], parts: list[Value]) -> Iterator[str]:
    """The same bits, by way of one integer."""
    old, new = (8 * size_of(x[0].type) for x in (given, parts))
    if "i1" in (given[0].type, parts[0].type):
        raise NotVectorizable("it packs single bits")
    whole, total = f"i{old * len(given)}", "0"
    for n, v in enumerate(given):
        yield f"{t}.{n}.bits = bitcast {v} to i{old}"
        yield f"{t}.{n}.wide = {'zext' if given[1:] else 'bitcast'} i{old} {t}.{n}.bits to {whole}"
        yield f"{t}.{n}.placed = shl {whole} {t}.{n}.wide, {n * old}"
        yield f"{t}.{n} = or {whole} {t}.{n}.placed, {total}"
        total = f"{t}.{n}"
    for n, v in enumerate(parts):
        yield f"{t}.{n}.moved = lshr {whole} {total}, {n * new}"
        yield f"{t}.{n}.cut = {'trunc' if parts[1:] else 'bitcast'} {whole} {t}.{n}.moved to i{new}"
        yield f"{v.name} = bitcast i{new} {t}.{n}.cut to {v.type}"


def hold_bfloats_as_integers(thread: Thread) -> None:
    """Code generation would move a vector of them one by one, and each by way of a float."""
    function = thread.function

    def as_integer(word: str) -> str:
        return str(int(word[3:], 16)) if word.startswith("0xR") else word.replace("bfloat", "i16")

    def held(x: Instruction) -> Iterator[Line]:
        y, t = x.with_words(as_integer), function.fresh()
        if x.opcode in _MOVES:
            yield y
        elif x.opcode == "fpext":
            yield from (f"{t}.low = zext {y.operands[0]} to i32", f"{t}.high = shl i32 {t}.low, 16")
            yield f"{t} = bitcast i32 {t}.high to float"
            yield f"{x.name} = {'bitcast' if x.type == 'float' else 'fpext'} float {t} to {x.type}"
        else:
            for n, v in enumerate(x.operands):
                if v.type == "bfloat" and v.name[0] == "%":
                    yield f"{t}.{n} = bitcast i16 {v.name} to bfloat"
                    x = x.with_operand(n, f"{t}.{n}")
            is_used = x.type == "bfloat" and users[x.name]
            yield from (x.but(name=t), f"{x.name} = bitcast bfloat {t} to i16") if is_used else [x]

    def lowered(x: Instruction) -> list[Line] | None:
        kinds = x.type, *(v.type for v in x.operands)
        return [*held(x)] if "bfloat" in kinds and x.opcode != "alloca" else None

    users = function.users()
    function.rewrite(lowered)
