"""A function of LLVM IR as blocks of instructions, for the passes that rewrite it.

An instruction keeps the text of its operands, and parses what a pass asks for. So whatever LLVM
prints can pass through, and the verifier decides what is allowed. Every value must have a name.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

from .ir import NAME

FLOATS = {"half": 2, "float": 4, "double": 8}
"""The floating-point types, and their bytes."""
CASTS = frozenset(
    "trunc zext sext fptrunc fpext fptoui fptosi uitofp sitofp bitcast ptrtoint ptrtoaddr inttoptr "
    "addrspacecast".split()
)
BINARY = frozenset(
    "add sub mul shl lshr ashr and or xor udiv sdiv urem srem fadd fsub fmul fdiv frem".split()
)
_NAME = re.compile(NAME)
_LINE = re.compile(rf"\s*(?:({NAME}) = )?(?:(?:tail|notail|musttail) )?(\w+) ?(.*)")
_METADATA = re.compile(r", !([\w.]+) (!\d+)")
_TOKEN = re.compile(r'"[^"]*"|[(\[<{]|[)\]>}]|[, ]')
_NESTS = re.compile(r'[(\[<{"]')
_TYPE_START = re.compile(r"(void|half|float|double|ptr|i\d+|token|metadata|label)$|[%<\[{]")
_VALUE_START = re.compile(
    r"[-%@<\[{!\d]|(true|false|null|undef|poison|zeroinitializer|getelementptr|splat|\w+to\w+)$"
)
_SWITCH_CASES = re.compile(r"\[\n(.*?)\n  \]", re.S)
_DIRECT_CALL = re.compile(r'[^@%"]*@([-\w.$]+)\(')
_DEFINITION = re.compile(rf"^define [^@]*({NAME})\(.*\n(?:[^}}\n].*\n|\n)*}}$", re.M)


class Value(NamedTuple):
    type: str
    name: str
    """Or a constant."""

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def split(text: str, separator: str = ",") -> list[str]:
    """At the separators that lie outside brackets and quotes."""
    if not _NESTS.search(text):
        return [part for part in map(str.strip, text.split(separator)) if part]
    parts, start, depth = [], 0, 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in "([<{") - (token[0] in ")]>}")
        if token[0] == separator and not depth:
            parts.append(text[start : token.start()].strip())
            start = token.end()
    return [part for part in [*parts, text[start:].strip()] if part]


@cache
def typed(text: str) -> Value:
    """The type and the value of an operand, without the flags and attributes around them."""
    words = split(re.sub(r"\balign \d+", "", text), " ")
    words = [*itertools.dropwhile(lambda word: not _TYPE_START.match(word), words)] or [""]
    rest = itertools.dropwhile(lambda word: not _VALUE_START.match(word), words[1:])
    return Value(words[0], " ".join(rest))


def is_integer(kind: str) -> bool:
    """Whether it is an integer type, or a vector of one."""
    return bool(re.fullmatch(r"(<\d+ x )?i\d+>?", kind))


def float_in(kind: str) -> str | None:
    """The float type itself, or the element of a vector of floats."""
    found = re.fullmatch(r"(?:<\d+ x )?(half|float|double)>?", kind)
    return found[1] if found else None


@dataclass(frozen=True, eq=False)
class Instruction:
    name: str
    opcode: str
    text: str
    """What follows the opcode."""
    metadata: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, line: str, metadata: Mapping[str, str] | None = None) -> Instruction:
        attached = _METADATA.findall(line) if "!" in line else ()
        found = _LINE.fullmatch(_METADATA.sub("", line) if attached else line)
        assert found is not None, line
        return cls(found[1] or "", found[2], found[3], metadata or dict(attached))

    def __str__(self) -> str:
        attached = "".join([f", !{kind} {node}" for kind, node in self.metadata.items()])
        return f"  {self.name and self.name + ' = '}{self.opcode} {self.text}{attached}"

    @property
    def uses(self) -> list[str]:
        return _NAME.findall(self.text)

    @cached_property
    def _call(self) -> tuple[str, str, str]:
        """A call's result type, its callee, and its arguments."""
        words = split(self.text, " ")
        at = max(i for i, word in enumerate(words) if re.match(rf'({NAME}|".*")\(', word))
        callee, arguments = re.split(r"\(", words[at], maxsplit=1)
        return typed(" ".join(words[:at])).type, callee, arguments[:-1]

    @property
    def callee(self) -> str:
        """Without its `@`. Empty if this is no call."""
        if self.opcode != "call":
            return ""
        direct = _DIRECT_CALL.match(self.text)
        return direct[1] if direct else self._call[1].lstrip("@").strip('"')

    @cached_property
    def operands(self) -> list[Value]:
        """The values that it reads: a load's pointer, a call's arguments, a phi's alternatives."""
        if self.opcode == "call":
            return [typed(part) for part in split(self._call[2])]
        if self.opcode == "phi":
            return [Value(self.type, value) for value, _ in self.incoming]
        if self.opcode in CASTS:
            return [typed(self.text.rpartition(" to ")[0])]
        parts = split(self.text)
        if self.opcode in (*BINARY, "icmp", "fcmp"):
            first = typed(parts[0])
            return [first, Value(first.type, parts[1])]
        parts = [re.sub(r" (syncscope\S+ )?(monotonic|seq_cst).*", "", part) for part in parts]
        return [x for x in map(typed, parts) if x.name and x.type != "label"]

    @cached_property
    def incoming(self) -> list[tuple[str, str]]:
        """A phi's alternatives, each with the block that it comes from."""
        edges = [split(part, " ")[-1][1:-1] for part in split(self.text)]
        return [(value, block) for value, block in map(split, edges)]

    @cached_property
    def type(self) -> str:
        """Of the result. For a store, of the value stored; for an alloca, of what it holds."""
        if self.opcode == "call":
            return self._call[0]
        if self.opcode in CASTS:
            return self.text.rpartition(" to ")[2]
        if self.opcode in ("select", "atomicrmw", "cmpxchg"):
            return self.operands[1].type
        if self.opcode == "extractelement":
            return self.operands[0].type.partition(" x ")[2][:-1]
        fixed = {"icmp": "i1", "fcmp": "i1", "getelementptr": "ptr"}
        return fixed.get(self.opcode) or typed(split(self.text or "void")[0]).type

    @property
    def address(self) -> str | None:
        """Where a load, a store or an atomic operation goes."""
        position = {"load": 0, "store": 1, "atomicrmw": 0, "cmpxchg": 0}.get(self.opcode)
        return None if position is None else self.operands[position].name

    @property
    def stored(self) -> Value | None:
        position = {"store": 0, "atomicrmw": 1, "cmpxchg": 2}.get(self.opcode)
        return None if position is None else self.operands[position]

    @property
    def operation(self) -> str:
        """An atomic's operation, or a comparison's predicate."""
        return split(self.text.partition(" " + self.operands[0].type + " ")[0], " ")[-1]

    @property
    def targets(self) -> list[str]:
        return re.findall(rf"label ({NAME})", self.text)

    def renamed(self, names: Mapping[str, str]) -> Instruction:
        """With other operands or targets."""
        if names.keys().isdisjoint(self.uses):
            return self
        text = _NAME.sub(lambda found: names.get(found[0], found[0]), self.text)
        return Instruction(self.name, self.opcode, text, self.metadata)


Rewrite = Callable[[Instruction], Iterable[str | Instruction] | None]
"""Gives the lines that replace an instruction, or None to keep it. A line may be a label."""


class Function:
    def __init__(self, text: str) -> None:
        text = _SWITCH_CASES.sub(lambda cases: f"[ {' '.join(cases[1].split())} ]", text)
        self.head, *lines, _ = text.split("\n")
        found = _NAME.search(self.head, self.head.index("@"))
        assert found is not None
        self.name = found[0][1:].strip('"')
        listed = split(self.head[found.end() :], " ")[0][1:-1]
        self.parameters = [typed(part).name for part in split(listed)]
        self.blocks: dict[str, list[Instruction]] = {}
        for line in lines:
            if label := line[:1] != " " and re.match(r'([-\w.$]+|"[^"]*"):', line):
                block = self.blocks[f"%{label[1]}"] = []
            elif line.strip() and not line.lstrip().startswith("#dbg"):
                block.append(Instruction.parse(line))
        taken = [int(n) for n in re.findall(r"\bssa\.(\d+)", text)]
        self._numbers = itertools.count(max(taken, default=0) + 1)

    def __str__(self) -> str:
        parts = (f"{label[1:]}:\n" + "\n".join(map(str, b)) for label, b in self.blocks.items())
        return "\n".join([self.head, *parts, "}"])

    def __iter__(self) -> Iterator[Instruction]:
        return itertools.chain.from_iterable(self.blocks.values())

    def plain_head(self, attributes: Sequence[str] = (), after: str = "") -> str:
        """The first line for a function of pointers, with just these attributes."""
        marked = itertools.zip_longest(attributes, self.parameters, fillvalue="")
        listed = ", ".join(f"ptr {marks} {name}" for marks, name in marked)
        position = "".join(re.findall(r" !dbg !\d+", self.head))
        return f"define void @{self.name}({listed}) {after}{position} {{"

    def fresh(self) -> str:
        """A new name. So is any that starts with it and a dot."""
        return f"%ssa.{next(self._numbers)}"

    @property
    def entry(self) -> list[Instruction]:
        return next(iter(self.blocks.values()))

    def definitions(self) -> dict[str, Instruction]:
        return {x.name: x for x in self if x.name}

    def users(self) -> dict[str, list[Instruction]]:
        found: dict[str, list[Instruction]] = {x.name: [] for x in self}
        for x in self:
            for name in x.uses:
                found.setdefault(name, []).append(x)
        return found

    def rewrite(self, change: Rewrite) -> None:
        """New lines keep the source position of the instruction that they replace."""
        blocks: dict[str, list[Instruction]] = {}
        last_part = {}
        for original, code in self.blocks.items():
            blocks[label := original] = []
            for x in code:
                if (lines := change(x)) is None:
                    blocks[label].append(x)
                    continue
                position = {"dbg": x.metadata["dbg"]} if "dbg" in x.metadata else None
                for line in lines:
                    if isinstance(line, Instruction):
                        blocks[label].append(line)
                    elif line.endswith(":"):
                        blocks[label := line[:-1]] = []
                        last_part[original] = label
                    else:
                        blocks[label].append(Instruction.parse(line, position))
        # A phi names the block that jumps to it, which after a split is the last part.
        self.blocks = {
            label: [x.renamed(last_part) if x.opcode == "phi" else x for x in code]
            for label, code in blocks.items()
        }

    def substitute(self, values: Mapping[str, str]) -> None:
        self.rewrite(lambda x: [] if x.name in values else [x.renamed(values)])


def edit_functions(text: str, change: Callable[[Function], None], only: str | None = None) -> str:
    """The module after `change` has edited each function, or the one named."""

    def edited(found: re.Match[str]) -> str:
        if only not in (None, found[1][1:].strip('"')):
            return found[0]
        change(function := Function(found[0]))
        return str(function)

    return _DEFINITION.sub(edited, text)


def functions(text: str) -> dict[str, Function]:
    return {f.name: f for f in (Function(found[0]) for found in _DEFINITION.finditer(text))}


def closure(start: Iterable[str], following: Callable[[str], Iterable[str]]) -> set[str]:
    """All that can be reached from `start`, which is included."""
    seen: set[str] = set()
    due = list(start)
    while due:
        if (name := due.pop()) not in seen:
            seen.add(name)
            due += following(name)
    return seen


class Source:
    """Where in the user's files the instructions of a module come from."""

    def __init__(self, text: str) -> None:
        self.nodes = dict(re.findall(r"^(!\d+) = (.*)", text, re.M))

    def _field(self, node: str, name: str) -> str:
        found = re.search(rf'\b{name}: ("[^"]*"|[^,)]+)', self.nodes.get(node, ""))
        return found[1].strip('"') if found else ""

    def place(self, x: Instruction) -> str:
        """As `file:line`; empty where the optimiser has merged several."""
        node = x.metadata.get("dbg", "")
        while node:
            file = self._field(self._field(self._field(node, "scope"), "file"), "filename")
            line = self._field(node, "line")
            if line not in ("", "0") and not file.startswith("<adbridge>"):
                return f"{file}:{line}"
            node = self._field(node, "inlinedAt")
        return ""

    def first_place(self, *candidates: Instruction) -> str:
        """Of the first that has one, as the start of a message."""
        place = next(filter(None, map(self.place, candidates)), "")
        return place and f"{place}: "
