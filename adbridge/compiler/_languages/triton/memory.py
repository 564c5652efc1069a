"""Pointers, loads, stores and atomics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

from ..._abi.dtypes import DTYPES, FLOAT_DTYPES
from .arithmetic import FLOATS, Unsupported, c_type
from .block import Base, Block, Tensor
from .ttir import Operation

_ATOMICS = {"fadd": "Add", "add": "Add", "and": "And", "or": "Or", "xor": "Xor", "exch": "Exch"}
_ATOMICS |= {"max": "Max", "min": "Min", "umax": "Max", "umin": "Min", "cas": "CAS"}


def base_of(pointer: Tensor) -> Base:
    assert pointer.base
    return pointer.base


class Memory:
    """A load from an array that never changes is lazy. Others, and all writes, happen in order."""

    def __init__(self, block: Block, changing: Collection[str], revisited: Collection[str]) -> None:
        """Different threads may come to one element of the arrays that are `revisited`."""
        self.block, self._changing, self._revisited = block, changing, revisited
        self.read: set[str] = set()
        self.written: Counter[str] = Counter()
        """By how many operations."""

    def addptr(self, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
        block, (pointer, step) = self.block, given
        at = lambda i: f"{block.get(pointer, i)} + {block.get(step, i)}"  # noqa: E731
        return [block.lazy(x.types[0], at, given, pointer.base)]

    def cast(self, x: Operation, pointer: Tensor) -> Tensor:
        block, base, element = self.block, base_of(pointer), x.types[0].element[8:-1]
        dtype = FLOATS[element].name if element in FLOATS else f"int{max(8, int(element[1:]))}"
        old, new = DTYPES[base.dtype], DTYPES[dtype]
        if old.bytes == new.bytes and FLOAT_DTYPES.keys().isdisjoint([old.name, new.name]):
            return block.lazy(x.types[0], lambda i: block.get(pointer, i), [pointer], base)
        if pointer.type.shape and old.bytes < new.bytes:
            raise Unsupported("a cast of a tensor of pointers to a wider type")
        start, scale = (
            ("0", old.bytes // new.bytes) if pointer.type.shape else (block.get(pointer), 0)
        )
        moved = Base(
            block.let("auto", f"({new.cuda}*)({base.variable} + {start})"), dtype, base.arrays
        )
        return block.lazy(
            x.types[0], lambda i: f"{block.get(pointer, i)} * {scale}", [pointer], moved
        )

    def _element(self, pointer: Tensor, index: str) -> str:
        return f"{base_of(pointer).variable}[{self.block.get(pointer, index)}]"

    def _in_order(self, pointer: Tensor) -> None:
        if not base_of(pointer).arrays.isdisjoint(self._revisited):
            self.block.barrier()

    def load(self, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
        block, (pointer, *guard) = self.block, given
        self.read |= base_of(pointer).arrays

        def at(index: str) -> str:
            value = f"({c_type(x.types[0].element)}){self._element(pointer, index)}"
            mask, other, *_ = *(block.get(y, index) for y in guard), "0", "0"
            return f"{mask} ? {value} : {other}" if guard else value

        self._in_order(pointer)
        found = block.lazy(x.types[0], at, given)
        is_steady = base_of(pointer).arrays.isdisjoint(self._changing) or not found.type.shape
        return [found if is_steady else block.kept(found)]

    def store(self, _: Operation, given: Sequence[Tensor]) -> list[Tensor]:
        block, (pointer, value, *mask) = self.block, given
        self.written.update(base_of(pointer).arrays)
        self._in_order(pointer)
        with block.each(pointer.type.size, once=True) as index:
            target, kind = self._element(pointer, index), DTYPES[base_of(pointer).dtype].cuda
            test = "".join(f"if ({block.get(y, index)}) " for y in mask)
            block.write(f"{test}{target} = ({kind}){block.get(value, index)};")
        return []

    def atomic(self, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
        """One on integers may be a lock, so it orders all the program's other accesses."""
        block, (pointer, *operands), element = self.block, given, x.types[0].element
        name = "cas" if x.name == "tt.atomic_cas" else x.keyword
        count, is_float = 1 + (name == "cas"), element in FLOATS
        if element in ("i1", "i8", "i16") or (is_float and name == "cas"):
            raise Unsupported(f"the atomic {name} on {element}")
        kind = DTYPES[base_of(pointer).dtype].cuda
        if not is_float:
            kind = "unsigned " * (name not in ("max", "min")) + c_type(element)
        self.written.update(base_of(pointer).arrays)
        is_ordered = not is_float and "relaxed" not in x.text
        if is_ordered:
            block.write("__threadfence();")
        if is_ordered or x.is_used:
            block.exchange()
        else:
            self._in_order(pointer)
        old = block.buffer(x.types[0]) if x.is_used else None
        with block.each(pointer.type.size, once=True) as index:
            values = [f"({kind}){block.get(y, index)}" for y in operands[:count]]
            address = f"({kind}*)&{self._element(pointer, index)}"
            call = f"atomic{_ATOMICS[name]}({', '.join([address, *values])})"
            mask = "".join(block.get(y, index) for y in operands[count:]) or "true"
            found = f"{old.at(index)} = {mask} ? ({c_type(element)}){call} : 0" if old else ""
            block.write(f"{found or f'if ({mask}) {call}'};")
        if is_ordered:
            block.write("__threadfence();")
        if is_ordered or old:
            block.barrier()
        return [block.kept(old) if old else block.lazy(x.types[0], lambda _: "0")]
