"""The C++ of addresses, loads, stores and atomics."""

from __future__ import annotations

from collections.abc import Sequence

from ...._abi.dtypes import FLOATS
from ...ir.nodes import Instruction
from ...ir.syntax import sequence_parts
from ...ir.types import integer_of, is_integer, is_scalar, is_vector, size_of
from .constants import Types, unprintable
from .syntax import (
    INTEGERS,
    Expression,
    binary,
    call,
    cast,
    exact,
    number,
    promoted,
    unary,
    value_of,
)

_BYTES = {"char": 1, "bool": 1, "Half": 2, "Bfloat": 2, "float": 4, "double": 8, "char*": 8}
_BYTES |= {kind: bits // 8 for kind, (bits, _) in INTEGERS.items() if bits > 1}
_NATIVE = {name: f"atomic{name.title()}" for name in ("add", "and", "or", "xor", "min", "max")}
_NATIVE |= {"umin": "atomicMin", "umax": "atomicMax", "xchg": "atomicExch"}
_UPDATES = {
    **{"add": "a + b", "sub": "a - b", "and": "a & b", "or": "a | b", "xor": "a ^ b", "xchg": "b"},
    **{"min": "a < b ? a : b", "max": "a > b ? a : b", "nand": "~(a & b)"},
}


def element_type(pointer: Expression) -> str:
    return pointer.type.removeprefix("const ")[:-1]


def element_bytes(kind: str) -> int:
    return _BYTES[kind]


def address(x: Instruction, given: Sequence[Expression], types: Types) -> Expression:
    """Of a `getelementptr`. It counts in the array's own elements if it can."""
    pointer, kind, terms = given[0], x.element, list[tuple[Expression, int]]()
    for position, (operand, index) in enumerate(zip(x.operands[1:], given[1:], strict=True)):
        if position and not (parts := sequence_parts(kind)):
            field = integer_of(operand.name) or 0
            terms.append((number(1), types.offset(kind, field)))
            kind = types.fields(kind)[field]
        else:
            kind = parts[1] if position and parts else kind
            terms.append((exact(index, int(operand.type[1:]), True), types.size(kind)))
    constant = sum((value_of(index) or 0) * step for index, step in terms)
    terms = [(index, step) for index, step in terms if value_of(index) is None and step]
    unit = _BYTES[element_type(pointer)]
    if any(step % unit for step in (constant, *(step for _, step in terms))):
        pointer, unit = cast(pointer, "const " * pointer.type.startswith("const ") + "char*"), 1
    for index, step in terms:
        if step != unit:
            left, right = promoted(index, number(step // unit), "long long")
            index = binary(left, "*", right, "long long")
        pointer = binary(pointer, "+", index)
    return binary(pointer, "+", number(constant // unit)) if constant else pointer


def _element(pointer: Expression) -> Expression:
    if pointer.parts:
        return Expression(
            f"{pointer.parts[0].within(0)}[{pointer.parts[2]}]", element_type(pointer)
        )
    return Expression(f"{pointer.within(0)}[0]", element_type(pointer))


def _as_declared(x: Instruction, pointer: Expression, types: Types) -> Expression | None:
    """The element itself, if the access has the array's own type."""
    kind, own = types(x.type), element_type(pointer)
    if x.ordering or "volatile" in x.flags:
        return unary("*", cast(pointer, f"{kind} volatile*"), kind) if kind in _BYTES else None
    is_alike = {kind, own} <= INTEGERS.keys() - {"bool"} and _BYTES[own] == size_of(x.type)
    return _element(pointer) if (kind == own or is_alike) and _layout(x, types) == kind else None


def access_size(x: Instruction, types: Types) -> int:
    """The bytes that a load or a store moves."""
    return size_of(x.type) if is_scalar(x.type) or is_vector(x.type) else types.size(x.type)


def _layout(x: Instruction, types: Types) -> str:
    """The template arguments of `load` and `store`."""
    kind = types(x.type)
    size = access_size(x, types)
    alignment = x.alignment or (size & -size if is_scalar(x.type) else 1)
    is_usual = _BYTES.get(kind) == size <= alignment
    return kind if is_usual else f"{kind}, {alignment}, {size}"


def writable(pointer: Expression) -> Expression:
    return cast(pointer, pointer.type.removeprefix("const "))


def load(x: Instruction, pointer: Expression, types: Types) -> Expression:
    return _as_declared(x, pointer, types) or call(
        f"load<{_layout(x, types)}>", types(x.type), pointer
    )


def store(x: Instruction, value: Expression, pointer: Expression, types: Types) -> str:
    if target := _as_declared(x, writable(pointer), types):
        return assignment(target, value)
    return call(
        f"store<{_layout(x, types)}>", "void", writable(pointer), fitted(value, types(x.type))
    ).text


def fitted(value: Expression, kind: str) -> Expression:
    """For a variable of this type."""
    is_implicit = not kind.endswith("*") or value.text == "nullptr" or kind == f"const {value.type}"
    return value if is_implicit else cast(value, kind)


def assignment(target: Expression, value: Expression) -> str:
    value = fitted(value, target.type)
    if value.parts and value.parts[1] in "+-*/" and target.type not in ("Half", "Bfloat", "bool"):
        left, operator, right = value.parts
        if left.text == target.text:
            return f"{target} {operator}= {right}"
        if right.text == target.text and operator in "+*" and not left.type.endswith("*"):
            return f"{target} {operator}= {left}"
    return f"{target} = {value}"


def atomic(x: Instruction, given: Sequence[Expression], types: Types) -> Expression:
    pointer, value, *desired = given
    kind, name = types(x.type), x.operation
    if not (x.type in FLOATS or is_integer(x.type)):
        raise unprintable(x)
    if is_integer(x.type) and name not in ("min", "max"):
        kind = f"unsigned {kind.removeprefix('signed ')}".removesuffix(" int")
    pointer = cast(pointer, f"{kind}*")
    if x.opcode == "cmpxchg":
        pair = types(x.result_type)
        return call(f"compare_and_swap<{pair}, {kind}>", pair, pointer, value, *desired)
    own = "size_t" if kind == "unsigned long long" else kind
    if name in ("sub", "fsub"):
        name, value = name.replace("sub", "add"), unary("-", cast(value, own))
    if size_of(x.type) >= 4:
        if name == "xchg" and kind == "double":
            return call("atomic_exchange", kind, pointer, value)
        if function := _NATIVE.get("add" if name == "fadd" else name):
            return call(function, own, pointer, cast(value, kind))
    wide = "double" if kind == "double" else "float"
    update = (
        _UPDATES.get(name.lstrip("uf")) if name[:2] != "fm" else f"{name}(({wide})a, ({wide})b)"
    )
    if not update:
        raise unprintable(x)
    function = f"[]({kind} a, {kind} b) {{ return ({kind})({update}); }}"
    return call(f"atomic_update<{kind}>", own, pointer, cast(value, kind), function)
