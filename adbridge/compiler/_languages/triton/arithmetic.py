"""What each of Triton's operations does to one element, as a C++ expression.

An integer has no sign of its own, and wraps. A 16-bit float is held in a `float`, rounded.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from ..._abi.dtypes import FLOAT_DTYPES
from .ttir import Operation

FLOATS = {x.suffix: x for x in FLOAT_DTYPES.values()}
_SIGNED = {"i1": "bool", "i8": "signed char", "i16": "short", "i32": "int", "i64": "long long"}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|"}
_OPERATORS |= {"xor": "^", "shl": "<<", "shr": ">>"}
_ORDERS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FUNCTIONS = {
    **{
        f"math.{n}": n
        for n in "exp exp2 log log2 sin cos tanh sqrt rsqrt erf floor ceil fma".split()
    },
    **{"math.absf": "fabs", "arith.remf": "fmod", "tt.precise_sqrt": "sqrt"},
    **{"arith.maxnumf": "fmax", "arith.minnumf": "fmin"},
}
_FORMULAS = {
    "arith.negf": "-{0}",
    "tt.precise_divf": "{0} / {1}",
    "math.absi": "{0} < 0 ? 0ull - {0} : {0}",
    "arith.select": "{0} ? {1} : {2}",
    "arith.maximumf": "{0} != {0} || {1} != {1} ? {0} + {1} : fmax({0}, {1})",
    "arith.minimumf": "{0} != {0} || {1} != {1} ? {0} + {1} : fmin({0}, {1})",
}
_BITS = {
    "f16": ("__half_as_short(__half({}))", "float(__short_as_half({}))"),
    "bf16": ("__bfloat16_as_short(__nv_bfloat16({}))", "float(__short_as_bfloat16({}))"),
    "f32": ("__float_as_int({})", "__int_as_float({})"),
    "f64": ("__double_as_longlong({})", "__longlong_as_double({})"),
}
_LIBDEVICE = {"fast_fdividef": "__fdividef", "finitef": "isfinite", "isfinited": "isfinite"}
_LIBDEVICE |= {f"{name}{kind}": name for name in ("isnan", "isinf", "signbit") for kind in "fd"}
_LIBDEVICE |= {"powif": "powf", "powi": "pow", "saturatef": "__saturatef"}
_UNDERSCORED = re.compile(
    r"fast_(\w+)|(\w+_r[nzud]|\w+_as_\w+|(?:clz|popc|ffs|brev)(?:ll)?|u?mul\w+)"
)


class Unsupported(Exception):
    """Its text names the construct."""


def c_type(element: str) -> str:
    """A pointer is held as an offset."""
    if element.startswith("!tt.ptr<"):
        return "long long"
    if element not in FLOATS and element not in _SIGNED:
        raise Unsupported(f"the type {element}")
    return _SIGNED.get(element) or ("double" if element == "f64" else "float")


def converted(expression: str, element: str) -> str:
    if element == "i1":
        return f"(({expression}) & 1)"
    narrow = element in FLOATS and FLOATS[element].summed_as
    return f"({c_type(element)}){f'({FLOATS[element].cuda})' if narrow else ''}({expression})"


def unsigned(x: str, element: str) -> str:
    """In 32 bits at least, as C++ would promote a narrower one to a signed int."""
    if element == "i64":
        return f"(unsigned long long){x}"
    return (
        f"(unsigned){x}" if element == "i32" else f"((unsigned){x} & {2 ** int(element[1:]) - 1})"
    )


def _signed(x: str, element: str) -> str:
    return f"-(int){x}" if element == "i1" else x


def constant(x: Operation) -> str:
    element, text = x.types[0].element, re.sub(r"dense<(.*?)>.*", r"\1", x.text).split()[0]
    if "[" in text or '"' in text:
        raise Unsupported("a constant whose elements differ")
    if element not in FLOATS:
        number = int({"true": "1", "false": "0"}.get(text, text))
        return converted(f"{number % 2**64}ull", element)
    kind = FLOATS[element]
    value = kind.unpack(bytes.fromhex(text[2:]) if "x" in text else kind.pack(float(text)))
    literal = "NAN" if math.isnan(value) else repr(value).replace("inf", "INFINITY")
    return f"({c_type(element)})({literal})"


def expression(x: Operation, given: Sequence[str], elements: Sequence[str]) -> str:
    """`given` are variables that hold the operands, whose types are `elements`."""
    to = x.types[0].element
    c_type(to)
    if x.name in ("arith.cmpi", "arith.cmpf"):
        return _comparison(x.keyword, given, elements[0], x.name == "arith.cmpf")
    if x.name in ("tt.bitcast", "arith.bitcast"):
        word = _BITS[elements[0]][0].format(*given) if elements[0] in _BITS else given[0]
        return _BITS[to][1].format(word) if to in _BITS else word
    unrounded = _unrounded(x, given, elements[0])
    return unrounded if x.name in ("arith.select", "arith.extf") else converted(unrounded, to)


def _unrounded(x: Operation, given: Sequence[str], element: str) -> str:
    name, listed = x.name, ", ".join(given)
    if name in _FUNCTIONS:
        return f"{_FUNCTIONS[name]}({listed})"
    if name in _FORMULAS:
        return _FORMULAS[name].format(*given)
    if name == "tt.extern_elementwise" and (
        found := re.fullmatch(r"__nv_(\w+)", x.attribute("symbol"))
    ):
        intrinsic = _UNDERSCORED.fullmatch(found[1])
        own = f"__{intrinsic[1] or intrinsic[2]}" if intrinsic else found[1]
        return f"{_LIBDEVICE.get(found[1], own)}({listed})"
    if name == "tt.clampf":
        clamped = "fmin(fmax({}, {}), {})".format(*given)
        return (
            f"{given[0]} != {given[0]} ? {given[0]} : " * (x.attribute("propagateNan") == "all")
            + clamped
        )
    if name == "tt.mulhiui":
        return f"{'__umul64hi' if element == 'i64' else '__umulhi'}({listed})"
    if name in ("arith.fptosi", "arith.fptoui") and x.types[0].element in ("i8", "i16"):
        # Triton converts to 16 bits, which saturates, and then drops any high ones.
        least, most = (-32768, 32767) if name == "arith.fptosi" else (0, 65535)
        if_nan = 32768 * (element == "f64")
        return f"{listed} != {listed} ? {if_nan} : max(min((int){listed}, {most}), {least})"
    if name in ("arith.extf", "arith.truncf", "arith.trunci", "arith.fptosi"):
        return given[0]
    if name == "tt.fp_to_fp" and x.attribute("rounding") != "rtz":
        return given[0]
    if name == "arith.fptoui":
        return f"(unsigned {'long long' if x.types[0].element == 'i64' else 'int'}){given[0]}"
    if name in ("arith.extsi", "arith.sitofp", "arith.extui", "arith.uitofp"):
        return (unsigned if "ui" in name else _signed)(given[0], element)
    if found := re.fullmatch(rf"arith\.({'|'.join(_OPERATORS)}|max|min)(f|i|si|ui)", name):
        view = {"f": lambda x, _: x, "si": _signed}.get(found[2], unsigned)
        a, b = (view(operand, element) for operand in given)
        if found[1] in _OPERATORS:
            return f"{a} {_OPERATORS[found[1]]} {b}"
        return f"{a} {'>' if found[1] == 'max' else '<'} {b} ? {a} : {b}"
    raise Unsupported(name)


def _comparison(predicate: str, given: Sequence[str], element: str, is_float: bool) -> str:
    order = _ORDERS.get(predicate[-2:])
    if not is_float:
        a, b = ((unsigned if predicate[0] == "u" else _signed)(x, element) for x in given)
        return f"{a} {order} {b}"
    a, b = given
    if predicate in ("oeq", "une", "olt", "ole", "ogt", "oge"):
        return f"{a} {order} {b}"
    is_ordered = f"({a} == {a} && {b} == {b})"
    if predicate[0] == "o":
        return is_ordered + (f" && {a} {order} {b}" if order else "")
    return f"!{is_ordered}" + (f" || {a} {order} {b}" if order else "")
