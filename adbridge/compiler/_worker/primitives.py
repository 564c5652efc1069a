"""The arithmetic of a derivative: each operation's value and its derivative rule.

Enzyme sees a nonlinear operation only as a call of one of these primitives, with our rule attached.
The optimiser cannot look inside either, so it cannot replace `x` by 1 where `x == 1`, and lose the
slope. A rule is written in primitives too, which gives the second derivatives.

A rule multiplies by `product`, in which a zero wins over an infinity or a NaN. So a branch that is
computed and not chosen adds exactly 0, and a saturated sigmoid has slope 0.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from . import ir
from .ssa import Function, Instruction, Value, edit_functions

PURE = "nounwind willreturn nosync nofree speculatable memory(none)"
ONCE = "nounwind willreturn nosync nofree memory(inaccessiblemem: readwrite)"
"""Enzyme stores the result of such a call, and never repeats it."""
SUFFIX = {"half": "f16", "float": "f32", "double": "f64"}
_KIND = {suffix: kind for kind, suffix in SUFFIX.items()}
_CALLEE = re.compile(r"adbridge_(\w+)_(f16|f32|f64)")


def literal(kind: str, number: float) -> str:
    """LLVM writes a float as the bits of the equal double."""
    if kind == "half":
        return f"0xH{struct.pack('>e', number).hex()}"
    rounded = struct.unpack("f", struct.pack("f", number))[0] if kind == "float" else number
    return f"0x{struct.pack('>d', rounded).hex()}"


def number_of(text: str) -> float | None:
    """The value of a float constant; None for anything else."""
    if text.startswith("0x"):
        code, digits = (">e", text[3:]) if text[2] == "H" else (">d", text[2:].zfill(16))
        return float(struct.unpack(code, bytes.fromhex(digits))[0])
    return float(text) if re.match(r"-?\d", text) else None


class _Term:
    """A float in a formula. Arithmetic on it writes the instructions."""

    def __init__(self, name: str, writer: _Writer) -> None:
        self.name, self.writer = name, writer

    def __add__(self, other: Any) -> _Term:
        return self.writer.instruction("fadd", self, other)

    def __sub__(self, other: Any) -> _Term:
        return self.writer.instruction("fsub", self, other)

    def __rsub__(self, other: Any) -> _Term:
        return self.writer.instruction("fsub", other, self)

    def __neg__(self) -> _Term:
        return self.writer.instruction("fneg", self)

    def __mul__(self, other: Any) -> _Term:
        return self.writer.call("mul", self, other)

    def __truediv__(self, other: Any) -> _Term:
        return self.writer.call("div", self, other)

    def __rtruediv__(self, other: Any) -> _Term:
        return self.writer.call("div", other, self)

    __radd__, __rmul__ = __add__, __mul__


class _Writer:
    """Collects a formula's instructions. In a formula, `f.exp(x)` calls that primitive."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.lines: list[str] = []

    def operand(self, x: _Term | float) -> str:
        return x.name if isinstance(x, _Term) else literal(self.kind, x)

    def _emit(self, text: str) -> _Term:
        self.lines.append(f"  %t{len(self.lines)} = {text}")
        return _Term(f"%t{len(self.lines) - 1}", self)

    def instruction(self, opcode: str, *given: Any) -> _Term:
        return self._emit(f"{opcode} {self.kind} {', '.join(map(self.operand, given))}")

    def call(self, name: str, *given: Any) -> _Term:
        return self._emit(call(name, [Value(self.kind, self.operand(x)) for x in given]))

    def __getattr__(self, name: str) -> Callable[..., _Term]:
        return lambda *given: self.call(name, *given)


@dataclass(frozen=True)
class Primitive:
    arity: int
    code: str
    """Its instructions, with `;` between them. The last gives the value. The operands are A, B and
    C, T is their type and S its suffix; a name that starts with `%.` is a temporary."""
    partials: Callable[..., Any] | None = None
    """`partials(f, y, *operands)` gives the slope in each operand, where `y` is the value. A tuple
    is applied factor by factor, if their product could underflow. None: the slopes are all 0."""


def _intrinsic(name: str, arity: int = 1, partials: Callable[..., Any] | None = None) -> Primitive:
    operands = ", ".join(f"T {x}" for x in "ABC"[:arity])
    return Primitive(arity, f"call T @llvm.{name}.S({operands})", partials)


def _libm(name: str, arity: int, partials: Callable[..., Any]) -> Primitive:
    operands = ", ".join(f"T {x}" for x in "ABC"[:arity])
    return Primitive(arity, f"call T @{name}F({operands})", partials)


def _share(wins: str) -> Primitive:
    """A's part of the slope of a maximum or minimum. A tie splits evenly; a NaN is ignored."""
    return Primitive(
        2,
        f"%.over = fcmp u{wins} T A, B; %.real = fcmp ord T A, A; %.won = and i1 %.over, %.real;"
        "%.tie = fcmp oeq T A, B; %.rest = select i1 %.tie, T 0.5, T 0.0;"
        "select i1 %.won, T 1.0, T %.rest",
    )


def _swapped(f: Any, y: Any, a: Any, b: Any) -> Any:
    return [b, a]


def _quotient(f: Any, y: Any, a: Any, b: Any) -> Any:
    inverse = 1 / b
    return [inverse, (inverse, -y)]


def _angle(f: Any, y: Any, a: Any, b: Any) -> Any:
    inverse = 1 / f.hypot(a, b)
    return [(f.product(b, inverse), inverse), (f.product(-a, inverse), inverse)]


_LN2, _LN10, _ERF = math.log(2), math.log(10), 2 / math.sqrt(math.pi)
_ONE_OPERAND: dict[str, Callable[..., Any]] = {
    "fabs": lambda f, y, x: [f.sign(x)],
    "sqrt": lambda f, y, x: [0.5 / y],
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
_ONLY_IN_LIBM: dict[str, Callable[..., Any]] = {
    "cbrt": lambda f, y, x: [1 / (3 * y * y)],
    "expm1": lambda f, y, x: [f.exp(x)],
    "log1p": lambda f, y, x: [1 / (1 + x)],
    "asinh": lambda f, y, x: [1 / f.hypot(x, 1)],
    "acosh": lambda f, y, x: [f.rsqrt(x - 1) * f.rsqrt(x + 1)],
    "atanh": lambda f, y, x: [1 / ((1 - x) * (1 + x))],
    "erf": lambda f, y, x: [_ERF * f.exp(-x * x)],
    "erfc": lambda f, y, x: [-_ERF * f.exp(-x * x)],
}
PRIMITIVES = {
    **{name: _intrinsic(name, 1, rule) for name, rule in _ONE_OPERAND.items()},
    **{name: _libm(name, 1, rule) for name, rule in _ONLY_IN_LIBM.items()},
    **{name: _intrinsic(name) for name in "floor ceil trunc round rint nearbyint".split()},
    "mul": Primitive(2, "fmul contract T A, B", _swapped),
    "div": Primitive(2, "fdiv T A, B", _quotient),
    "fma": _intrinsic("fma", 3, lambda f, y, a, b, c: [b, a, 1]),
    "fmod": Primitive(2, "frem T A, B", lambda f, y, a, b: [1, f.rint((y - a) / b)]),
    "pow": _intrinsic(
        "pow",
        2,
        lambda f, y, a, b: [f.product(b, f.pow(a, b - 1)), f.product(y, f.log(a + f.is_zero(a)))],
    ),
    "atan2": _intrinsic("atan2", 2, _angle),
    "hypot": _libm("hypot", 2, lambda f, y, a, b: [f.product(a, 1 / y), f.product(b, 1 / y)]),
    "copysign": _intrinsic("copysign", 2, lambda f, y, a, b: [f.sign(a) * f.sign(y), 0]),
    "maxnum": _intrinsic("maxnum", 2, lambda f, y, a, b: [f.larger(a, b), f.larger(b, a)]),
    "minnum": _intrinsic("minnum", 2, lambda f, y, a, b: [f.smaller(a, b), f.smaller(b, a)]),
    # Those that cuda.h calls by name. Without `contract`, an operation is never fused.
    "rsqrt": Primitive(
        1,
        "%.root = call T @llvm.sqrt.S(T A); fdiv T 1.0, %.root",
        lambda f, y, x: [-0.5 * y * y * y],
    ),
    "mul_rn": Primitive(2, "fmul T A, B", _swapped),
    "add_rn": Primitive(2, "fadd T A, B", lambda f, y, a, b: [1, 1]),
    # Those that only rules and passes use.
    "product": Primitive(
        2,
        "%.a = fcmp oeq T A, 0.0; %.b = fcmp oeq T B, 0.0; %.zero = or i1 %.a, %.b;"
        "%.plain = fmul contract T A, B; select i1 %.zero, T 0.0, T %.plain",
        _swapped,
    ),
    "round_to_half": Primitive(
        1, "%.half = fptrunc T A to half; fpext half %.half to T", lambda f, y, x: [1]
    ),
    "identity": Primitive(1, "fadd T A, -0.0", lambda f, y, x: [1]),
    "kept": Primitive(1, "fadd T A, -0.0", lambda f, y, x: [1]),  # the identity, called ONCE
    "sign": Primitive(
        1,
        "%.one = call T @llvm.copysign.S(T 1.0, T A); %.signed = fcmp one T A, 0.0;"
        "select i1 %.signed, T %.one, T A",
    ),
    "is_zero": Primitive(1, "%.zero = fcmp oeq T A, 0.0; uitofp i1 %.zero to T"),
    "larger": _share("gt"),
    "smaller": _share("lt"),
}


def call(name: str, operands: Sequence[Value]) -> str:
    kind = operands[0].type
    return f"call {kind} @adbridge_{name}_{SUFFIX[kind]}({', '.join(map(str, operands))})"


def primitive_of(x: Instruction) -> str | None:
    found = _CALLEE.fullmatch(x.callee)
    return found[1] if found and found[1] in PRIMITIVES else None


def _called(text: str) -> Iterator[tuple[str, Primitive, str]]:
    """Each primitive that the module calls: its symbol, itself, and its float type."""
    for name, suffix in sorted(set(re.findall(rf"call [^@\n]*@{_CALLEE.pattern}\(", text))):
        if name in PRIMITIVES:
            yield f"adbridge_{name}_{suffix}", PRIMITIVES[name], _KIND[suffix]


def declare(text: str, with_rules: bool = False) -> str:
    """Declare the primitives that are called; for Enzyme, with the names of their rules."""
    text = re.sub(rf"^declare .*@{_CALLEE.pattern}(\.\w+)?\(.*\n", "", text, flags=re.M)
    for symbol, primitive, kind in _called(text):
        one = f'"enzyme_type"="{{[-1]:Float@{kind}}}"' if with_rules else ""
        operands, rules = [kind] * primitive.arity, ""
        attributes = PURE + ' "enzyme_shouldrecompute"' * with_rules
        if with_rules and primitive is PRIMITIVES["kept"]:
            attributes = ONCE
        if with_rules and primitive.partials:
            for role, (result, given) in _signatures(kind, primitive.arity).items():
                text += f"declare {result} @{symbol}.{role}({', '.join(given)}) {PURE}\n"
                rules += f" !enzyme_{role} !{{ptr @{symbol}.{role}}}"
        elif with_rules:
            attributes += ' "enzyme_inactive"'
        listed = ", ".join(f"{x} {one}" for x in operands)
        text += f"declare{rules} {one} {kind} @{symbol}({listed}) {attributes}\n"
    if kept := [f"ptr {name}" for name in re.findall(r"!\{ptr (@adbridge_[\w.]+)\}", text)]:
        # The linker would drop a function that only metadata names.
        listed = f"[{len(kept)} x ptr] [{', '.join(kept)}]"
        text += f'@llvm.compiler.used = appending global {listed}, section "llvm.metadata"\n'
    return text


def _signatures(kind: str, arity: int) -> dict[str, tuple[str, list[str]]]:
    """Enzyme's convention for a rule. These have no tape, as they recompute the value."""
    return {
        "derivative": (f"{{ {kind}, {kind} }}", [kind] * 2 * arity),
        "augment": (kind, [kind] * arity),
        "gradient": (f"{{ {', '.join([kind] * arity)} }}", [kind] * (arity + 1)),
    }


def define_rules(text: str) -> str:
    """Give bodies to the rules that Enzyme has called."""

    def define(found: re.Match[str]) -> str:
        name, suffix, role = found.groups()
        primitive, writer = PRIMITIVES[name], _Writer(_KIND[suffix])
        result, types = _signatures(writer.kind, primitive.arity)[role]
        given = [_Term(f"%p{i}", writer) for i in range(len(types))]
        operands = given[::2] if role == "derivative" else given[: primitive.arity]
        y = writer.call(name, *operands)

        def chain(seed: _Term, slope: Any) -> Any:
            for factor in slope if isinstance(slope, tuple) else (slope,):
                seed = writer.call("product", seed, factor)
            return seed

        assert primitive.partials is not None
        slopes = primitive.partials(writer, y, *operands)
        if role == "derivative":
            terms = [*map(chain, given[1::2], slopes)]
            fields = {0: y, 1: sum(terms[1:], terms[0])}
        else:
            back = enumerate(chain(given[primitive.arity], s) for s in slopes)
            fields = {} if role == "augment" else dict(back)
        packed = "zeroinitializer" if fields else y.name
        for at, x in fields.items():
            packed = writer._emit(
                f"insertvalue {result} {packed}, {writer.kind} {x.name}, {at}"
            ).name
        listed = ", ".join(f"{kind} %p{i}" for i, kind in enumerate(types))
        head = f"define internal {result} @adbridge_{name}_{suffix}.{role}({listed}) {{\nstart:"
        return "\n".join([head, *writer.lines, f"  ret {result} {packed}\n}}"])

    pattern = rf"^declare .*@{_CALLEE.pattern}\.(derivative|augment|gradient)\(.*"
    return declare(re.sub(pattern, define, text, flags=re.M))


def lower(text: str) -> str:
    """Replace the primitives by LLVM's operations, and let sums fuse with them, as nvcc does."""
    libm: set[str] = set()

    def lower_function(function: Function) -> None:
        def lowered(x: Instruction) -> list[str] | None:
            if x.opcode in ("fadd", "fsub", "fmul") and "contract" not in x.text:
                return [f"{x.name} = {x.opcode} contract {x.text}"]
            if not (name := primitive_of(x)):
                return None
            code = PRIMITIVES[name].code
            words = dict(zip("ABC", (operand.name for operand in x.operands), strict=False))
            words |= {"T": x.type, "S": SUFFIX[x.type], "F": "f" * (x.type == "float")}
            words["%."] = f"{function.fresh()}."
            code = re.sub(r"\b[ABCTS]\b|F\b|%\.", lambda word: words[word[0]], code)
            if found := re.fullmatch(r"call \w+ @(\w+)\(.*", code):
                types = ", ".join([x.type] * len(x.operands))
                libm.add(f"declare {x.type} @{found[1]}({types}) {PURE}\n")
            *steps, last = (step.strip() for step in code.split(";"))
            return [*steps, f"{x.name} = {last}"]

        function.rewrite(lowered)

    return ir.with_declarations(edit_functions(text, lower_function), libm)
