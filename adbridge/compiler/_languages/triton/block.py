"""Tensors, and the C++ that a block's threads run for them.

Of `T` threads, thread `t` *owns* the elements t, t + T, ... of a tensor, so neighbours read
neighbouring memory. All threads have each scalar, and a tensor smaller than the block repeats.

A tensor is *lazy*: it is a way to compute the element at an index, and costs nothing until a loop
needs it. So a chain of operations is one loop with no arrays, as a CUDA author would write it. It
is kept in local arrays only where it must be, and then only an element's owner can read it.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..._abi.dtypes import DTYPES
from .arithmetic import c_type
from .ttir import Type

_DEEPEST = 40
"""A longer chain is kept, as each loop that needs it would repeat all of it."""


class Base(NamedTuple):
    """What a pointer's offset counts from."""

    variable: str
    dtype: str
    arrays: frozenset[str]
    """The arguments that it may point into."""


@dataclass(frozen=True, eq=False)
class Tensor:
    type: Type
    at: Callable[[str], str]
    """Gives an expression for the element at a flat index. It may write statements first."""
    is_owned: bool = False
    depth: int = 0
    base: Base | None = None

    @property
    def element(self) -> str:
        return self.type.element


def uniform(kind: Type, value: str, base: Base | None = None) -> Tensor:
    """All its elements are this constant."""
    return Tensor(kind, lambda _: value, base=base)


class Block:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.lines: list[str] = []
        self.place: tuple[str, int] | None = None
        """The line of Python that is being translated."""
        self._numbers = itertools.count()
        self._known: dict[tuple[Tensor, str], str] = {}
        self._shared: dict[str, tuple[str, int]] = {}
        self._taken: dict[str, int] = {}

    def name(self) -> str:
        return f"v{next(self._numbers)}"

    def write(self, line: str) -> None:
        if self.place:
            self.lines.append(f"#line {self.place[1]} {json.dumps(self.place[0])}")
        self.lines.append(line)

    def let(self, kind: str, expression: str, const: str = "const ") -> str:
        self.write(f"{kind} {const}{(name := self.name())} = {expression};")
        return name

    def variable(self, element: str, start: str = "0") -> str:
        return self.let(c_type(element), start, const="")

    def barrier(self) -> None:
        self.write("__syncthreads();")

    @contextmanager
    def within(self, head: str) -> Iterator[None]:
        """A compound statement."""
        outside = dict(self._known)
        self.write(f"{head} {{")
        yield
        self.write("}")
        self._known = outside

    @contextmanager
    def counting(self, start: str | int, end: int, step: int = 1) -> Iterator[str]:
        i = self.name()
        with self.within(f"for (unsigned {i} = {start}; {i} < {end}; {i} += {step})"):
            yield i

    @contextmanager
    def each(self, size: int, once: bool = False) -> Iterator[str]:
        """A loop over this thread's elements; `k` counts them. With `once`, none is repeated."""
        count = self.owned_count(size)
        head = f"for (unsigned k = 0; k < {count}; k++)" if count > 1 else ""
        with self.within(f"if (t < {size})" if once and size < self.threads else head):
            if count == 1:
                self.write("const unsigned k = 0;")
            repeats = size < self.threads and not once
            yield self.let("unsigned", f"t % {size}" if repeats else f"t + k * {self.threads}")

    def owned_count(self, size: int) -> int:
        return max(1, size // self.threads)

    def get(self, x: Tensor, index: str = "0") -> str:
        """A variable with that element."""
        if (x, index) not in self._known:
            name = self.let(c_type(x.element), x.at(index))
            self._known[x, index] = name
        return self._known[x, index]

    def lazy(
        self,
        kind: Type,
        at: Callable[[str], str],
        operands: Sequence[Tensor] = (),
        base: Base | None = None,
    ) -> Tensor:
        """A scalar is computed at once."""
        place = self.place

        def at_its_line(index: str) -> str:
            outer, self.place = self.place, place
            found = self.let(c_type(kind.element), at(index))
            self.place = outer
            return found

        if not kind.shape:
            return uniform(kind, at_its_line("0"), base)
        depth = 1 + max((x.depth for x in operands), default=0)
        found = Tensor(kind, at_its_line, any(x.is_owned for x in operands), depth, base)
        return self.kept(found) if depth > _DEEPEST else found

    def registers(self, kind: Type, base: Base | None = None) -> tuple[str, Tensor]:
        """A local array's declaration, and the tensor that it holds. That has an lvalue at each of
        the thread's own indices."""
        name = self.name()
        declaration = f"{c_type(kind.element)} {name}[{self.owned_count(kind.size)}];"
        return declaration, Tensor(
            kind, lambda _: f"{name}[{'k' if kind.shape else 0}]", bool(kind.shape), 0, base
        )

    def kept(self, x: Tensor) -> Tensor:
        """Computed now."""
        declaration, found = self.registers(x.type, x.base)
        self.write(declaration)
        with self.each(x.type.size) as index:
            self.write(f"{found.at(index)} = {self.get(x, index)};")
        return found

    def buffer(self, kind: Type, base: Base | None = None, lasts: bool = False) -> Tensor:
        """In shared memory, with an lvalue at each index. Unless it `lasts`, it is scratch, which
        serves until the next `exchange`."""
        held = c_type(kind.element)
        name = self.name() if lasts else f"scratch_{held.replace(' ', '_')}"
        start = self._taken.get(name, 0)
        self._taken[name] = end = start + kind.size
        self._shared[name] = held, max(end, self._shared.get(name, ("", 0))[1])
        return Tensor(kind, lambda index: f"{name}[{start} + {index}]", base=base)

    def exchange(self) -> None:
        """Waits until nobody reads what shared memory last held."""
        self._taken.clear()
        self.barrier()

    def staged(self, tensors: Sequence[Tensor], lasts: bool = False) -> list[Tensor]:
        """Copies in shared memory, where any thread can read any element."""
        self.exchange()
        found = [self.buffer(x.type, x.base, lasts) for x in tensors]
        self.assign(found, tensors, once=True)
        self.barrier()
        return found

    def assign(
        self, targets: Sequence[Tensor], values: Sequence[Tensor], once: bool = False
    ) -> None:
        """All at one time, as the values may depend on the targets."""
        for size in dict.fromkeys(x.type.size for x in values):
            pairs = [
                pair for pair in zip(targets, values, strict=True) if pair[1].type.size == size
            ]
            with self.each(size, once) as index:
                found = [self.get(x, index) for _, x in pairs]
                for (target, _), value in zip(pairs, found, strict=True):
                    self.write(f"{target.at(index)} = {value};")

    def anywhere(self, tensors: Sequence[Tensor], lasts: bool = False) -> list[Tensor]:
        """The same tensors, such that any thread can have any element."""
        owned = [*dict.fromkeys(x for x in tensors if x.is_owned)]
        copies = dict(zip(owned, self.staged(owned, lasts) if owned else (), strict=True))
        return [copies.get(x, x) for x in tensors]

    def shared_declarations(self) -> list[str]:
        return [f"__shared__ {kind} {name}[{size}];" for name, (kind, size) in self._shared.items()]


class Variables:
    """Values that come from more than one place: a loop's, or the results of a branch."""

    def __init__(self, block: Block, merge: Callable[[frozenset[str]], None]) -> None:
        """They are declared here, once the first assignment has shown their types. `merge` is told
        the arrays that one pointer may point into."""
        self._block, self._merge, self._line = block, merge, len(block.lines)
        self._held: list[Tensor] | None = None
        block.lines.append("")

    def assign(self, values: Sequence[Tensor]) -> None:
        block = self._block
        if self._held is None:
            self._held = [*map(self._declared, values)]
        pairs = [
            (x.base, y.base) for x, y in zip(self._held, values, strict=True) if x.base and y.base
        ]
        bases = [block.let("auto", new.variable) for _, new in pairs]
        block.assign(self._held, values)
        for (own, new), variable in zip(pairs, bases, strict=True):
            block.write(f"{own.variable} = {variable};")
            self._merge(own.arrays | new.arrays)

    def _declared(self, x: Tensor) -> Tensor:
        base = x.base and x.base._replace(variable=self._block.name())
        declaration, held = self._block.registers(x.type, base)
        self._block.lines[self._line] += declaration + (
            f"{DTYPES[base.dtype].cuda}* {base.variable};" if base else ""
        )
        return held

    def read(self) -> list[Tensor]:
        """A tensor is valid until the next assignment."""

        def now(x: Tensor) -> Tensor:
            base = x.base and x.base._replace(variable=self._block.let("auto", x.base.variable))
            return (
                replace(x, base=base) if x.type.shape else self._block.lazy(x.type, x.at, base=base)
            )

        return [*map(now, self._held or ())]
