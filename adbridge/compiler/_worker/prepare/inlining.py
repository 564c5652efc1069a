"""From clang's module to one simplified function, beside those of the user's rules."""

from __future__ import annotations

from ..._abi.refusals import Refusal
from ..intrinsics.table import PRINTING
from ..intrinsics.threads import THREAD_ID
from ..ir import optimiser
from ..ir.function import Line
from ..ir.nodes import Instruction
from ..ir.positions import strip_positions
from ..ir.syntax import plain_name
from ..ir.types import integer_of
from ..thread import KEEP_SIMPLE, Thread

_MOST_LOCAL_BYTES = 512 * 1024
"""CUDA's limit for one thread."""
_REGISTER_RULE = "adbridge_register"


def collect_rules(thread: Thread) -> None:
    """include/rules.h names each rule's functions in a call that does nothing."""
    found: set[tuple[str, ...]] = set()

    def collected(x: Instruction) -> list[Line] | None:
        if x.callee != _REGISTER_RULE:
            return None
        found.add(tuple(map(plain_name, x.uses)))
        return []

    for function in thread.module.definitions():
        if _REGISTER_RULE in function.callees():
            function.rewrite(collected)
    thread.rules = sorted(found)


def drop_prints_and_fences(thread: Thread) -> None:
    """From a derivative. The kernel has printed already, and the atomics through which blocks
    would talk are refused."""

    def dropped(x: Instruction) -> list[str] | None:
        if x.opcode != "fence" and x.callee not in PRINTING:
            return None
        thread.has_lost_effects = True
        return [f"{x.name} = add {x.type} 0, 0"] if x.name else []

    for function in thread.module.definitions():
        function.rewrite(dropped)


def fold_initialisers(thread: Thread) -> None:
    """Work out a constant such as `sqrt(2.0)`, before its arithmetic becomes primitives."""
    if "@llvm.global_ctors" in thread.module.globals:
        thread.inline([thread.entry, *thread.rule_functions], "sroa", "sccp", "global_opt")


def hoist_launch_sizes(thread: Thread) -> None:
    """And the block's indices. The optimiser leaves them in a loop that has a barrier, whose step
    would then seem to change."""
    function = thread.function
    ids = (x for x in function if x.callee == THREAD_ID)
    hoisted = dict.fromkeys(x for x in ids if (integer_of(x.operands[0].name) or 0) >= 3)
    function.rewrite(lambda x: [] if x in hoisted else None)
    first = next(at for at, x in enumerate(function.entry) if x.opcode != "alloca")
    function.entry[first:first] = hoisted


def inline_and_simplify(thread: Thread) -> None:
    thread.note_collectives()
    thread.has_barriers |= " volatile " in str(thread.module)  # which may come to mean a barrier
    thread.function.reset_attributes(KEEP_SIMPLE, ["noalias" * on for on in thread.noalias()])
    simplify = "simplify_gently" if thread.is_for_people else "simplify"
    thread.inline([thread.entry, *thread.rule_functions], simplify, "always_inliner")
    thread.note_collectives()


def place_local_arrays(thread: Thread) -> None:
    """An array whose length is known only at run time goes in the storage, which can say no."""
    function = thread.function
    allocas = [x for x in function if x.opcode == "alloca"]
    sizes = {x: optimiser.allocation_size(thread.module, x.type) for x in allocas}

    def placed(x: Instruction) -> list[str] | None:
        if x.intrinsic in ("stacksave", "stackrestore"):  # which were for those arrays
            return []
        if x not in sizes or not x.operands:
            return None
        if x.operands[0].name.isdigit():
            sizes[x] *= int(x.operands[0].name)
            return None
        t = function.fresh()
        return [f"{t} = mul {x.operands[0]}, {sizes[x]}", f"{x.name} = call ptr @malloc(i64 {t})"]

    function.rewrite(placed)
    if (total := sum(sizes.values())) > _MOST_LOCAL_BYTES:
        name = plain_name(max(sizes, key=sizes.__getitem__).name).partition(".")[0]
        raise Refusal(
            f"its local arrays take {total} bytes, the most in '{name}'. A GPU gives a thread "
            f"{_MOST_LOCAL_BYTES}. Make the array smaller, or pass a workspace in saved=."
        )


def drop_positions(thread: Thread) -> None:
    """No later pass refuses anything by its line."""
    strip_positions(thread.module)
