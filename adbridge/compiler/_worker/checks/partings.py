"""The comparisons at which a warp's lanes may part ways before a warp operation.

`if (i >= n) return` parts them only if `n` is no multiple of 32, which a launch can see. Where none
does, a derivative need not find out at run time which lanes have come.
"""

from __future__ import annotations

from ..._abi.indices import Comparison, Parting
from ..analysis.indices import Slicer
from ..intrinsics.threads import COLLECTIVES, is_for_whole_warp
from ..ir.cfg import closure
from ..ir.nodes import Instruction
from ..ir.types import is_integer
from ..kernel.nodes import instructions, walk
from ..kernel.structurise import structurise
from ..kernel.uniformity import Uniformity
from ..thread import Thread


def find_partings(thread: Thread, slicer: Slicer) -> dict[str, Parting]:
    """By their names. It is empty if there are none, or if more than they could part the lanes."""
    if thread.instance.source.triton or not (thread.has_warps and slicer.is_reducible):
        return {}
    given = (kernel := structurise(thread.function)), thread.function, thread.constant_parameters
    uniformity = Uniformity(*given, in_warps=True)
    doubtful = {x for x in uniformity.controlled if x.callee in COLLECTIVES}
    if not (doubtful and all(map(is_for_whole_warp, doubtful))):
        return {}
    nodes = [x for x in walk(kernel.body) if not isinstance(x, Instruction)]
    inputs = {x.name: x.uses for x in kernel if x.type == "i1" and x.opcode != "icmp"}
    inputs |= {y.name: y.uses + x.uses for x in nodes for y in x.results if y.type == "i1"}
    around = (x for x in nodes if not doubtful.isdisjoint(instructions([x])))
    needed = closure((name for x in around for name in x.uses), lambda name: inputs.get(name, ()))
    tests = [
        x
        for x in thread.function
        if x.name in needed and x.opcode == "icmp" and not uniformity.is_uniform(x.name)
    ]
    hoped = Uniformity(*given, in_warps=True, assumed={x.name for x in tests})
    if doubtful & hoped.controlled or not all(is_integer(x.operands[0].type) for x in tests):
        return {}
    return {x.name: parting_at(slicer, x) for x in tests}


def parting_at(slicer: Slicer, test: Instruction) -> Parting:
    return Parting(slicer.path(test), Comparison(test.operation, *map(slicer.node, test.operands)))
