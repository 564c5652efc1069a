"""PTX text, to instructions with their names resolved.

Nothing recurses. So all functions share one register file, and every variable has a fixed address.
"""

import math
import re
from collections import ChainMap
from dataclasses import dataclass, field
from typing import NamedTuple

BASES = {"shared": 0x400, "local": 0x100_0000, "param": 0x200_0000, "const": 0x300_0000}
BASES["global"] = 0x7E << 48
"""Where each space's variables start. They differ, so an address in the wrong space is caught."""
SPECIAL = [f"%{name}.{axis}" for name in ("tid", "ctaid", "ntid", "nctaid") for axis in "xyz"]
SPECIAL += ["%envreg1", "%envreg2", "%laneid"]
THREAD, CARRY, SINK, FIRST_SPECIAL = range(4)
"""Positions in the register file. The first holds the thread itself."""
JUNK = 0x7FF7_BAD1_7FC0_BAD1
"""A NaN in both widths, and a wild address."""

_HEADER = r"(?:\.\w+\s+)*\.(?:entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*\(([^)]*)\)([^;{]*)([;{])"
_STATEMENT = re.compile(
    rf"\s*(?:{_HEADER}|\.(?:version|target|address_size).*|([{{}}])|([\w$]+):|([^;]*);)"
)
_VARIABLE = re.compile(
    r"(?:\.(?:extern|visible|weak)\s+)?\.(\w+)\s+(?:\.align\s+(\d+)\s+)?\.[a-z]+(\d+)\s+([\w$]+)"
    r"(?:\[(\d*)\])?(?:\s*=\s*\{?([^}]*)\}?)?"
)
_FOR_TOOLS = r"//.*|\.(?:loc|file)\s.*|\.section[^}]*\}|\.ptr \.global \.align \d+|::cta"
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|\([^)]*\)|[^,\s]+")


class Fault(AssertionError):
    """The PTX does what a GPU does not allow."""


class Variable(NamedTuple):
    space: str
    address: int
    size: int


class Address(NamedTuple):
    register: int
    offset: int
    space: str | None
    """That of the variable, if it names one."""


class Instruction(NamedTuple):
    text: str
    words: list
    """The opcode, and then its qualifiers."""
    operands: list
    """A register's position, a list of them, or an `Address`. Constants have registers too."""
    guard: tuple | None


class Function(NamedTuple):
    start: int | None
    results: list
    parameters: list


@dataclass
class Program:
    code: list = field(default_factory=list)
    labels: dict = field(default_factory=dict)
    tables: dict = field(default_factory=dict)
    """The labels that each `.branchtargets` lists."""
    functions: dict = field(default_factory=dict)
    registers: list = field(default_factory=lambda: [0] * (FIRST_SPECIAL + len(SPECIAL)))
    """What each starts as."""
    images: dict = field(default_factory=lambda: {space: bytearray() for space in BASES})
    """Each space's variables. Dynamic shared memory follows the static."""
    most_threads: int = 1024


def _number(text):
    if text[:2] in ("0f", "0F", "0d", "0D"):
        return int(text[2:], 16)
    return int(text.removesuffix("U"), 0)


class _Reader:
    def __init__(self):
        self.program, self.constants, self.dynamic = Program(), {}, []
        self.names = ChainMap({name: FIRST_SPECIAL + i for i, name in enumerate(SPECIAL)})
        self.names["_"] = SINK

    def register(self, value):
        self.program.registers.append(value)
        return len(self.program.registers) - 1

    def declare(self, text):
        if text.startswith(".reg"):
            kind, names = text.removeprefix(".reg").split(None, 1)
            junk = 1 if kind == ".pred" else JUNK % (1 << int(re.search(r"\d+", kind)[0]))
            for name, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", names):
                for number in range(int(count)) if count else [""]:
                    self.names[f"{name}{number}"] = self.register(junk)
            return None
        space, align, bits, name, length, values = _VARIABLE.fullmatch(text).groups()
        item, image = int(bits) // 8, self.program.images[space]
        if length == "":
            self.names[name] = self.register(None)
            self.dynamic.append(self.names[name])
            return None
        image += b"\xff" * (-len(image) % int(align or item))
        variable = self.names[name] = Variable(
            space, BASES[space] + len(image), item * int(length or 1)
        )
        given = [_number(x.strip()) % 256**item for x in values.split(",")] if values else []
        content = b"".join(x.to_bytes(item, "little") for x in given)
        image += content.ljust(variable.size, b"\0" if space in ("global", "const") else b"\xff")
        return variable

    def operand(self, text):
        if text[0] == "{":
            parts = [self.operand(x.strip()) for x in text[1:-1].split(",")]
            return parts if parts[1:] else parts[0]
        if "|" in text:  # a result, and a predicate beside it
            return [*map(self.operand, text.split("|"))]
        if text[0] == "[":
            base, _, offset = text[1:-1].replace(" ", "").partition("+")
            space = getattr(self.names.get(base), "space", None)
            return Address(self.operand(base), int(offset or 0), space)
        found = self.names[text] if text in self.names else _number(text)
        if text in self.names and not isinstance(found, Variable):
            return found
        value = found.address if isinstance(found, Variable) else found
        if value not in self.constants:
            self.constants[value] = self.register(value % 2**64)
        return self.constants[value]

    def instruction(self, text):
        negated, guard, opcode, rest = re.fullmatch(
            r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", text, re.S
        ).groups()
        words, parts = opcode.split("."), _OPERAND.findall(rest)
        if words[0] == "bra":
            operands = parts
        elif words[0] == "brx":
            operands = [self.operand(parts[0]), parts[1]]
        elif words[0] == "call":
            operands = [
                [self.names[name] for name in re.findall(r"[\w$]+", x)] if x[0] == "(" else x
                for x in parts
            ]
        else:
            operands = [*map(self.operand, parts)]
        guard = guard and (self.names[guard], not negated)
        self.program.code.append(Instruction(" ".join(text.split()), words, operands, guard))

    def function(self, results, name, parameters, directives, opening):
        self.names = self.names.new_child()
        declared = [
            [self.declare(x.strip()) for x in (listed or "").split(",") if x.strip()]
            for listed in (results, parameters)
        ]
        start = len(self.program.code) if opening == "{" else None
        self.program.functions[name] = Function(start, *declared)
        if sizes := re.search(r"\.(?:max|req)ntid([\d,\s]+)", directives):
            self.program.most_threads = math.prod(map(int, sizes[1].split(",")))
        if opening == ";":
            self.names = self.names.parents


def parse(text):
    reader, text = _Reader(), re.sub(_FOR_TOOLS, "", text).rstrip()
    program, at = reader.program, 0
    while at < len(text):
        found = _STATEMENT.match(text, at)
        *header, brace, label, statement = found.groups()
        at = found.end()
        if header[1]:
            reader.function(*header)
        elif brace:
            reader.names = reader.names.new_child() if brace == "{" else reader.names.parents
        elif label:
            program.labels[label] = len(program.code)
        elif statement and statement.startswith(".branchtargets"):
            program.tables[[*program.labels][-1]] = re.findall(r"\$[\w$]+", statement)
        elif statement and not statement.startswith(".pragma"):
            (reader.declare if statement[0] == "." else reader.instruction)(statement.strip())
    shared = program.images["shared"]
    shared += b"\xff" * (-len(shared) % 16)
    for register in reader.dynamic:
        program.registers[register] = BASES["shared"] + len(shared)
    return program
