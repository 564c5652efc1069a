"""Links in what a GPU's code takes from our own C++."""

from __future__ import annotations

from ..frontends.cuda.libraries import for_clang
from ..intrinsics.threads import BARRIER, JOIN, WARP_SUMS
from ..ir import optimiser, parser
from ..thread import Thread
from ..toolchain.cpp import header
from .cpu import compile_headers

_compiled: dict[str, str] = {}
"""A job may emit two forms of its PTX."""


def define_reverse_operations(thread: Thread) -> None:
    """The two warp operations that a reverse pass needs and a GPU lacks."""
    module = thread.module
    if JOIN not in module.callees():
        return
    for function in module.definitions():
        function.rewrite(
            lambda x: ["call void @adbridge_park()", x] if x.callee == BARRIER else None
        )
    thread.function.entry.insert(0, parser.instruction("call void @adbridge_clear_table()"))
    module.add("declare void @adbridge_park()\ndeclare void @adbridge_clear_table()")
    _link(thread, for_clang("") + header("gpu_warps.h"))


def define_warp_sums(thread: Thread) -> None:
    if not thread.module.callees().isdisjoint(WARP_SUMS.values()):
        _link(thread, for_clang("") + header("gpu_sums.h"))


def define_storage(thread: Thread) -> None:
    _link(thread, header("gpu_storage.h"))


def _link(thread: Thread, source: str) -> None:
    if source not in _compiled:
        _compiled[source] = compile_headers(source, thread.stages)
    optimiser.release_unused(thread.module)
    thread.module = optimiser.linked(thread.module, _compiled[source])
