"""How a block's threads hold a tile, and the code that they run for it.

Of `T` threads, thread `t` *owns* the elements t, t + T, ... so neighbours read neighbouring memory.
All threads have each scalar.

A tile is *lazy*: it is a way to compute the element at an index, and costs nothing until a loop
needs it. So a chain of operations is one loop with no arrays, as a CUDA author would write it. It
is kept in local arrays only where it must be, and then only an element's owner can read it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from ..intrinsics.threads import BARRIER, SHARED_ADDRESS
from ..ir.nodes import Instruction
from ..ir.types import size_of
from ..kernel.nodes import Builder, If, Kernel, Loop, Region, phi
from ..thread import Shared
from .indices import Index

_DEEPEST = 40
"""A longer chain is kept, as each loop that needs it would repeat all of it."""


@dataclass(frozen=True, eq=False)
class Tile:
    type: str
    size: int
    at: Callable[[Index], str]
    """Writes the code for the element at an index, and gives its name."""
    is_owned: bool = False
    depth: int = 0


class Array(NamedTuple):
    """A tile in memory: each thread's own elements in a local array, or all in a shared one."""

    block: Block
    type: str
    size: int
    pointer: str
    is_local: bool

    def address(self, index: Index) -> str:
        at, held = (self.block.k if self.is_local else index).name, _in_memory(self.type)
        return self.block.value(f"getelementptr inbounds {held}, ptr {self.pointer}, i32 {at}")

    def load(self, index: Index) -> str:
        found = self.block.value(f"load {_in_memory(self.type)}, ptr {self.address(index)}")
        return self.block.value(f"trunc i8 {found} to i1") if self.type == "i1" else found

    def store(self, index: Index, value: str) -> None:
        value = self.block.value(f"zext i1 {value} to i8") if self.type == "i1" else value
        self.block.effect(f"store {_in_memory(self.type)} {value}, ptr {self.address(index)}")

    def tile(self) -> Tile:
        return Tile(self.type, self.size, self.load, self.is_local)


def _in_memory(kind: str) -> str:
    return "i8" if kind == "i1" else kind


class Block(Builder):
    def __init__(self, kernel: Kernel, threads: int) -> None:
        super().__init__(kernel, [])
        self.threads, self.prologue = threads, Builder(kernel, [])
        self.zero = Index(lambda text: self.once(text, lambda: self.value(text)))
        self.t = self.zero.variable(self.thread_id(0), threads)
        self.k = self.zero
        """Counts the thread's own elements, inside `each`."""
        self.shared: list[Shared] = []
        self._known: dict[Hashable, str] = {}
        self._scratch: dict[str, tuple[Shared, str]] = {}
        self._taken: dict[str, int] = {}

    def once(self, key: Hashable, write: Callable[[], str]) -> str:
        """A value is written again only where it is no longer visible."""
        if key not in self._known:
            self._known[key] = write()
        return self._known[key]

    def get(self, x: Tile, index: Index) -> str:
        return self.once((x, index), lambda: x.at(index))

    @contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        outside = dict(self._known)
        with super().inside(region):
            yield
        self._known = outside

    @contextmanager
    def when(self, condition: str) -> Iterator[If]:
        with self.inside((node := If(condition, [], [])).then):
            yield node
        self.region.append(node)

    @contextmanager
    def counting(self, end: int, step: int = 1) -> Iterator[Index]:
        """From 0, with one iteration at least."""
        node, name = Loop(self.fresh(), []), self.fresh()
        with self.inside(node.body if end > step else self.region):
            yield self.zero.variable(name, -(-end // step)) * step
            if end <= step:
                return
            later = self.value(f"add nuw nsw i32 {name}, 1")
            node.again = self.value(f"icmp ult i32 {later}, {end // step}")
        node.carried.append(phi(name, "i32", "0", later))
        self.region.append(node)

    @contextmanager
    def sharing(self, count: int, group: int = 1) -> Iterator[Index]:
        """A loop in which the groups of so many threads share out the numbers below `count`."""
        own, groups = self.t // group, self.threads // group
        if count < groups:
            with self.when(own < count):
                yield own.variable(own.name, count)
        else:
            with self.counting(count, groups) as first:
                yield first + own

    def owned_count(self, size: int) -> int:
        return max(1, size // self.threads)

    @contextmanager
    def each(self, size: int, step: int = 1) -> Iterator[Index]:
        """A loop over this thread's elements; but all threads have the one of a scalar."""
        if 1 < size < self.threads:
            with self.sharing(size) as index:
                yield index
            return
        with self.counting(self.owned_count(size), step) as self.k:
            yield self.t + self.k * self.threads if size > 1 else self.zero
        self.k = self.zero

    def lazy(
        self, kind: str, size: int, at: Callable[[Index], str], operands: Sequence[Tile] = ()
    ) -> Tile:
        depth = 1 + max((x.depth for x in operands), default=0)
        found = Tile(kind, size, at, any(x.is_owned for x in operands), depth)
        return self.kept(found) if depth > _DEEPEST else found

    def registers(self, kind: str, size: int) -> Array:
        name = f"%tile{len(self.prologue.region)}"
        self.prologue.effect(f"{name} = alloca [{self.owned_count(size)} x {_in_memory(kind)}]")
        return Array(self, kind, size, name, True)

    def kept(self, x: Tile) -> Tile:
        """Computed now."""
        self.assign([found := self.registers(x.type, x.size)], [x])
        return found.tile()

    def assign(self, targets: Sequence[Array], values: Sequence[Tile]) -> None:
        """All at one time, as the values may depend on the targets."""
        for size in dict.fromkeys(x.size for x in targets):
            pairs = [pair for pair in zip(targets, values, strict=True) if pair[0].size == size]
            with self.each(size) as index:
                found = [self.get(x, index) for _, x in pairs]
                for (target, _), value in zip(pairs, found, strict=True):
                    target.store(index, value)

    def buffer(self, kind: str, size: int, lasts: bool = False) -> Array:
        """In shared memory. Unless it `lasts`, it is scratch, which serves until the next
        `exchange`."""
        held, number = _in_memory(kind), len(self.shared)
        name = f"buffer{number}" if lasts else f"scratch_{held}"
        if name not in self._scratch:
            self.shared.append(Shared(name, 0, {held}, size_of(held)))
            pointer = self.prologue.value(f"call ptr @{SHARED_ADDRESS}(i32 {number})")
            self._scratch[name] = self.shared[-1], pointer
        (variable, pointer), start = self._scratch[name], self._taken.get(name, 0)
        self._taken[name] = start + size
        variable.bytes = max(variable.bytes or 0, (start + size) * size_of(held))
        own = self.prologue.value(f"getelementptr inbounds {held}, ptr {pointer}, i32 {start}")
        return Array(self, kind, size, own, False)

    def barrier(self) -> None:
        last = self.region[-1] if self.region else None
        if not (isinstance(last, Instruction) and last.callee == BARRIER):
            self.effect(f"call void @{BARRIER}(i32 1)")

    def exchange(self) -> None:
        """Waits until nobody reads what shared memory last held."""
        self._taken.clear()
        self.barrier()

    def anywhere(self, tiles: Sequence[Tile], lasts: bool = False) -> list[Tile]:
        """The same tiles, such that any thread can have any element."""
        if not (owned := [*dict.fromkeys(x for x in tiles if x.is_owned)]):
            return [*tiles]
        self.exchange()
        buffers = [self.buffer(x.type, x.size, lasts) for x in owned]
        self.assign(buffers, owned)
        self.barrier()
        copies = {x: buffer.tile() for x, buffer in zip(owned, buffers, strict=True)}
        return [copies.get(x, x) for x in tiles]
