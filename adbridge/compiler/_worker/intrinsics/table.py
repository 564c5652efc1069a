"""Every intrinsic: its name, its derivative, and its form on each target.

A *primitive* is an intrinsic with portable `code`. In a derivative, each nonlinear operation is a
call of one until Enzyme has run. Enzyme uses our rule for it, and the optimiser cannot look inside,
so it cannot replace `x` by 1 where `x == 1`, and lose the slope. A rule is written in primitives
too, which gives the second derivatives.

A rule multiplies by `product`, in which a zero wins over an infinity or a NaN. So a branch that is
computed and not chosen adds exactly 0, and a saturated sigmoid has slope 0.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeAlias

from ..._abi.dtypes import FLOATS, WIDER
from ..ir.nodes import Instruction, Value
from ..ir.syntax import llvm_intrinsic

PURE = "nounwind willreturn nosync nofree speculatable memory(none)"
ONCE = "nounwind willreturn nosync nofree memory(inaccessiblemem: readwrite)"
"""Enzyme stores the result of such a call on its tape, and never recomputes it."""
INACTIVE = 'nofree "enzyme_inactive" "enzyme_no_escaping_allocation"'

Form: TypeAlias = Callable[[Instruction, str], Sequence[str] | None]
"""From a call and a fresh name, to the lines that replace the call."""
Partials: TypeAlias = Callable[..., Any]


class Simd(enum.Enum):
    """How SIMD lanes on the CPU compute a pure intrinsic."""

    INSTRUCTION = enum.auto()
    """LLVM's intrinsic of that name takes vectors."""
    LIBRARY = enum.auto()
    """By glibc's libmvec if it has the function, or else lane by lane."""


@dataclass(frozen=True)
class Intrinsic:
    arity: int = 1
    code: Form | None = None
    """A primitive's value on every target, in LLVM's operations and C's functions."""
    partials: Partials | None = None
    """`partials(f, y, *operands)` gives the slope in each operand, where `y` is the value. A tuple
    is applied factor by factor, if their product could underflow. None: the slopes are all 0."""
    in_libm: bool = False
    """C has it, under the same name."""
    in_libdevice: bool = False
    """A GPU takes it from libdevice."""
    simd: Simd | None = None
    cpu: Form | None = None
    gpu: Form | None = None
    """These two are for what differs between targets. They use names that the back ends' entry
    functions define."""
    declaration: str = ""
    """For one that has a single type."""


def _lines(*lines: str) -> Form:
    """In the lines, {y} is the result, {a}, {b} and {c} are the operands, and {t} is a fresh name.
    {T} is the result's type, {S} its suffix in LLVM's intrinsics, and {F} that in C's functions."""

    def form(x: Instruction, fresh: str) -> list[str]:
        words = dict(zip("abc", (operand.name for operand in x.operands), strict=False))
        if scalar := FLOATS.get(x.type):
            words |= {"T": x.type, "S": scalar.suffix, "F": scalar.libm_suffix or ""}
        return [line.format(y=x.name, t=fresh, **words) for line in lines]

    return form


def _call(callee: str, arity: int) -> Form:
    operands = ", ".join(f"{{T}} {{{x}}}" for x in "abc"[:arity])
    return _lines(f"{{y}} = call {{T}} @{callee}({operands})")


def _instruction(name: str, arity: int = 1, partials: Partials | None = None) -> Intrinsic:
    """Processors have it."""
    code = _call(f"llvm.{name}.{{S}}", arity)
    return Intrinsic(arity, code, partials, in_libm=True, simd=Simd.INSTRUCTION)


_LIBRARY = Intrinsic(in_libm=True, in_libdevice=True, simd=Simd.LIBRARY)


def _library(callee: str, arity: int, partials: Partials) -> Intrinsic:
    return replace(_LIBRARY, arity=arity, code=_call(callee, arity), partials=partials)


def _binary(operation: str, partials: Partials) -> Intrinsic:
    return Intrinsic(2, _lines(f"{{y}} = {operation} {{T}} {{a}}, {{b}}"), partials)


def _share(wins: str) -> Intrinsic:
    """The first operand's part of the slope of a maximum or a minimum. A tie splits evenly, and a
    NaN is ignored."""
    code = _lines(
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


def _quotient(f: Any, y: Any, a: Any, b: Any) -> Any:
    inverse = 1 / b
    return [inverse, (inverse, -y)]


def _angle(f: Any, y: Any, a: Any, b: Any) -> Any:
    inverse = 1 / f.hypot(a, b)
    return [(f.product(b, inverse), inverse), (f.product(-a, inverse), inverse)]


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
}
_IDENTITY = Intrinsic(1, _lines("{y} = fadd {T} {a}, -0.0"), lambda f, y, x: [1])

_MATHEMATICS = {
    **{name: _library(f"llvm.{name}.{{S}}", 1, rule) for name, rule in _IN_LLVM.items()},
    **{name: _library(f"{name}{{F}}", 1, rule) for name, rule in _ONLY_IN_LIBM.items()},
    **{name: _instruction(name) for name in "floor ceil trunc rint nearbyint".split()},
    "round": replace(_instruction("round"), in_libdevice=True),
    "fabs": _instruction("fabs", 1, lambda f, y, x: [f.sign(x)]),
    "sqrt": _instruction("sqrt", 1, lambda f, y, x: [0.5 / y]),
    "fma": _instruction("fma", 3, lambda f, y, a, b, c: [b, a, 1]),
    "copysign": _instruction("copysign", 2, lambda f, y, a, b: [f.sign(a) * f.sign(y), 0]),
    "maxnum": _instruction("maxnum", 2, lambda f, y, a, b: [f.larger(a, b), f.larger(b, a)]),
    "minnum": _instruction("minnum", 2, lambda f, y, a, b: [f.smaller(a, b), f.smaller(b, a)]),
    "mul": _binary("fmul contract", _swapped),
    "div": _binary("fdiv", _quotient),
    "fmod": replace(
        _binary("frem", lambda f, y, a, b: [1, f.rint((y - a) / b)]),
        in_libm=True,
        in_libdevice=True,
        simd=Simd.LIBRARY,
    ),
    "pow": _library(
        "llvm.pow.{S}",
        2,
        lambda f, y, a, b: [f.product(b, f.pow(a, b - 1)), f.product(y, f.log(a + f.is_zero(a)))],
    ),
    "atan2": _library("llvm.atan2.{S}", 2, _angle),
    "hypot": _library("hypot{F}", 2, lambda f, y, a, b: [f.product(a, 1 / y), f.product(b, 1 / y)]),
    # Those that cuda.h calls by name. Without `contract`, an operation is never fused.
    "rsqrt": Intrinsic(
        1,
        _lines("{t} = call {T} @llvm.sqrt.{S}({T} {a})", "{y} = fdiv {T} 1.0, {t}"),
        lambda f, y, x: [-0.5 * y * y * y],
    ),
    "mul_rn": _binary("fmul", _swapped),
    "add_rn": _binary("fadd", lambda f, y, a, b: [1, 1]),
    # Those that only rules and passes use.
    "product": Intrinsic(
        2,
        _lines(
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
            code=_lines(
                f"{{t}} = fptrunc {{T}} {{a}} to {narrow}", f"{{y}} = fpext {narrow} {{t}} to {{T}}"
            ),
        )
        for narrow in WIDER
    },
    "identity": _IDENTITY,
    "taped": _IDENTITY,  # declared ONCE for Enzyme
    "sign": Intrinsic(
        1,
        _lines(
            "{t}.one = call {T} @llvm.copysign.{S}({T} 1.0, {T} {a})",
            "{t}.signed = fcmp one {T} {a}, 0.0",
            "{y} = select i1 {t}.signed, {T} {t}.one, {T} {a}",
        ),
    ),
    "is_zero": Intrinsic(1, _lines("{t} = fcmp oeq {T} {a}, 0.0", "{y} = uitofp i1 {t} to {T}")),
    "larger": _share("gt"),
    "smaller": _share("lt"),
}
_NO_DERIVATIVE = {
    **dict.fromkeys("lgamma tgamma ldexp sincos".split(), _LIBRARY),
    # The optimiser brings these in.
    "powi": Intrinsic(in_libdevice=True, simd=Simd.LIBRARY),
    **dict.fromkeys(
        "roundeven fmuladd abs minimum maximum minimumnum maximumnum smin smax umin umax "
        "is.fpclass arithmetic.fence".split(),
        Intrinsic(simd=Simd.INSTRUCTION),
    ),
    **dict.fromkeys(
        "scmp ucmp ctpop ctlz cttz fshl fshr bswap bitreverse sadd.sat ssub.sat uadd.sat "
        "usub.sat".split(),
        Intrinsic(simd=Simd.LIBRARY),
    ),
}

THREAD_ID = "adbridge_id"
"""Its operand counts through threadIdx, blockIdx, blockDim and gridDim, each as x, y and z."""
BARRIER = "__kmpc_barrier"
"""OpenMP's, which Enzyme mirrors in the reverse pass. Its second operand is the thread's vote."""
ANY_WORKING = "adbridge_any_working"
"""Whether a thread voted at the last barrier."""
ANY_LANE = "adbridge_any"
"""Whether a condition holds in any SIMD lane. Only the vectoriser sees it."""
_REGISTERS = [f"{name}.{axis}" for name in ("tid", "ctaid", "ntid", "nctaid") for axis in "xyz"]
# Not `.aligned`: threads that ended early meet the others from another place in the code.
_BARRIER_PTX = (
    "{{ .reg .pred p, q; setp.ne.u32 p, $1, 0; barrier.red.or.pred q, 0, p; "
    "selp.u32 $0, 1, 0, q; }}"
)


def _special_register(x: Instruction, fresh: str) -> list[str] | None:
    if not (which := x.operands[0].name).isdigit():
        return None
    return [f"{x.name} = call i32 @llvm.nvvm.read.ptx.sreg.{_REGISTERS[int(which)]}()"]


_THREADS = {
    THREAD_ID: Intrinsic(
        cpu=_lines("{t} = getelementptr i32, ptr %ids, i32 {a}", "{y} = load i32, ptr {t}"),
        gpu=_special_register,
        declaration=f"declare i32 @{THREAD_ID}(i32)",
    ),
    BARRIER: Intrinsic(
        cpu=_lines(  # the thread is a coroutine, and pauses
            "{t}.voted = load i32, ptr %vote",
            "{t}.votes = or i32 {t}.voted, {b}",
            "store i32 {t}.votes, ptr %vote",
            "{t}.paused = call i8 @llvm.coro.suspend(token none, i1 false)",
            "switch i8 {t}.paused, label %coro.pause [ i8 0, label {t} i8 1, label %coro.free ]",
            "{t}:",
        ),
        gpu=_lines(
            f'{{t}} = call i32 asm sideeffect "{_BARRIER_PTX}", '
            '"=r,r,~{{memory}}"(i32 {b}) convergent',
            "store i32 {t}, ptr %working",
        ),
        declaration=f"declare void @{BARRIER}(ptr, i32)",
    ),
    ANY_WORKING: Intrinsic(
        cpu=_lines("{y} = load i32, ptr %vote.result"), gpu=_lines("{y} = load i32, ptr %working")
    ),
    ANY_LANE: Intrinsic(declaration=f"declare i1 @{ANY_LANE}(i1) nounwind willreturn memory(none)"),
    "malloc": Intrinsic(
        cpu=_lines("{y} = call ptr @adbridge_malloc(ptr %storage, i64 {a})"),
        gpu=_lines("{y} = call ptr @adbridge_malloc(ptr %allocations, ptr %exhausted.at, i64 {a})"),
        declaration="declare noalias ptr @malloc(i64)",
    ),
    "free": Intrinsic(
        cpu=_lines("call void @adbridge_free(ptr %storage, ptr {a})"),
        gpu=_lines(),  # a thread frees all that it took when it ends
        declaration="declare void @free(ptr)",
    ),
}
INTRINSICS: dict[str, Intrinsic] = _MATHEMATICS | _NO_DERIVATIVE | _THREADS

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
    return symbol in _THREADS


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
        return f"declare {kind} @{symbol}({', '.join([kind] * INTRINSICS[name].arity)}) {PURE}"
    return _THREADS[symbol].declaration if symbol in _THREADS else None
