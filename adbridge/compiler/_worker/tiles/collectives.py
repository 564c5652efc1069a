"""The operations for which threads must exchange a tile's elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..._abi.jobs import WARP
from ..intrinsics.table import call
from ..intrinsics.threads import SHUFFLES
from ..ir.nodes import Value
from ..ir.types import float_in
from ..kernel.nodes import zero
from .block import Array, Block, Tile
from .indices import Index

_MOST_ACCUMULATORS = 2
"""A thread sums so many of a product's elements at once. They share the loads of one factor."""


class Combiner(NamedTuple):
    combine: Callable[[Sequence[Value]], Sequence[str]]
    """Writes a reduction's or a scan's function, of the left operands and then the right ones."""
    identity: str = ""
    """Without one, the totals start as the first elements."""


def repeat(block: Block, x: Tile, outer: int, length: int, inner: int) -> Tile:
    """It stays lazy, as the result may be far larger than the operand."""
    (source,) = block.anywhere([x], lasts=True)

    def at(i: Index) -> str:
        return block.get(source, i // (length * inner) * inner + i % inner)

    return block.lazy(x.type, outer * length * inner, at, [source])


def _swapped(i: Index, rows: int, columns: int, inner: int) -> Index:
    """Where an element goes when its rows and columns change places."""
    row, column = i // (columns * inner) % rows, i // inner % columns
    whole = rows * columns * inner
    return i // whole * whole + (column * rows + row) * inner + i % inner


def swap(block: Block, x: Tile, outer: int, rows: int, columns: int, inner: int) -> Tile:
    (source,) = block.anywhere([x])
    found = block.lazy(
        x.type, x.size, lambda i: block.get(source, _swapped(i, columns, rows, inner)), [source]
    )
    return block.kept(found) if x.is_owned else found


def gather(block: Block, x: Tile, indices: Tile) -> Tile:
    (source,) = block.anywhere([x])

    def at(i: Index) -> str:
        return block.get(source, i.variable(block.get(indices, i), x.size))

    found = block.lazy(x.type, indices.size, at, [source, indices])
    return block.kept(found) if x.is_owned else found


def shift(block: Block, x: Tile, length: int, inner: int, reverse: int) -> Tile:
    (source,) = block.anywhere([x])

    def at(i: Index) -> str:
        along = i // inner % length
        has_any = block.zero < (along ^ length - 1 if reverse else along)
        other = block.value(f"{'add' if reverse else 'sub'} i32 {i.name}, {inner}")
        other = block.value(f"select i1 {has_any}, i32 {other}, i32 {i.name}")
        found = block.get(source, i.variable(other, x.size))
        return block.value(f"select i1 {has_any}, {x.type} {found}, {x.type} {zero(x.type)}")

    found = block.lazy(x.type, x.size, at, [source])
    return block.kept(found) if x.is_owned else found


def scatter(block: Block, x: Tile, indices: Tile, size: int) -> Tile:
    block.exchange()
    totals = block.buffer(x.type, size, lasts=True)
    with block.sharing(size) as i:
        totals.store(i, "0.0")
    block.barrier()
    with block.when(block.t < x.size), block.each(x.size) as i:
        address = totals.address(i.variable(block.get(indices, i), size))
        block.value(f"atomicrmw fadd ptr {address}, {x.type} {block.get(x, i)} monotonic")
    block.barrier()
    return totals.tile()


class _Totals:
    """A thread's running results, one for each operand."""

    def __init__(self, block: Block, operands: Sequence[Tile], combiner: Combiner) -> None:
        self._block, self._combiner = block, combiner
        self._types = [x.type for x in operands]
        self._places = [block.prologue.value(f"alloca {kind}") for kind in self._types]
        self._set([combiner.identity or zero(kind) for kind in self._types])

    def _set(self, values: Sequence[str]) -> None:
        for kind, place, value in zip(self._types, self._places, values, strict=True):
            self._block.effect(f"store {kind} {value}, ptr {place}")

    def values(self) -> list[str]:
        places = zip(self._types, self._places, strict=True)
        return [self._block.value(f"load {kind}, ptr {place}") for kind, place in places]

    def _join(self, others: Sequence[str]) -> None:
        given = map(Value, self._types * 2, [*self.values(), *others])
        self._set(self._combiner.combine([*given]))

    def add(self, sources: Sequence[Tile], index: Index, number: Index) -> None:
        """`number` is 0 for the thread's first term."""
        values = [self._block.get(x, index) for x in sources]
        if self._combiner.identity:
            return self._join(values)
        with self._block.when(number < 1) as branch:
            self._set(values)
        with self._block.inside(branch.otherwise):
            return self._join(values)

    def from_lane(self, lane: Index) -> list[str]:
        block = self._block

        def shuffled(kind: str, name: str) -> str:
            if kind not in SHUFFLES:
                word = shuffled("i32", block.value(f"zext {kind} {name} to i32"))
                return block.value(f"trunc i32 {word} to {kind}")
            given = f"i32 -1, {kind} {name}, i32 {lane.name}, i32 {lane.name}"
            return block.value(f"call {kind} @{SHUFFLES[kind]}({given})")

        return [*map(shuffled, self._types, self.values())]

    def join_lanes(self, count: int) -> None:
        """Into lane 0."""
        for bit in reversed(range(count.bit_length() - 1)):
            self._join(self.from_lane(self._block.t % WARP ^ 1 << bit))

    def store(self, targets: Sequence[Array], index: Index) -> None:
        for target, value in zip(targets, self.values(), strict=True):
            target.store(index, value)


def reduce(
    block: Block, given: Sequence[Tile], combiner: Combiner, outer: int, length: int, inner: int
) -> list[Tile]:
    t, count = block.t, outer * inner
    if count == 1:
        return _reduce_all(block, given, combiner)
    if inner < block.threads:
        return _reduce_in_shared_memory(block, given, combiner, outer, length, inner)
    # Each thread owns all the terms of its own results.
    results, each = [block.registers(x.type, count) for x in given], inner // block.threads
    with block.each(count):
        own, totals = block.k, _Totals(block, given, combiner)
        with block.counting(length) as j:
            block.k = (own // each * length + j) * each + own % each
            totals.add(given, t + block.k * block.threads, j)
        block.k = own
        totals.store(results, t)
    return [x.tile() for x in results]


def _reduce_in_shared_memory(
    block: Block, given: Sequence[Tile], combiner: Combiner, outer: int, length: int, inner: int
) -> list[Tile]:
    t, count = block.t, outer * inner
    block.exchange()
    # Of a tile's columns, each thread first sums the elements that it owns.
    are_owned = outer == 1 and length * inner >= block.threads
    sources = given if are_owned else block.anywhere(given)
    results = [block.buffer(x.type, count, lasts=True) for x in given]
    if inner == 1 and length >= WARP:  # a warp for each row
        with block.sharing(outer, WARP) as row:
            totals = _Totals(block, given, combiner)
            with block.counting(length, WARP) as j:
                totals.add(sources, row * length + j + t % WARP, j)
            totals.join_lanes(WARP)
            with block.when(t % WARP < 1):
                totals.store(results, row)
    else:
        parts = min(length, max(1, block.threads // count))
        partial = [block.buffer(x.type, parts * count) for x in given] if parts > 1 else results
        with block.sharing(parts * count) as own:
            totals = _Totals(block, given, combiner)
            start = own % count // inner * (length * inner) + own % inner
            with block.counting(length, parts) as j:
                block.k = j // parts
                totals.add(sources, start + (j + own // count) * inner, j)
            block.k = block.zero
            totals.store(partial, own)
        if parts > 1:
            block.barrier()
            with block.sharing(count) as own:
                totals = _Totals(block, given, combiner)
                with block.counting(parts * count, count) as j:
                    totals.add([x.tile() for x in partial], j + own, j)
                totals.store(results, own)
    block.barrier()
    return [x.tile() for x in results]


def _reduce_all(block: Block, given: Sequence[Tile], combiner: Combiner) -> list[Tile]:
    t, size, totals = block.t, given[0].size, _Totals(block, given, combiner)
    with block.each(size) as index:
        totals.add(given, index, block.k)
    if (busy := min(size, block.threads)) <= WARP == block.threads:
        totals.join_lanes(busy)
        return [*map(uniform, (x.type for x in given), totals.from_lane(block.zero))]
    block.exchange()
    partial, results = ([block.buffer(x.type, n) for x in given] for n in (block.threads, WARP))
    if busy > WARP:
        totals.store(partial, t)
        block.barrier()
    with block.sharing(WARP) as lane:
        if busy > WARP:
            totals = _Totals(block, given, combiner)
            with block.counting(busy, WARP) as j:
                totals.add([x.tile() for x in partial], j + lane, j)
        totals.join_lanes(min(busy, WARP))
        totals.store(results, lane)
    block.barrier()
    return [uniform(x.type, x.load(block.zero)) for x in results]


def reduce_in_warps(block: Block, x: Tile, combiner: Combiner) -> str:
    """Gives each warp's part of the result, in its first lane. It takes no barrier."""
    totals = _Totals(block, [x], combiner)
    with block.each(x.size) as index:
        totals.add([x], index, block.k)
    totals.join_lanes(WARP)
    return totals.values()[0]


def uniform(kind: str, value: str, size: int = 1) -> Tile:
    """All its elements are this scalar."""
    return Tile(kind, size, lambda _: value)


def scan(
    block: Block, given: Sequence[Tile], combiner: Combiner, length: int, inner: int, reverse: int
) -> list[Tile]:
    """By doubling: each step combines an element with the one twice as far back as before."""
    size = given[0].size
    block.assign(results := [block.registers(x.type, size) for x in given], given)
    with block.counting(length.bit_length() - 1) as bit:
        step = bit.variable(block.value(f"shl nuw nsw i32 1, {bit.name}"), length)
        before = block.anywhere([x.tile() for x in results])
        with block.each(size) as index:
            along = index // inner % length
            with block.when(step - 1 < (along ^ length - 1 if reverse else along)):
                back = index + step * inner if reverse else index - step * inner
                pairs = [Value(x.type, block.get(x, at)) for at in (back, index) for x in before]
                for x, value in zip(results, combiner.combine(pairs), strict=True):
                    x.store(index, value)
    return [x.tile() for x in results]


class Factor(NamedTuple):
    tile: Tile
    is_swapped: bool = False
    """The tile is the factor's transpose."""


def dot(block: Block, left: Factor, right: Factor, sizes: Sequence[int], is_strong: bool) -> Tile:
    """By multiply-adds, with no tensor cores. A sum that needs its strong zeros comes out as NaN,
    and only such a one is computed again."""
    (batch, rows, length, columns), kind = sizes, left.tile.type
    block.exchange()
    a, b = (block.buffer(kind, x.tile.size) for x in (left, right))
    block.assign([a], [left.tile])
    with block.each(b.size) as i:
        b.store(
            _swapped(i, columns, length, 1) if right.is_swapped else i, block.get(right.tile, i)
        )
    block.barrier()
    result = block.registers(kind, batch * rows * columns)
    multiply, add = ("fmul contract", "fadd contract") if float_in(kind) else ("mul", "add")
    adder = Combiner(lambda x: [block.value(f"{add} {x[0]}, {x[1].name}")], zero(kind))

    def sum_up(count: int, times: Callable[[Value, Value], str]) -> None:
        first, totals = block.k, [_Totals(block, [left.tile], adder) for _ in range(count)]
        with block.counting(length) as j:
            for n, total in enumerate(totals):
                i = block.t + (first + n) * block.threads if result.size > 1 else block.zero
                matrix, row = i // (rows * columns), i // columns % rows
                within = j * rows + row if left.is_swapped else row * length + j
                x = a.load(matrix * (rows * length) + within)
                y = b.load((matrix * length + j) * columns + i % columns)
                term = uniform(kind, block.value(times(Value(kind, x), Value(kind, y))))
                total.add([term], i, j)
        for n, total in enumerate(totals):
            block.k = first + n
            total.store([result], block.t)

    with block.each(result.size, count := min(_MOST_ACCUMULATORS, block.owned_count(result.size))):
        sum_up(count, lambda x, y: f"{multiply} {x}, {y.name}")
    if is_strong:
        is_nan = Tile(
            "i1", result.size, lambda i: block.value(f"fcmp uno {kind} {result.load(i)}, 0.0")
        )
        with block.each(result.size) as i, block.when(is_nan.at(i)):
            sum_up(1, lambda x, y: call("product", [x, y]))
    return result.tile()
