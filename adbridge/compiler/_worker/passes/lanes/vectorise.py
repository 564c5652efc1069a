"""Decides how lanes may write to each array, and makes the wide function."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from ...._abi.jobs import CpuJob, Variant
from ...ir.cfg import LATCH
from ...ir.nodes import Instruction
from ...thread import Thread
from ..sums import long_sum_names
from . import NotVectorizable
from .cost import gain
from .flow import Flow
from .helpers import Helpers
from .mathematics import Mathematics
from .memory import Write
from .offsets import Address, addresses
from .strides import add_firsts
from .widen import Widener

_ENTRY = "adbridge_lanes"
_LEAST_GAIN = 1.1
_SUMS = {"fadd", "fsub"}


@dataclass
class Lanes:
    """The state of the pass `vectorise`, which fills in the sets of slots as `Code` has them."""

    thread: Thread
    job: CpuJob
    used: set[int] = field(default_factory=set)
    written: set[int] = field(default_factory=set)
    sums: set[int] = field(default_factory=set)
    has_loops: bool = False


def vectorise(lanes: Lanes) -> None:
    """The thread's entry becomes a function that runs a vector of threads. It has one more
    parameter, the table of touched pages."""
    thread, job, slots = lanes.thread, lanes.job, lanes.thread.instance.slots
    parameters, where = thread.function.parameter_names, addresses(thread.function)
    flow = Flow(thread.function)
    strides = add_firsts(flow)
    adjoints = [parameters[slot] for slot in range(slots.count) if slots.is_adjoint(slot)]
    if any(array in parameters[slots.count :] for array, _ in where.values()):
        raise NotVectorizable("it uses shared memory")
    if job.variant is not Variant.LANES and gain(flow, where, strides, adjoints) < _LEAST_GAIN:
        raise NotVectorizable("its accesses are too scattered to gain")
    writes, unread = _plan_writes(lanes, where, strides)
    helpers = Helpers(job.width)
    mathematics = Mathematics(helpers, job.host.vector_maths)
    widenable = long_sum_names(thread)
    widener = Widener(flow, where, strides, helpers, mathematics, writes, unread, widenable)
    thread.module.add(widener.function(_ENTRY, parameters) + "".join(helpers.definitions.values()))
    del thread.module.functions[thread.entry]
    thread.entry = _ENTRY
    lanes.has_loops = any(block.startswith(LATCH) for block in flow.order)


def _plan_writes(
    lanes: Lanes, where: Mapping[Instruction, Address], strides: Mapping[str, int]
) -> tuple[dict[str, Write], set[str]]:
    """How each array's atomics are done, and the outputs that a derivative need not write."""
    function, instance = lanes.thread.function, lanes.thread.instance
    slots, users = instance.slots, function.users()
    operations, offsets, read = defaultdict(set), defaultdict(set), set()
    for x, (array, offset) in where.items():
        operations[array].add(x.operation or x.opcode)
        offsets[array].add(offset.name)
        if x.opcode == "load" or (x.name and users[x.name]):
            read.add(array)
    writes, unread = {}, set()
    for slot, array in enumerate(function.parameter_names[: slots.count]):
        kinds, arg, is_adjoint = operations[array], instance.arg_at(slot), slots.is_adjoint(slot)
        # In lockstep, two threads' `+=` on one element would lose a term. In turn, they do not.
        if "load" in kinds and len(kinds) > 1 and not _own_elements(offsets[array], strides):
            raise NotVectorizable(f"it reads back what it writes to {arg.declared.name}")
        if instance.steps and not slots.is_shadow(slot) and arg.is_output and array not in read:
            unread.add(array)
            continue
        if kinds and kinds <= _SUMS and array not in read:
            writes[array] = Write.SUMMED
            lanes.sums.add(slot)
        elif is_adjoint and not arg.is_output and kinds:
            raise NotVectorizable(f"it does more than add to the gradient of {arg.declared.name}")
        else:
            is_private = kinds == {"xchg"} or (not arg.is_input and kinds <= {"xchg", *_SUMS})
            writes[array] = Write.PLAIN if is_adjoint and is_private else Write.ATOMIC
        if kinds:
            lanes.used.add(slot)
        if kinds - {"load"}:
            lanes.written.add(slot)
    return writes, unread


def _own_elements(offsets: set[str], strides: Mapping[str, int]) -> bool:
    """Whether all accesses are at one offset, which differs from lane to lane."""
    return len(offsets) == 1 and 0 < strides.get(min(offsets), 0) < 2**24
