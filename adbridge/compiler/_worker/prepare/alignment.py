"""A GPU's allocator aligns every array, and kernels count on that. An example under `vmap`, or a
view, may start anywhere."""

from __future__ import annotations

from ..analysis.objects import Objects
from ..thread import Thread


def observed_arguments(thread: Thread) -> frozenset[int]:
    """Those whose addresses the kernel turns into integers."""
    function = thread.function
    casts = [x.operands[0].name for x in function if x.opcode in ("ptrtoint", "ptrtoaddr")]
    objects = Objects(function) if casts else None
    seen = {name for pointer in casts if objects for name in objects(pointer)}
    names = function.parameter_names[: len(thread.instance.args)]
    return frozenset(i for i, name in enumerate(names) if name in seen)
