"""Decides how lanes may write to each array, and makes the wide function."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from ...._abi.jobs import CpuJob, Variant
from ...intrinsics.threads import COLLECTIVES
from ...ir.cfg import LATCH
from ...ir.nodes import Instruction
from ...optimise.sums import long_sum_names
from ...thread import Thread
from . import NotVectorizable
from .accesses import Accesses
from .coherence import Coherence, expect_taped_strides
from .cost import gain
from .countdowns import align_countdowns
from .flow import Flow, is_rare
from .hazards import contended_updates, has_lock
from .helpers import Helpers
from .mathematics import Mathematics
from .memory import SUMS, Write
from .offsets import Address, addresses, is_private
from .operations import Operations
from .values import Values
from .widen import Widener

_ENTRY = "adbridge_lanes"
_LEAST_GAIN = 1.1
_MOST_COPIED, _MOST_LINES = 4000, 28_000
"""A function with more instructions, or more lines once it is wide, gets no copy for coherent
vectors. That would take too long to compile."""


@dataclass
class Lanes:
    """The state of the pass `vectorise`, which fills in the sets of slots as `Code` has them."""

    thread: Thread
    job: CpuJob
    width: int
    read_only: set[str]
    """The cotangents that a launch may tag."""
    used: set[int] = field(default_factory=set)
    written: set[int] = field(default_factory=set)
    sums: set[int] = field(default_factory=set)
    has_loops: bool = False
    is_in_step: bool = False
    """All lanes come to each collective together."""


def vectorise(lanes: Lanes) -> None:
    """The thread's entry becomes a function that runs a vector of threads. It has more parameters,
    for what the driver keeps."""
    thread, job, slots = lanes.thread, lanes.job, lanes.thread.instance.slots
    if "vjp" in thread.instance.steps and job.form.unit:
        expect_taped_strides(thread.function)
    parameters, where = thread.function.parameter_names, addresses(thread.function)
    is_whole = bool(job.form.unit) and not job.form.unit % lanes.width
    flow = Flow(thread.function, lanes.width, is_whole)
    if thread.instance.steps and align_countdowns(thread.function, flow):
        flow = Flow(thread.function, lanes.width, is_whole)
    strides = flow.add_first_lanes()
    is_short = sum(len(x) for b, x in flow.blocks.items() if not is_rare(b)) <= _MOST_COPIED
    coherence = Coherence(flow, where, strides, lanes.width) if job.form.unit and is_short else None
    coherent = coherence.strides if coherence else {}
    adjoints = [parameters[slot] for slot in range(slots.count) if slots.is_adjoint(slot)]
    shared = {x.array for x in where.values() if not is_private(x.array)}
    shared &= {*parameters[slots.count :]}
    if has_lock(thread.function, bool(thread.instance.steps)):
        raise NotVectorizable("a loop may wait on an atomic operation")
    if thread.has_barriers:  # then a coroutine for each thread is always slower
        if any(contended_updates(thread.function, flow, where)):
            raise NotVectorizable("its threads may update one element with no atomic operation")
    elif shared:
        raise NotVectorizable("it uses shared memory with no barrier")
    elif (
        job.form.variant is not Variant.LANES
        and gain(flow, where, strides | coherent, adjoints) < _LEAST_GAIN
    ):
        raise NotVectorizable("its accesses are too scattered to gain")
    ways, unread = _plan_writes(lanes, where, strides)
    users, atomics = thread.function.users(), [x for x in where if x.operation]
    writes = {x: ways[where[x].array] for x in atomics if where[x].array in ways}
    writes |= {x: _in_shared(x, bool(users[x.name])) for x in atomics if where[x].array in shared}
    taggable = {*long_sum_names(thread), *lanes.read_only}
    # A guard's mask is nearly always full, and a plain access is quicker where it misses the cache.
    always_masks = "+avx512f" in job.host.features and not thread.guards.bounds

    def written(coherence: Coherence | None) -> str:
        helpers = Helpers(lanes.width, always_masks)
        values = Values(flow, helpers, strides, coherence.strides if coherence else {})
        accesses = Accesses(values, where, writes, unread, taggable)
        operations = Operations(values, accesses, Mathematics(helpers, job.host.vector_maths))
        widener = Widener(values, operations, coherence)
        function = widener.function(_ENTRY, parameters, thread.has_barriers)
        return function + "".join(helpers.definitions.values())

    text = written(coherence)
    thread.module.add(written(None) if coherence and text.count("\n") > _MOST_LINES else text)
    del thread.module.functions[thread.entry]
    thread.entry = _ENTRY
    lanes.has_loops = any(block.startswith(LATCH) for block in flow.order)
    collectives = (b for b in flow.order if any(x.callee in COLLECTIVES for x in flow.blocks[b]))
    lanes.is_in_step = all(map(flow.is_full, collectives))


def _in_shared(x: Instruction, is_used: bool) -> Write:
    if x.operation in SUMS and not is_used:
        return Write.SHARED_SUM
    return Write.PLAIN if x.operation in ("xchg", "add", "sub", *SUMS) else Write.ATOMIC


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
    writes, unread, contended = {}, set(), lanes.thread.guards.contended
    for slot, array in enumerate(function.parameter_names[: slots.count]):
        kinds, arg, is_adjoint = operations[array], instance.arg_at(slot), slots.is_adjoint(slot)
        # In lockstep, two threads' `+=` on one element would lose a term. In turn, they do not.
        reads_back = "load" in kinds and len(kinds) > 1 and not lanes.thread.has_barriers
        if reads_back and not _own_elements(offsets[array], strides):
            raise NotVectorizable(f"it reads back what it writes to {arg.declared.name}")
        if instance.steps and not slots.is_shadow(slot) and arg.is_output and array not in read:
            unread.add(array)
            continue
        if kinds and kinds <= SUMS and array not in read:
            writes[array] = Write.SUMMED
            lanes.sums.add(slot)
        elif is_adjoint and not arg.is_output and kinds:
            raise NotVectorizable(f"it does more than add to the gradient of {arg.declared.name}")
        else:
            is_own = kinds == {"xchg"} or (not arg.is_input and kinds <= {"xchg", *SUMS})
            is_own &= lanes.thread.argument_place(slots.argument_of(slot)) not in contended
            is_own |= lanes.thread.is_cooperative  # as `is_contended` explains
            writes[array] = Write.PLAIN if is_adjoint and is_own else Write.ATOMIC
        if kinds:
            lanes.used.add(slot)
        if kinds - {"load"}:
            lanes.written.add(slot)
    return writes, unread


def _own_elements(offsets: set[str], strides: Mapping[str, int]) -> bool:
    """Whether all accesses are at one offset, which differs from lane to lane."""
    return len(offsets) == 1 and 0 < strides.get(min(offsets), 0) < 2**24
