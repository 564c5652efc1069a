"""Unrolls the loops over a thread's small arrays, whose elements then become values.

nvcc does that too, to keep them in registers. Done before differentiation, it also shows the other
passes which element is a running sum, and which is never changed.
"""

from __future__ import annotations

from ..analysis.objects import Objects
from ..intrinsics.threads import FLOAT_SHUFFLES
from ..ir import optimiser
from ..kernel.induction import constant_count
from ..kernel.nodes import Builder, Kernel, Loop, Region, copied, instructions
from ..thread import Thread

MOST_IN_REGISTERS = 448
"""Bytes of local arrays, with their adjoints. A thread has at most 1,020 bytes of registers."""
_LONGEST = 4000
"""Instructions of the whole kernel, afterwards."""
_LONGEST_LADDER = 5


def local_bytes(thread: Thread, kernel: Kernel) -> dict[str, int]:
    arrays = (x for x in kernel if x.opcode == "alloca")
    return {x.name: optimiser.allocation_size(thread.module, x.type) * x.array_size for x in arrays}


def unroll_over_local_arrays(thread: Thread, kernel: Kernel) -> bool:
    """Gives whether it did. The kernel is spoilt if not."""
    arrays, objects, left = local_bytes(thread, kernel), Objects(kernel), _LONGEST
    users = {x for x in kernel if objects.touched(x) & arrays.keys()}

    def visit(region: Region) -> bool:
        """The inner loops first. Gives whether it reaches one of the arrays."""
        nonlocal left
        nodes, region[:], found = [*region], [], False
        for node in nodes:
            reaches = any([*map(visit, getattr(node, "regions", ()))]) or node in users
            count = constant_count(kernel, node) if reaches and isinstance(node, Loop) else None
            left -= (count - 1) * len([*instructions([node])]) if count else 1
            if count and left >= 0 and isinstance(node, Loop):
                region += _unrolled(kernel, node, count)
            else:
                region.append(node)
            found |= reaches
        return found

    return 0 < sum(arrays.values()) <= MOST_IN_REGISTERS and visit(kernel.body) and left >= 0


def unroll_ladders(kernel: Kernel) -> bool:
    """The short loops of shuffles, as in a scan. The reverse sweep can then repeat those, in place
    of a tape for each step. Gives whether there were any."""

    def visit(region: Region) -> bool:
        nodes, region[:], found = [*region], [], False
        for node in nodes:
            found |= any([*map(visit, getattr(node, "regions", ()))])
            code = [*instructions([node])] if isinstance(node, Loop) else []
            has_shuffles = any(x.callee in FLOAT_SHUFFLES for x in code)
            count = constant_count(kernel, node) if has_shuffles and isinstance(node, Loop) else 0
            if count and count <= _LONGEST_LADDER and count * len(code) <= _LONGEST // 8:
                assert isinstance(node, Loop)
                region += _unrolled(kernel, node, count)
                found = True
            else:
                region.append(node)
        return found

    return visit(kernel.body)


def _unrolled(kernel: Kernel, loop: Loop, count: int) -> Region:
    build, values = Builder(kernel, []), [x.operands[0].name for x in loop.carried]
    for index in range(count):
        names = {x.name: value for x, value in zip(loop.carried, values, strict=True)}
        names[loop.index] = str(index)
        build.region += copied(kernel, loop.body, names)
        values = [x.renamed(names).operands[1].name for x in loop.carried]
    for x in loop.results:
        build.effect(f"{x.name} = freeze {x.renamed(names).operands[0]}")
    return build.region
