"""What each of Triton's operations does to one element. Integers have no sign, and wrap."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...._abi.dtypes import FLOATS as BY_LLVM
from ...._abi.ttir import Operation
from ...intrinsics.table import call
from ...ir.nodes import Value
from ...ir.types import literal, size_of
from .writer import BYTE_FLOATS, FLOATS, Tensor, Unsupported, Writer, held_as, stored_as

_INSTRUCTIONS = {
    **{f"arith.{name}i": name for name in "add sub mul and or xor shl".split()},
    **{f"arith.{name}f": f"f{name}" for name in "add sub mul div rem".split()},
    **{f"arith.{name}{sign}i": sign + name for name in ("div", "rem") for sign in "su"},
    **{"arith.shrsi": "ashr", "arith.shrui": "lshr", "tt.precise_divf": "fdiv"},
}
_PRIMITIVES = {
    **{
        f"math.{name}": name
        for name in "exp exp2 log log2 sin cos tanh sqrt rsqrt erf floor ceil fma".split()
    },
    **{"math.absf": "fabs", "tt.precise_sqrt": "sqrt"},
    **{"arith.maxnumf": "maxnum", "arith.minnumf": "minnum"},
}
_EXTREMES = {f"arith.{name}{sign}i": sign + name for name in ("max", "min") for sign in "su"}
_CASTS = {"arith.extsi": "sext", "arith.extui": "zext", "arith.trunci": "trunc"}
_CASTS |= {f"arith.{name}": name for name in ("sitofp", "uitofp")}
_EXACT = "arith.select", "arith.negf", "math.absf", "arith.maxnumf", "arith.minnumf"
"""Their results need no rounding."""


def constant(x: Operation) -> str:
    kind, text = x.types[0], re.sub(r"dense<(.*?)>.*", r"\1", x.text).split()[0]
    if "[" in text or '"' in text:
        raise Unsupported("a constant whose elements differ")
    if kind.element not in FLOATS:
        return text
    if kind.element in BYTE_FLOATS:
        return literal("float", float("nan" if "x" in text else text))
    scalar = BY_LLVM[stored_as(kind.element)]
    packed = bytes.fromhex(text[2:]) if "x" in text else scalar.pack(float(text))
    return literal(held_as(kind), scalar.unpack(packed))


def elementwise(build: Writer, x: Operation, given: Sequence[Tensor]) -> str:
    kind, name, values = x.types[0], x.name, [y.value for y in given]
    if name in ("arith.cmpi", "arith.cmpf"):
        return build.value(f"{name[-1]}cmp {x.keyword} {values[0]}, {values[1].name}")
    if name in ("tt.bitcast", "arith.bitcast"):
        if {kind.element, given[0].type.element} & BYTE_FLOATS.keys():
            return _from_byte(build, _to_byte(build, given[0]), kind.element)
        bits = build.cast("fptrunc", values[0], FLOATS.get(given[0].type.element, values[0].type))
        bits = build.cast("bitcast", bits, FLOATS.get(kind.element, kind.element))
        return build.cast("fpext", bits, held_as(kind)).name
    if name in ("arith.extf", "arith.truncf") or (
        name == "tt.fp_to_fp" and x.attribute("rounding") != "rtz"
    ):
        if kind.element not in BYTE_FLOATS and (
            given[0].type.element in BYTE_FLOATS
            or size_of(stored_as(kind.element)) > size_of(stored_as(given[0].type.element))
        ):
            return build.cast("fpext", values[0], held_as(kind)).name
        return build.rounded(values[0], kind).name
    found = Value(held_as(kind), _unrounded(build, x, values, held_as(kind)))
    is_rounded = kind.element in FLOATS and name not in _EXACT
    return (build.rounded(found, kind) if is_rounded else found).name


def _to_byte(build: Writer, x: Tensor) -> Value:
    """By way of float16, which has both kinds' bits once their exponents are scaled to its own."""
    if x.type.element not in BYTE_FLOATS:
        return x.value
    bits, least, _ = BYTE_FLOATS[x.type.element]
    scaled = build.typed("float", f"fmul {x.value}, {literal('float', 2.0 ** (-14 - least))}")
    word = build.cast("bitcast", build.cast("fptrunc", scaled, "half"), "i16")
    size = build.value(f"and i16 {build.value(f'lshr {word}, {10 - bits}')}, 127")
    size = build.value(f"select i1 {build.value(f'fcmp uno {x.value}, 0.0')}, i16 127, i16 {size}")
    sign = build.value(f"and i16 {build.value(f'lshr {word}, 8')}, 128")
    return build.cast("trunc", build.typed("i16", f"or i16 {sign}, {size}"), "i8")


def _from_byte(build: Writer, x: Value, element: str) -> str:
    if element not in BYTE_FLOATS:
        return x.name
    (bits, least, _), word = BYTE_FLOATS[element], build.cast("zext", x, "i16")
    size, sign = (build.value(f"and {word}, {mask}") for mask in (127, 128))
    moved = build.value(f"shl i16 {size}, {10 - bits}"), build.value(f"shl i16 {sign}, 8")
    half = build.cast("bitcast", build.typed("i16", f"or i16 {', '.join(moved)}"), "half")
    scale = literal("float", 2.0 ** (14 + least))
    number = build.value(f"fmul {build.cast('fpext', half, 'float')}, {scale}")
    is_nan, nan = build.value(f"icmp eq i16 {size}, 127"), literal("float", float("nan"))
    return build.value(f"select i1 {is_nan}, float {nan}, float {number}")


def _unrounded(build: Writer, x: Operation, given: Sequence[Value], to: str) -> str:
    name, a, b = x.name, given[0], given[-1]
    if name in _INSTRUCTIONS:
        return build.value(f"{_INSTRUCTIONS[name]} {a}, {b.name}")
    if name in _PRIMITIVES:
        return build.value(call(_PRIMITIVES[name], given))
    if name in _EXTREMES:
        return build.value(f"call {to} @llvm.{_EXTREMES[name]}.{to}({a}, {b})")
    if name in _CASTS:
        return build.value(f"{_CASTS[name]} {a} to {to}")
    if name in ("arith.fptosi", "arith.fptoui"):
        return _to_integer(build, name[6:], a, to)
    if name == "arith.select":
        return build.value(f"select {a}, {given[1]}, {b}")
    if name == "arith.negf":
        return build.value(f"fneg {a}")
    if name == "math.absi":
        return build.value(f"call {to} @llvm.abs.{to}({a}, i1 false)")
    if name == "tt.mulhiui" and to == "i32":
        wide = (build.cast("zext", y, "i64").name for y in given)
        high = build.value(f"lshr i64 {build.value('mul i64 ' + ', '.join(wide))}, 32")
        return build.value(f"trunc i64 {high} to i32")
    if name in ("arith.maximumf", "arith.minimumf"):
        number = build.value(call(f"{name[6:9]}num", given))
        return _unless_nan(build, a, b, build.value(f"fadd {a}, {b.name}"), number)
    if name == "tt.clampf":
        above = build.typed(to, call("maxnum", given[:2]))
        within = build.value(call("minnum", [above, b]))
        keeps_nan = x.attribute("propagateNan") == "all"
        return _unless_nan(build, a, a, a.name, within) if keeps_nan else within
    raise Unsupported(name)


def _unless_nan(build: Writer, a: Value, b: Value, nan: str, number: str) -> str:
    is_nan = build.value(f"fcmp uno {a}, {b.name}")
    return build.value(f"select i1 {is_nan}, {a.type} {nan}, {a.type} {number}")


def _to_integer(build: Writer, opcode: str, x: Value, to: str) -> str:
    if to not in ("i8", "i16"):
        found = build.typed(wide := "i64" if to == "i64" else "i32", f"{opcode} {x} to {wide}")
        return build.cast("trunc", found, to).name
    # Triton converts to 16 bits, which saturates, and then drops any high ones.
    least, most = (-32768, 32767) if opcode == "fptosi" else (0, 65535)
    whole = build.value(f"fptosi {x} to i32")
    whole = build.value(f"call i32 @llvm.smin.i32(i32 {whole}, i32 {most})")
    whole = build.value(f"call i32 @llvm.smax.i32(i32 {whole}, i32 {least})")
    is_nan, if_nan = build.value(f"fcmp uno {x}, {x.name}"), 32768 * (x.type == "double")
    chosen = build.value(f"select i1 {is_nan}, i32 {if_nan}, i32 {whole}")
    return build.value(f"trunc i32 {chosen} to {to}")
