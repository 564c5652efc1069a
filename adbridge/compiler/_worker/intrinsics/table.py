"""Every intrinsic: its name, its derivative, and its form on each target.

A *primitive* is an intrinsic with portable `code`. In a derivative, each nonlinear operation is a
call of one until it has been differentiated. The optimiser cannot look inside, so it cannot replace
`x` by 1 where `x == 1`, and lose the slope. A rule is written in primitives too, which gives the
higher derivatives.

A rule multiplies by `product`, which has a *strong zero*: 0 times an infinity or a NaN is 0. So a
branch that is computed and not chosen adds exactly 0, and a saturated sigmoid has slope 0.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from ..._abi.dtypes import FLOATS, WIDER
from ..ir.nodes import Instruction, Value
from ..ir.syntax import llvm_intrinsic
from . import tiles
from .entry import PURE, Form, Intrinsic, Partials, Simd, lines_form
from .guards import GUARDS
from .products import PRODUCTS
from .threads import THREADS


def _call(callee: str, arity: int) -> Form:
    operands = ", ".join(f"{{T}} {{{x}}}" for x in "abc"[:arity])
    return lines_form(f"{{y}} = call {{T}} @{callee}({operands})")


def _instruction(name: str, arity: int = 1, partials: Partials | None = None) -> Intrinsic:
    """Processors have it."""
    code = _call(f"llvm.{name}.{{S}}", arity)
    return Intrinsic(arity, code, partials, in_libm=True, simd=Simd.INSTRUCTION)


_LIBRARY = Intrinsic(in_libm=True, simd=Simd.LIBRARY)


def _library(callee: str, arity: int, partials: Partials) -> Intrinsic:
    return replace(_LIBRARY, arity=arity, code=_call(callee, arity), partials=partials)


def _binary(operation: str, partials: Partials) -> Intrinsic:
    return Intrinsic(2, lines_form(f"{{y}} = {operation} {{T}} {{a}}, {{b}}"), partials)


def _share(wins: str) -> Intrinsic:
    """The first operand's part of the slope of a maximum or a minimum. A tie splits evenly, and a
    NaN is ignored."""
    code = lines_form(
        f"{{t}}.over = fcmp u{wins} {{T}} {{a}}, {{b}}",
        "{t}.real = fcmp ord {T} {a}, {a}",
        "{t}.won = and i1 {t}.over, {t}.real",
        "{t}.tie = fcmp oeq {T} {a}, {b}",
        "{t}.rest = select i1 {t}.tie, {T} 0.5, {T} 0.0",
        "{y} = select i1 {t}.won, {T} 1.0, {T} {t}.rest",
    )
    return Intrinsic(2, code)


def _swapped(f: Any, y: Any, a: Any, b: Any) -> Any:
    return [b, a]


def _fused(f: Any, y: Any, a: Any, b: Any, c: Any) -> Any:
    return [b, a, 1]


def _quotient(f: Any, y: Any, a: Any, b: Any) -> Any:
    """Without `y`, which would take a second division where nothing else needs it."""
    inverse = 1 / b
    return [inverse, (inverse, f.product(-a, inverse))]


def _angle(f: Any, y: Any, a: Any, b: Any) -> Any:
    inverse = 1 / f.hypot(a, b)
    return [(f.product(b, inverse), inverse), (f.product(-a, inverse), inverse)]


def _digamma(f: Any, x: Any) -> Any:
    """By the asymptotic series at x + 10, the recurrence back to x, and reflection if x < 0."""
    is_negative = f.is_zero(f.larger(x, 0))
    z = x + f.product(is_negative, 1 - 2 * x)
    inverse = 1 / (z + 10)
    series = -1 / 12  # each is a Bernoulli number B(2k) / -2k, from k = 7 down
    for term in 691 / 32760, -1 / 132, 1 / 240, -1 / 252, 1 / 120, -1 / 12:
        series = series * inverse * inverse + term
    value = f.log(z + 10) + (series * inverse - 0.5) * inverse
    for k in range(10):
        value -= 1 / (z + k)
    return value - f.product(is_negative, math.pi / f.tan(math.pi * (x - f.rint(x))))


def _bessel(name: str) -> Intrinsic:
    """C's function takes its order as an integer. Order -1 is minus order 1."""

    def partials(f: Any, y: Any, n: Any, x: Any) -> Any:
        below = (1 - 2 * f.is_zero(n)) * f.call(name, f.fabs(n - 1), x)
        return [0, 0.5 * (below - f.call(name, n + 1, x))]

    code = lines_form(
        "{t} = fptosi {T} {a} to i32", f"{{y}} = call {{T}} @{name}{{F}}(i32 {{t}}, {{T}} {{b}})"
    )
    return replace(_LIBRARY, arity=2, code=code, partials=partials, takes_order=True)


_LN2, _LN10, _ERF = math.log(2), math.log(10), 2 / math.sqrt(math.pi)
_IN_LLVM: dict[str, Partials] = {
    "exp": lambda f, y, x: [y],
    "exp2": lambda f, y, x: [_LN2 * y],
    "exp10": lambda f, y, x: [_LN10 * y],
    "log": lambda f, y, x: [1 / x],
    "log2": lambda f, y, x: [1 / _LN2 / x],
    "log10": lambda f, y, x: [1 / _LN10 / x],
    "sin": lambda f, y, x: [f.cos(x)],
    "cos": lambda f, y, x: [-f.sin(x)],
    "tan": lambda f, y, x: [1 + y * y],
    "asin": lambda f, y, x: [f.rsqrt((1 - x) * (1 + x))],
    "acos": lambda f, y, x: [-f.rsqrt((1 - x) * (1 + x))],
    "atan": lambda f, y, x: [1 / (1 + x * x)],
    "sinh": lambda f, y, x: [f.cosh(x)],
    "cosh": lambda f, y, x: [f.sinh(x)],
    "tanh": lambda f, y, x: [(1 - y) * (1 + y)],
}
_ONLY_IN_LIBM: dict[str, Partials] = {
    "cbrt": lambda f, y, x: [1 / (3 * y * y)],
    "expm1": lambda f, y, x: [f.exp(x)],
    "log1p": lambda f, y, x: [1 / (1 + x)],
    "asinh": lambda f, y, x: [1 / f.hypot(x, 1)],
    "acosh": lambda f, y, x: [f.rsqrt(x - 1) * f.rsqrt(x + 1)],
    "atanh": lambda f, y, x: [1 / ((1 - x) * (1 + x))],
    "erf": lambda f, y, x: [_ERF * f.exp(-x * x)],
    "erfc": lambda f, y, x: [-_ERF * f.exp(-x * x)],
    "lgamma": lambda f, y, x: [_digamma(f, x)],
    "tgamma": lambda f, y, x: [(y, _digamma(f, x))],
}
_IDENTITY = Intrinsic(1, lines_form("{y} = fadd {T} {a}, -0.0"), lambda f, y, x: [1])

_MATHEMATICS = {
    **{name: _library(f"llvm.{name}.{{S}}", 1, rule) for name, rule in _IN_LLVM.items()},
    **{name: _library(f"{name}{{F}}", 1, rule) for name, rule in _ONLY_IN_LIBM.items()},
    **{name: _instruction(name) for name in "floor ceil trunc rint nearbyint".split()},
    "round": _instruction("round"),
    "fabs": _instruction("fabs", 1, lambda f, y, x: [f.sign(x)]),
    "sqrt": _instruction("sqrt", 1, lambda f, y, x: [0.5 / y]),
    "fma": _instruction("fma", 3, _fused),
    "fmuladd": replace(_instruction("fmuladd", 3, _fused), in_libm=False),
    "copysign": _instruction("copysign", 2, lambda f, y, a, b: [f.sign(a) * f.sign(y), 0]),
    "maxnum": _instruction("maxnum", 2, lambda f, y, a, b: [f.larger(a, b), f.larger(b, a)]),
    "minnum": _instruction("minnum", 2, lambda f, y, a, b: [f.smaller(a, b), f.smaller(b, a)]),
    "mul": _binary("fmul contract", _swapped),
    "div": _binary("fdiv", _quotient),
    "fmod": replace(
        _binary("frem", lambda f, y, a, b: [1, f.rint((y - a) / b)]),
        in_libm=True,
        simd=Simd.LIBRARY,
    ),
    "pow": _library(
        "llvm.pow.{S}",
        2,
        lambda f, y, a, b: [f.product(b, f.pow(a, b - 1)), f.product(y, f.log(a + f.is_zero(a)))],
    ),
    "atan2": _library("llvm.atan2.{S}", 2, _angle),
    "hypot": _library("hypot{F}", 2, lambda f, y, a, b: [f.product(a, 1 / y), f.product(b, 1 / y)]),
    # Those that our headers call by name. Without `contract`, an operation is never fused.
    "rsqrt": Intrinsic(
        1,
        lines_form("{t} = call {T} @llvm.sqrt.{S}({T} {a})", "{y} = fdiv {T} 1.0, {t}"),
        lambda f, y, x: [-0.5 * y * y * y],
    ),
    **{name: _bessel(name) for name in ("jn", "yn")},
    "detach": replace(_IDENTITY, partials=None),
    "carry": replace(_IDENTITY, arity=2, partials=lambda f, y, a, b: [0, 1]),
    # Both are `checks/non_finite.py`'s, and linearising has their rule.
    **dict.fromkeys(["site", "watch"], replace(_IDENTITY, arity=2)),
    "mul_rn": _binary("fmul", _swapped),
    "add_rn": _binary("fadd", lambda f, y, a, b: [1, 1]),
    # Those that only rules and passes use.
    "product": Intrinsic(
        2,
        lines_form(
            "{t}.a = fcmp oeq {T} {a}, 0.0",
            "{t}.b = fcmp oeq {T} {b}, 0.0",
            "{t}.zero = or i1 {t}.a, {t}.b",
            "{t}.plain = fmul contract {T} {a}, {b}",
            "{y} = select i1 {t}.zero, {T} 0.0, {T} {t}.plain",
        ),
        _swapped,
    ),
    **{
        f"round_to_{narrow}": replace(
            _IDENTITY,
            code=lines_form(
                f"{{t}} = fptrunc {{T}} {{a}} to {narrow}", f"{{y}} = fpext {narrow} {{t}} to {{T}}"
            ),
        )
        for narrow in WIDER
    },
    "identity": _IDENTITY,
    "sign": Intrinsic(
        1,
        lines_form(
            "{t}.one = call {T} @llvm.copysign.{S}({T} 1.0, {T} {a})",
            "{t}.signed = fcmp one {T} {a}, 0.0",
            "{y} = select i1 {t}.signed, {T} {t}.one, {T} {a}",
        ),
    ),
    "is_zero": Intrinsic(
        1, lines_form("{t} = fcmp oeq {T} {a}, 0.0", "{y} = uitofp i1 {t} to {T}")
    ),
    "larger": _share("gt"),
    "smaller": _share("lt"),
}


def _fast_quotient(f: Any, y: Any, a: Any, b: Any) -> Any:
    inverse = f.fast_fdivide(1, b)
    return [inverse, (inverse, -y)]


def _fast_power(f: Any, y: Any, a: Any, b: Any) -> Any:
    lower = f.fast_pow(a + f.product(f.is_zero(a), f.is_zero(b - 1)), b - 1)  # its 0^0 is NaN
    return [f.product(b, lower), f.product(y, f.fast_log(a + f.is_zero(a)))]


_FAST: dict[str, tuple[str, Partials]] = {
    **{name: (name, _IN_LLVM[name]) for name in ("exp", "exp10", "tan")},
    "log": ("log", lambda f, y, x: [f.fast_fdivide(1, x)]),
    "log2": ("log2", lambda f, y, x: [f.fast_fdivide(1 / _LN2, x)]),
    "log10": ("log10", lambda f, y, x: [f.fast_fdivide(1 / _LN10, x)]),
    "sin": ("sin", lambda f, y, x: [f.fast_cos(x)]),
    "cos": ("cos", lambda f, y, x: [-f.fast_sin(x)]),
    "pow": ("pow", _fast_power),
    "fdivide": ("div", _fast_quotient),
}
"""CUDA's `__expf` and its kin, each with the exact operation that the CPU does for it."""
_MATHEMATICS |= {
    f"fast_{name}": Intrinsic(
        _MATHEMATICS[exact].arity,
        _MATHEMATICS[exact].code,
        partials,
        cuda=(f"__{name}f({{all}})", "({0} / {1})" if exact == "div" else f"{exact}({{all}})"),
    )
    for name, (exact, partials) in _FAST.items()
}
_NO_DERIVATIVE = {
    **dict.fromkeys("ldexp sincos".split(), _LIBRARY),
    # The optimiser brings these in.
    "powi": Intrinsic(simd=Simd.LIBRARY),
    **dict.fromkeys(
        "roundeven abs minimum maximum minimumnum maximumnum smin smax umin umax "
        "ctpop fshl fshr bswap bitreverse sadd.sat ssub.sat uadd.sat usub.sat "
        "is.fpclass arithmetic.fence".split(),
        Intrinsic(simd=Simd.INSTRUCTION),
    ),
    **dict.fromkeys("scmp ucmp ctlz cttz".split(), Intrinsic(simd=Simd.LIBRARY)),
}

_BY_TARGET = THREADS | GUARDS | PRODUCTS
INTRINSICS: dict[str, Intrinsic] = _MATHEMATICS | _NO_DERIVATIVE | _BY_TARGET
_IN_CUDA: dict[str, str | tuple[str, str]] = {
    **dict.fromkeys(["identity", "detach", "carry", "site", "watch"], "{0}"),
    **{n: f"{n}({{all}})" for n in "product sign is_zero larger smaller maximum minimum".split()},
    **{f"{n}{kind}num": f"f{n}{{F}}({{all}})" for n in ("max", "min") for kind in ("", "imum")},
    **{f"{n}_rn": (f"__f{n}_rn({{all}})", f"__d{n}_rn({{all}})") for n in ("mul", "add")},
    **{n: f"{n}{{F}}(int({{0}}), {{1}})" for n in ("jn", "yn")},
    **{f"round_to_{narrow}": f"{{T}}({narrow.title()}({{0}}))" for narrow in WIDER},
    **{"roundeven": "rint{F}({0})", "fmuladd": "fma{F}({all})", "powi": "pow{F}({0}, {T}({1}))"},
    **{"is.fpclass": "is_in_class({all})", "arithmetic.fence": "opaque({0})"},
}
"""Where that is not C's function of the same name. include/printed.h has our own."""
INTRINSICS |= {name: replace(INTRINSICS[name], cuda=form) for name, form in _IN_CUDA.items()}

_PRIMITIVE_SYMBOLS = {
    f"adbridge_{name}_{scalar.suffix}": (name, kind)
    for name in _MATHEMATICS
    for kind, scalar in FLOATS.items()
}
_C_NAMES = {"maxnum": "fmax", "minnum": "fmin"}
_C_SYMBOLS = {
    _C_NAMES.get(name, name) + scalar.libm_suffix: (name, kind)
    for name, intrinsic in INTRINSICS.items()
    for kind, scalar in FLOATS.items()
    if intrinsic.in_libm and scalar.libm_suffix is not None
}


def call(name: str, operands: Sequence[Value]) -> str:
    """The text of a call of a primitive."""
    kind = operands[0].type
    return f"call {kind} @adbridge_{name}_{FLOATS[kind].suffix}({', '.join(map(str, operands))})"


def primitive_symbol(symbol: str) -> tuple[str, str] | None:
    """The primitive that a function stands for, and its float type."""
    return _PRIMITIVE_SYMBOLS.get(symbol)


def primitive_of(x: Instruction) -> str | None:
    found = _PRIMITIVE_SYMBOLS.get(x.callee)
    return found[0] if found else None


def is_thread_intrinsic(symbol: str) -> bool:
    return symbol in _BY_TARGET


PRINTING = "printf", "puts", "putchar"
"""The functions of C that a kernel may call beside the math library's."""


def is_in_libm(symbol: str) -> bool:
    return symbol in _C_SYMBOLS


@cache
def mathematical(symbol: str) -> str | None:
    """The table's name for one of LLVM's intrinsics or of C's functions."""
    name = _C_SYMBOLS[symbol][0] if symbol in _C_SYMBOLS else llvm_intrinsic(symbol)
    return name if name in INTRINSICS else None


def declaration(symbol: str) -> str | None:
    """For a function that a pass may begin to call. LLVM declares its own intrinsics."""
    if found := _PRIMITIVE_SYMBOLS.get(symbol) or _C_SYMBOLS.get(symbol):
        name, kind = found
        kinds = [kind] * INTRINSICS[name].arity
        kinds[0] = "i32" if INTRINSICS[name].takes_order and symbol in _C_SYMBOLS else kind
        return f"declare {kind} @{symbol}({', '.join(kinds)}) {PURE}"
    return _BY_TARGET[symbol].declaration if symbol in _BY_TARGET else tiles.declaration(symbol)
