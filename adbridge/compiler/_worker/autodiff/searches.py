"""A search, such as for the nearest point, owes its result to a few of its iterations.

Where it only picks floats, selections.py and lists.py find those. replays.py serves the others.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Container

from ..._abi.dtypes import FLOATS
from ..analysis.objects import Objects
from ..ir.nodes import Instruction
from ..ir.types import integer_of
from ..kernel.induction import count_iterations
from ..kernel.nodes import Builder, If, Kernel, Loop, Region, instructions, is_pure, phi
from ..kernel.simplify import remove_dead_code
from .lists import ListSelection
from .replays import ListReplay, Replay
from .selections import Selection

_FEWEST_ITERATIONS = 16


def has_no_effect(loop: Loop) -> bool:
    is_quiet = (
        is_pure(x) or x.opcode == "phi" or (x.opcode == "load" and not (x.flags or x.ordering))
        for x in instructions(loop.body)
    )
    return all(is_quiet)


def _is_plain(loop: Loop) -> bool:
    """Whether its only effects are ordinary loads and stores, and it passes no pointer on."""
    return not any(x.type == "ptr" for x in loop.results) and all(
        is_pure(x) or x.opcode == "phi" or (x.address and not x.ordering and x.type != "ptr")
        for x in instructions(loop.body)
    )


def _is_worth_splitting(loop: Loop) -> bool:
    return not (loop.is_search or 0 < (integer_of(loop.count) or 0) < _FEWEST_ITERATIONS)


def as_search(kernel: Kernel, loop: Loop, active: Collection[str]) -> Selection | Replay | None:
    """For a loop with no effect. `active` are the floats with a derivative."""
    if not (_is_worth_splitting(loop) and any(x.name in active for x in loop.results)):
        return None
    if (selection := Selection(kernel, loop, active)).is_one():
        return selection
    # With no count, a launch could not bound the second loop's storage.
    return replay if loop.count and (replay := Replay(kernel, loop, active)).is_one() else None


def shorten_searches(
    kernel: Kernel, parameters: Collection[str], size_of: Callable[[str], int]
) -> int:
    """Those are the active ones. Gives how many searches there were."""
    found: list[Selection | Replay] = []

    def search_in(loop: Loop) -> Selection | Replay | None:
        if has_no_effect(loop):
            return as_search(kernel, loop, active)
        written = {o for x in instructions(loop.body) if x.stored for o in objects.touched(x)}
        is_local = set() < written <= {x.name for x in kernel if x.opcode == "alloca"}
        if not (is_local and loop.count and _is_worth_splitting(loop)):
            return None
        if not (_is_plain(loop) and objects.is_complete()):
            return None
        if (selection := ListSelection(kernel, loop, active, objects, size_of)).is_one():
            return selection
        return (
            replay
            if (replay := ListReplay(kernel, loop, active, objects, size_of)).is_one()
            else None
        )

    def split_one(region: Region) -> bool:
        for at, node in enumerate(region):
            if isinstance(node, Loop) and (search := search_in(node)):
                search.split(after := Builder(kernel, [node]))
                region[at : at + 1] = after.region
                kernel.body[:0] = getattr(search, "allocations", ())
                found.append(search)
                return True
            if not isinstance(node, Instruction) and any(map(split_one, node.regions)):
                return True
        return False

    count_iterations(kernel)
    while True:  # what is computed again may be a search too
        active = (objects := Objects(kernel)).active(parameters)
        if not split_one(kernel.body):
            return len(found)
        remove_dead_code(kernel)


def skip_unseeded(kernel: Kernel, region: Region, reversed_searches: Container[Loop]) -> None:
    """Where threads share a search out, all but the winner have zeros to hand back. This is only
    for a derivative's last step, as a zero may have a tangent."""
    nodes, region[:], build = [*region], [], Builder(kernel, region)
    for node in nodes:
        for inner in () if isinstance(node, Instruction) else node.regions:
            skip_unseeded(kernel, inner, reversed_searches)
        is_on_floats = isinstance(node, Loop) and all(x.type in FLOATS for x in node.carried)
        if isinstance(node, Loop) and is_on_floats and node in reversed_searches:
            is_seeded = "false"
            for seed in (x.operands[0] for x in node.carried):
                own = build.value(f"fcmp une {seed}, 0.0")
                is_seeded = build.value(f"or i1 {own}, {is_seeded}")
            inside = [x.but(name=kernel.fresh()) for x in node.results]
            pairs = zip(node.results, inside, strict=True)
            results = [phi(x.name, x.type, y.name, "0.0") for x, y in pairs]
            node.results, node = inside, If(is_seeded, [node], [], results)
        region.append(node)
