"""Pure functions for all lanes: as an instruction, through glibc's libmvec, or lane by lane."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ...._abi.dtypes import FLOATS
from ...intrinsics import table
from ...intrinsics.entry import Simd
from ...intrinsics.table import INTRINSICS
from ...ir.nodes import Value
from ...ir.syntax import llvm_intrinsic
from ...ir.types import element_of, size_of
from .helpers import Helpers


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
        suffix = FLOATS[kind].libm_suffix if kind in FLOATS else None
        prefix = f"_ZGVdN{32 // size_of(kind)}{'v' * len(given)}"  # AVX2, unmasked
        symbol = "" if suffix is None else f"{prefix}_{name}{suffix}"
        if symbol in self._vector_maths:
            given = [x if x.type[0] == "<" else self._splat(x) for x in given]
        inputs = [Value(x.type, f"%x{i}") for i, x in enumerate(given) if x.type[0] == "<"]
        if symbol in self._vector_maths:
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

    def _splat(self, x: Value) -> Value:
        return Value(self.ir.wide(x.type), f"splat ({x})")

    def _by_libmvec(self, symbol: str, kind: str, inputs: Sequence[Value]) -> str:
        """It takes one AVX2 register at a time. Idle lanes get 1, as odd values are slow."""
        values, count = self.ir.wide(kind), 32 // size_of(kind)
        part = f"<{count} x {kind}>"
        self.ir.definitions[symbol] = (
            f"declare {part} @{symbol}({', '.join([part] * len(inputs))})\n"
        )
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
