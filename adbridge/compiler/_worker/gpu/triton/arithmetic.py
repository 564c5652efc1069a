"""What an instruction does to each element, in Triton."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ...._abi.ttir import TritonProgram
from ...intrinsics.table import mathematical, primitive_of
from ...ir.nodes import CASTS, Instruction
from .helpers import HELPERS
from .syntax import (
    Expression,
    NoTileForm,
    binary,
    call,
    cast,
    constant,
    converted,
    dtype,
    pair,
    spread,
    unary,
    where,
)

_OPERATORS = dict(
    zip(
        "add sub mul sdiv srem and or xor shl ashr".split(),
        "+ - * // % & | ^ << >>".split(),
        strict=True,
    )
)
_OPERATORS |= {"fadd": "+", "fsub": "-", "fmul": "*", "fdiv": "/", "frem": "%"}
_UNSIGNED = {"udiv": "//", "urem": "%", "lshr": ">>"}
_TESTS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPPOSITES = {"lt": ">=", "le": ">", "gt": "<=", "ge": "<"}
_AS_OPERATORS = {"mul": "*", "mul_rn": "*", "add_rn": "+", "div": "/", "fmod": "%"}
_APPROXIMATE = "exp exp2 log log2 sin cos sqrt rsqrt".split()
_IN_TRITON = {name: name for name in [*_APPROXIMATE, *"erf floor ceil fma abs".split()]}
_IN_TRITON |= {"fabs": "abs", "fmuladd": "fma"}
_EXTREMES = {f"{name}num": f"tl.{name}imum" for name in ("max", "min")}
_EXTREMES |= {f"{sign}{name}": f"tl.{name}imum" for name in ("max", "min") for sign in "su"}
_IN_LIBDEVICE = frozenset(
    "exp10 log10 tan asin acos atan sinh cosh tanh cbrt expm1 log1p asinh acosh atanh erfc lgamma "
    "tgamma trunc rint nearbyint round copysign pow atan2 hypot".split()
)


def exact_functions(program: TritonProgram) -> dict[str, str]:
    """By primitive, where the kernel does not use Triton's approximation for float32. Its
    derivative must round alike, as in `floor(a / b)`."""
    used = {x.attribute("symbol", x.name) for x in program.operations()}
    found = {name: f"libdevice.{name}" for name in _APPROXIMATE if f"__nv_{name}f" in used}
    for name, spelling in ("div", "tt.precise_divf"), ("sqrt", "tt.precise_sqrt"):
        if used & {spelling, f"__nv_f{name}_rn"}:
            found[name] = f"tl.{name}_rn"
    return found


def elementwise(
    x: Instruction, given: Sequence[Expression], exact: Mapping[str, str]
) -> Expression:
    opcode, a, b = x.opcode, given[0], given[-1]
    name = primitive_of(x) or mathematical(x.callee) or x.callee
    if name in exact and x.type == "float":
        return call(exact[name], x.type, *(spread(y, y.shape) for y in given))
    if name:
        return _function(name, x.type, given)
    if a.type == "i1" and opcode in ("add", "sub", "xor"):
        return unary("~", a) if b.number else binary(a, "^", b)
    if opcode in _OPERATORS:
        return binary(a, "&" if (a.type, opcode) == ("i1", "mul") else _OPERATORS[opcode], b)
    if opcode in _UNSIGNED:
        return _signed(binary(_unsigned(a), _UNSIGNED[opcode], _unsigned(b)))
    if opcode == "icmp":
        if x.operation[0] == "u":
            a, b = _unsigned(a), _unsigned(b)
        elif a.type == "i1" and x.operation[0] == "s":  # true is -1
            a, b = b, a
        return binary(a, _TESTS[x.operation[-2:]], b)
    if opcode == "fcmp":
        return _compared(x.operation, a, b)
    if opcode == "select":
        return where(*given)
    if opcode == "fneg":
        return unary("-", a)
    if opcode in CASTS and "ptr" not in opcode.replace("fptr", ""):
        return _cast(opcode, a, x.type)
    raise NoTileForm(f"it has the instruction '{opcode}'")


def _unsigned(x: Expression) -> Expression:
    return (
        x
        if x.type == "i1" or (x.type == "i32" and 0 <= (x.number or -1) < 2**31)
        else cast(x, x.type, True)
    )


def _signed(x: Expression) -> Expression:
    return converted(x, x.type, dtype(x.type))


def _compared(predicate: str, a: Expression, b: Expression) -> Expression:
    """Python's tests are false for a NaN, but for `!=`."""
    if predicate in ("oeq", "une") or (predicate[0] == "o" and predicate[1:] in _OPPOSITES):
        return binary(a, _TESTS[predicate[1:]], b)
    if predicate[1:] in _OPPOSITES:
        return unary("~", binary(a, _OPPOSITES[predicate[1:]], b))
    if predicate in ("one", "ueq"):
        found = binary(binary(a, "<", b), "|", binary(a, ">", b))
    else:
        found = binary(binary(a, "==", a), "&", binary(b, "==", b))
    return unary("~", found) if predicate[0] == "u" else found


def _cast(opcode: str, x: Expression, kind: str) -> Expression:
    if opcode == "bitcast":
        return converted(x, kind, f"{dtype(kind)}, bitcast=True")
    if kind == "i1":  # Triton would test for zero
        low = x if opcode == "trunc" else cast(x, "i32")
        return binary(binary(low, "&", constant(1, low.type)), "!=", constant(0, low.type))
    if x.type == "i1":
        return unary("-", cast(x, kind)) if opcode in ("sext", "sitofp") else cast(x, kind)
    if opcode == "fptoui":
        return _signed(cast(x, kind, True))
    return cast(_unsigned(x) if opcode in ("zext", "uitofp") else x, kind)


def _function(name: str, kind: str, given: Sequence[Expression]) -> Expression:
    a, b = given[0], given[-1]
    is_plain = any(x.number and math.isfinite(x.number) for x in given)
    if name in _AS_OPERATORS or (name == "product" and is_plain):
        return binary(a, _AS_OPERATORS.get(name, "*"), b)
    if name.startswith("round_to_"):
        return cast(a, name.removeprefix("round_to_"))
    if name == "ctpop":  # by which a tape finds that it is full
        name = "bits_set"
    if name == "is_zero":
        return cast(binary(a, "==", constant(0, kind)), kind)
    if name in ("umax", "umin"):
        return _signed(call(_EXTREMES[name], kind, *(cast(x, kind, True) for x in given)))
    if name in _EXTREMES:
        return call(_EXTREMES[name], kind, *pair(a, b))
    tensors = [spread(x, x.shape) for x in given]
    if name in _IN_TRITON:
        return call(f"tl.{_IN_TRITON[name]}", kind, *tensors[: 1 if name == "abs" else None])
    if name in HELPERS or name in _IN_LIBDEVICE:
        return call(name if name in HELPERS else f"libdevice.{name}", kind, *tensors)
    raise NoTileForm(f"it calls '{name}'")
