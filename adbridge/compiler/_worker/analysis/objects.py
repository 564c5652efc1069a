"""Points-to analysis, and activity analysis: which values have a derivative.

An *object* is a parameter's array, a `__shared__` variable, a local array or a constant. Both
analyses ignore the order of the instructions, so they may say too much, but never too little.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, Protocol

from ..._abi.dtypes import FLOATS
from ..intrinsics.opaque import is_opaque
from ..intrinsics.table import INTRINSICS, primitive_of
from ..intrinsics.threads import FLOAT_SHUFFLES, SHARED_ADDRESS
from ..ir.cfg import closure
from ..ir.function import Function
from ..ir.nodes import Instruction
from ..ir.syntax import names_in
from ..ir.types import float_in, is_integer

UNKNOWN = "?"
"""Stands for any object, as for a pointer that was made from an integer."""


class Access(NamedTuple):
    pointer: str
    position: int
    """The pointer's, among the operands."""
    reads: bool
    writes: bool


def is_block_move(x: Instruction) -> bool:
    return x.callee.startswith(("llvm.memcpy", "llvm.memmove", "llvm.memset"))


def accesses(x: Instruction) -> Iterator[Access]:
    if (at := x.address_position) is not None:
        yield Access(x.operands[at].name, at, x.opcode in ("load", "cmpxchg"), x.opcode != "load")
    elif is_block_move(x):
        yield Access(x.operands[0].name, 0, False, True)
        if x.operands[1].type == "ptr":
            yield Access(x.operands[1].name, 1, True, False)


def _has_pointers(x: Instruction) -> bool:
    return x.opcode == "alloca" or x.type == "ptr" or is_block_move(x)


class Body(Protocol):
    """A function's, as a control-flow graph or in the kernel IR."""

    @property
    def parameter_names(self) -> list[str]: ...

    def __iter__(self) -> Iterator[Instruction]: ...


class Objects:
    def __init__(self, function: Body, rules: Collection[str] = ()) -> None:
        """`rules` are the functions that are called and not inlined."""
        self._body = function
        self._targets: dict[str, set[str]] = defaultdict(set)
        self._held: dict[str, set[str]] = defaultdict(set)
        """The objects that the pointers stored in an object may point into."""
        self._rules = [x for x in function if x.callee in rules]
        for name in function.parameter_names:
            self._targets[name] = {name}
        code = [*filter(_has_pointers, function)]
        known = None
        while known != (known := sum(map(len, [*self._targets.values(), *self._held.values()]))):
            for x in code:
                self._visit(x)
        passed = [o for x in self._rules for v in x.operands for o in self(v.name)]
        self.in_rules = closure(passed, lambda name: self._held[name])
        """What a rule can reach."""

    @property
    def function(self) -> Function:
        assert isinstance(self._body, Function)
        return self._body

    def __call__(self, pointer: str) -> set[str]:
        if pointer.startswith("%"):
            return self._targets.get(pointer, set())
        return {name for name in names_in(pointer) if name[0] == "@"}

    def _visit(self, x: Instruction) -> None:
        if x.opcode == "alloca" or x.callee in ("malloc", SHARED_ADDRESS):
            self._targets[x.name].add(x.name)
        elif x.opcode == "store" and x.type == "ptr":
            for name in self(x.operands[1].name):
                self._held[name] |= self(x.operands[0].name)
        elif is_block_move(x):
            for name in self(x.operands[0].name):
                self._held[name] |= {o for s in self(x.operands[1].name) for o in self._held[s]}
        elif x.opcode == "load" and x.type == "ptr":
            for name in list(self(x.operands[0].name)):
                self._targets[x.name] |= self._held[name] if name[0] == "%" else {UNKNOWN}
        elif x.opcode in ("getelementptr", "phi", "select", "freeze") and x.type == "ptr":
            for operand in x.operands:
                self._targets[x.name] |= self(operand.name) if operand.type == "ptr" else set()
        elif x.name and x.type == "ptr":
            self._targets[x.name].add(UNKNOWN)

    def touched(self, x: Instruction) -> set[str]:
        """The objects that an instruction may read or write."""
        return {name for access in accesses(x) for name in self(access.pointer)}

    def holders(self, name: str) -> list[str]:
        """The objects in which a pointer to this one may be stored."""
        return [holder for holder, held in self._held.items() if name in held]

    def holds_pointers(self, names: Collection[str]) -> bool:
        return any(self._held.get(name) for name in names)

    def is_complete(self) -> bool:
        """Whether the objects of every access are known."""
        pointers = (a.pointer for x in self._body for a in accesses(x) if a.pointer[0] == "%")
        return all(self(pointer) and UNKNOWN not in self(pointer) for pointer in pointers)

    def private(self) -> set[str]:
        """The thread's own: its local arrays, and its storage."""
        return {x.name for x in self._body if x.opcode == "alloca" or x.callee == "malloc"}

    def read(self) -> set[str]:
        found = (a.pointer for x in self._body for a in accesses(x) if a.reads)
        return {name for pointer in found for name in self(pointer)} | self.in_rules

    def written(self) -> set[str]:
        """By the body's own instructions, and not by the rules that it calls."""
        found = (a.pointer for x in self._body for a in accesses(x) if a.writes)
        return {name for pointer in found for name in self(pointer)}

    def choices(self) -> Iterator[set[str]]:
        """The objects of each pointer that may point into several."""
        yield from (found for found in self._targets.values() if len(found) > 1)

    def active(self, sources: Collection[str]) -> set[str]:
        """The objects and the floats that may depend on the floats in `sources`."""
        flows: dict[str, set[str]] = defaultdict(set)
        for x in self._body:
            for origin, reached in self._flows(x):
                for name in origin:
                    flows[name] |= reached
        return closure(sources, lambda name: flows[name])

    def sources(self) -> dict[str, set[str]]:
        """For each float and object, those that its derivative directly depends on."""
        found: dict[str, set[str]] = defaultdict(set)
        for x in self._body:
            for origin, reached in self._flows(x):
                for name in reached:
                    found[name] |= origin
        return found

    def _flows(self, x: Instruction) -> Iterator[tuple[set[str], set[str]]]:
        if x in self._rules:
            yield self.in_rules, self.in_rules
        elif x.callee in FLOAT_SHUFFLES:  # lanes may come together from different calls
            yield {x.operands[1].name}, {f"shuffled {x.type}"}
            yield {f"shuffled {x.type}"}, {x.name}
        elif is_block_move(x):
            yield self(x.operands[1].name), self(x.operands[0].name)
        elif x.address:
            if x.stored and not is_integer(x.type) and x.type != "ptr":
                yield {x.stored.name}, self(x.address)
            if x.name and not is_integer(x.type) and x.type != "ptr":
                yield self(x.address), {x.name}
        elif x.name and x.opcode != "alloca" and not is_integer(x.type) and x.type != "ptr":
            name = primitive_of(x)
            if not (name and INTRINSICS[name].partials is None) and not is_opaque(x):
                yield {v.name for v in x.operands if v.type != "ptr"}, {x.name}


def floats_held(objects: Objects, declared: Mapping[str, set[str]]) -> dict[str, set[str]]:
    """The float types of each object: those of its declaration, and those it is accessed as."""
    found = defaultdict(set, {name: kinds & FLOATS.keys() for name, kinds in declared.items()})
    for x in objects.function:
        if x.address and (kind := float_in(x.type)):
            for name in objects(x.address):
                found[name].add(kind)
    return found
