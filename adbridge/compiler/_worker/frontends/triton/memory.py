"""Pointers, loads, stores and atomics. A masked access stands in a branch on its mask."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...._abi.ttir import Operation, Type
from ...intrinsics.threads import BARRIER
from ...ir.nodes import Value
from ...ir.types import size_of
from ...kernel.nodes import zero
from .writer import BYTE_FLOATS, FLOATS, Tensor, Unsupported, Writer, held_as, stored_as


def offset_by(build: Writer, pointer: Tensor, step: Value) -> Tensor:
    wide = build.cast("zext" if step.type == "i1" else "sext", step, "i64")
    return pointer._replace(name=build.value(f"add {pointer.value}, {wide.name}"))


def addptr(build: Writer, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
    return [offset_by(build, given[0], given[1].value)]


def cast(build: Writer, x: Operation, pointer: Tensor) -> Tensor:
    kind = x.types[0]
    if {kind.pointee, pointer.type.pointee} & BYTE_FLOATS.keys():
        raise Unsupported("a cast of a pointer to or from 8-bit floats")
    old, new = (size_of(stored_as(y.pointee)) for y in (pointer.type, kind))
    if not old % new:
        offset = build.value(f"mul {pointer.value}, {old // new}") if old > new else pointer.name
        return Tensor(kind, offset, pointer.base)
    if kind.shape:
        raise Unsupported("a cast of a tensor of pointers to a wider type")
    return rebased(build, pointer)._replace(type=kind)


def rebased(build: Writer, pointer: Tensor) -> Tensor:
    """One pointer, which then counts from itself."""
    return Tensor(pointer.type, "0", _address(build, pointer).name)


def _address(build: Writer, pointer: Tensor) -> Value:
    element = stored_as(pointer.type.pointee)
    text = f"getelementptr inbounds {element}, ptr {pointer.base}, {pointer.value}"
    return build.typed("ptr", text)


def from_memory(build: Writer, x: Value, kind: Type) -> Tensor:
    opcode = "fpext" if kind.element in FLOATS else "trunc"
    return Tensor(kind, build.cast(opcode, x, held_as(kind)).name)


def _for_memory(build: Writer, x: Tensor) -> Value:
    opcode = "fptrunc" if x.type.element in FLOATS else "zext"
    return build.cast(opcode, x.value, stored_as(x.type.element))


def _masked(
    build: Writer, mask: Sequence[Tensor], access: Callable[[], list[Tensor]], *otherwise: Tensor
) -> list[Tensor]:
    if not mask or mask[0].name == "true":
        return access()
    return build.branch(mask[0].name, access, lambda: otherwise)


def load(build: Writer, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
    (kind,), address = x.types, _address(build, given[0])
    stored, other = stored_as(kind.element), given[2:] or [Tensor(kind, zero(held_as(kind)))]

    def access() -> list[Tensor]:
        return [from_memory(build, build.typed(stored, f"load {stored}, {address}"), kind)]

    return _masked(build, given[1:2], access, *other)


def store(build: Writer, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
    address, value = _address(build, given[0]), _for_memory(build, given[1])

    def access() -> list[Tensor]:
        build.effect(f"store {value}, {address}")
        return []

    return _masked(build, given[2:], access)


def update_alone(build: Writer, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
    """An atomic on one integer, where no other program runs meanwhile."""
    (kind,), name = x.types, "cas" if x.name == "tt.atomic_cas" else x.keyword
    address, held, value = _address(build, given[0]), held_as(kind), given[1].value

    def access() -> list[Tensor]:
        old = build.typed(held, f"load {held}, {address}")
        if name == "cas":
            is_expected = build.value(f"icmp eq {old}, {value.name}")
            new = build.value(f"select i1 {is_expected}, {given[2].value}, {old}")
        elif name.endswith(("max", "min")):
            new = build.value(f"call {held} @llvm.{name.rjust(4, 's')}.{held}({old}, {value})")
        else:
            new = value.name if name == "exch" else build.value(f"{name} {old}, {value.name}")
        build.effect(f"store {held} {new}, {address}")
        return [Tensor(kind, old.name)]

    return _masked(build, given[2 + (name == "cas") :], access, Tensor(kind, "0"))


def atomic(build: Writer, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
    """One on integers may be a lock, so it orders all the program's other accesses."""
    (kind,), name = x.types, "cas" if x.name == "tt.atomic_cas" else x.keyword
    count, is_float = 1 + (name == "cas"), kind.element in FLOATS
    if kind.element in ("i1", "i8", "i16") or (is_float and name == "cas"):
        raise Unsupported(f"the atomic {name} on {kind.element}")
    address, stored = _address(build, given[0]), stored_as(kind.element)
    values = ", ".join(str(_for_memory(build, y)) for y in given[1 : 1 + count])

    def access() -> list[Tensor]:
        if name == "cas":
            pair = build.value(f"cmpxchg {address}, {values} monotonic monotonic")
            text = f"extractvalue {{ {stored}, i1 }} {pair}, 0"
        else:
            text = f"atomicrmw {name.replace('exch', 'xchg')} {address}, {values} monotonic"
        return [from_memory(build, build.typed(stored, text), kind)]

    def order() -> None:
        if not is_float and "relaxed" not in x.text:
            build.effect("fence seq_cst")
            build.effect(f"call void @{BARRIER}(i32 1)")

    order()
    found = _masked(build, given[1 + count :], access, Tensor(kind, zero(held_as(kind))))
    order()
    return found
