"""Pure functions for all lanes: as an instruction, through glibc's libmvec, or lane by lane."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from ...._abi.dtypes import FLOATS
from ...intrinsics import table
from ...intrinsics.entry import Simd
from ...intrinsics.table import INTRINSICS
from ...ir.nodes import Value
from ...ir.syntax import llvm_intrinsic
from ...ir.types import element_of, literal, size_of
from .helpers import Helpers

_REGISTER_BYTES = 32
_EXP_SERIES = 0.00138131448, 0.00836941879, 0.041668456, 0.166665152, 0.49999994, 1, 1
"""From the highest power down: a minimax fit of e^r for |r| <= ln(2) / 2, right to 3e-09."""
_EXP_LIMIT = 104
"""Beyond it, a float32 exponential is 0 or infinite."""
_ROUNDER = 1.5 * 2**23
"""Adding it leaves the nearest integer in a float32's lowest bits."""
_LN2_HIGH = 355 / 512
"""So few bits that its product with the exponent is exact."""


def is_instruction(callee: str) -> bool:
    """Whether processors have this function as a vector instruction."""
    found = INTRINSICS.get(llvm_intrinsic(callee) or "")
    return found is not None and found.simd is Simd.INSTRUCTION


class Mathematics:
    def __init__(self, ir: Helpers, vector_maths: Collection[str]) -> None:
        """`vector_maths` are the symbols of libmvec that this host has."""
        self.ir, self._vector_maths = ir, vector_maths

    def call(self, callee: str, kind: str, given: Sequence[Value], mask: str) -> str:
        """A call of a pure function. Its operands are vectors, or scalar constants."""
        values = self.ir.wide(kind)
        name = table.mathematical(callee) or callee
        if is_instruction(callee):
            options = name in ("abs", "is.fpclass")  # their second operand stays a constant
            wide = [x if x.type[0] == "<" or options else self._splat(x) for x in given]
            name = self.ir.intrinsic(name, callee.rpartition(".")[2])
            return f"call {values} {name}({', '.join(map(str, wide))})"
        if (name, kind) == ("exp", "float") and given[0].type == values:
            return f"call {values} @{self._exp()}({given[0]})"
        if symbol := self._in_libmvec(name, kind, len(given)):
            given = [x if x.type[0] == "<" else self._splat(x) for x in given]
        inputs = [Value(x.type, f"%x{i}") for i, x in enumerate(given) if x.type[0] == "<"]
        if symbol:
            body = self._by_libmvec(symbol, kind, inputs)
        else:
            each = [
                Value(element_of(x.type), f"%x{i}.one") if x.type[0] == "<" else x
                for i, x in enumerate(given)
            ]
            step = f"call {kind} @{callee}({', '.join(map(str, each))})"
            step = f"frem {each[0]}, {each[1].name}" if callee == "frem" else step
            body = self.ir.each_lane(inputs, kind, f"%result = {step}")
        parameters = ", ".join([*map(str, inputs), f"{self.ir.masks} %mask"])
        name = self.ir.define(f"lanes.{self.ir.fresh()[1:]}", values, parameters, False, body)
        passed = [*(str(x) for x in given if x.type[0] == "<"), f"{self.ir.masks} {mask}"]
        return f"call {values} @{name}({', '.join(passed)})"

    def uniform_call(self, callee: str, kind: str, given: Sequence[Value]) -> str:
        """A call on scalars that gives the same bits as one on vectors. C's own function may differ
        in the last, and a kernel may compare the two."""
        name = table.mathematical(callee) or callee
        if (name, kind) == ("exp", "float"):
            symbol, count = self._exp(), self.ir.width
        elif symbol := self._in_libmvec(name, kind, len(given)):
            count = _REGISTER_BYTES // size_of(kind)
        else:
            return f"call {kind} @{callee}({', '.join(map(str, given))})"
        vector, names = f"<{count} x {kind}>", [f"%x{i}" for i in range(len(given))]
        lines = [
            f"""{x}.first = insertelement {vector} poison, {kind} {x}, i32 0
            {x}.all = shufflevector {vector} {x}.first, {vector} poison,
                <{count} x i32> zeroinitializer"""
            for x in names
        ]
        lines += [
            f"%all = call {vector} @{symbol}({', '.join(f'{vector} {x}.all' for x in names)})",
            f"%y = extractelement {vector} %all, i32 0\nret {kind} %y",
        ]
        parameters = ", ".join(f"{kind} {x}" for x in names)
        helper = self.ir.define(f"lanes.one.{symbol}", kind, parameters, True, "\n".join(lines))
        return f"call {kind} @{helper}({', '.join(map(str, given))})"

    def _in_libmvec(self, name: str, kind: str, arity: int) -> str:
        """The symbol of its unmasked form for AVX2, which this declares. Empty if there is none."""
        suffix = FLOATS[kind].libm_suffix if kind in FLOATS else None
        if suffix is None:
            return ""
        count = _REGISTER_BYTES // size_of(kind)
        symbol, part = f"_ZGVdN{count}{'v' * arity}_{name}{suffix}", f"<{count} x {kind}>"
        if symbol not in self._vector_maths:
            return ""
        self.ir.definitions[symbol] = f"declare {part} @{symbol}({', '.join([part] * arity)})\n"
        return symbol

    def _exp(self) -> str:
        values = self.ir.wide("float")
        return self.ir.define_long("lanes.exp", values, f"{values} %x", self._exponential())

    def _exponential(self) -> str:
        """Inline, as a call would spill every register. With n = x / ln 2 rounded, e^x = 2^n e^r
        for a small r. 2^n is applied in two halves, so that it overflows and underflows gently."""
        floats, words = self.ir.wide("float"), self.ir.wide("i32")

        def number(x: float) -> str:
            return f"splat (float {literal('float', x)})"

        def fma(name: str, *given: str) -> str:
            listed = ", ".join(f"{floats} {x}" for x in given)
            return f"{name} = call {floats} {self.ir.intrinsic('fmuladd', 'float')}({listed})"

        terms = [*map(number, _EXP_SERIES)]
        series = [terms[0], *(f"%series{i}" for i in range(1, len(terms)))]
        return "\n".join(
            [
                f"""%is_low = fcmp olt {floats} %x, {number(-_EXP_LIMIT)}
                %raised = select {self.ir.masks} %is_low, {floats} {number(0)}, {floats} %x
                %is_high = fcmp ogt {floats} %raised, {number(_EXP_LIMIT)}
                %kept = select {self.ir.masks} %is_high,
                    {floats} {number(_EXP_LIMIT)}, {floats} %raised""",
                fma("%shifted", "%kept", number(1 / math.log(2)), number(_ROUNDER)),
                f"%n = fsub {floats} %shifted, {number(_ROUNDER)}",
                fma("%rough", "%n", number(-_LN2_HIGH), "%kept"),
                fma("%r", "%n", number(_LN2_HIGH - math.log(2)), "%rough"),
                *(fma(series[i], series[i - 1], "%r", terms[i]) for i in range(1, len(terms))),
                f"""%bits = bitcast {floats} %shifted to {words}
                %exponent = shl {words} %bits, splat (i32 22)
                %half = and {words} %exponent, splat (i32 {-1 << 23})
                %whole = add {words} %exponent, %exponent
                %rest = sub {words} %whole, %half""",
                *(
                    f"""%{x}.biased = add {words} %{x}, splat (i32 {127 << 23})
                    %{x}.power = bitcast {words} %{x}.biased to {floats}"""
                    for x in ("half", "rest")
                ),
                f"""%partly = fmul {floats} {series[-1]}, %half.power
                %scaled = fmul {floats} %partly, %rest.power
                %y = select {self.ir.masks} %is_low, {floats} {number(0)}, {floats} %scaled
                ret {floats} %y""",
            ]
        )

    def _splat(self, x: Value) -> Value:
        return Value(self.ir.wide(x.type), f"splat ({x})")

    def _by_libmvec(self, symbol: str, kind: str, inputs: Sequence[Value]) -> str:
        """It takes one AVX2 register at a time. Idle lanes get 1, as odd values are slow."""
        values, count = self.ir.wide(kind), _REGISTER_BYTES // size_of(kind)
        part = f"<{count} x {kind}>"
        lines = [f"%results = alloca {values}"]
        for x in inputs:
            lines.append(
                f"{x.name}.safe = select {self.ir.masks} %mask, {x}, {values} splat ({kind} 1.0)"
            )
        for at in range(0, self.ir.width, count):
            for x in inputs:
                lines.append(
                    f"{x.name}.{at} = shufflevector {values} {x.name}.safe, {values} poison, "
                    f"<{count} x i32> {self.ir.ramp(1, at, count)}"
                )
            passed = ", ".join(f"{part} {x.name}.{at}" for x in inputs)
            lines += [
                f"%y{at} = call {part} @{symbol}({passed})",
                f"%to{at} = getelementptr {kind}, ptr %results, i32 {at}",
                f"store {part} %y{at}, ptr %to{at}",
            ]
        return "\n".join([*lines, f"%found = load {values}, ptr %results", f"ret {values} %found"])
