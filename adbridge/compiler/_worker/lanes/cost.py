"""Whether lanes would be faster than threads in turn.

They are not where most of the work is fetching scattered elements. Costs are for one thread, in
simple scalar instructions, and were fitted on a processor with AVX2. They affect only speed.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ..fast_path import ANY
from ..ir import size_of
from .flow import AGAIN, Flow
from .listing import Instruction
from .mathematics import is_instruction

_PASSES = 8
"""What a loop is taken to make."""
_SIMPLE, _DIVISION, _MATHEMATICS, _ATOMIC = (1, 0.2), (10, 2), (40, 10), (60, 15)
_SCATTERED, _MAYBE_IN_A_ROW = (1, 15), (1, 5)
"""In turn, and in lanes."""


def gain(flow: Flow, strides: Mapping[str, int], adjoints: Collection[str]) -> float:
    """The estimated speed-up. On the `adjoints`, threads in turn need no atomics."""
    heads = {block.removeprefix(AGAIN) for block in flow.order if block.startswith(AGAIN)}
    scattered: set[str] = set()

    def costs(x: Instruction) -> tuple[float, float]:
        if x.array and flow.varies(x.operands[:1]):
            offset = x.operands[0].value
            if x.detail and x.array not in adjoints:
                return _ATOMIC
            if strides.get(offset) == size_of(x.type):
                return _SIMPLE
            return _SCATTERED if offset in strides or offset in scattered else _MAYBE_IN_A_ROW
        if x.opcode == "fdiv" or "sqrt" in x.detail:
            return _DIVISION
        if (
            x.opcode == "call"
            and x.detail not in ("adbridge_id", ANY)
            and not is_instruction(x.detail)
        ):
            return _MATHEMATICS
        return _SIMPLE

    in_turn = in_lanes = 0.0
    depth = 0
    for block in flow.order:
        depth += (block in heads) - block.startswith(AGAIN)
        for x in flow.blocks[block]:
            given = {value for _, value in x.operands}
            spread = x.opcode == "mul" and x.name not in strides and given & strides.keys()
            if x.name in flow.varying and (x.array or spread or given & scattered):
                scattered.add(x.name)
            # Most integers are free addressing, and a slow path hardly ever runs.
            if (x.type != "i32" or x.array) and not block.endswith(".slow"):
                one, other = costs(x)
                in_turn += one * _PASSES**depth
                in_lanes += other * _PASSES**depth
    return in_turn / in_lanes
