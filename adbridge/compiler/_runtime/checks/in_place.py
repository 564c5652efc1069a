"""A bare launch changes its caller's arrays, so one that fails must put them back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ...._base.memory import address_of, namespace
from ..plan import LaunchPlan
from .checker import Checker
from .inspection import Alarmed, look_into
from .trial import Argument, Operand

COSTLY_COPY, BYTES_FOR_AN_ACCESS = 4 << 20, 64
"""An access in checked mode takes about as long as copying so many bytes."""


class Descriptor(Protocol):
    """The CPU's executor."""

    plan: LaunchPlan
    by_addresses: Callable[..., None]

    def run(self, buffers: Sequence[Any]) -> None: ...
    def without_tickets(self) -> Descriptor: ...


def on_the_host(values: Sequence[Any], dtypes: Sequence[str]) -> list[Any]:
    """Each array with the dtype that the kernel takes it as. One on a GPU is copied."""
    return [
        x
        if x is None or isinstance(x, np.generic)
        else (x if namespace(x) is np else x.get()).astype(dtype, copy=False)
        for x, dtype in zip(values, dtypes, strict=True)
    ]


def as_arguments(values: Sequence[Any]) -> list[Argument]:
    """From host arrays and numbers. Arrays that overlap get the same memory."""
    arrays = {i: x for i, x in enumerate(values) if isinstance(x, np.ndarray)}
    found: list[Argument] = [Operand(0) if i in arrays else x for i, x in enumerate(values)]
    due = sorted((address_of(x), i) for i, x in arrays.items() if x.size)
    while due:
        (start, leader), group, end = due[0], [], due[0][0] + 1
        while due and due[0][0] < end:
            group.append(due.pop(0))
            end = max(end, group[-1][0] + arrays[group[-1][1]].nbytes)
        memory = as_strided(arrays[leader].reshape(-1).view(np.uint8), (end - start,), (1,))
        for address, i in group:
            found[i] = Operand(arrays[i].nbytes, memory, address - start)
    return found


def overlaps(
    arguments: Sequence[Argument], written: Collection[int]
) -> tuple[tuple[int, ...], ...]:
    """Each argument that is written, with another in the same memory and the bytes between them."""
    operands = {i: x for i, x in enumerate(arguments) if isinstance(x, Operand) and x.extent}
    return tuple(
        (i, j, y.first - x.first)
        for i, x in operands.items()
        for j, y in operands.items()
        if i in written and i != j and x.memory is y.memory
    )


def launch_checked(
    checker: Checker,
    plan: Callable[[], Descriptor],
    values: Sequence[Any],
    arguments: Sequence[Argument],
) -> Descriptor:
    """`values` and `arguments` are the same arrays and numbers. Gives what was planned."""
    buffers = [x for x in values if isinstance(x, np.ndarray)]
    checker.compile_ahead()
    descriptor = plan()
    if checker.needs_sample:
        checker.sample(arguments)
        descriptor = plan()
    code, planned = descriptor.plan.code, descriptor
    if not code.guards.may_alarm:
        descriptor.run(buffers)
        return planned
    sites = checker.summary.sites
    written = code.written & {x.region for x in sites if x.use.writes}
    memories = {
        id(x.memory): x.memory
        for i, x in enumerate(arguments)
        if i in written and isinstance(x, Operand) and x.memory is not None
    }
    size = sum(memory.size for memory in memories.values())
    fuel = size // BYTES_FOR_AN_ACCESS
    # A launch that touches little of large arrays is tried out instead.
    if size >= COSTLY_COPY and checker.launch.threads < fuel and checker.is_clean(arguments, fuel):
        descriptor, memories = descriptor.without_tickets(), {}
    copies = {key: memory.copy() for key, memory in memories.items()}
    originals = [
        x._replace(memory=copies.get(id(x.memory), x.memory)) if isinstance(x, Operand) else x
        for x in arguments
    ]
    try:
        try:
            descriptor.run(buffers)
            return planned
        except Alarmed as alarmed:
            found = alarmed
        look_into(checker, descriptor.plan, found, lambda _: originals)
        return planned
    except BaseException:
        for i in written if copies else ():
            if isinstance(x := originals[i], Operand) and x.memory is not None:
                values[i].reshape(-1).view(np.uint8)[...] = x.memory[x.first :][: x.extent]
        raise
