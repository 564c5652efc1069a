"""Which arguments' derivatives depend on the values of which others.

An array that is only moved, added and scaled has no part in its own gradient, so an op need not
save it. Any use that is not known to be linear counts for every derivative.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ..intrinsics.guards import TOUCH
from ..intrinsics.opaque import is_opaque
from ..intrinsics.table import primitive_of
from ..intrinsics.threads import FLOAT_SHUFFLES
from ..ir.cfg import closure
from ..ir.nodes import Instruction
from ..ir.types import float_in
from .objects import Objects, is_block_move

_MOVES = {"load", "store", "phi", "select", "freeze", "fpext", "fptrunc"}
_LINEAR = _MOVES | {"fadd", "fsub", "fneg", "extractelement", "insertelement", "shufflevector"}
_PRODUCTS = {"fmul", "fma", "fmuladd"}
_AS_INSTRUCTIONS = {"mul": "fmul", "div": "fdiv"}
_HINTS = TOUCH, "llvm.lifetime", "llvm.experimental.noalias"


def _is_collective(x: Instruction) -> bool:
    """Any call may be, unless it is known to be arithmetic."""
    return bool(x.callee) and not (x.intrinsic or primitive_of(x) or is_opaque(x))


def _ends(objects: Objects, x: Instruction) -> tuple[set[str], set[str]]:
    """The values and objects that it takes data from, and those that it gives data to."""
    if x.callee.startswith(_HINTS) or (x.type == "ptr" and not x.callee):
        return set(), set()
    given = {v.name for v in x.operands if v.type != "ptr" and v.name.startswith("%")}
    if is_block_move(x):
        return given | objects(x.operands[1].name), objects(x.operands[0].name)
    memory = {o for v in x.operands if v.type == "ptr" for o in objects(v.name)}
    if x.callee in FLOAT_SHUFFLES or (_is_collective(x) and given):
        memory.add(f"calls of {x.callee}")  # lanes may come together from different calls
    read, written = (set() if x.opcode == other else memory for other in ("store", "load"))
    return given | read, {x.name} - {""} | written


def _operation(x: Instruction) -> str:
    name = primitive_of(x) or x.intrinsic or x.opcode
    return "fptrunc" if name.startswith("round_to_") else _AS_INSTRUCTIONS.get(name, name)


def _slopes(x: Instruction) -> Iterator[tuple[str, str]]:
    """Each factor, with the value whose derivative is multiplied by a function of it."""
    operation, names = _operation(x), [v.name for v in x.operands]
    if operation in _PRODUCTS:
        yield from ((names[0], names[1]), (names[1], names[0]))
    elif operation == "fdiv":
        yield from ((names[0], names[1]), (names[1], names[0]), (names[1], names[1]))


def _is_arithmetic(x: Instruction) -> bool:
    operation = _operation(x)
    is_sum = x.opcode == "atomicrmw" and x.operation == "fadd"
    is_known = operation in _LINEAR | _PRODUCTS | {"fdiv"} or x.callee in FLOAT_SHUFFLES or is_sum
    return is_block_move(x) or (is_known and bool(float_in(x.type)))


def readers_of_arguments(objects: Objects, count: int) -> tuple[frozenset[int], ...]:
    """For each of the first parameters, those whose derivatives may depend on its values."""
    function, every = objects.function, frozenset(range(count))
    if not objects.is_complete():
        return (every,) * count
    flows, nonlinear = defaultdict[str, set[str]](set), set[str]()
    for x in function:
        sources, targets = _ends(objects, x)
        nonlinear |= set() if _is_arithmetic(x) else sources
        for name in sources:
            flows[name] |= targets
    reached = [closure([name], flows.__getitem__) for name in function.parameter_names[:count]]
    slopes = [pair for x in function for pair in _slopes(x)]

    def readers(own: set[str]) -> frozenset[int]:
        scaled = {value for factor, value in slopes if factor in own}
        return frozenset(at for at, other in enumerate(reached) if not scaled.isdisjoint(other))

    return tuple(readers(own) if own.isdisjoint(nonlinear) else every for own in reached)
