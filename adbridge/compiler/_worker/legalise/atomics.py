"""Atomics whose results depend on the order of the threads: counters, maxima and minima.

A derivative runs the kernel again, and its counters must hand out the same slots. So an op's kernel
that takes such slots always runs its threads in one order.
"""

from __future__ import annotations

from ..._abi.dtypes import FLOAT_DTYPES
from ..._abi.refusals import NoDerivative
from ..analysis.objects import Objects, accesses
from ..ir.nodes import Instruction
from ..ir.positions import message_prefix
from ..ir.types import is_integer
from ..kernel import simplify
from ..kernel.dependence import Dependence
from ..kernel.lower import lower
from ..kernel.structurise import structurise
from ..thread import Thread
from . import control, extrema


def counters(thread: Thread) -> list[Instruction]:
    """The atomics that update an integer, and whose result is used. A compare-and-swap that expects
    a constant is a lock, and none of these."""
    function = thread.function
    updates = [
        x
        for x in function
        if (x.opcode == "cmpxchg" and x.operands[1].name[0] == "%")
        or (x.operation in ("add", "sub") and is_integer(x.type))
    ]
    if not (updates and any(arg.is_active and arg.is_output for arg in thread.instance.args)):
        return []
    named = zip(function.parameter_names, thread.instance.args, strict=False)
    floats = {name for name, arg in named if arg.dtype in FLOAT_DTYPES}
    objects, users = thread.objects(), function.users()
    offers = extrema.offers(thread, objects)
    return [
        x for x in updates if users[x.name] and x not in offers and not objects.touched(x) & floats
    ]


def settle_atomics(thread: Thread) -> None:
    """What is left for the verifier to refuse are locks, exchanges and other uses of a result."""
    function, users = thread.function, thread.function.users()
    atomics = [x for x in function if x.opcode in ("atomicrmw", "cmpxchg")]
    arrays = {*extrema.offers(thread, thread.objects()).values()} if atomics else set()
    if not (arrays or any(users[x.name] for x in atomics)):
        return
    control.give_loops_one_entry(thread)
    named = dict(zip(function.parameter_names, thread.instance.args, strict=False))
    passive = {name for name, arg in named.items() if arg.is_output and not arg.is_active}
    kernel = structurise(thread.function)
    simplify.drop_unread(kernel, passive, thread.rule_functions)
    if arrays:
        extrema.raise_swapping_extrema(thread, kernel, arrays)
        simplify.drop_unread(kernel, passive, thread.rule_functions)
    lower(kernel, thread.function)
    thread.extrema = arrays - passive
    thread.counters = {x.name for x in counters(thread)}
    if thread.counters:
        _refuse_messages(thread)
    thread.run(extrema.store_winners_in_arguments, extrema.store_winners_in_shared_memory)


def _refuse_messages(thread: Thread) -> None:
    """A counter may also tell a thread that others have written their floats. The reverse sweep
    would need the opposite order, which only a barrier gives it."""
    kernel = structurise(thread.function)
    objects = Objects(kernel, thread.rule_functions)
    arguments = dict(zip(kernel.parameter_names, thread.instance.args, strict=False))
    active = objects.active([name for name, arg in arguments.items() if arg.is_active])
    written = {o for x in kernel for a in accesses(x) if a.writes for o in objects(a.pointer)}
    written &= active - objects.private()
    told = Dependence(kernel, thread.counters)
    for x in (x for x in kernel if x.opcode == "load"):
        found = objects.touched(x) & written
        if found & arguments.keys() or (found and (x in told.controlled or x.name in told.values)):
            raise NoDerivative(
                f"{message_prefix(thread.module, x)}it uses the value that an atomic operation "
                "returns, and reads floats that other threads may have written before that. The "
                "backward pass cannot reverse that order. Use a barrier, or two kernels"
            )
