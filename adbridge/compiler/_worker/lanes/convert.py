"""Decides how lanes may write to each array, and makes the wide function."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from . import Unfit, listing
from .flow import AGAIN, Flow
from .helpers import Helpers, Write
from .widen import Widener

NAME = "adbridge_lanes"
_SUMS = {"fadd", "fsub"}


def to_lanes(text: str, name: str, job: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The module with the function `NAME` added, and what its launcher needs to know."""
    parameters, blocks = listing.read(text, name)
    leaves, steps = job["leaves"], job["steps"]
    code = [x for block in blocks.values() for x in block]
    used = {operand.value for x in code for operand in x.operands}
    uses, read = defaultdict(set), set()
    for x in code:
        uses[x.array].add(x.detail or x.opcode)
        if x.opcode == "load" or x.name in used:
            read.add(x.array)
    writes, unread = {}, set()
    slots: dict[str, list[int]] = {"sums": [], "used": [], "written": []}
    for position, array in enumerate(parameters):
        copy, at = divmod(position, len(leaves) + 1)
        kinds = uses[array]
        if at == len(leaves):
            if kinds:
                raise Unfit("it uses shared memory")
            continue
        leaf, adjoint = leaves[at], steps[:1] == ["vjp"] and copy % 2
        # In step, two threads' `+=` on one element would lose a term. In turn, they do not.
        if "load" in kinds and len(kinds) > 1:
            raise Unfit(f"it reads back what it writes to {leaf['name']}")
        if steps and not copy and leaf["written"] and array not in read:
            unread.add(array)
            continue
        if kinds and kinds <= _SUMS and array not in read:
            writes[array] = Write.SUMMED
        elif adjoint and not leaf["written"] and kinds:
            raise Unfit(f"it does more than add to the gradient of {leaf['name']}")
        else:
            alone = adjoint and (kinds == {"xchg"} or (not leaf["given"] and kinds <= {"xchg", *_SUMS}))
            writes[array] = Write.PLAIN if alone else Write.ATOMIC
        facts = {"sums": writes[array] is Write.SUMMED, "used": kinds, "written": kinds - {"load"}}
        for fact in filter(facts.get, facts):
            slots[fact].append(copy * len(leaves) + at)
    flow, helpers = Flow(blocks), Helpers(_width(job), job["vector_maths"])
    wide = Widener(flow, helpers, writes, unread).function(NAME, parameters)
    loops = any(block.startswith(AGAIN) for block in flow.order)
    answer = {"lanes": helpers.width, "loops": loops, **slots}
    return "".join([text, wide, *helpers.definitions.values()]), answer


def _width(job: dict[str, Any]) -> int:
    """Two registers for each value hide the latency of one."""
    import os
    if "W" in os.environ: return int(os.environ["W"])
    return 8 if any(leaf["dtype"] == "float64" for leaf in job["leaves"]) else 16
