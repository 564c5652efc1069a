"""The kernel launches that carry a plan out on a GPU, as data, for Python and for XLA.

They refer to *arrays* by number: first the plan's entries, then the loop storage, and then the
word in which a thread reports that it ran out of that.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

_WORD = 8


class Image(NamedTuple):
    """A compiled kernel, and how it must be launched."""

    cubin: bytes
    ptx: bytes
    name: str
    block: tuple[int, ...]
    shared: int
    """A block's bytes of dynamic shared memory."""
    is_cooperative: bool = False


class Address(NamedTuple):
    array: int
    offset: int = 0


class Parameter(NamedTuple):
    content: bytes
    addresses: tuple[tuple[int, int], ...] = ()
    """The places of some of its words, each with the array whose address is to be added there."""

    @classmethod
    def of(cls, words: Iterable[int | Address], rest: bytes = b"") -> Parameter:
        given = [*words]
        numbers = (x.offset if isinstance(x, Address) else x for x in given)
        places = ((at, x.array) for at, x in enumerate(given) if isinstance(x, Address))
        return cls(b"".join(x.to_bytes(_WORD, "little") for x in numbers) + rest, tuple(places))

    def at(self, addresses: Sequence[int]) -> bytes:
        if not self.addresses:
            return self.content
        words = memoryview(content := bytearray(self.content)).cast("Q")
        for place, array in self.addresses:
            words[place] += addresses[array]
        return bytes(content)

    def moved(self, places: Sequence[Address]) -> Parameter:
        """For arrays that are these parts of others."""
        pairs = tuple((word, places[array].array) for word, array in self.addresses)
        return Parameter(self.at([x.offset for x in places]), pairs)


class Run(NamedTuple):
    grid: tuple[int, ...]
    parameters: tuple[Parameter, ...]


class Schedule(NamedTuple):
    image: Image
    runs: tuple[Run, ...]
    storage: int = 0
    """Its bytes. The runs take turns, so they share it."""
