"""The *helpers*: functions of scalars that stay outside the kernel until its tiles are shared out.

They are what a reduction or a scan combines with, and those of libdevice's functions that are no
primitive. Our CUDA headers have the latter.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence

from ...._abi.refusals import Refusal
from ...._abi.ttir import Operation, Type
from ...intrinsics import table, tiles
from ...ir import optimiser, parser
from ...ir.module import Module
from ...ir.nodes import Instruction, Parameter, Value
from ...ir.types import suffix_of
from ...kernel.lower import lower
from ...kernel.nodes import Kernel
from ...toolchain import cpp
from ...toolchain.clang import clang
from ..cuda import libraries
from .writer import FLOATS, Tensor, Unsupported, Writer, held_as

_AS_PRIMITIVES = {"fmax": "maxnum", "fmin": "minnum", "fmaf_rn": "fma", "fma_rn": "fma"}
_AS_PRIMITIVES |= {
    f"{width}{name}_rn": primitive
    for width in "fd"
    for name, primitive in {"mul": "mul_rn", "add": "add_rn", "div": "div", "sqrt": "sqrt"}.items()
}
_C_TYPES = {"i32": "int", "i64": "long long", "float": "float", "double": "double"}


def is_in_libdevice(x: Operation) -> bool:
    is_long_product = x.name == "tt.mulhiui" and x.types[0].element == "i64"
    return is_long_product or x.name == "tt.extern_elementwise"


class Helpers:
    def __init__(self) -> None:
        self._module, self._wrappers, self._numbers = Module(), list[str](), itertools.count()

    def call(self, build: Writer, x: Operation, given: Sequence[Tensor]) -> str:
        """Of one of libdevice's functions."""
        values, to = [y.value for y in given], held_as(x.types[0])
        found = re.fullmatch(r"__nv_(\w+)", x.attribute("symbol", "__nv_umul64hi"), re.ASCII)
        if not found or not {to, *(v.type for v in values)} <= _C_TYPES.keys():
            raise Unsupported(f"the external function {x.attribute('symbol')}")
        if (name := found[1]) in ("powi", "powif"):
            name, values[1] = "pow", build.cast("sitofp", values[1], to)
        if primitive := _primitive(name, to, values):
            result = build.typed(to, table.call(primitive, values))
        else:
            self._wrappers.append(_wrapper(number := next(self._numbers), name, to, values, x))
            kinds = ", ".join(v.type for v in values)
            self._module.declare(f"declare {to} @{tiles.helper(number)}({kinds})")
            result = build.typed(to, tiles.call(tiles.Kind.MAP, to, values, number))
        return (build.rounded(result, x.types[0]) if x.types[0].element in FLOATS else result).name

    def define(
        self, kinds: Sequence[Type], body: Callable[[Writer, list[Tensor]], Sequence[Tensor]]
    ) -> int:
        """A function that combines two sets of scalars of these kinds. Gives its number."""
        number = next(self._numbers)
        given = [Tensor(kind, f"%p{i}") for i, kind in enumerate([*kinds, *kinds])]
        for at, kind in enumerate(kinds):
            name = tiles.helper(number, at)
            self._module.add(f"define {held_as(kind)} @{name}() {{\nstart:\n  unreachable\n}}")
            function = self._module.functions[name]
            kernel = Kernel([], [], function.fresh)
            result = body(Writer(kernel, kernel.body), given)[at]
            lower(kernel, function)
            function.parameters = [Parameter(*x.value) for x in given]
            [*function.blocks.values()][-1][-1] = parser.instruction(f"ret {result.value}")
            function.rewrite(_called_directly)
        return number

    def module(self) -> str:
        for name in sorted(self._module.callees() - self._module.functions.keys()):
            self._module.add(table.declaration(name) or "")
        if not self._wrappers:
            return str(self._module) if self._module.functions else ""
        source = "\n".join(self._wrappers)
        text, printed = clang(source, libraries.for_clang(source))
        if not text:
            raise Refusal(f"a function of libdevice's is not supported:\n{printed}")
        return str(optimiser.linked(self._module, text))


def _called_directly(x: Instruction) -> list[str] | None:
    """Inside a helper, all values are scalars already."""
    if not (operation := tiles.tile_operation(x)):
        return None
    if operation.kind is not tiles.Kind.MAP:
        raise Refusal("a function that combines elements must use only scalars.")
    return [f"{x.name} = {tiles.helper_call(x.type, operation.operands, *operation.numbers)}"]


def _primitive(name: str, to: str, given: Sequence[Value]) -> str:
    if any(v.type != to for v in given):
        return ""
    plain = name.removesuffix("f") if to == "float" else name
    found = _AS_PRIMITIVES.get(plain, plain)
    is_known = table.primitive_symbol(f"adbridge_{found}_{suffix_of(to)}")
    return found if is_known and table.INTRINSICS[found].arity == len(given) else ""


def _wrapper(number: int, name: str, to: str, given: Sequence[Value], x: Operation) -> str:
    function = libraries.libdevice_function(name)
    parameters = ", ".join(f"{_C_TYPES[v.type]} p{i}" for i, v in enumerate(given))
    arguments = ", ".join(f"p{i}" for i in range(len(given)))
    line = f"#line {x.place[1]} {cpp.string_literal(x.place[0])}\n" if x.place else ""
    head = f'extern "C" {_C_TYPES[to]} {tiles.helper(number)}({parameters})'
    return f"{line}{head} {{ return {function}({arguments}); }}"
