"""Wide types, and the IR functions that have been defined for wide code to call."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ...ir.nodes import Value
from ...ir.types import element_of, size_of, suffix_of

LIKELY = '!prof !{!"branch_weights", i32 100, i32 1}'


class Folded(NamedTuple):
    code: str
    type: str
    length: int


class Helpers:
    def __init__(self, width: int, always_masks: bool) -> None:
        """`always_masks` suits AVX-512, where a masked access costs about what a plain one does."""
        self.width, self.always_masks = width, always_masks
        self.definitions: dict[str, str] = {}
        self.is_cold = False
        """Whether the code that is being written seldom runs, and is to be short."""
        self._numbers = itertools.count()
        self.masks, self.offsets, self.bits = self.wide("i1"), self.wide("i32"), f"i{width}"

    def narrowed(self, width: int) -> Helpers:
        """For a part of the lanes, in the same module."""
        found = Helpers(width, self.always_masks)
        found.definitions, found._numbers = self.definitions, self._numbers
        return found

    def fresh(self) -> str:
        return f"%v{next(self._numbers)}"

    def wide(self, kind: str) -> str:
        return f"<{self.width} x {kind}>"

    def ramp(self, step: int, start: int = 0, count: int = 0, kind: str = "i32") -> str:
        numbers = ((start + i * step) % 2 ** int(kind[1:]) for i in range(count or self.width))
        return f"<{', '.join(f'{kind} {number}' for number in numbers)}>"

    def splat(self, name: str, kind: str, value: str) -> str:
        """Defines a vector with this value in each lane."""
        wide, first = self.wide(kind), f"{self.offsets} zeroinitializer"
        return f"""{name}.one = insertelement {wide} poison, {kind} {value}, i32 0
            {name} = shufflevector {wide} {name}.one, {wide} poison, {first}"""

    def intrinsic(self, name: str, kind: str) -> str:
        """LLVM's parser declares an intrinsic at its first call."""
        return f"@llvm.{name}.v{self.width}{suffix_of(kind)}"

    def some(self, mask: str) -> str:
        return f"call i1 {self.intrinsic('vector.reduce.or', 'i1')}({self.masks} {mask})"

    def folded(self, x: Value, name: str) -> Folded:
        """Defines the sum of the registers that a vector of floats takes."""
        kind, length, lines = element_of(x.type), self.width, []
        while length * size_of(kind) > (64 if self.always_masks else 32):
            length, t = length // 2, f"{name}.{length}"
            for half in 0, 1:
                order = f"<{length} x i32> {self.ramp(1, half * length, length)}"
                lines.append(f"{t}.{half} = shufflevector {x}, {x.type} poison, {order}")
            x = Value(f"<{length} x {kind}>", t)
            lines.append(f"{t} = fadd {x.type} {t}.0, {t}.1")
        return Folded("\n".join([*lines, f"{name} = bitcast {x} to {x.type}"]), x.type, length)

    def every(self, mask: str) -> str:
        return f"call i1 {self.intrinsic('vector.reduce.and', 'i1')}({self.masks} {mask})"

    def word_of(self, name: str, mask: str) -> str:
        """Defines an i32 with a bit for each lane."""
        return f"""{name}.bits = bitcast {self.masks} {mask} to {self.bits}
            {name} = {"bitcast" if self.bits == "i32" else "zext"} {self.bits} {name}.bits to i32"""

    def all_alike(self, offsets: str, first: str, alike: str) -> str:
        """Defines the `first` lane's of these offsets, and whether all in %mask have that one."""
        kind, masks, t = self.offsets, self.masks, alike
        return f"""{t}.all = freeze {kind} {offsets}
            {self.word_of(f"{t}.lanes", "%mask")}
            {t}.lead = call i32 @llvm.cttz.i32(i32 {t}.lanes, i1 true)
            {first} = extractelement {kind} {t}.all, i32 {t}.lead
            {self.splat(f"{t}.each", "i32", first)}
            {t}.same = icmp eq {kind} {t}.all, {t}.each
            {t}.fine = select {masks} %mask, {masks} {t}.same, {masks} splat (i1 true)
            {alike} = {self.every(f"{t}.fine")}"""

    def define_long(self, name: str, result: str, parameters: str, body: str) -> str:
        """Inline, unless the code `is_cold`."""
        return self.define(
            name + ".cold" * self.is_cold, result, parameters, not self.is_cold, body
        )

    def define(self, name: str, result: str, parameters: str, inline: bool, body: str) -> str:
        attribute = "alwaysinline" if inline else "noinline"
        head = f"define internal {result} @{name}({parameters}) nounwind {attribute}"
        self.definitions[name] = f"{head} {{\nstart:\n{body}\n}}\n"
        return name

    def each_lane(self, inputs: Sequence[Value], kind: str, operation: str) -> str:
        """Runs `operation` for the lanes in %mask, of which there is one at least. It finds each
        input's element under that name and `.one`, and defines %result."""
        bits, lines = self.bits, []
        for x in inputs:
            element = element_of(x.type)
            lines += [
                f"{x.name}.at = getelementptr {element}, ptr {x.name}.all, i32 %lane",
                f"{x.name}.one = load {element}, ptr {x.name}.at",
            ]
        return "\n".join(
            [
                f"%results = alloca {self.wide(kind)}",
                *(f"{x.name}.all = alloca {x.type}\nstore {x}, ptr {x.name}.all" for x in inputs),
                f"""%lanes = bitcast {self.masks} %mask to {bits}
                br label %each
                each:
                %due = phi {bits} [ %lanes, %start ], [ %left, %each ]
                %lowest = call {bits} @llvm.cttz.{bits}({bits} %due, i1 true)
                %lane = {"bitcast" if bits == "i32" else "zext"} {bits} %lowest to i32""",
                *lines,
                operation,
                f"""%result.at = getelementptr {kind}, ptr %results, i32 %lane
                store {kind} %result, ptr %result.at
                %below = sub {bits} %due, 1
                %left = and {bits} %due, %below
                %more = icmp ne {bits} %left, 0
                br i1 %more, label %each, label %done
                done:
                %found = load {self.wide(kind)}, ptr %results
                ret {self.wide(kind)} %found""",
            ]
        )
