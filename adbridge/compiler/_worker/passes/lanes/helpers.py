"""Wide types, and the IR functions that have been defined for wide code to call."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ...ir.nodes import Value
from ...ir.types import element_of, suffix_of


class Helpers:
    def __init__(self, width: int) -> None:
        self.width = width
        self.definitions: dict[str, str] = {}
        self._numbers = itertools.count()
        self.masks, self.offsets, self.bits = self.wide("i1"), self.wide("i32"), f"i{width}"

    def fresh(self) -> str:
        return f"%v{next(self._numbers)}"

    def wide(self, kind: str) -> str:
        return f"<{self.width} x {kind}>"

    def ramp(self, step: int, start: int = 0, count: int = 0) -> str:
        return f"<{', '.join(f'i32 {start + i * step}' for i in range(count or self.width))}>"

    def intrinsic(self, name: str, kind: str) -> str:
        """LLVM's parser declares an intrinsic at its first call."""
        return f"@llvm.{name}.v{self.width}{suffix_of(kind)}"

    def some(self, mask: str) -> str:
        return f"call i1 {self.intrinsic('vector.reduce.or', 'i1')}({self.masks} {mask})"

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
