"""The functions that a Triton kernel's own scans and reductions combine with, as code to inline.

A scan's result is `y[t] = f(y[t - 1], x[t])`. So its tangent is a linear recurrence, whose factor
is the slope of `f` in its left operand. With several results, those must be solvable one after
another, as the product and the sum of a gated recurrence are.
"""

from __future__ import annotations

import graphlib
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ..._abi.dtypes import FLOATS, WIDER
from ..analysis.objects import Objects
from ..intrinsics.table import primitive_of
from ..intrinsics.tiles import Kind, helper, tile_operation
from ..ir.cfg import closure
from ..ir.function import Function
from ..ir.module import Module
from ..ir.nodes import Instruction
from ..kernel.nodes import is_pure
from ..prepare.arithmetic import introduce_primitives
from ..thread import Thread


class Part(NamedTuple):
    """One result of a combining function."""

    parameters: list[str]
    """The left operands, and then the right ones."""
    code: list[Instruction]
    result: str
    reads: frozenset[int]
    """The positions of the parameters in which it has a slope."""


def combiners_of(thread: Thread) -> dict[int, list[Part]]:
    """By the helper's number, for those that have a rule."""
    found = (tile_operation(x) for x in thread.function)
    sizes = {
        x.numbers[-2]: len(x.operands) for x in found if x and x.kind in (Kind.SCAN, Kind.REDUCE)
    }
    if not sizes:
        return {}
    introduce_primitives(helpers := replace(thread, module=Module(thread.helpers)))
    combiners = {}
    for number, size in sizes.items():
        functions = (helpers.module.functions[helper(number, at)] for at in range(size))
        parts = [*filter(None, map(_part, functions))]
        if len(parts) == size and _is_triangular(parts):
            combiners[number] = parts
    return combiners


def _is_triangular(parts: list[Part]) -> bool:
    try:
        graph = {at: x.reads - {at} for at, x in enumerate(parts)}
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError:
        return False
    return True


def _in_float32(function: Function) -> Iterator[Instruction]:
    """A 16-bit float has been rounded before it is narrowed, so it can stay wide."""
    for x in function:
        if x.opcode in ("fptrunc", "fpext") and {x.type, x.operands[0].type} - {*WIDER} == {
            "float"
        }:
            x = x.but(
                opcode="freeze", type="float", operands=(x.operands[0]._replace(type="float"),)
            )
        if x.opcode != "br" or x.operands:
            yield x


def _part(function: Function) -> Part | None:
    *code, end = _in_float32(function)

    def has_rule(x: Instruction) -> bool:
        kinds = {x.type, *(v.type for v in x.operands)}
        hides_a_float = x.opcode == "bitcast" and not kinds.isdisjoint(FLOATS)
        is_unknown = x.type in FLOATS and x.callee and not primitive_of(x)
        return is_pure(x) and kinds.isdisjoint(WIDER) and not (hides_a_float or is_unknown)

    if not all(map(has_rule, code)):
        return None
    sources, result = Objects(function).sources(), end.operands[0]
    read = closure([result.name] * (result.type in FLOATS), sources.__getitem__)
    reads = (at for at, x in enumerate(function.parameters) if x.name in read and x.type in FLOATS)
    return Part(function.parameter_names, code, result.name, frozenset(reads))
