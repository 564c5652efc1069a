"""Brings a function into the form that the vectoriser takes.

All values are scalar numbers. A pointer becomes a 32-bit byte offset into its array, so lanes serve
arrays below 2 GiB. The only pointers left are `getelementptr i8, ptr %array, i32 %offset`, each
just before its access.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...._abi.dtypes import FLOATS, WIDER
from ...analysis.objects import UNKNOWN, Objects
from ...intrinsics import table
from ...intrinsics.table import INTRINSICS
from ...intrinsics.threads import ANY_LANE, THREAD_ID
from ...ir import optimiser
from ...ir.function import Function, Line
from ...ir.module import Module
from ...ir.nodes import BINARY, CASTS, COMPARISONS, Instruction, Value
from ...ir.syntax import derived_name
from ...ir.types import element_of, is_scalar, literal, size_of
from ...thread import Thread
from . import NotVectorizable

_MOST_INSTRUCTIONS = 3600
"""A longer function would take too long to compile."""
_NUMBERS = frozenset([*FLOATS, "i1", "i8", "i16", "i32", "i64"])
_ARITHMETIC = BINARY | COMPARISONS | {"fneg", "freeze", "select", "phi", "br", "ret", "unreachable"}
_CONVERSIONS = CASTS - {"ptrtoint", "ptrtoaddr", "inttoptr", "addrspacecast"}
_ACCESSES = "load", "store", "atomicrmw"
_HINTS = "llvm.assume", "llvm.experimental.noalias"


class Address(NamedTuple):
    array: str
    offset: Value


def addresses(function: Function) -> dict[Instruction, Address]:
    """Where each access goes, once `pointers_to_offsets` has run."""
    known = function.definitions()
    found = {x: known[x.address].operands for x in function if x.address}
    return {x: Address(array.name, offset) for x, (array, offset) in found.items()}


def expand_saturation(thread: Thread) -> None:
    """The processors have no vector instruction for a saturating conversion."""
    function = thread.function

    def expanded(x: Instruction) -> list[str] | None:
        if x.intrinsic not in ("fptosi.sat", "fptoui.sat"):
            return None
        t, kind, (value,) = function.fresh(), x.type, x.operands
        if value.type in WIDER:
            raise NotVectorizable("it converts a half to an integer")
        is_signed = x.intrinsic == "fptosi.sat"
        end = 2 ** (int(kind[1:]) - is_signed)
        least = -end if is_signed else 0
        return [
            f"{t}.plain = {'fptosi' if is_signed else 'fptoui'} {value} to {kind}",
            f"{t}.below = fcmp olt {value}, {literal(value.type, least)}",
            f"{t}.above = fcmp oge {value}, {literal(value.type, end)}",
            f"{t}.nan = fcmp uno {value}, 0.0",
            f"{t}.low = select i1 {t}.below, {kind} {least}, {kind} {t}.plain",
            f"{t}.high = select i1 {t}.above, {kind} {end - 1}, {kind} {t}.low",
            f"{x.name} = select i1 {t}.nan, {kind} 0, {kind} {t}.high",
        ]

    function.rewrite(expanded)


def canonicalise_loops(thread: Thread) -> None:
    """No switches, and a value leaves a loop only through a phi."""
    thread.optimise("dead_code_elimination", "lower_switch", "loop_simplify", "lcssa")


def pointers_to_offsets(thread: Thread) -> None:
    function, objects = thread.function, Objects(thread.function)
    if sum(map(len, function.blocks.values())) > _MOST_INSTRUCTIONS:
        raise NotVectorizable("it is too long")
    arrays = {*function.parameter_names, *thread.module.globals}

    def array_of(pointer: str) -> str:
        array, *others = objects(pointer) or {UNKNOWN}
        if others or array not in arrays:
            raise NotVectorizable("a pointer is chosen between arrays, or is null")
        return array

    def offset(x: Value) -> Value:
        if x.type != "ptr":
            return x
        at_start = x.name in ("undef", "poison") or array_of(x.name) == x.name
        return Value("i32", "0" if at_start else x.name)

    def converted(x: Instruction) -> Sequence[Line] | None:
        if x.callee.startswith(_HINTS):
            return []
        if reason := _obstacle(x):
            raise NotVectorizable(reason)
        pointers = [v for v in x.operands if v.type == "ptr"]
        if (position := x.address_position) is not None:
            at = function.fresh()
            address = f"ptr {array_of(pointers[0].name)}, {offset(pointers[0])}"
            return [f"{at} = getelementptr i8, {address}", x.with_operand(position, at)]
        if x.opcode == "getelementptr":
            return [*_offset_arithmetic(thread.module, x, offset(x.operands[0]))]
        if x.type == "ptr":
            array_of(x.name)
            return [x.but(type="i32", operands=tuple(map(offset, x.operands)))]
        if x.opcode == "or" and "disjoint" in x.flags:
            return [x.but(opcode="add", flags=())]
        if pointers and not (pointers[1].name == "null" and pointers[0].name in arrays):
            raise NotVectorizable("it compares pointers")  # but for the test for an absent array
        return None

    function.rewrite(converted)


def _obstacle(x: Instruction) -> str | None:
    if x.opcode == "alloca":
        return "it has local arrays"
    if x.callee in ("malloc", "free"):
        return "it needs memory for a loop's tape or for a local array"
    if x.opcode == "call":
        name = table.mathematical(x.callee)
        if x.callee not in (THREAD_ID, ANY_LANE) and not (name and INTRINSICS[name].simd):
            return f"it calls {x.intrinsic or x.callee}"
    elif x.opcode not in (*_ARITHMETIC, *_CONVERSIONS, *_ACCESSES, "getelementptr"):
        return f"it has LLVM's '{x.opcode}'"
    if x.opcode in _ACCESSES and x.type in ("ptr", "i1"):
        return "it keeps pointers or single bits in memory"
    kinds = {x.type, *(v.type for v in x.operands)} - {"void", "ptr"}
    if other := kinds - _NUMBERS or {"ptr" for v in x.operands if x.callee and v.type == "ptr"}:
        return f"it computes with values of LLVM's type {min(other)}"
    if any(" " in v.name for v in x.operands if v.name[0] not in "%@"):
        return "it has a constant expression"
    return None


def _offset_arithmetic(module: Module, x: Instruction, total: Value) -> Iterator[str]:
    """A getelementptr as 32-bit sums. They have no flags such as `nsw`, since an idle lane computes
    too, and need not keep such a promise."""
    element = x.element
    for n, index in enumerate(x.operands[1:]):
        if not element:
            raise NotVectorizable("it indexes the fields of a struct")
        name = derived_name(x.name, f"index {n}")
        scaled, added = derived_name(name, "bytes"), derived_name(name, "sum")
        if index.type != "i32":
            yield f"{name} = {'trunc' if index.type == 'i64' else 'sext'} {index} to i32"
            index = Value("i32", name)
        size = (
            size_of(element) if is_scalar(element) else optimiser.allocation_size(module, element)
        )
        yield f"{scaled} = mul {index}, {size}"
        yield f"{added} = add {total}, {scaled}"
        total, element = Value("i32", added), element_of(element)
    yield f"{x.name} = add {total}, 0"
