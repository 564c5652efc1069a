"""What a pullback's loops save and compute again, in words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from ..._abi.jobs import Residuals
from ..analysis.objects import Objects
from ..intrinsics.entry import Simd
from ..intrinsics.table import INTRINSICS, primitive_of
from ..intrinsics.threads import COLLECTIVES
from ..intrinsics.tiles import tile_operation
from ..ir.nodes import Instruction
from ..ir.types import float_in
from ..kernel.nodes import Kernel
from ..thread import Thread
from .staging import Staging


def describe_residuals(
    thread: Thread,
    kernel: Kernel,
    saved: Sequence[Instruction],
    recomputed: Sequence[Instruction],
    staging: Staging,
    searches: int,
) -> Residuals:
    own = [*(arg.declared.name for arg in thread.instance.args), *(x.name for x in thread.shared)]
    names, objects = dict(zip(kernel.parameter_names, own, strict=False)), Objects(kernel)

    def phrase(x: Instruction) -> str:
        if x.address:
            arrays = (repr(names[o]) if o in names else "a local array" for o in objects.touched(x))
            verb = "a load from" if x.opcode == "load" else "what a store overwrites in"
            return f"{verb} {' or '.join(sorted({*arrays}))}"
        if operation := tile_operation(x):
            return f"a tile's {operation.kind.name.lower()}"
        if x.callee in COLLECTIVES:
            return "what lanes exchange"
        name = (primitive_of(x) or "").removeprefix("fast_")
        if name and INTRINSICS[name].simd is Simd.LIBRARY:
            return name
        if x.type == "i1":
            return "a condition"
        if not float_in(x.type):
            return "an index"
        return "a running value" if x.opcode == "phi" else "arithmetic"

    return Residuals(
        _counted(map(phrase, saved)),
        _counted(phrase(x) for x in recomputed if float_in(x.type)),
        tuple(sorted({names[array] for array in staging.loads.values()})),
        searches,
        thread.has_stabilisers,
    )


def _counted(phrases: Iterable[str]) -> tuple[str, ...]:
    counts = Counter(phrases).items()
    return tuple(x if n == 1 or x == "arithmetic" else f"{x} ({n} times)" for x, n in counts)
