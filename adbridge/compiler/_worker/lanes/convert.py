"""Decides how lanes may write to each array, and makes the wide function."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from operator import attrgetter
from typing import Any

from . import Unfit, listing
from .cost import gain
from .flow import AGAIN, Flow
from .helpers import Helpers
from .mathematics import Mathematics
from .memory import Write
from .strides import add_firsts
from .widen import Widener

NAME = "adbridge_lanes"
_LEAST_GAIN = 1.1
_SUMS = {"fadd", "fsub"}


def to_lanes(
    text: str, name: str, job: dict[str, Any], widenable: Collection[str]
) -> tuple[str, dict[str, Any]]:
    """The module with the function `NAME` added, and what its launcher needs to know."""
    parameters, blocks = listing.read(text, name)
    leaves, steps = job["leaves"], job["steps"]
    code = [x for block in blocks.values() for x in block]
    used = {operand.value for x in code for operand in x.operands}
    flow = Flow(blocks)
    strides = add_firsts(flow)
    # The first step is the innermost, so its shadows are the sets with odd numbers.
    adjoints = [
        p for i, p in enumerate(parameters) if "vjp" in steps and i // (len(leaves) + 1) % 2
    ]
    if not job["variant"] and gain(flow, strides, adjoints) < _LEAST_GAIN:
        raise Unfit("its accesses are too scattered to gain")
    uses, offsets, read = defaultdict(set), defaultdict(set), set()
    for x in filter(attrgetter("array"), code):
        uses[x.array].add(x.detail or x.opcode)
        offsets[x.array].add(x.operands[0].value)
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
        leaf, adjoint = leaves[at], array in adjoints
        # In step, two threads' `+=` on one element would lose a term. In turn, they do not.
        if "load" in kinds and len(kinds) > 1 and not _own_elements(offsets[array], strides):
            raise Unfit(f"it reads back what it writes to {leaf['name']}")
        if steps and not copy and leaf["written"] and array not in read:
            unread.add(array)
            continue
        if kinds and kinds <= _SUMS and array not in read:
            writes[array] = Write.SUMMED
        elif adjoint and not leaf["written"] and kinds:
            raise Unfit(f"it does more than add to the gradient of {leaf['name']}")
        else:
            alone = adjoint and (
                kinds == {"xchg"} or (not leaf["given"] and kinds <= {"xchg", *_SUMS})
            )
            writes[array] = Write.PLAIN if alone else Write.ATOMIC
        facts = {"sums": writes[array] is Write.SUMMED, "used": kinds, "written": kinds - {"load"}}
        for fact in filter(facts.get, facts):
            slots[fact].append(copy * len(leaves) + at)
    helpers = Helpers(job["width"])
    mathematics = Mathematics(helpers, job["vector_maths"])
    wide = Widener(flow, strides, helpers, mathematics, writes, unread, widenable).function(
        NAME, parameters
    )
    if "@adbridge_id(" not in text:
        text += "declare i32 @adbridge_id(i32)\n"
    loops = any(block.startswith(AGAIN) for block in flow.order)
    answer = {"lanes": helpers.width, "loops": loops, **slots}
    return "".join([text, wide, *helpers.definitions.values()]), answer


def _own_elements(offsets: set[str], strides: dict[str, int]) -> bool:
    """Whether all accesses are at one offset, which differs from lane to lane."""
    return len(offsets) == 1 and 0 < strides.get(min(offsets), 0) < 2**24
