"""Fewer and cheaper operations on tiles. A transposed factor of a product costs next to nothing,
while any other transpose goes through shared memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from ..intrinsics.formulas import Formula, Term
from ..intrinsics.tiles import DOTS, Kind, TileOperation, call, tile_operation
from ..ir.nodes import Instruction, Value
from ..kernel import simplify
from ..kernel.nodes import Builder, Kernel, Region, substitute_own, walk


def simplify_tiles(kernel: Kernel) -> None:
    _Simplifier(kernel).region(kernel.body)
    simplify.share_values(kernel)
    simplify.remove_dead_code(kernel)


def _shares(build: Builder, operation: TileOperation) -> str:
    """The elements that tie share evenly. It was one operation so far, so that no tape could hold
    the maximum while the elements were computed again, and perhaps rounded otherwise."""
    (x,), (*axis, is_minimum) = operation.operands, operation.numbers
    f = Formula(x.type, build.value)

    def spread(kind: Kind, name: str, then: Callable[[Term], Term]) -> Term:
        total = then(f.emit(call(kind, x.type, [Value(x.type, name)], *axis)))
        return f.emit(call(Kind.REPEAT, x.type, [Value(x.type, total.name)], *axis))

    best = spread(Kind.MIN if is_minimum else Kind.MAX, x.name, lambda y: y)
    ties = f.call("smaller" if is_minimum else "larger", Term(x.name, f), best)
    return f.call("product", ties, spread(Kind.SUM, ties.name, lambda count: 1 / count)).name


class _Simplifier:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._uses = Counter(name for node in walk(kernel.body) for name in node.uses)
        self._known: dict[str, tuple[TileOperation, Region]] = {}
        self._values: dict[str, str] = {}

    def region(self, region: Region) -> None:
        nodes, region[:] = [*region], []
        build = Builder(self._kernel, region)
        for node in nodes:
            if not isinstance(node, Instruction):
                for inner in node.regions:
                    self.region(inner)
                substitute_own(node, self._values)
            elif operation := tile_operation(node := node.renamed(self._values)):
                if operation.kind is Kind.SWAP:
                    found = self._swapped(build, operation.operands[0], *operation.numbers)
                    self._values[node.name] = found.name
                    self._uses[found.name] += self._uses[node.name]
                    continue
                if operation.kind is Kind.SHARES:
                    self._values[node.name] = _shares(build, operation)
                    continue
                self._known[node.name] = operation, region
            region.append(node)

    def _written(self, build: Builder, kind: str, operation: TileOperation) -> Value:
        name = build.value(call(operation.kind, kind, operation.operands, *operation.numbers))
        self._known[name] = operation, build.region
        return Value(kind, name)

    def _swapped(self, build: Builder, x: Value, *sizes: int) -> Value:
        outer, rows, columns, inner = sizes
        if 1 in (rows, columns):
            return x
        if x.name in self._known:
            (kind, operands, numbers), home = self._known[x.name]
            if kind is Kind.SWAP and numbers == (outer, columns, rows, inner):
                return operands[0]
            is_alone = self._uses[x.name] == 1 and home is build.region
            if kind in DOTS and is_alone and (*numbers[:2], numbers[3], 1) == sizes:
                (left, right), length = operands, numbers[2]
                factors = (
                    self._swapped(build, right, outer, length, columns, 1),
                    self._swapped(build, left, outer, rows, length, 1),
                )
                product = TileOperation(kind, factors, (outer, columns, length, rows))
                return self._written(build, x.type, product)
        return self._written(build, x.type, TileOperation(Kind.SWAP, (x,), sizes))
