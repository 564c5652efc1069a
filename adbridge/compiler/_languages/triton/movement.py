"""Operations that only say where elements come from."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from .arithmetic import Unsupported
from .block import Block, Tensor, uniform
from .ttir import Operation


def _coordinates(index: str, shape: Sequence[int]) -> list[str]:
    return [f"({index} / {math.prod(shape[a + 1 :])} % {size})" for a, size in enumerate(shape)]


def _flat(coordinates: Mapping[int, str], shape: Sequence[int]) -> str:
    terms = (f"{c} * {math.prod(shape[a + 1 :])}" for a, c in coordinates.items() if shape[a] > 1)
    return f"({' + '.join(terms) or '0u'})"


def _moved(
    block: Block, x: Operation, given: Sequence[Tensor], *forms: Callable[..., str]
) -> list[Tensor]:
    """There is a form for each result. It gets an index, and the operands."""
    if len({y.base for y in given}) > 1:
        raise Unsupported(f"{x.name} of pointers into different arrays")
    sources = block.anywhere(given)
    found = [
        block.lazy(kind, lambda i, form=form: form(i, *sources), sources, given[0].base)  # type: ignore[misc]
        for kind, form in zip(x.types, forms, strict=True)
    ]
    return [*map(block.kept, found)] if any(y.is_owned for y in given) else found


def same_order(block: Block, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
    (source,) = given if x.types[0].shape else block.anywhere(given)
    return [block.lazy(x.types[0], lambda i: block.get(source, i), [source], source.base)]


def splat(block: Block, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
    return [uniform(x.types[0], block.get(given[0]), given[0].base)]


def make_range(block: Block, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
    return [Tensor(x.types[0], lambda i: f"int({i}) + {x.attribute('start')}")]


def broadcast(block: Block, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
    """It stays lazy, as the result may be far larger than the operand."""
    (source,), kind = block.anywhere(given, lasts=True), x.types[0]

    def at(index: str) -> str:
        coordinates = dict(enumerate(_coordinates(index, kind.shape)))
        return block.get(source, _flat(coordinates, source.type.shape))

    return [block.lazy(kind, at, [source], source.base)]


def trans(block: Block, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
    order = [*map(int, x.attribute("order").split(","))]

    def at(index: str, source: Tensor) -> str:
        coordinates = dict(zip(order, _coordinates(index, x.types[0].shape), strict=True))
        return block.get(source, _flat(coordinates, source.type.shape))

    return _moved(block, x, given, at)


def join(block: Block, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
    def at(i: str, a: Tensor, b: Tensor) -> str:
        return f"{i} % 2 ? {block.get(b, f'({i} / 2)')} : {block.get(a, f'({i} / 2)')}"

    return _moved(block, x, given, at)


def cat(block: Block, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
    def at(i: str, a: Tensor, b: Tensor) -> str:
        within = f"({i} % {a.type.size})"
        return f"{i} < {a.type.size} ? {block.get(a, within)} : {block.get(b, within)}"

    return _moved(block, x, given, at)


def split(block: Block, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
    even = lambda i, pairs: block.get(pairs, f"({i} * 2)")  # noqa: E731
    return _moved(block, x, given, even, lambda i, pairs: block.get(pairs, f"({i} * 2 + 1)"))


def gather(block: Block, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
    axis = int(x.attribute("axis"))

    def at(index: str, source: Tensor, indices: Tensor) -> str:
        coordinates = dict(enumerate(_coordinates(index, indices.type.shape)))
        coordinates[axis] = f"(unsigned({block.get(indices, index)}) % {source.type.shape[axis]})"
        return block.get(source, _flat(coordinates, source.type.shape))

    return _moved(block, x, given, at)


OPERATIONS = {
    f"tt.{f.__name__}": f for f in (splat, make_range, broadcast, trans, join, cat, split, gather)
}
OPERATIONS |= dict.fromkeys(["tt.expand_dims", "tt.reshape", "tt.unsplat"], same_order)
