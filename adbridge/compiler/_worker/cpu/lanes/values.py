"""The wide function's text, and how it holds each of the thread's values.

A uniform value is a scalar, and one with a stride is its first lane. Any other is a vector. What
passes between blocks goes through stack variables, which LLVM turns back into registers.
"""

from __future__ import annotations

from collections.abc import Mapping

from ...ir.nodes import UNDEFINED, Value
from .flow import Flow, first_lane
from .helpers import Helpers

ALL = "splat (i1 true)"


class Values:
    def __init__(
        self, flow: Flow, ir: Helpers, known: Mapping[str, int], coherent: Mapping[str, int]
    ) -> None:
        """Both copies of the code have the `known` strides, and one the `coherent` ones too."""
        self.flow, self.ir, self._known, self._coherent = flow, ir, known, coherent
        self._defined = {x.name for code in flow.blocks.values() for x in code if x.name}
        self.lines: list[str] = []
        self.variables: dict[str, tuple[str, str]] = {}
        self.is_coherent = False
        """Which copy is being written."""
        self.mask = ALL

    def emit(self, operation: str) -> str:
        self.lines.append(f"  {(name := self.ir.fresh())} = {operation}")
        return name

    def _variable(self, key: str, kind: str) -> str:
        if key not in self.variables:
            self.variables[key] = self.ir.fresh(), kind
        return self.variables[key][0]

    def get(self, key: str, kind: str) -> str:
        return self.emit(f"load {kind}, ptr {self._variable(key, kind)}")

    def set(self, key: str, kind: str, value: str) -> None:
        self.lines.append(f"  store {kind} {value}, ptr {self._variable(key, kind)}")

    def is_guessed(self, name: str) -> bool:
        """Whether it is held otherwise than in the general copy."""
        return self.is_coherent and name in self._coherent

    def stride(self, name: str) -> int | None:
        if name not in self.flow.divergent:
            return 0
        return self._coherent[name] if self.is_guessed(name) else self._known.get(name)

    def diverges(self, *operands: Value) -> bool:
        return any(self.stride(x.name) != 0 for x in operands)

    def held_as(self, name: str, kind: str) -> str:
        is_wide = name in self.flow.divergent and not self.is_guessed(name)
        return self.ir.wide(kind) if is_wide else kind

    def define(self, name: str, kind: str, value: str) -> None:
        self.set("coherent " * self.is_guessed(name) + name, self.held_as(name, kind), value)

    def first(self, x: Value) -> Value:
        """In lane 0. It must have a stride."""
        if self.is_guessed(x.name):
            return Value(x.type, self.get(f"coherent {x.name}", x.type))
        name = first_lane(x.name) if x.name in self._known else x.name
        if name in self._defined:
            return Value(x.type, self.get(name, x.type))
        return Value(x.type, "zeroinitializer" if name in UNDEFINED else name)

    def use(self, x: Value, wide: bool = False) -> Value:
        """A vector; but a scalar if it is uniform, unless it is to be `wide`."""
        kind, stride = self.ir.wide(x.type), self.stride(x.name)
        if stride is None:
            return Value(kind, self.get(x.name, kind))
        return self.line(self.first(x), stride) if stride or wide else self.first(x)

    def line(self, first: Value, stride: int) -> Value:
        kind, found = self.ir.wide(first.type), self.splat(first)
        if stride:
            found = self.emit(f"add {kind} {found}, {self.ir.ramp(stride, kind=first.type)}")
        return Value(kind, found)

    def splat(self, x: Value) -> str:
        if x.name[0] != "%":
            return x.name if x.name == "zeroinitializer" else f"splat ({x})"
        kind, zeros = self.ir.wide(x.type), f"{self.ir.offsets} zeroinitializer"
        first = self.emit(f"insertelement {kind} poison, {x}, i32 0")
        return self.emit(f"shufflevector {kind} {first}, {kind} poison, {zeros}")

    def active(self, condition: Value) -> str:
        """A select, as an `and` would pass on the poison of idle lanes."""
        masks = self.ir.masks
        return self.emit(f"select {masks} {self.mask}, {condition}, {masks} zeroinitializer")

    def all_of(self, conditions: list[str]) -> str:
        found = "true"
        for condition in conditions:
            found = self.emit(f"and i1 {found}, {condition}")
        return found
