"""LLVM's types and constants in C++, and the tables that a kernel reads."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator

from ...._abi.dtypes import FLOATS, WIDER
from ...._abi.refusals import Refusal
from ...ir import optimiser
from ...ir.module import Module
from ...ir.nodes import UNDEFINED, Value
from ...ir.parser import c_bytes
from ...ir.syntax import sequence_parts, split
from ...ir.types import integer_of, is_integer, is_scalar, number_of, size_of
from .syntax import Expression, call, cast, integer_type, number, unary

_SCALARS = {"i1": "bool", "ptr": "char*", "half": "Half", "bfloat": "Bfloat", "void": "void"}
_ZEROS = {*UNDEFINED, "zeroinitializer", "null", "false"}


def unprintable(what: object) -> Refusal:
    return Refusal(
        f"it needs LLVM's '{what}', which has no form in CUDA C++. Write that another way"
    )


class Types:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._structs: dict[str, str] = {}
        self.definitions: list[str] = []
        """Of the structs and tables that have been asked for."""

    def __call__(self, kind: str) -> str:
        if kind in _SCALARS or kind in FLOATS:
            return _SCALARS.get(kind, kind)
        if parts := sequence_parts(kind):
            return f"Vector<{self(parts[1])}, {parts[0]}>"
        if is_integer(kind):
            if int(kind[1:]) > 128:
                raise unprintable(kind)
            return integer_type(int(kind[1:]), True)
        if kind not in self._structs:
            fields = "".join(f" {self(field)} at{i};" for i, field in enumerate(self.fields(kind)))
            self._structs[kind] = f"Tuple{len(self._structs)}"
            self.definitions.append(f"struct {self._structs[kind]} {{{fields} }};")
        return self._structs[kind]

    def fields(self, kind: str) -> list[str]:
        """Of a struct, an array or a vector."""
        if parts := sequence_parts(kind):
            return [parts[1]] * parts[0]
        return split(self._module.types.get(kind, kind).strip("<>").strip()[1:-1])

    def size(self, kind: str) -> int:
        return optimiser.allocation_size(self._module, kind)

    def offset(self, kind: str, field: int) -> int:
        if parts := sequence_parts(kind):
            return field * self.size(parts[1])
        return optimiser.field_offset(self._module, kind, field)

    def items(self, constant: Value) -> list[Value]:
        """Of an aggregate or a vector."""
        kind, text = constant
        fields = self.fields(kind)
        if text in _ZEROS:
            return [Value(field, "zeroinitializer") for field in fields]
        if text.startswith('c"'):
            return [Value("i8", str(byte)) for byte in c_bytes(text)]
        if text.startswith("splat"):
            listed = [text.partition("(")[2][:-1]] * len(fields)
        else:
            listed = split(text[2:-2] if text.startswith("<{") else text[1:-1])
        return [Value(k, item[len(k) :].strip()) for k, item in zip(fields, listed, strict=True)]

    def _scalars(self, constant: Value, offset: int) -> Iterator[tuple[int, Value]]:
        if is_scalar(constant.type):
            yield offset, constant
            return
        step = self.offset(constant.type, 1) if sequence_parts(constant.type) else None
        for i, item in enumerate(self.items(constant)):
            own = self.offset(constant.type, i) if step is None else i * step
            yield from self._scalars(item, offset + own)

    def table(self, name: str, constant: Value) -> Expression:
        """Defines an array with these contents."""
        scalars = [*self._scalars(constant, 0)]
        kind, *others = {x.type for _, x in scalars} or {"i8"}
        texts = [scalar(x).text for _, x in scalars]
        if others or any("(" in text or "INF" in text for text in texts) or not is_scalar(kind):
            content = bytearray(self.size(constant.type))
            for offset, x in scalars:
                content[offset : offset + size_of(x.type)] = _bytes_of(x)
            kind, texts = "i8", [str((byte ^ 128) - 128) for byte in content]
        rows = (", ".join(texts[i : i + 8]) for i in range(0, len(texts), 8))
        head = f"__device__ __align__(16) const {self(kind)} {name}[]"
        self.definitions.append(f"{head} = {{\n  " + ",\n  ".join(rows) + "};")
        return Expression(name, f"const {self(kind)}*")


def _bytes_of(x: Value) -> bytes:
    if x.name in _ZEROS:
        return bytes(size_of(x.type))
    if x.type in WIDER:
        return bytes.fromhex(x.name[3:])[::-1]
    if x.type in FLOATS:
        return FLOATS[x.type].pack(number_of(x.name) or 0.0)[::-1]
    return ((integer_of(x.name) or x.name == "true") % 256 ** size_of(x.type)).to_bytes(
        size_of(x.type), "little"
    )


def scalar(x: Value) -> Expression:
    """A constant that names no global."""
    kind, text = x
    if kind in ("i1", "ptr"):
        if text not in (*_ZEROS, "true"):
            raise unprintable(x)
        own = "nullptr" if kind == "ptr" else "true" if text == "true" else "false"
        return Expression(own, _SCALARS[kind])
    if kind not in FLOATS:
        if (value := 0 if text in _ZEROS else integer_of(text)) is None:
            raise unprintable(x)
        return number(value)
    real, bits = number_of(text) or 0.0, hex(int.from_bytes(_bytes_of(x), "little"))
    if kind in WIDER:
        return call(f"reinterpret<{_SCALARS[kind]}>", _SCALARS[kind], f"(short){bits}")
    if math.isinf(real):
        positive = cast(Expression("INFINITY", "float"), kind)
        return positive if real > 0 else unary("-", positive)
    if math.isnan(real):
        return call("__int_as_float" if kind == "float" else "__longlong_as_double", kind, bits)
    (real,) = struct.unpack("<f" if kind == "float" else "<d", _bytes_of(x))
    shortest = (float(f"{real:.{digits}g}") for digits in range(1, 18))
    near = next(y for y in shortest if _rounds_to(y, kind, real))
    return Expression(repr(near) + "f" * (kind == "float"), kind, int(repr(near)[0] == "-"))


def _rounds_to(decimal: float, kind: str, real: float) -> bool:
    is_in_range = kind == "double" or abs(decimal) < 2.0**128 - 2.0**103
    return is_in_range and FLOATS[kind].pack(decimal) == FLOATS[kind].pack(real)
