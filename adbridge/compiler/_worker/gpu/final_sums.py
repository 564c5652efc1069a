"""Records where a finished pullback adds to its gradients, for a launch to judge."""

from __future__ import annotations

from ..footprint import accesses_to_adjoints
from ..kernel.induction import count_iterations
from ..optimise.sums import simple_atomics
from ..thread import Thread
from .regions import as_kernel, with_forward_indices


def record_sums(thread: Thread) -> None:
    """It leaves out those that a launch's other proofs can make idle."""
    if thread.was_derived_as_tiles:  # whose footprint is about its adjoints already
        return
    count_iterations(kernel := as_kernel(own := thread.copy()))
    own.module.functions[own.entry] = with_forward_indices(kernel, own.function)
    idle = thread.fused_sums | thread.lanes_own_sums
    found = accesses_to_adjoints(own, {x for x in own.function if x.name in idle})
    atomics, argument_of = simple_atomics(thread), thread.instance.slots.argument_of
    by_warps = (argument_of(slot) for x, slot in atomics.items() if x.name in thread.lanes_own_sums)
    thread.footprint = own.footprint._replace(sums=found, by_warps=frozenset(by_warps))
