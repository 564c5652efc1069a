"""Whether lanes would be faster than threads in turn.

They are not where most of the work is fetching scattered elements. Costs are for one thread, in
simple scalar instructions, and were fitted on a processor with AVX2. They affect only speed.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ...intrinsics import table
from ...intrinsics.guards import CLAIM, WITHIN
from ...intrinsics.threads import ANY_LANE, COPY_TAPE, MOST_IN_LANES, THREAD_ID
from ...ir.cfg import LATCH, closure
from ...ir.nodes import Instruction
from ...ir.types import size_of
from .flow import Flow, is_rare
from .interleaving import MOST_FIELDS
from .mathematics import is_instruction
from .offsets import Address, is_private
from .operations import divides_integers

_TRIP_COUNT = 32
"""What every loop's is taken to be."""
_SIMPLE, _DIVISION, _MATHEMATICS, _ATOMIC = (1, 0.2), (10, 2), (40, 10), (60, 15)
_ONE_DIVISION = (10, 0.5)
"""Of integers, where one serves all lanes."""
_SCATTERED, _MAYBE_IN_A_ROW, _FIELD, _GUARD = (1, 15), (1, 5), (1, 2), (-3, 0)
"""In turn, and in lanes. A guard's makes up for its branches, which a processor predicts."""


def gain(
    flow: Flow,
    addresses: Mapping[Instruction, Address],
    strides: Mapping[str, int],
    adjoints: Collection[str],
) -> float:
    """The estimated speed-up. On the `adjoints`, threads in turn need no atomics."""
    heads = {block.removeprefix(LATCH) for block in flow.order if block.startswith(LATCH)}
    scattered: set[str] = set()
    # A guard parts an access from those to the neighbouring fields.
    guarded = {x for block, code in flow.blocks.items() if block.endswith(".inside") for x in code}

    def costs(x: Instruction) -> tuple[float, float]:
        if x in addresses and is_private(addresses[x].array):
            return _MAYBE_IN_A_ROW if flow.diverges([addresses[x].offset]) else _SIMPLE
        if x in addresses and flow.diverges([addresses[x].offset]):
            array, (_, offset) = addresses[x]
            if x.operation and array not in adjoints:
                return _ATOMIC
            if strides.get(offset) in (0, size_of(x.type)):
                return _SIMPLE
            if offset in strides and abs(strides[offset]) <= MOST_FIELDS * size_of(x.type):
                return _SCATTERED if x.stored and x in guarded else _FIELD
            return _SCATTERED if offset in strides or offset in scattered else _MAYBE_IN_A_ROW
        if x.callee in (CLAIM, *WITHIN.values()):
            return _GUARD
        if divides_integers(x):
            return _ONE_DIVISION if x.name in strides else _DIVISION
        if x.opcode == "fdiv" or table.mathematical(x.callee) == "sqrt":
            return _DIVISION
        if (
            x.opcode == "call"
            and x.callee not in (THREAD_ID, MOST_IN_LANES, ANY_LANE, COPY_TAPE)
            and not is_instruction(x.callee)
        ):
            return _MATHEMATICS
        return _SIMPLE

    code = {x.name: x for block in flow.blocks.values() for x in block}
    tests = (n for x in code.values() if x.callee in (CLAIM, *WITHIN.values()) for n in x.uses)
    wide = {name: x.uses for name, x in code.items() if x.type == "i64" and not x.address}
    sizes = {code[name] for name in closure(tests, lambda n: wide.get(n, ())) if name in wide}
    in_turn = in_lanes = 0.0
    weights = [1]
    for block in flow.order:
        if block in heads:
            weights.append(weights[-1] * (1 if _is_selective(flow, code, block) else _TRIP_COUNT))
        del weights[len(weights) - block.startswith(LATCH) :]
        for x in flow.blocks[block]:
            given = {value for _, value in x.operands}
            spread = x.opcode == "mul" and any(map(strides.get, given))
            is_irregular = x.name in flow.divergent and x.name not in strides
            if is_irregular and (x in addresses or spread or given & scattered):
                scattered.add(x.name)
            # Most integers are free addressing, and a slow path hardly ever runs.
            if (
                (x.type not in ("i32", "ptr") or x in addresses or divides_integers(x))
                and not is_rare(block)
                and x not in sizes
            ):
                one, other = costs(x)
                in_turn += one * weights[-1]
                in_lanes += other * weights[-1]
    return in_turn / in_lanes


def _is_selective(flow: Flow, code: Mapping[str, Instruction], head: str) -> bool:
    """Whether choices in an earlier loop decide how long this loop is, as after a search."""
    blocks = flow.order[flow.order.index(head) : flow.order.index(LATCH + head)]
    inside = {x.name for block in blocks for x in flow.blocks[block]}
    branches = (flow.blocks[block][-1] for block in blocks)
    tests = (name for x in branches if not {*x.labels} <= {*blocks} for name in x.uses)
    used = closure(tests, lambda n: code[n].uses if n in code and code[n].opcode != "fcmp" else ())
    joins = (b for b in flow.joins for x in flow.blocks[b] if x.name in used and x.labels[1:])
    is_counted = any(flow.is_in_loop(block) and block not in blocks for block in joins)
    return is_counted or any(code[name].opcode == "fcmp" for name in used & code.keys() - inside)
