"""A kernel's `__shared__` variables, from clang's globals to parameters of the thread."""

from __future__ import annotations

from collections.abc import Sequence

from ..._abi.refusals import NoDerivative
from ..intrinsics.entry import PURE
from ..intrinsics.threads import SHARED_ADDRESS
from ..ir import optimiser
from ..ir.module import Module
from ..ir.nodes import Instruction, Parameter
from ..ir.syntax import plain_name
from ..ir.types import element_of
from ..thread import KEEP_SIMPLE, Shared, Thread
from ..toolchain import cpp

_ALIGNMENT = 16
_GUARD, _INITIALISERS = "@_ZGV", ("_ZTH", "__tls_init")
"""How C++'s names for these start."""


def skip_constructors(thread: Thread) -> None:
    """CUDA runs none for shared memory. C++ runs one for a `thread_local`, behind a guard."""
    module = thread.module
    guards = {
        n
        for n, x in module.globals.items()
        if n.startswith(_GUARD) and "thread_local" in x.qualifiers
    }

    def skipped(x: Instruction) -> list[str] | None:
        if x.intrinsic == "threadlocal.address" and x.operands[0].name in guards:
            guards.add(x.name)
        if x.opcode == "load" and x.address in guards:
            return [f"{x.name} = add {x.type} 1, 0"]
        return [] if x.callee.startswith(_INITIALISERS) else None

    for function in module.definitions():
        if guards or any(name.startswith(_INITIALISERS) for name in function.callees()):
            function.rewrite(skipped)
            guards -= {name for name in guards if name[0] == "%"}
    for name in [n for n in module.globals if n[1:].startswith(_INITIALISERS)]:
        del module.globals[name]  # an alias, which would keep its function alive


def hide_shared_variables(thread: Thread) -> None:
    """Each use of one becomes a call that gives its address. The optimiser then cannot assume that
    it may be read at any time, or that no other thread writes to it."""
    module, shared = thread.module, thread.shared
    numbers: dict[str, int] = {}

    def hidden(x: Instruction) -> list[str] | None:
        if x.intrinsic != "threadlocal.address":  # include/cuda/language.h makes them thread_local
            return None
        if (name := x.operands[0].name) not in numbers:
            variable = _describe(module, name)
            dynamic = [i for i, known in enumerate(shared) if known.bytes is variable.bytes is None]
            numbers[name] = dynamic[0] if dynamic else len(shared)
            shared.extend([] if dynamic else [variable])
        return [f"{x.name} = call ptr @{SHARED_ADDRESS}(i32 {numbers[name]})"]

    for function in module.definitions():
        function.rewrite(hidden)
    if numbers:
        module.declare(f"declare ptr @{SHARED_ADDRESS}(i32) {PURE}")


def _describe(module: Module, name: str) -> Shared:
    variable = module.globals[name]
    item = variable.type
    while item.startswith("["):
        item = element_of(item)
    plain, item_bytes = cpp.variable_name(plain_name(name)), optimiser.allocation_size(module, item)
    if not variable.initialiser:
        return Shared(plain, None, set(), max(item_bytes, 1))
    size = optimiser.allocation_size(module, variable.type)
    return Shared(plain, size, module.scalars_of(item), max(item_bytes, 1))


def pass_shared_as_parameters(thread: Thread) -> None:
    """The function gets a parameter for each variable that is still used."""
    function, shared = thread.function, thread.shared
    calls = [x for x in function if x.callee == SHARED_ADDRESS]
    first = len(function.parameters)
    names: dict[str, str] = {}

    def addressed(x: Instruction) -> list[str] | None:
        if x not in calls:
            return None
        # The optimiser may have merged the calls of two branches into one with a choice of numbers.
        chosen, lines = f"%adbridge_p{first + used.index(possible[x][0])}", []
        for number in possible[x][1:]:
            t = function.fresh()
            other = f"%adbridge_p{first + used.index(number)}"
            lines += [f"{t}.is = icmp eq {x.operands[0]}, {number}"]
            lines += [f"{t} = select i1 {t}.is, ptr {other}, ptr {chosen}"]
            chosen = t
        names[x.name] = chosen
        return lines

    known = [x.operands[0].name for x in calls]
    possible = {
        x: [int(n)] if n.isdigit() else [*range(len(shared))]
        for x, n in zip(calls, known, strict=True)
    }
    used = sorted({number for numbers in possible.values() for number in numbers})
    function.rewrite(addressed)
    function.substitute(names)
    function.parameters += [Parameter("ptr", f"%adbridge_p{first + i}") for i in range(len(used))]
    function.reset_attributes(KEEP_SIMPLE)
    thread.shared = [shared[number] for number in used]
    if SHARED_ADDRESS in thread.module.callees():
        raise NoDerivative("a function with a rule names __shared__ memory; pass it a pointer")


def pass_shared_without_shadows(thread: Thread) -> None:
    """For a derivative whose shared memory came after it was taken. Each set gets the parameters
    that it would have had, but only the first set uses them."""
    function, count = thread.function, len(thread.instance.args)
    given = [*function.parameters]
    pass_shared_as_parameters(thread)
    shared, function.parameters = function.parameters[len(given) :], []
    for start in range(0, len(given), count):
        unused = [Parameter("ptr", function.fresh()) for _ in shared]
        function.parameters += given[start : start + count] + (unused if start else shared)
    thread.activity.is_active += [False] * len(shared)


def shared_layout(shared: Sequence[Shared]) -> tuple[list[int], int]:
    """Each variable's offset in one block, and the size of the static ones, which come first."""
    sizes = [-(-(variable.bytes or 0) // _ALIGNMENT) * _ALIGNMENT for variable in shared]
    offsets = [sum(sizes[: i if v.bytes is not None else None]) for i, v in enumerate(shared)]
    return offsets, sum(sizes)
