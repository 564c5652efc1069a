"""Loop-invariant code motion for the loads of tiles, which LLVM's optimiser never sees.

A load's transpose is a sum into memory. Outside the loop, its terms are added up in registers.
"""

from __future__ import annotations

from collections.abc import Collection

from ..analysis.objects import Objects
from ..ir.cfg import closure
from ..ir.nodes import Instruction
from ..kernel.nodes import Kernel, Loop, Node, Region, defined_in, instructions, is_pure, walk


def hoist_loads(kernel: Kernel, constant: Collection[str]) -> None:
    """From the `constant` arrays. A loop runs at least once, so none is made that was not."""
    objects, arrays = Objects(kernel), {*constant}

    def is_steady(x: Instruction) -> bool:
        is_read = x.opcode == "load" and not (x.flags or x.ordering)
        return is_pure(x) or x.opcode == "phi" or (is_read and set() < objects.touched(x) <= arrays)

    def invariant_loads(loop: Loop) -> set[Node]:
        """With what they need. A masked load is a branch."""
        varying, found = defined_in([loop]), dict[str, Node]()
        for node in loop.body:
            own, parts = defined_in([node]), [*walk([node])]
            is_flat = not any(isinstance(x, Loop) for x in parts)
            is_invariant = varying.isdisjoint({name for x in parts for name in x.uses} - own)
            if is_flat and is_invariant and all(map(is_steady, instructions([node]))):
                varying -= own
                found |= dict.fromkeys(own, node)
        loads = (found[x.name] for x in instructions(loop.body) if x.address and x.name in found)
        return closure(
            loads, lambda node: (found[n] for x in walk([node]) for n in x.uses if n in found)
        )

    def visit(region: Region) -> None:
        nodes, region[:] = [*region], []
        for node in nodes:
            for inner in () if isinstance(node, Instruction) else node.regions:
                visit(inner)
            if isinstance(node, Loop) and (moved := invariant_loads(node)):
                region += (x for x in node.body if x in moved)
                node.body[:] = [x for x in node.body if x not in moved]
            region.append(node)

    visit(kernel.body)
