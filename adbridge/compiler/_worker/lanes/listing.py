"""A thread's function as blocks of instructions on numbers.

A pointer becomes its array and a 32-bit byte offset, so lanes serve arrays below 2 GiB. Flags such
as `nsw` are dropped: an idle lane computes on too, and need not keep their promises.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from .. import ir, ssa
from ..body import MATH
from ..fast_path import ANY
from ..primitives import literal
from ..ssa import edit_functions
from . import Unfit

_MOST_LINES = 4000
"""A longer function would take too long to compile."""
_TYPE = r"i1|i8|i16|i32|i64|half|float|double|ptr"
_VALUE = r"[%@][-\w.$]+|[-+\w.]+"
_OPERAND = re.compile(rf"({_TYPE}) ({_VALUE})")
_NOISE = re.compile(
    r", (align \d+|!.*)| #\d+| +;.*| range\([^)]*\)| nofpclass\([^)]*\)| (tail|nsw|nuw|nusw|exact"
    r"|nneg|samesign|inbounds|noundef|zeroext|signext|nnan|ninf|nsz|arcp|afn"
    r"|reassoc|fast|monotonic)(?= |,|$)"
)
CASTS = "trunc zext sext fptrunc fpext fptoui fptosi uitofp sitofp bitcast".split()
_PURE = re.compile(
    rf"adbridge_id|{ANY}|{MATH.pattern}|llvm\.({MATH.pattern}|fabs|copysign|(min|max)(num|imum|imumnum)"
    r"|fma|fmuladd|powi|roundeven|[su](min|max|cmp)|abs|ct(pop|lz|tz)|fsh[lr]|bswap|bitreverse"
    r"|arithmetic\.fence|is\.fpclass|[su](add|sub)\.sat)\..*"
)


class Operand(NamedTuple):
    type: str
    value: str

    def __str__(self) -> str:
        return f"{self.type} {self.value}"


@dataclass
class Instruction:
    name: str
    opcode: str
    type: str
    operands: list[Operand]
    """An access has its offset first."""
    detail: str = ""
    """A comparison's predicate, the function called, or an atomic's operation."""
    array: str = ""
    labels: list[str] = field(default_factory=list)
    """A branch's targets, or the blocks that a phi's operands come from."""
    fuses: bool = False
    """Whether it may be part of a fused multiply-add."""


Blocks = dict[str, list[Instruction]]


def read(text: str, name: str) -> tuple[list[str], Blocks]:
    """The parameters and the blocks. A value leaves a loop only through a phi."""
    text = edit_functions(ir.edit(text, name, _split_sincos), _saturate_by_hand, name)
    module = ir.parse(text)
    passes = "dead_code_elimination", "lower_switch", "loop_simplify", "lcssa", "instruction_namer"
    ir.run_passes(module, ir.host_machine(), *passes)
    text = str(module)
    function = ir.definition(text, name)[0]
    # An array of structs is indexed by their size.
    function = re.sub(
        r"(getelementptr [a-z ]*)((?:\[\d+ x )*(?:%[-\w.$]+|%\"[^\"]*\")\]*)"
        r"(, ptr [^,]*, i\d+ [^,\n]*$)",
        lambda m: f"{m[1]}[{ir.bytes_of(m[2], text)} x i8]{m[3]}",
        function,
        flags=re.M,
    )
    function = re.sub(r'(?<=[%\n])"([^"]*)"', lambda m: f"q{m[1].encode().hex()}", function)
    head, *lines, _ = function.split("\n")
    if len(lines) > _MOST_LINES:
        raise Unfit("it is too long")
    parameters = ir.parameters(head)
    origins = ir.Origins(function)

    def array_of(pointer: str) -> str:
        array, *others = origins(pointer) or {"?"}
        if others or not (array in parameters or array[0] == "@"):
            raise Unfit(f"{pointer} does not point into one array")
        return array

    blocks: Blocks = {}
    for line in filter(None, lines):
        if line[0] != " ":
            block = blocks["%" + line.partition(":")[0]] = []
        elif not re.search(r"@llvm\.(assume|experimental\.noalias)", line):
            block += _with_offsets(
                _parse(_NOISE.sub("", line.replace("or disjoint", "add")).strip()), array_of
            )
    return parameters, blocks


def _split_sincos(function: str) -> str:
    """The optimiser joins a sine and a cosine in one call, whose result is a pair."""
    calls = re.findall(rf"({ir.NAME}) = .*@llvm\.sincos\.(f\d+)\((\w+) (.*)\)", function)
    for pair, suffix, kind, angle in calls:
        for part, name in enumerate(["sin", "cos"]):
            function = function.replace(
                f"extractvalue {{ {kind}, {kind} }} {pair}, {part}",
                f"call {kind} @llvm.{name}.{suffix}({kind} {angle})",
            )
    return function


def _saturate_by_hand(function: ssa.Function) -> None:
    """The processors have no vector instruction for a saturating conversion."""

    def expanded(x: ssa.Instruction) -> list[str] | None:
        if not x.callee.startswith(("llvm.fptosi.sat", "llvm.fptoui.sat")):
            return None
        t, kind, (value,) = function.fresh(), x.type, x.operands
        if value.type == "half":
            raise Unfit("it converts a half to an integer")
        end = 2 ** (int(kind[1:]) - ("fptosi" in x.callee))
        least = -end if "fptosi" in x.callee else 0
        return [
            f"{t}.plain = {x.callee.split('.')[1]} {value} to {kind}",
            f"{t}.below = fcmp olt {value}, {literal(value.type, least)}",
            f"{t}.above = fcmp oge {value}, {literal(value.type, end)}",
            f"{t}.nan = fcmp uno {value}, 0.0",
            f"{t}.low = select i1 {t}.below, {kind} {least}, {kind} {t}.plain",
            f"{t}.high = select i1 {t}.above, {kind} {end - 1}, {kind} {t}.low",
            f"{x.name} = select i1 {t}.nan, {kind} 0, {kind} {t}.high",
        ]

    function.rewrite(expanded)


def _parse(line: str) -> Instruction:
    name, _, rest = line.rpartition(" = ")
    opcode, _, rest = rest.partition(" ")
    fuses, rest = rest.startswith("contract "), rest.removeprefix("contract ")

    def match(pattern: str) -> re.Match[str]:
        if not (found := re.fullmatch(pattern, rest)):
            raise Unfit(line)
        return found

    def operands(text: str) -> list[Operand]:
        found = [_OPERAND.fullmatch(part) for part in text.split(", ")]
        if not all(found):
            raise Unfit(line)
        return [Operand(*m.groups()) for m in found if m]

    if opcode in (*ssa.BINARY, "icmp", "fcmp"):
        predicate, kind, *values = match(rf"(?:(\w+) )?({_TYPE}) ({_VALUE}), ({_VALUE})").groups("")
        pair = [Operand(kind, value) for value in values]
        return Instruction(name, opcode, "i1" if predicate else kind, pair, predicate, fuses=fuses)
    if opcode in CASTS:
        source, kind = match(rf"(.*) to ({_TYPE})").groups()
        return Instruction(name, opcode, kind, operands(source))
    if opcode in ("fneg", "freeze", "select"):
        return Instruction(name, opcode, operands(rest)[-1].type, operands(rest))
    if opcode == "phi":
        kind = match(rf"({_TYPE})( \[ ({_VALUE}), \S+ \],?)+")[1]
        edges = re.findall(r"\[ (\S+), (\S+) \]", rest)
        incoming = [Operand(kind, value) for value, _ in edges]
        return Instruction(name, opcode, kind, incoming, labels=[label for _, label in edges])
    if opcode == "br":
        condition = operands(rest.partition(",")[0]) if "," in rest else []
        labels = [*dict.fromkeys(re.findall(r"label ([^,]+)", rest))]
        return Instruction("", opcode, "", condition[: len(labels) - 1], labels=labels)
    if opcode in ("ret", "unreachable"):
        return Instruction("", "br", "", [])
    if opcode == "call":
        kind, callee, given = match(rf"({_TYPE}) @([\w.]+)\((.*)\)").groups()
        if _PURE.fullmatch(callee):
            return Instruction(name, opcode, kind, operands(given), callee)
    if opcode == "getelementptr":
        element, given = match(rf"((?:\[\d+ x )*(?:{_TYPE})\]*), (.*)").groups()
        return Instruction(name, opcode, "ptr", operands(given), element)
    if opcode == "load":  # Enzyme's atomic ones read a cotangent that nothing writes
        kind, given = match(rf"(?:atomic )?({_TYPE}), (.*)").groups()
        return Instruction(name, opcode, kind, operands(given))
    if opcode == "store":
        value, pointer = operands(rest)
        return Instruction("", opcode, value.type, [pointer, value])
    if opcode == "atomicrmw":
        operation, given = match(r"(\w+) (.*)").groups()
        return Instruction(name, opcode, operands(given)[1].type, operands(given), operation)
    raise Unfit(line)


def _with_offsets(given: Instruction, array_of: Callable[[str], str]) -> Iterator[Instruction]:
    def offset(x: Operand) -> Operand:
        if x.type != "ptr":
            return x
        at_start = x.value in ("undef", "poison") or array_of(x.value) == x.value
        return Operand("i32", "0" if at_start else x.value)

    pointers = [x.value for x in given.operands if x.type == "ptr"]
    if given.opcode in ("load", "store", "atomicrmw") and given.type not in ("ptr", "i1"):
        given.array = array_of(pointers[0])
    elif given.type == "ptr" and given.opcode in ("getelementptr", "phi", "select", "freeze"):
        array_of(given.name)
        given.type = "i32"
    elif (
        given.opcode == "icmp" and pointers[1:] == ["null"] and array_of(pointers[0]) == pointers[0]
    ):
        yield given  # the test for an absent array
        return
    elif pointers or given.type == "ptr" or given.opcode in ("load", "store", "atomicrmw"):
        raise Unfit(f"{given.opcode} on {given.type} or a pointer")
    given.operands = [offset(x) for x in given.operands]
    if given.opcode != "getelementptr":
        yield given
        return
    (total, *indices), element = given.operands, given.detail
    for n, index in enumerate(indices):
        name = f"{given.name}.index{n}"
        if index.type != "i32":
            yield Instruction(name, "trunc" if index.type == "i64" else "sext", "i32", [index])
            index = Operand("i32", name)
        yield Instruction(
            f"{name}.bytes", "mul", "i32", [index, Operand("i32", str(ir.size_of(element)))]
        )
        yield Instruction(f"{name}.sum", "add", "i32", [total, Operand("i32", f"{name}.bytes")])
        total, element = Operand("i32", f"{name}.sum"), ir.element_of(element)
    yield Instruction(given.name, "add", "i32", [total, Operand("i32", "0")])
