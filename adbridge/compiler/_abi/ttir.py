"""A kernel in Triton's IR, TTIR, with no trace of the machine that it was made on."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

STRING = r'"(?:\\.|[^"\\])*"'
NAME = r"%[\w.$-]+(?:#\d+)?"
BYTE_FLOATS = {"float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5"}
TYPES = {"bool": "u1", "bfloat16": "bf16", **{f"float{n}": f"fp{n}" for n in (16, 32, 64)}}
"""As a kernel's signature has them, by NumPy's names."""
TYPES |= {f"{kind}{n}": f"{kind[0]}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)}
TYPES |= BYTE_FLOATS


class Type(NamedTuple):
    shape: tuple[int, ...]
    element: str
    """Such as "f32", "i1" or "!tt.ptr<f16>"."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def pointee(self) -> str:
        """Empty unless its elements are pointers."""
        return self.element[8:-1] if self.element.startswith("!tt.ptr<") else ""


@dataclass
class BasicBlock:
    label: str = ""
    arguments: list[str] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)


@dataclass
class Operation:
    name: str
    text: str
    """The rest of its first line."""
    results: list[str]
    operands: list[str]
    makers: list[str]
    """For each operand, the name of the operation that defines it; empty for a block's argument."""
    regions: list[list[BasicBlock]] = field(default_factory=list)
    types: list[Type] = field(default_factory=list)
    place: tuple[str, int] | None = None
    """The file and line of the user's Python."""

    def attribute(self, name: str, default: str = "") -> str:
        found = re.search(rf'\b{name} = (?:"([^"]*)"|array<\w+: ([^>]*)>|([\w-]+))', self.text)
        return next(filter(None, found.groups()), "") if found else default

    @property
    def keyword(self) -> str:
        """The first word, such as a comparison's predicate."""
        return re.findall(r"\w+", self.text)[0]

    @property
    def symbol(self) -> str:
        """The name of the function that it defines or calls."""
        name: str = re.findall(rf"@({STRING}|[^(]+)", self.text)[0]
        return name

    def walk(self) -> Iterator[Operation]:
        """Those inside it, and then itself."""
        for block in (block for region in self.regions for block in region):
            for x in block.operations:
                yield from x.walk()
        yield self

    @property
    def is_scalar_integer_atomic(self) -> bool:
        """As of a lock, or of a counter."""
        is_atomic = self.name in ("tt.atomic_rmw", "tt.atomic_cas")
        return is_atomic and not self.types[0].shape and self.types[0].element[0] == "i"

    @property
    def spins(self) -> bool:
        """Whether it is a loop that only waits for such an atomic."""
        inside = [*self.walk()][:-1] if self.name == "scf.while" else []
        works = any(x.name in ("tt.store", "tt.call", "scf.while", "scf.for") for x in inside)
        return not works and any(x.is_scalar_integer_atomic for x in inside)


@dataclass(frozen=True)
class TritonProgram:
    functions: tuple[Operation, ...] = field(hash=False)
    """The kernel comes first."""
    threads: int
    """In the block that runs one program."""
    may_overlap: bool
    """Two arguments may be one array."""
    is_serial: bool = False
    """One block runs all the programs in turn. The grid's sizes are the last three numbers."""

    def operations(self) -> Iterator[Operation]:
        return (x for function in self.functions for x in function.walk())

    @property
    def division_of_work(self) -> list[tuple[str, ...]]:
        """The arithmetic on scalars by which a program finds its part, with the constants."""
        known, found = dict[str, str](), list[tuple[str, ...]]()
        for x in self.operations():
            if x.name == "arith.constant":
                known[x.results[0]] = x.text
            elif len(x.types) == 1 and not (x.types[0].shape or x.regions):
                given = [known.get(name, "") for name in x.operands]
                if x.name == "tt.get_program_id" or any(text.startswith("#") for text in given):
                    known[x.results[0]] = f"#{len(found)}"
                    found.append((x.name, *given))
        return found

    @property
    def depends_on_order(self) -> bool:
        """Whether its programs take a lock, or use what a counter gives them."""
        used = {name for x in self.operations() for name in x.operands}
        return any(x.is_scalar_integer_atomic and x.results[0] in used for x in self.operations())


def names_in(text: str) -> list[str]:
    return re.findall(NAME, re.sub(STRING, "", text))
