"""The two warp operations that a reverse pass needs and a GPU lacks, from include/gpu_warps.h."""

from __future__ import annotations

from ..frontends.cuda.libraries import for_clang
from ..intrinsics.threads import BARRIER, JOIN
from ..ir import optimiser, parser
from ..thread import Thread
from ..toolchain.cpp import header
from .cpu import compile_headers


def define_reverse_operations(thread: Thread) -> None:
    module = thread.module
    if JOIN not in module.callees():
        return
    for function in module.definitions():
        function.rewrite(
            lambda x: ["call void @adbridge_park()", x] if x.callee == BARRIER else None
        )
    thread.function.entry.insert(0, parser.instruction("call void @adbridge_clear_table()"))
    module.add("declare void @adbridge_park()\ndeclare void @adbridge_clear_table()")
    library = compile_headers(for_clang("") + header("gpu_warps.h"), thread.stages)
    thread.module = optimiser.linked(module, library)
