"""A loop like `for (p = x; p < x + n; p++)` counts in integers instead. It then has a trip count,
and a launch can bound it."""

from __future__ import annotations

from collections.abc import Iterator

from ..intrinsics.threads import SHARED_ADDRESS
from ..ir import cfg, optimiser
from ..ir.function import Line
from ..ir.nodes import Instruction
from ..ir.types import element_of, integer_of
from ..thread import Thread


def compare_offsets(thread: Thread) -> None:
    """In place of two pointers into one array."""
    function, offsets = thread.function, _Offsets(thread)
    for x in function:
        if x.opcode == "icmp" and x.operands[0].type == "ptr" and offsets.share_a_start(x):
            left, right = (offsets.of(v.name) for v in x.operands)
            predicate = x.operation if x.operation in ("eq", "ne") else f"s{x.operation[1:]}"
            offsets.changes[x] = [f"{x.name} = icmp {predicate} i64 {left}, {right}"]
    function.rewrite(offsets.changes.get)


class _Offsets:
    def __init__(self, thread: Thread) -> None:
        self._thread, self.known = thread, thread.function.definitions()
        self._found: dict[str, str] = {}
        self.changes: dict[Instruction, list[Line]] = {}

    def _steps(self, x: Instruction) -> Iterator[str]:
        """The type that each index of a getelementptr counts. Empty for a struct's field."""
        element = x.element
        for _ in x.operands[1:]:
            yield element
            element = element and element_of(element)

    def _sources(self, name: str) -> list[str]:
        x = self.known.get(name)
        is_sum = x and x.opcode == "getelementptr" and all(self._steps(x))
        return (
            [v.name for v in x.operands if v.type == "ptr"]
            if x and (is_sum or x.opcode == "phi")
            else []
        )

    def share_a_start(self, comparison: Instruction) -> bool:
        reached = cfg.closure((v.name for v in comparison.operands), self._sources)
        first, *others = [name for name in reached if not self._sources(name)] or [""]
        x = self.known.get(first)
        is_fixed = first in self._thread.function.parameter_names or (x and x.opcode == "alloca")
        return not others and bool(is_fixed or (x and x.callee == SHARED_ADDRESS))

    def of(self, pointer: str) -> str:
        """In bytes, as an i64."""
        if not self._sources(pointer):
            return "0"
        if pointer not in self._found:
            own = self._found[pointer] = self._thread.function.fresh()
            x = self.known[pointer]
            self.changes[x] = [*self._computed(x, own), x]
        return self._found[pointer]

    def _computed(self, x: Instruction, own: str) -> Iterator[str]:
        if x.opcode == "phi":
            choices = (f"[ {self.of(name)}, {block} ]" for name, block in x.incoming)
            yield f"{own} = phi i64 {', '.join(choices)}"
            return
        total, count = self.of(x.operands[0].name), len(x.operands) - 1
        for at, (index, step) in enumerate(zip(x.operands[1:], self._steps(x), strict=True), 1):
            size, t = optimiser.allocation_size(self._thread.module, step), f"{own}.{at}"
            if (number := integer_of(index.name)) is None:
                wide = index.name if index.type == "i64" else f"{t}.index"
                yield from [f"{wide} = sext {index} to i64"] * (wide != index.name)
                yield f"{t}.bytes = mul nsw i64 {wide}, {size}"
            more = f"{t}.bytes" if number is None else number * size
            yield f"{own if at == count else t} = add nsw i64 {total}, {more}"
            total = t
