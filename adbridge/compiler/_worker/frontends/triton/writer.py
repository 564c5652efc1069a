"""A tensor, and the function that is being written."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...._abi.dtypes import FLOAT_DTYPES, WIDER
from ...._abi.ttir import Type
from ...intrinsics import table
from ...intrinsics.tiles import Kind, call
from ...ir.module import Module
from ...ir.nodes import Value
from ...ir.types import literal
from ...kernel.nodes import Builder, If, Loop, defined_in, phi, substitute, substitute_own

FLOATS = {x.suffix: x.llvm for x in FLOAT_DTYPES.values()}
"""LLVM's types, by Triton's names."""
BYTE_FLOATS = {"f8E4M3FN": (3, -6, 448.0), "f8E5M2": (2, -14, 57344.0)}
"""The bits of each one's fraction, its least exponent and its largest number. A launch passes
float32 copies of such arrays."""
FLOATS |= dict.fromkeys(BYTE_FLOATS, "float")
_INTEGERS = "i1", "i8", "i16", "i32", "i64"
_DEBUG_INFO = """
!llvm.dbg.cu = !{!0}
!llvm.module.flags = !{!1}
!0 = distinct !DICompileUnit(language: DW_LANG_Python, file: !2, emissionKind: LineTablesOnly)
!1 = !{i32 2, !"Debug Info Version", i32 3}
!2 = !DIFile(filename: "<adbridge>", directory: "")
!3 = distinct !DISubprogram(file: !2, type: !4, spFlags: DISPFlagDefinition, unit: !0)
!4 = !DISubroutineType(types: !{})
"""


class Unsupported(Exception):
    """Its text names the construct."""


def stored_as(element: str) -> str:
    """LLVM's type for it in memory."""
    if element not in FLOATS and element not in _INTEGERS:
        raise Unsupported(f"the type {element}")
    return FLOATS.get(element, "i8" if element == "i1" else element)


def held_as(kind: Type) -> str:
    """A 16-bit float is held in a float, rounded. A pointer is held as an offset."""
    if kind.size.bit_count() != 1:
        raise Unsupported("a tensor whose size is not a power of 2")
    if kind.pointee or kind.element == "i1":
        return "i64" if kind.pointee else "i1"
    return WIDER.get(stored := stored_as(kind.element), stored)


class Tensor(NamedTuple):
    type: Type
    name: str
    """Or a constant. For pointers it is their offsets, in elements."""
    base: str = ""
    """The one pointer that those count from."""

    @property
    def value(self) -> Value:
        return Value(held_as(self.type), self.name)

    @property
    def parts(self) -> list[Value]:
        return [self.value, *[Value("ptr", self.base)] * bool(self.base)]


def _parts(tensors: Sequence[Tensor]) -> list[Value]:
    return [part for x in tensors for part in x.parts]


def _like(tensors: Sequence[Tensor], names: Sequence[str]) -> list[Tensor]:
    """With other names for their parts."""
    left = iter(names)
    return [Tensor(x.type, next(left), x.base and next(left)) for x in tensors]


def escaped(text: str) -> str:
    """For one of LLVM's strings."""
    return "".join(
        chr(b) if 32 <= b < 127 and chr(b) not in '"\\' else f"\\{b:02X}" for b in text.encode()
    )


class Positions:
    """The debug information that gives each instruction its line of Python."""

    def __init__(self, module: Module, entry: str) -> None:
        module.add(_DEBUG_INFO)
        module.functions[entry].metadata["dbg"] = "!3"
        self._module, self._names = module, dict[str, str]()

    def _node(self, text: str) -> str:
        name = self._names.setdefault(text, f"!{len(self._module.metadata)}")
        self._module.metadata[name] = text
        return name

    def of(self, file: str, line: int) -> dict[str, str]:
        named = self._node(f'!DIFile(filename: "{escaped(file)}", directory: "")')
        scope = self._node(f"!DILexicalBlockFile(scope: !3, file: {named}, discriminator: 0)")
        return {"dbg": self._node(f"!DILocation(line: {line}, scope: {scope})")}


class Writer(Builder):
    def typed(self, kind: str, text: str) -> Value:
        return Value(kind, self.value(text))

    def cast(self, opcode: str, x: Value, kind: str) -> Value:
        return x if x.type == kind else self.typed(kind, f"{opcode} {x} to {kind}")

    def rounded(self, x: Value, kind: Type) -> Value:
        """A float, as that type holds it."""
        if kind.element in BYTE_FLOATS:
            return self._to_byte_float(self.cast("fptrunc", x, "float"), *BYTE_FLOATS[kind.element])
        return self.cast("fpext", self.cast("fptrunc", x, stored_as(kind.element)), held_as(kind))

    def _to_byte_float(self, x: Value, bits: int, least: int, most: float) -> Value:
        """It saturates. A sum with a large number rounds the low bits away, and has slope 1."""

        def f(name: str, *given: Value | float) -> Value:
            values = [
                v if isinstance(v, Value) else Value("float", literal("float", v)) for v in given
            ]
            return self.typed("float", table.call(name, values))

        def unless(predicate: str, limit: float, y: Value) -> Value:
            end = literal("float", limit)
            beyond = self.value(f"fcmp {predicate} {x}, {end}")
            return self.typed("float", f"select i1 {beyond}, float {end}, {y}")

        exponent = f("floor", f("log2", f("maxnum", f("fabs", x), 2.0**least)))
        power = self.value(f"add i32 {self.value(f'fptosi {exponent} to i32')}, {127 + 23 - bits}")
        word = self.value(f"or i32 {self.value(f'shl i32 {power}, 23')}, {1 << 22}")
        large = self.typed("float", f"bitcast i32 {word} to float")
        rounded = f("add_rn", f("add_rn", x, large), self.typed("float", f"fneg {large}"))
        return unless("ogt", most, unless("olt", -most, rounded))

    def on_tiles(self, kind: Kind, operands: Sequence[Value], *numbers: int) -> str:
        """Its elements are like those of the first operand."""
        return self.value(call(kind, operands[0].type, operands, *numbers))

    def branch(self, condition: str, *arms: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
        """Each arm writes its code, and gives its results."""
        node, found = If(condition, [], []), []
        for region, arm in zip(node.regions, arms, strict=True):
            with self.inside(region):
                found.append(arm())
        self.region.append(node)

        def merged(one: Value, other: Value) -> str:
            if one != other:
                node.results.append(phi(self.fresh(), one.type, one.name, other.name))
            return one.name if one == other else node.results[-1].name

        return _like(found[0], [*map(merged, *map(_parts, found))])

    def loop(
        self,
        starts: Sequence[Tensor],
        body: Callable[[list[Tensor]], tuple[str, Sequence[Tensor], Sequence[Tensor]]],
    ) -> list[Tensor]:
        """`body` takes the carried values. It gives whether to go on, the next carried values, and
        the results if it does not."""
        node, names = Loop(self.fresh(), []), [self.fresh() for _ in _parts(starts)]
        with self.inside(node.body):
            node.again, later, results = body(_like(starts, names))
        steady = {}
        for name, start, end in zip(names, _parts(starts), _parts(later), strict=True):
            if end.name in (name, start.name):
                steady[name] = start.name
            else:
                node.carried.append(phi(name, start.type, start.name, end.name))
        substitute(node.body, steady)
        substitute_own(node, steady)
        self.region.append(node)
        inside = defined_in([node])

        def leaving(x: Value) -> str:
            if x.name not in inside:
                return steady.get(x.name, x.name)
            node.results.append(phi(self.fresh(), x.type, x.name))
            return node.results[-1].name

        return _like(results, [*map(leaving, _parts(results))])
