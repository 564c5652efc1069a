"""What neither the CPU nor Enzyme can take, and writes to inputs."""

from __future__ import annotations

from collections.abc import Iterator

from ..._abi.refusals import INLINE_PTX, Refusal, not_portable
from ..analysis.objects import Objects, accesses
from ..intrinsics import table
from ..ir import parser
from ..ir.nodes import INLINE_ASSEMBLY, Instruction
from ..ir.positions import message_prefix
from ..thread import Thread
from ..toolchain import cpp

_GPU_ONLY = "adbridge_gpu_only"
"""include/cuda.h calls it, with a name, in place of what only a GPU has."""
_PRINTING = "printf", "puts", "putchar"
_PLAIN_LINKAGE = {"dso_local", "internal", "unnamed_addr", "local_unnamed_addr"}


def refuse_unsupported(thread: Thread) -> None:
    for problem in _unsupported(thread):
        raise not_portable(problem, bool(thread.instance.steps))


def _unsupported(thread: Thread) -> Iterator[str]:
    module = thread.module
    for x in (x for function in module.definitions() for x in function):
        if problem := _problem(thread, x):
            yield message_prefix(module, x) + problem
    if "llvm.trap" in module.externals() or thread.function.entry[0].opcode == "unreachable":
        yield "its behaviour is undefined on every path, as from a missing return"
    for name, variable in module.globals.items():
        is_mutable = variable.kind == "global" and variable.initialiser
        if is_mutable and _PLAIN_LINKAGE.issuperset(variable.qualifiers):
            yield f"it uses the global variable {name[1:]}; make that constant, or a parameter"


def _problem(thread: Thread, x: Instruction) -> str | None:
    module = thread.module
    if x.callee == INLINE_ASSEMBLY:
        return INLINE_PTX
    if x.callee == _GPU_ONLY:
        texts = (module.globals[name].initialiser for name in x.uses if name in module.globals)
        name = next(filter(None, map(parser.c_string, texts)), "a warp intrinsic")
        return f"it calls {name}, which the CPU cannot run and Enzyme cannot differentiate"
    if x.address and "volatile" in x.flags:
        return "it uses volatile memory, which counts on a warp's threads running in step"
    callee = module.functions.get(x.callee)
    if callee and callee.is_declaration:
        if _is_known(x.callee):
            return None
        return f"it calls '{cpp.function_name(x.callee)}', which has no body in this source"
    if x.callee.startswith("%") or (callee and x.callee not in thread.rule_functions):
        return "it has recursion, or calls through a pointer"
    return None


def _is_known(symbol: str) -> bool:
    ours = symbol.startswith(("llvm.", "adbridge_")) or table.is_thread_intrinsic(symbol)
    return ours or table.is_in_libm(symbol) or symbol in _PRINTING


def refuse_writes_to_inputs(thread: Thread) -> None:
    objects = Objects(thread.function)
    named = zip(thread.function.parameter_names, thread.instance.args, strict=False)
    inputs = {parameter: arg.declared.name for parameter, arg in named if not arg.is_output}
    for x in thread.function:
        for found in (objects(access.pointer) for access in accesses(x) if access.writes):
            if found and found <= inputs.keys():
                raise Refusal(
                    f"{message_prefix(thread.module, x)}it writes to '{inputs[min(found)]}', which "
                    "is an input. Name it in inout= or outputs=."
                )
