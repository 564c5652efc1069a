"""For the late passes, which take a finished function back to the kernel IR."""

from __future__ import annotations

from ..kernel.lower import lower
from ..kernel.nodes import Kernel
from ..kernel.structurise import structurise
from ..legalise import control
from ..thread import Thread


def as_kernel(thread: Thread) -> Kernel:
    thread.run(control.lower_switches, control.drop_hints, control.give_loops_one_entry)
    return structurise(thread.function)


def put_back(kernel: Kernel, thread: Thread) -> None:
    """The parameters keep their attributes."""
    parameters = thread.function.parameters
    lower(kernel, thread.function)
    thread.function.parameters = parameters
