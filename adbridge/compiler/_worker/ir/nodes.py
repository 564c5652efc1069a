"""The immutable parts of a module, and how each is printed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from .syntax import llvm_intrinsic, map_words, names_in, symbol

CASTS = frozenset(
    "trunc zext sext fptrunc fpext fptoui fptosi uitofp sitofp bitcast ptrtoint ptrtoaddr inttoptr "
    "addrspacecast".split()
)
BINARY = frozenset(
    "add sub mul shl lshr ashr and or xor udiv sdiv urem srem fadd fsub fmul fdiv frem".split()
)
COMPARISONS = frozenset(["icmp", "fcmp"])
UNDEFINED = frozenset(["undef", "poison"])
INLINE_ASSEMBLY = "asm"
"""Stands as the callee of inline assembly. It is a keyword of C++, so no function has it."""
_ADDRESS_AT = {"load": 0, "store": 1, "atomicrmw": 0, "cmpxchg": 0}
_STORED_AT = {"store": 0, "atomicrmw": 1, "cmpxchg": 2}


class Value(NamedTuple):
    type: str
    name: str
    """Or a constant."""

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


class Parameter(NamedTuple):
    type: str
    name: str = ""
    attributes: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, [self.type, self.attributes, self.name]))


class Global(NamedTuple):
    name: str
    """With its `@`."""
    qualifiers: tuple[str, ...]
    """Its linkage, `thread_local` and the like."""
    kind: str
    """ "global", "constant" or "alias"."""
    type: str
    initialiser: str
    """Empty for a declaration."""
    options: tuple[str, ...] = ()

    def __str__(self) -> str:
        head = " ".join([*self.qualifiers, self.kind, self.type, self.initialiser]).rstrip()
        return ", ".join([f"{self.name} = {head}", *self.options])


@dataclass(frozen=True, eq=False)
class Instruction:
    """It hashes by identity, so it can be the key of what an analysis finds."""

    name: str
    opcode: str
    type: str
    """Of the result. For a store, of the value stored; for an alloca, of what it holds."""
    operands: tuple[Value, ...] = ()
    """The values that it reads, in LLVM's order: a call's arguments, a phi's alternatives."""
    flags: tuple[str, ...] = ()
    """Such as `nsw`, `contract`, `volatile`, and a call's return attributes."""
    operation: str = ""
    """An atomic's operation, or a comparison's predicate."""
    callee: str = ""
    """Without its `@`; but with its `%` for a call through a pointer."""
    labels: tuple[str, ...] = ()
    """A terminator's targets, or the blocks that a phi's alternatives come from."""
    element: str = ""
    """The type that a getelementptr indexes, or the parameter list of a variadic callee."""
    ordering: str = ""
    """An atomic access's scope and memory order."""
    options: tuple[str, ...] = ()
    """What follows the operands: an alignment, or the indices into an aggregate."""
    attributes: tuple[str, ...] = ()
    """A call's own."""
    operand_attributes: tuple[str, ...] = ()
    """For a call, those of each argument."""
    verbatim: str = ""
    """Inline assembly, or all of an instruction that the parser does not know."""
    metadata: Mapping[str, str] = field(default_factory=dict)

    def but(self, **changes: Any) -> Instruction:
        """A copy with other fields."""
        copied = object.__new__(Instruction)  # a frozen class's `__init__` takes thrice as long
        vars(copied).update(zip(FIELDS, _all_fields(self), strict=True), **changes)
        return copied

    @cached_property
    def uses(self) -> list[str]:
        """The names of the values and globals that it reads."""
        named = (x.name for x in self.operands)
        return [n for name in named for n in ([name] if name[0] in "%@" else names_in(name))]

    @property
    def result_type(self) -> str:
        if self.opcode == "cmpxchg":
            return f"{{ {self.type}, i1 }}"
        return "ptr" if self.opcode == "alloca" else self.type

    @property
    def array_size(self) -> int:
        """How many of its type an alloca holds. The number must be a constant."""
        return int(self.operands[0].name) if self.operands else 1

    @property
    def intrinsic(self) -> str | None:
        """The intrinsic of LLVM's that it calls, without `llvm.` and the types."""
        return llvm_intrinsic(self.callee) if self.callee else None

    @property
    def is_addition(self) -> bool:
        """Of integers. The optimiser writes one that cannot carry as an `or`."""
        return self.opcode == "add" or (self.opcode == "or" and "disjoint" in self.flags)

    @property
    def address_position(self) -> int | None:
        return _ADDRESS_AT.get(self.opcode)

    @property
    def address(self) -> str | None:
        """Where a load, a store or an atomic operation goes."""
        position = _ADDRESS_AT.get(self.opcode)
        return None if position is None else self.operands[position].name

    @property
    def alignment(self) -> int | None:
        """In bytes, if it states one."""
        return next((int(o.split()[1]) for o in self.options if o.startswith("align")), None)

    @property
    def stored(self) -> Value | None:
        position = _STORED_AT.get(self.opcode)
        return None if position is None else self.operands[position]

    @property
    def incoming(self) -> list[tuple[str, str]]:
        """A phi's alternatives, each with the block that it comes from."""
        return [(x.name, label) for x, label in zip(self.operands, self.labels, strict=True)]

    def with_operand(self, position: int, name: str) -> Instruction:
        operands = list(self.operands)
        operands[position] = Value(operands[position].type, name)
        return self.but(operands=tuple(operands))

    def renamed(self, names: Mapping[str, str]) -> Instruction:
        """With other operands or labels. It is the same object if none is among the `names`."""
        keys = names.keys()
        if keys.isdisjoint(self.uses) and keys.isdisjoint(self.labels) and self.callee not in keys:
            return self
        return self.but(
            operands=tuple([Value(x.type, names.get(x.name, x.name)) for x in self.operands]),
            labels=tuple([names.get(label, label) for label in self.labels]),
            callee=names.get(self.callee, self.callee),
            verbatim=self.verbatim and map_words(self.verbatim, lambda w: names.get(w, w)),
        )

    def with_words(self, change: Callable[[str], str]) -> Instruction:
        """With each word of its types and constants changed. The same object if none changes."""

        def changed(text: str) -> str:
            return text if text[:1] in "%@" else map_words(text, change)

        kind, element = changed(self.type), changed(self.element)
        operands = tuple([Value(changed(x.type), changed(x.name)) for x in self.operands])
        if (kind, element, operands) == (self.type, self.element, self.operands):
            return self
        return self.but(type=kind, element=element, operands=operands)

    @cached_property
    def _text(self) -> str:
        start = [self.opcode, *self.flags, self.operation, self._operand_text(), self.ordering]
        attached = (f"!{kind} {node}" for kind, node in self.metadata.items())
        text = ", ".join([" ".join(filter(None, start)), *self.options, *attached])
        return f"{self.name} = {text}" if self.name else text

    def __str__(self) -> str:
        return self._text

    def _operand_text(self) -> str:
        opcode, operands = self.opcode, self.operands
        if self.callee:
            return self._call_text()
        if self.verbatim:
            return self.verbatim
        if opcode in BINARY or opcode in COMPARISONS:
            return f"{operands[0]}, {operands[1].name}"
        if opcode in CASTS:
            return f"{operands[0]} to {self.type}"
        if opcode == "phi":
            return f"{self.type} " + ", ".join([f"[ {x}, {b} ]" for x, b in self.incoming])
        targets = [f"label {label}" for label in self.labels]
        if opcode == "switch":
            cases = (f"{x}, {to}" for x, to in zip(operands[1:], targets[1:], strict=True))
            return f"{operands[0]}, {targets[0]} [ {' '.join(cases)} ]"
        leading = self.type if opcode in ("load", "alloca") else self.element
        if opcode == "ret" and not operands:
            leading = "void"
        return ", ".join(filter(None, [leading, *map(str, operands), *targets]))

    def _call_text(self) -> str:
        marks = self.operand_attributes or ("",) * len(self.operands)
        pairs = zip(self.operands, marks, strict=True)
        arguments = ", ".join([str(Parameter(x.type, x.name, marked)) for x, marked in pairs])
        callee = self.verbatim or (self.callee if self.callee[0] == "%" else symbol(self.callee))
        words = [self.type, self.element, f"{callee}({arguments})", *self.attributes]
        return " ".join(filter(None, words))


FIELDS = tuple(Instruction.__dataclass_fields__)
_all_fields = attrgetter(*FIELDS)
