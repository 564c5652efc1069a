"""The C++ of each instruction that only computes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...._abi.dtypes import FLOATS, WIDER
from ...intrinsics import table
from ...intrinsics.table import INTRINSICS, primitive_of
from ...ir.nodes import CASTS, Instruction
from ...ir.types import is_integer, is_scalar, number_of
from .constants import Types, unprintable
from .syntax import (
    INTEGERS,
    Expression,
    binary,
    call,
    cast,
    choice,
    exact,
    integer_type,
    negation,
    number,
    promoted,
    unary,
    value_of,
)

_OPERATORS = dict(
    zip(
        "add sub mul div rem shl shr and or xor eq ne lt le gt ge".split(),
        "+ - * / % << >> & | ^ == != < <= > >=".split(),
        strict=True,
    )
)
_LOGICAL = {"and": "&&", "or": "||", "xor": "!=", "add": "!=", "sub": "!=", "mul": "&&"}
_OPPOSITE = {"ult": "oge", "ule": "ogt", "ugt": "ole", "uge": "olt", "une": "oeq", "ueq": "one"}
_OF_INTEGERS = {
    **{f"{s}{name}": f"{name}_of<{{T}}>({{0}}, {{1}})" for s in "su" for name in ("min", "max")},
    **{f"{sign}cmp": "compare<{T}>({0}, {1})" for sign in "su"},
    **{"abs": "magnitude({0})", "ctpop": "__popcll({0})", "ctlz": "(__clzll({0}) + {N} - 64)"},
    **{"cttz": "trailing_zeros({0}, {N})", "bitreverse": "(__brevll({0}) >> (64 - {N}))"},
    **{"bswap": "swap_bytes({0}, {N})", "usub.sat": "subtract_or_zero<{T}>({0}, {1})"},
    **{
        "fshl": "rotate({0}, {1}, {N} - {2} % {N}, {N})",
        "fshr": "rotate({0}, {1}, {2} % {N}, {N})",
    },
}
_BITS = {
    ("float", "i32"): "__float_as_int",
    ("i32", "float"): "__int_as_float",
    ("double", "i64"): "__double_as_longlong",
    ("i64", "double"): "__longlong_as_double",
}


def computed(x: Instruction, given: Sequence[Expression], types: Types) -> Expression:
    """For an instruction on scalars, whose operands are `given`."""
    kind = x.operands[0].type
    if x.opcode == "select":
        return _selected(x, given, types)
    if x.opcode == "freeze":
        return given[0]
    if x.opcode in CASTS:
        return _converted(x, given[0], types)
    if kind in FLOATS:
        wide = "double" if x.intrinsic == "fma" or primitive_of(x) == "fma" else "float"
        pairs = zip(x.operands, given, strict=True)
        found = _of_floats(x, [cast(e, wide) if v.type in WIDER else e for v, e in pairs], types)
        return cast(found, types(x.type)) if x.type in WIDER else found
    if kind == "ptr":
        is_alike = given[0].type == given[1].type or "nullptr" in (e.text for e in given)
        left, right = (e if is_alike else cast(e, "const char*") for e in given)
        return binary(left, _OPERATORS[x.operation[-2:]], right, "bool")
    if x.callee:
        return _integer_call(x, given, types)
    return _of_integers(x, given)


def _selected(x: Instruction, given: Sequence[Expression], types: Types) -> Expression:
    (condition, one, other), kind = given, types(x.type)
    if kind == "bool" and other.text == "false":
        return binary(condition, "&&", one)
    if kind == "bool" and one.text == "true":
        return binary(condition, "||", other)
    if x.type == "ptr":
        kind = one.type if one.type == other.type else "char*"
        one, other = cast(one, kind), cast(other, kind)
    elif kind in INTEGERS and kind != "bool":
        bits = max(INTEGERS[kind][0], 32)
        has_sign = integer_type(bits, False) not in (one.type, other.type)
        one, other = promoted(one, other, kind := integer_type(bits, has_sign))
    return choice(condition, one, other, kind)


def _converted(x: Instruction, value: Expression, types: Types) -> Expression:
    source, kind = x.operands[0].type, types(x.type)
    if x.opcode in ("sext", "zext", "sitofp", "uitofp", "inttoptr"):
        value = exact(value, int(source[1:]), x.opcode[0] == "s")
    if x.opcode in ("sext", "zext") or source == x.type:
        return value
    if x.opcode == "bitcast":
        name = _BITS.get((source, x.type), f"reinterpret<{kind}>")
        if "i1>" in source + x.type:
            raise unprintable(x)
        return call(name, kind, cast(value, types(source)) if is_scalar(source) else value)
    if source == "ptr" or x.type == "ptr":
        value = cast(value, "size_t")
    if kind == "bool":
        return binary(binary(value, "&", number(1)), "!=", number(0), "bool")
    if x.opcode in ("fptosi", "fptoui"):
        kind = integer_type(int(x.type[1:]), x.opcode == "fptosi")
    if source in WIDER or (x.type in WIDER and source not in FLOATS):
        value = cast(value, "float" if source in WIDER else "double")
    is_narrow = x.opcode == "trunc" and INTEGERS[value.type][0] <= int(x.type[1:])
    return value if is_narrow or (is_integer(x.type) and value_of(value)) else cast(value, kind)


def _of_integers(x: Instruction, given: Sequence[Expression]) -> Expression:
    bits, name = int(x.operands[0].type[1:]), x.operation or x.opcode
    (left, right), width = given, max(bits, 32)
    if bits == 1 and name in _LOGICAL:
        is_negation = name == "xor" and right.text == "true"
        return negation(left) if is_negation else binary(left, _LOGICAL[name], right)
    if (name, value_of(right)) in (("add", 0), ("mul", 1)):
        return left
    if (name, value_of(left)) == ("add", 0):
        return right
    if name == "add" and -(2 ** (bits - 1)) < (value := value_of(right) or 0) < 0:
        name, right = "sub", number(-value)
    if name in ("add", "sub", "mul", "shl"):  # C++ lets only unsigned integers wrap around
        is_signed = "nsw" in x.flags and bits == width and name != "shl"
        needs_values = is_signed
    elif name in ("and", "or", "xor", "eq", "ne"):
        is_signed = integer_type(width, False) not in (left.type, right.type)
        needs_values = bool(x.operation) and bits not in (1, 32, 64, 128)
    else:
        name, is_signed, needs_values = name[1:], name[0] in "sa", True
    if needs_values:
        left, right = (exact(e, bits, is_signed) for e in (left, right))
    kind = integer_type(width, is_signed)
    if name in ("shl", "shr"):
        return binary(cast(left, kind), _OPERATORS[name], exact(right, bits, bits == width))
    is_plain = x.operation and all(INTEGERS[e.type] <= (32, True) for e in (left, right))
    if not (is_plain and bits > 32 and is_signed and "unsigned" not in (left.type, right.type)):
        left, right = promoted(left, right, kind)
    return binary(left, _OPERATORS[name], right, "bool" if x.operation else kind)


def _integer_call(x: Instruction, given: Sequence[Expression], types: Types) -> Expression:
    name, bits = x.intrinsic or x.callee, int(x.operands[0].type[1:])
    is_signed = name == "abs" or name[0] == "s"
    kind = integer_type(max(bits, 32), is_signed)
    given = [
        exact(e, bits, is_signed) for e in given[: 1 if name in ("abs", "ctlz", "cttz") else 3]
    ]
    if name[1:] in ("min", "max") and kind in ("int", "unsigned", "long long"):  # CUDA has these
        return call(name[1:], kind, *(cast(e, kind) for e in given))
    if (form := _OF_INTEGERS.get(name)) and (bits <= 64 or "{T}" in form):
        own = "int" if name.startswith("ct") or name.endswith("cmp") else "size_t"
        text = form.format(*(e.within(1) for e in given), N=bits, T=kind)
        return Expression(text, kind if "{T}" in form and own != "int" else own)
    operation, _, variant = name[1:].partition(".")
    if variant not in ("sat", "with.overflow") or bits > 64:
        raise unprintable(x)
    wide = binary(cast(given[0], integer_type(128, is_signed)), _OPERATORS[operation], given[1])
    if variant == "sat":
        return call(f"saturate<{kind}, {bits}>", kind, wide)
    return call(f"with_overflow<{types(x.type)}, {kind}, {bits}>", types(x.type), wide)


def _of_floats(x: Instruction, given: Sequence[Expression], types: Types) -> Expression:
    kind = given[0].type
    if x.opcode == "fneg":
        return unary("-", given[0])
    if x.opcode == "fcmp":
        return _compared(x.operation, *given)
    if x.intrinsic in ("fptosi.sat", "fptoui.sat"):
        bits, is_signed = int(x.type[1:]), x.intrinsic == "fptosi.sat"
        to = integer_type(bits, is_signed)
        return call(f"to_integer<{to}, {bits}>", to, given[0])
    name = primitive_of(x) or table.mathematical(x.callee) or x.opcode[1:].replace("rem", "fmod")
    if name == "product" and any(_is_plain_factor(v.name) for v in x.operands):
        name = "mul"
    if name == "add" and given[1].operand and given[1].text[0] == "-":
        return binary(given[0], "-", given[1].operand)
    if name in _OPERATORS and not x.intrinsic:
        return binary(given[0], _OPERATORS[name], given[1])
    if name not in INTRINSICS:
        raise unprintable(x)
    form = INTRINSICS[name].cuda
    form = form if isinstance(form, str) else form[kind == "double"]
    if form == "{0}":
        return given[0]
    listed = ", ".join(map(str, given))
    text = (form or f"{name}{{F}}({{all}})").format(
        *given, all=listed, F="f" * (kind == "float"), T=kind
    )
    return Expression(text, "bool" if x.type == "i1" else kind)


def _is_plain_factor(name: str) -> bool:
    """A constant that gives 0 times 0, and is not 0 itself."""
    return bool(value := number_of(name)) and math.isfinite(value or 0)


def _compared(test: str, left: Expression, right: Expression) -> Expression:
    def compare(a: Expression, operator: str, b: Expression) -> Expression:
        return binary(a, operator, b, "bool")

    if test in _OPPOSITE:
        return negation(_compared(_OPPOSITE[test], left, right))
    if test == "one":
        return binary(compare(left, "<", right), "||", compare(left, ">", right))
    if test in ("ord", "uno"):
        is_number = not right.parts and right.text.lstrip("-")[0].isdigit()
        own, *other = dict.fromkeys([left, *[right] * (not is_number)])
        tests = [compare(e, "==" if test == "ord" else "!=", e) for e in (own, *other)]
        return binary(tests[0], "&&" if test == "ord" else "||", tests[1]) if other else tests[0]
    if test in ("true", "false"):
        return Expression(test, "bool")
    return compare(left, _OPERATORS[test[1:]], right)
