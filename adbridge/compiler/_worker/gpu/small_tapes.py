"""A short tape of a known size becomes a local array, so that the launch needs no storage for it.

Its loop has a constant count. NVRTC unrolls such a one, and then keeps the array in registers.
"""

from __future__ import annotations

from ..analysis.objects import Objects
from ..ir import cfg, parser
from ..ir.nodes import Instruction
from ..ir.types import integer_of
from ..kernel.nodes import If, Kernel, Region
from ..thread import Thread

LARGEST_FOR_PEOPLE, _LARGEST = 1024, 64
"""In bytes."""


def _as_local_array(x: Instruction, largest: int) -> Instruction | None:
    size = (integer_of(x.operands[0].name) or 0) if x.callee == "malloc" else 0
    text = f"{x.name} = alloca [{size} x i8], align 16"
    return parser.instruction(text) if 0 < size <= largest else None


def place_in(kernel: Kernel, largest: int) -> None:
    """Those that are allocated only once."""

    def visit(region: Region) -> None:
        for at, node in enumerate(region):
            if isinstance(node, Instruction):
                region[at] = _as_local_array(node, largest) or node
            for arm in node.regions if isinstance(node, If) else ():
                visit(arm)

    visit(kernel.body)


def keep_in_registers(thread: Thread) -> None:
    """Not one that may grow, nor one whose address is stored."""
    function = thread.function
    if "malloc" not in function.callees():
        return
    objects, looping = Objects(function), cfg.looping_blocks(function)
    mixed = {name for found in objects.choices() for name in found}
    once = (x for block, code in function.blocks.items() if block not in looping for x in code)
    arrays = {
        x: array
        for x in once
        if (array := _as_local_array(x, _LARGEST)) and x.name not in mixed
        if not objects.holders(x.name)
    }
    function.rewrite(lambda x: [] if x in arrays else None)
    function.entry[:0] = arrays.values()
