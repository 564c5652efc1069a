"""What can neither run on the CPU nor be differentiated, and writes to inputs."""

from __future__ import annotations

from collections.abc import Iterator

from ..._abi.dtypes import DTYPES, FLOATS
from ..._abi.jobs import ANY_DTYPE
from ..._abi.refusals import NoDerivative, Refusal
from ..analysis.objects import Objects, accesses
from ..intrinsics import table
from ..ir import parser
from ..ir.nodes import INLINE_ASSEMBLY, Instruction
from ..ir.positions import message_prefix
from ..thread import Thread
from ..toolchain import cpp
from .assertions import GPU_ONLY, is_ptx
from .variables import is_mutable
from .warps import spin_waits

_NEITHER = "which the CPU cannot run and adbridge cannot differentiate"
_ON_A_GPU = "It can still run on a GPU, with a hand-written pullback"
_KINDS = {
    "ptx": f"it has inline PTX that is more than one plain instruction, {_NEITHER}. Write that in "
    f"CUDA C++. {_ON_A_GPU}",
    "texture": f"it calls {{}}, on a texture or surface, {_NEITHER}. Pass an array, and "
    f"interpolate in it. {_ON_A_GPU}",
    "tensor": f"it calls wmma::{{}}, on tensor cores, {_NEITHER}. Multiply in a loop, or with the "
    f"framework's matmul. {_ON_A_GPU}",
    "other": f"it calls {{}}, {_NEITHER}. Leave that out. {_ON_A_GPU}",
}
_MOVES = "store", "bitcast", "phi", "select", "insertelement", "call"


def _refusal(thread: Thread, problem: str) -> Refusal:
    return (NoDerivative if thread.instance.steps else Refusal)(f"{problem}.")


def refuse_unsupported(thread: Thread) -> None:
    for problem in _unsupported(thread):
        raise _refusal(thread, problem)


def refuse_spin_waits(thread: Thread) -> None:
    for x in spin_waits(thread.function):
        raise _refusal(
            thread,
            f"{message_prefix(thread.module, x)}it waits in a loop for volatile memory to change, "
            f"{_NEITHER}. Use a barrier, or two kernels. {_ON_A_GPU}",
        )


def _unsupported(thread: Thread) -> Iterator[str]:
    module = thread.module
    for x in (x for function in module.definitions() for x in function):
        if problem := _problem(thread, x):
            yield message_prefix(module, x) + problem
    for x in (x for x in thread.function.entry if is_ptx(thread, x)):  # every thread reaches it
        yield message_prefix(module, x) + _KINDS["ptx"]
    if "llvm.trap" in module.externals() or thread.function.entry[0].opcode == "unreachable":
        yield "its behaviour is undefined on every path, as from a null pointer"
    for name, variable in module.globals.items():
        is_shared = "thread_local" in variable.qualifiers
        code = (x for function in module.definitions() for x in function)
        users = [x for x in code if name in x.uses] if is_shared or is_mutable(variable) else []
        if users and is_shared:  # the host could not even load such code
            yield (
                f"{message_prefix(module, *users)}it initialises {cpp.variable_name(name[1:])}, "
                "which is in shared memory. Assign to it instead"
            )
        elif users:
            yield (
                f"{message_prefix(module, *users)}it writes to the global variable "
                f"{cpp.variable_name(name[1:])}. Make that a parameter. {_ON_A_GPU}"
            )


def _problem(thread: Thread, x: Instruction) -> str | None:
    module = thread.module
    if x.callee == INLINE_ASSEMBLY:
        return _KINDS["ptx"]
    if x.callee == GPU_ONLY:
        texts = (module.globals[name].initialiser for name in x.uses if name in module.globals)
        kind, name, *_ = *map(parser.c_string, texts), "", ""
        return _KINDS.get(kind or "", _KINDS["other"]).format(name or "a function of the GPU's")
    callee = module.functions.get(x.callee)
    if callee and callee.is_declaration:
        if _is_known(x.callee):
            return None
        name = cpp.function_name(x.callee)
        if report := dict(thread.instance.source.omitted).get(name.rpartition("::")[2]):
            return f"it calls '{name}', which does not compile:\n{report}\nMend that"
        return f"it calls '{name}', which has no body in this source. Include its definition"
    if x.callee.startswith("%") or (callee and x.callee not in thread.rule_functions):
        return (
            f"it has recursion, or calls through a pointer. Write a loop, or a switch. {_ON_A_GPU}"
        )
    return None


def _is_known(symbol: str) -> bool:
    ours = symbol.startswith(("llvm.", "adbridge_")) or table.is_thread_intrinsic(symbol)
    return ours or table.is_in_libm(symbol) or symbol in table.PRINTING


def refuse_writes_to_inputs(thread: Thread) -> None:
    """A pointer that is chosen at run time, as between two buffers that take turns, is taken to
    write to each of them that is not const."""
    objects = Objects(thread.function)
    named = zip(thread.function.parameter_names, thread.instance.args, strict=False)
    inputs = {parameter: arg.declared for parameter, arg in named if not arg.is_output}
    writable = {parameter for parameter, declared in inputs.items() if not declared.const}
    for x in thread.function:
        for found in (objects(access.pointer) for access in accesses(x) if access.writes):
            if written := found if found <= inputs.keys() else found & writable:
                raise Refusal(
                    f"{message_prefix(thread.module, x)}it writes to "
                    f"'{inputs[min(written)].name}', which is an input. Name it in inout= or "
                    "outputs=."
                )


def refuse_other_dtypes(thread: Thread) -> None:
    """Nothing else checks the array that is passed as a `void*`."""
    function = thread.function
    named = zip(function.parameter_names, thread.instance.args, strict=False)
    untyped = {name: arg for name, arg in named if arg.declared.type == ANY_DTYPE}
    if not untyped:
        return
    objects, known, users = Objects(function), function.definitions(), function.users()
    for name, arg in untyped.items():
        code = [x for x in function if x.address and objects(x.address) == {name}]
        # A value that is only moved may be a vector of other numbers.
        computed = [x for x in code if any(y.opcode not in _MOVES for y in users[x.name] if x.name)]
        stored = ((x, known.get(x.stored.name)) for x in code if x.stored)
        computed += [x for x, made in stored if made and made.opcode not in (*_MOVES, "load")]
        floats = [x for x in computed if x.type in FLOATS]
        # An array of bytes may hold anything, and an absent array counts as one.
        if arg.dtype != "uint8" and floats and all(x.type != DTYPES[arg.dtype].llvm for x in code):
            raise Refusal(
                f"{message_prefix(thread.module, *floats)}it takes '{arg.declared.name}' to hold "
                f"{FLOATS[floats[0].type].name}, but that array is {arg.dtype}. Cast it, or change "
                "template=."
            )
