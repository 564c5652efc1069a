"""What C++ leaves undefined, and a GPU's instructions define."""

from __future__ import annotations

import math
from functools import partial

from ..._abi.dtypes import FLOATS, WIDER
from ..analysis.objects import is_block_move
from ..ir import parser
from ..ir.function import Function, Line
from ..ir.nodes import Instruction, Value
from ..ir.types import (
    element_of,
    integer_of,
    is_integer,
    is_scalar,
    is_vector,
    literal,
    size_of,
    suffix_of,
)
from ..thread import Thread


def define_arithmetic_as_on_a_gpu(thread: Thread) -> None:
    for function in thread.module.definitions():
        function.rewrite(partial(_defined, function))


def add_missing_returns(thread: Thread) -> None:
    """LLVM would delete each path that comes to a function's end with no `return`. nvcc lets it
    give some value, which callers often ignore. A float is NaN here, so that any use shows."""
    for function in (x for x in thread.module.definitions() if x.result != "void"):
        kind = function.result
        value = literal(kind, math.nan) if kind in FLOATS else "zeroinitializer"
        for code in function.blocks.values():
            if code[-1].opcode == "unreachable":
                code[-1] = parser.instruction(f"ret {kind} {value}")


def _defined(function: Function, x: Instruction) -> list[Line] | None:
    if x.intrinsic == "assume" and any('"align"' in word for word in x.attributes):
        return []  # see `assume_only_natural_alignment`
    if x.opcode in ("fptosi", "fptoui") and x.operands[0].type in FLOATS:
        return _saturated(x, function.fresh())
    if x.opcode in ("sdiv", "srem", "udiv", "urem") and (integer_of(x.operands[1].name) or 0) <= 0:
        return _division(x, function.fresh())
    if x.opcode in ("shl", "lshr", "ashr") and is_integer(x.type) and not is_vector(x.type):
        return _shift(x, function.fresh())
    if x.opcode in ("fadd", "fsub", "fmul", "fdiv") and x.type in WIDER:
        return _in_float(x, function.fresh())
    return None


def _saturated(x: Instruction, t: str) -> list[Line]:
    """A float that does not fit an integer saturates. A NaN gives 0; but with 64 bits on either
    side, the integer whose highest bit alone is set."""
    (value,), bits, lines = x.operands, int(x.type[1:]), list[Line]()
    if value.type in WIDER:
        lines.append(f"{t}.float = fpext {value} to float")
    is_clamped = value.type in WIDER  # `__half` has a conversion to each width
    value = Value("float", f"{t}.float") if is_clamped else value
    wide = max(bits, 32)  # any other float is converted to 32 bits, and the high ones are dropped
    if 64 in (bits, 8 * size_of(value.type)):
        highest = literal(value.type, 2.0 ** (wide - 1) * (-1 if x.opcode == "fptosi" else 1))
        lines += [
            f"{t}.is_nan = fcmp uno {value}, {value.name}",
            f"{t}.number = select i1 {t}.is_nan, {value.type} {highest}, {value}",
        ]
        value = Value(value.type, f"{t}.number")
    suffix = f"i{wide}.{suffix_of(value.type)}"
    lines.append(f"{t} = call i{wide} @llvm.{x.opcode}.sat.{suffix}({value})")
    if is_clamped and bits < 32:
        is_signed = x.opcode == "fptosi"
        most, sign = 2 ** (bits - is_signed) - 1, "s" if is_signed else "u"
        lines += [
            f"{t}.below = call i32 @llvm.{sign}min.i32(i32 {t}, i32 {most})",
            f"{t}.within = call i32 @llvm.{sign}max.i32(i32 {t}.below, i32 {~most * is_signed})",
        ]
        t += ".within"
    return [*lines, f"{x.name} = {'trunc' if bits < 32 else 'bitcast'} i{wide} {t} to {x.type}"]


def _division(x: Instruction, t: str) -> list[Line]:
    """By 0, or of the least integer by -1, it does not trap."""
    (a, b), signed = x.operands, x.opcode[0] == "s"
    lines: list[Line] = [
        f"{t}.shifted = add {b}, {signed:d}",
        f"{t}.traps = icmp ule {b.type} {t}.shifted, {signed:d}",
        f"{t}.safe = select i1 {t}.traps, {b.type} 1, {b}",
    ]
    if x.opcode != "sdiv":
        return [*lines, f"{x.name} = {x.opcode} {a}, {t}.safe"]
    return [
        *lines,
        f"{t}.plain = sdiv {a}, {t}.safe",
        f"{t}.negated = sub {a.type} 0, {t}.plain",
        f"{t}.minus = icmp eq {b}, -1",
        f"{x.name} = select i1 {t}.minus, {a.type} {t}.negated, {a.type} {t}.plain",
    ]


def _shift(x: Instruction, t: str) -> list[Line] | None:
    """By the width or more, it shifts all bits out."""
    (a, b), bits = x.operands, int(x.type[1:])
    if (by := integer_of(b.name)) is not None and 0 <= by < bits:
        return None
    fits = f"{t}.fits = icmp ult {b}, {bits}"
    if x.opcode == "ashr":
        return [
            fits,
            f"{t} = select i1 {t}.fits, {b}, {b.type} {bits - 1}",
            f"{x.name} = ashr {a}, {t}",
        ]
    return [
        fits,
        f"{t} = {x.opcode} {a}, {b.name}",
        f"{x.name} = select i1 {t}.fits, {a.type} {t}, {a.type} 0",
    ]


def _in_float(x: Instruction, t: str) -> list[Line]:
    """With its rounding spelt out, which a derivative then keeps."""
    return [
        *(f"{t}.{i} = fpext {operand} to float" for i, operand in enumerate(x.operands)),
        f"{t} = {x.opcode} float {t}.0, {t}.1",
        f"{x.name} = fptrunc float {t} to {x.type}",
    ]


def assume_only_natural_alignment(thread: Thread) -> None:
    """A `float4` has CUDA's alignment, so that structs have CUDA's layout. But host arrays,
    gradients and the examples of a batch promise no more than their elements' alignment."""

    def lowered(x: Instruction) -> list[Line] | None:
        if x.opcode in ("load", "store") and not x.ordering:
            kind = element_of(x.type) if is_vector(x.type) else x.type
            if (x.alignment or 0) > (size := size_of(kind) if is_scalar(kind) else 1):
                return [x.but(options=(f"align {size}",))]
        return [x.but(operand_attributes=())] if is_block_move(x) else None

    thread.function.rewrite(lowered)


def allow_type_punning(thread: Thread) -> None:
    """Kernels store under one type and load under another, which C++ would let LLVM reorder. clang
    is asked for its alias information only because that also lists a struct's fields."""

    def untyped(x: Instruction) -> list[Line] | None:
        if "!tbaa" not in str(x):
            return None
        return [x.but(metadata={k: v for k, v in x.metadata.items() if not k.startswith("tbaa")})]

    for function in thread.module.definitions():
        function.rewrite(untyped)
