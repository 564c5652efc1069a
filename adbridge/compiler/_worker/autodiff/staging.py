"""Shared memory that holds one tile after another, each of which an inner loop reads many times.

A tape of those loads would hold each element as often as it is read. So each store keeps what it
overwrites instead, and the reverse sweep puts that back. The loads can then be repeated.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from ..analysis.objects import Objects
from ..intrinsics.threads import BARRIER, COLLECTIVES
from ..ir import parser
from ..ir.nodes import Instruction
from ..ir.types import size_of
from ..kernel.nodes import (
    Builder,
    If,
    Kernel,
    Loop,
    Node,
    Region,
    instructions,
    is_index_arithmetic,
)
from .policy import Forward

_EXCHANGEABLE = "float", "double", "i32", "i64"
_FILLS = 4
"""A guess at the iterations of a loop in which the threads share out a tile's stores."""


class Staging:
    def __init__(self, kernel: Kernel, arrays: Collection[str]) -> None:
        """`arrays` are the shared ones. A restored float has no tangent, so this is only for a
        derivative's last step."""
        self._kernel, self._exchanges = kernel, dict[Instruction, Instruction]()
        self.loads: dict[str, str] = {}
        """Those that can be repeated, each with its array."""
        self.restores: dict[Instruction, Region] = {}
        """For a store, what the reverse sweep does in its place."""
        self._stores: dict[str, list[Instruction]] = {}
        if not arrays or not (objects := Objects(kernel)).is_complete():
            return
        forward = Forward(kernel, objects, ())
        for array in arrays:
            stores = forward.writes[array]
            is_simple = all(x.opcode == "store" and x.type in _EXCHANGEABLE for x in stores)
            if not (is_simple and all(objects.touched(x) == {array} for x in stores)):
                continue
            loads = (x for x in kernel if x.opcode == "load" and objects.touched(x) == {array})
            if found := [x.name for x in loads if _is_staged(forward, x, stores)]:
                self.loads |= dict.fromkeys(found, array)
                self._stores[array] = stores
                self.restores |= {x: self._restore(x) for x in stores}

    def _restore(self, store: Instruction) -> Region:
        """Of several threads that store one value, only the first has anything to put back."""
        (new, pointer), build = store.operands, Builder(self._kernel, [])
        old, word = build.fresh(), f"i{8 * size_of(store.type)}"
        self._exchanges[store] = parser.instruction(
            f"{old} = atomicrmw xchg {pointer}, {new} monotonic"
        )
        one, other = (build.value(f"bitcast {new.type} {x} to {word}") for x in (old, new.name))
        differs = build.value(f"icmp ne {word} {one}, {other}")
        return [*build.region, If(differs, [store.with_operand(0, old)], [])]

    def code(self, arrays: Iterable[str]) -> set[Node]:
        """What the reverse sweep does for these."""
        return {node for array in arrays for x in self._stores[array] for node in self.restores[x]}

    def keep(self, arrays: Collection[str], forward: Region) -> None:
        """Their stores become exchanges. The others' loads cannot be repeated."""
        self.loads = {name: array for name, array in self.loads.items() if array in arrays}
        stores = {x for array in arrays for x in self._stores[array]}
        for at, node in enumerate(forward):
            if isinstance(node, Instruction):
                forward[at] = self._exchanges[node] if node in stores else node
            for inner in () if isinstance(node, Instruction) else node.regions:
                self.keep(arrays, inner)


def _is_staged(forward: Forward, load: Instruction, stores: Collection[Instruction]) -> bool:
    """The reverse sweep repeats it somewhere in its innermost loop. So the array must not change
    there; or only before the load, as where an inner loop has been unrolled."""
    loops, array = forward.loops(load.name), forward.objects.touched(load)
    if not loops or forward.inputs(load.name) is not None:
        return False
    depths = (sum(isinstance(node, Loop) for node, _ in forward.places[x]) for x in stores)
    if not all(forward.has_barrier_between(x, load) for x in stores):
        return False
    inside, deeper = [*instructions(loops[-1].body)], [depth - len(loops) for depth in depths]
    if not any(x in stores or x.callee in COLLECTIVES for x in inside):
        return max(deeper) <= 0
    writers = sum(_FILLS ** max(more, 0) for more in deeper)
    readers = sum(x.opcode == "load" and forward.objects.touched(x) == array for x in inside)
    return readers > writers and _is_fenced(loops[-1], load, stores)


def _is_fenced(loop: Loop, load: Instruction, stores: Collection[Instruction]) -> bool:
    """Whether a barrier stands between all that may use it and the next iteration's stores. The
    reverse sweep has then put those back before any thread reads the array again."""
    barriers = [at for at, x in enumerate(loop.body) if getattr(x, "callee", "") == BARRIER]
    places = {x: at for at, node in enumerate(loop.body) for x in instructions([node])}
    if not (barriers and all(x in places for x in stores)):
        return False
    tail = instructions(loop.body[barriers[-1] + 1 :])
    is_last = places[load] < barriers[-1] and all(map(is_index_arithmetic, tail))
    return is_last or all(places[x] > barriers[0] for x in stores)
