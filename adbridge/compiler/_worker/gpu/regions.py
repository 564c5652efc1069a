"""For the late passes, which take a finished function back to the kernel IR."""

from __future__ import annotations

from ..intrinsics.threads import OWN_IDS, THREAD_ID
from ..ir.function import Function
from ..kernel.dependence import Dependence
from ..kernel.induction import reverse_countdown
from ..kernel.lower import lower
from ..kernel.nodes import Kernel, Loop, copied, walk
from ..kernel.structurise import structurise
from ..legalise import control
from ..thread import Thread


def as_kernel(thread: Thread) -> Kernel:
    thread.run(control.lower_switches, control.drop_hints, control.give_loops_one_entry)
    return structurise(thread.function)


def with_forward_indices(kernel: Kernel, function: Function) -> Function:
    """A reversed loop that strides by the grid starts at an iteration that depends on the thread,
    which no launch could solve for. So such a loop gets the index that the kernel's own had. Gives
    a function with the same sums, in which those indices rise."""
    ids = (x.name for x in kernel if x.callee == THREAD_ID and x.operands[0].name in OWN_IDS)
    own, loops = (
        Dependence(kernel, ids).values,
        [x for x in walk(kernel.body) if isinstance(x, Loop)],
    )
    if not any([reverse_countdown(kernel, x) for x in loops if x.count in own]):
        return function
    rising = Kernel(kernel.parameter_names, copied(kernel, kernel.body, {}, False), kernel.fresh)
    for loop in (x for x in walk(rising.body) if isinstance(x, Loop)):
        loop.is_reversed = False
    lower(rising, found := function.copy(function.name))
    return found
