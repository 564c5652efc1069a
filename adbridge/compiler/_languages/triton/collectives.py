"""Reductions, scans and `dot`, in which all of a block's threads take part."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ..._abi.jobs import WARP
from .arithmetic import c_type, converted
from .block import Block, Tensor, uniform
from .ttir import Operation, Type

Combine: TypeAlias = Callable[[Sequence[str]], Sequence[str]]
"""Writes out a reduction's or a scan's function, of the left operands and then the right ones."""


def _around(x: Operation, shape: Sequence[int]) -> tuple[int, int, int]:
    """The numbers of elements before the axis, along it and after it."""
    axis = int(x.attribute("axis"))
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


class _Totals:
    """A thread's running results, one for each operand."""

    def __init__(self, block: Block, operands: Sequence[Tensor], combine: Combine) -> None:
        self._block, self._combine, self._elements = block, combine, [x.element for x in operands]
        self.names = [*map(block.variable, self._elements)]

    def _set(self, values: Sequence[str]) -> None:
        for name, value in zip(self.names, values, strict=True):
            self._block.write(f"{name} = {value};")

    def add(self, sources: Sequence[Tensor], index: str, is_first: str = "false") -> None:
        """The function has no identity, so the totals start as the first elements."""
        block = self._block
        values = [block.get(x, index) for x in sources]
        with block.within(f"if ({is_first})"):
            self._set(values)
        with block.within("else"):
            self._set(self._combine([*self.names, *values]))

    def _shuffled(self, function: str, operand: str) -> list[str]:
        return [
            self._block.let(c_type(element), f"{function}(~0u, +{name}, {operand})")
            for name, element in zip(self.names, self._elements, strict=True)
        ]

    def join_lanes(self, count: int) -> None:
        """Into lane 0."""
        step = self._block.name()
        with self._block.within(f"for (int {step} = {count // 2}; {step}; {step} /= 2)"):
            self._set(self._combine([*self.names, *self._shuffled("__shfl_down_sync", step)]))

    def from_lane_0(self) -> list[str]:
        return self._shuffled("__shfl_sync", "0")

    def store(self, targets: Sequence[Tensor], index: str, test: str = "true") -> None:
        for target, name in zip(targets, self.names, strict=True):
            self._block.write(f"if ({test}) {target.at(index)} = {name};")


def reduce(block: Block, x: Operation, given: Sequence[Tensor], combine: Combine) -> list[Tensor]:
    outer, length, inner = _around(x, given[0].type.shape)
    if outer * inner == 1:
        return [*map(uniform, x.types, _reduce_all(block, given, combine))]
    if not any(y.is_owned for y in given):
        block.exchange()
    sources, count = block.anywhere(given), outer * inner
    results = [block.buffer(kind, lasts=True) for kind in x.types]
    if inner == 1 and length >= WARP:  # a warp for each row
        with block.counting(f"t / {WARP}", outer, block.threads // WARP) as row:
            totals = _Totals(block, given, combine)
            with block.counting(0, length, WARP) as j:
                totals.add(sources, f"({row} * {length} + {j} + t % {WARP})", f"!{j}")
            totals.join_lanes(WARP)
            totals.store(results, row, f"t % {WARP} == 0")
    else:
        parts = min(length, max(1, block.threads // count))
        partial = (
            [block.buffer(Type((parts * count,), y.element)) for y in given]
            if parts > 1
            else results
        )
        with block.counting("t", parts * count, block.threads) as own:
            totals = _Totals(block, given, combine)
            start = f"{own} % {count} / {inner} * {length * inner} + {own} % {inner}"
            with block.counting(0, length, parts) as j:
                totals.add(sources, f"({start} + ({j} + {own} / {count}) * {inner})", f"!{j}")
            totals.store(partial, own)
        if parts > 1:
            block.barrier()
            with block.within(f"if (t < {count})"):
                totals = _Totals(block, given, combine)
                with block.counting(0, parts * count, count) as j:
                    totals.add(partial, f"({j} + t)", f"!{j}")
                totals.store(results, "t")
    block.barrier()
    return results


def _reduce_all(block: Block, given: Sequence[Tensor], combine: Combine) -> list[str]:
    size, totals = given[0].type.size, _Totals(block, given, combine)
    with block.each(size) as index:
        totals.add(given, index, "!k")
    if (busy := min(size, block.threads)) <= WARP:
        totals.join_lanes(busy)
        return totals.from_lane_0()
    block.exchange()
    partial, results = ([block.buffer(Type((n,), x.element)) for x in given] for n in (busy, WARP))
    totals.store(partial, "t", f"t < {busy}")
    block.barrier()
    with block.within(f"if (t < {WARP})"):
        with block.counting(WARP, busy, WARP) as j:
            totals.add(partial, f"({j} + t)")
        totals.join_lanes(WARP)
        totals.store(results, "t")
    block.barrier()
    return [block.get(x) for x in results]


def scan(block: Block, x: Operation, given: Sequence[Tensor], combine: Combine) -> list[Tensor]:
    """By doubling: each step combines an element with the one twice as far back as before."""
    _, length, inner = _around(x, given[0].type.shape)
    results, size, step = [*map(block.kept, given)], given[0].type.size, block.name()
    is_reversed = x.attribute("reverse") == "true"
    with block.within(f"for (unsigned {step} = 1; {step} < {length}; {step} *= 2)"):
        before = block.staged(results)
        with block.each(size) as index:
            along = f"{index} / {inner} % {length}"
            with block.within(f"if ({f'{length - 1} - ' * is_reversed}{along} >= {step})"):
                back = f"({index} {'+' if is_reversed else '-'} {step} * {inner})"
                found = combine([block.get(y, at) for at in (back, index) for y in before])
                for y, value in zip(results, found, strict=True):
                    block.write(f"{y.at(index)} = {value};")
    return results


def dot(block: Block, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
    """By multiply-adds in the accumulator's full precision, with no tensor cores."""
    (a, b), kind = block.staged(given[:2]), x.types[0]
    (rows, columns), length = kind.shape[-2:], a.type.shape[-1]

    def at(index: str) -> str:
        total = block.variable(kind.element, block.get(given[2], index))
        column = f"{index} / {rows * columns} * {length * columns} + {index} % {columns}"
        with block.counting(0, length) as j:
            left, right = (
                a.at(f"{index} / {columns} * {length} + {j}"),
                b.at(f"{column} + {j} * {columns}"),
            )
            block.write(f"{total} += ({c_type(kind.element)}){left} * {right};")
        return converted(total, kind.element)

    return [block.kept(Tensor(kind, at))]
