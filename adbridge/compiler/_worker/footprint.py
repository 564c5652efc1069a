"""Records where a thread accesses its arguments, and what it allocates, for a launch to judge."""

from __future__ import annotations

from collections.abc import Container, Mapping

from .._abi.indices import Access, Allocation
from .analysis.indices import Slicer
from .analysis.objects import accesses
from .checkpoints.eligible import eligible_loops, obstacle
from .intrinsics.table import primitive_of
from .intrinsics.threads import DOUBLING, FREE_TO_MARK, RARE
from .ir import cfg
from .ir.nodes import Instruction, Value
from .ir.types import element_of, integer_of, is_scalar, size_of
from .thread import Thread


def _slicer(thread: Thread) -> Slicer:
    return Slicer(thread.module, thread.function, thread.scalar_parameters, thread.footprint.nodes)


def record_accesses(thread: Thread) -> None:
    """In the kernel itself. A pullback comes to an adjoint just where that came to the array,
    but for the loads that have no derivative."""
    names, args = thread.function.parameter_names, enumerate(thread.instance.args)
    active, users = {names[i]: i for i, arg in args if arg.is_active}, thread.function.users()
    loads = (x for x in thread.function if x.opcode == "load")
    detached = {x for x in loads if all(primitive_of(y) == "detach" for y in users[x.name])}
    reaches = _found(thread, active)
    found = _found(thread, active, detached) if detached else reaches
    thread.footprint = thread.footprint._replace(accesses=found, reaches=reaches)


def record_accesses_to_adjoints(thread: Thread) -> None:
    """In a derivative that is numbered by slots. If it was taken on tiles, other threads may come
    to an adjoint than came to the array."""
    names, slots = thread.function.parameter_names, thread.instance.slots
    active = (slot for slot in range(slots.count) if thread.instance.arg_at(slot).is_active)
    every = (slot for slot in active if slot not in thread.activity.narrowed)
    found = accesses_to_adjoints(thread)
    reaches = _found(thread, {names[slot]: slots.argument_of(slot) for slot in every})
    thread.footprint = thread.footprint._replace(accesses=found, reaches=reaches, is_widened=True)


def accesses_to_adjoints(
    thread: Thread, ignored: Container[Instruction] = ()
) -> tuple[Access, ...]:
    """The thread's footprint gains their nodes."""
    names, slots = thread.function.parameter_names, thread.instance.slots
    adjoints = filter(slots.is_adjoint, range(slots.count))
    return _found(thread, {names[slot]: slots.argument_of(slot) for slot in adjoints}, ignored)


def _found(
    thread: Thread, arguments: Mapping[str, int], ignored: Container[Instruction] = ()
) -> tuple[Access, ...]:
    """`arguments` has the position that each of some parameters counts for."""
    slicer, objects = _slicer(thread), thread.objects()
    if not (slicer.is_reducible and objects.is_complete()):
        return ()
    unclear, found = set(objects.in_rules), []
    for x, access in [(y, a) for y in thread.function if y not in ignored for a in accesses(y)]:
        reached, size = objects(access.pointer), _bytes_moved(x)
        if len(reached) > 1 or not size:
            unclear |= reached
        elif reached & arguments.keys():
            offset = slicer.node(Value("ptr", access.pointer))
            found.append(Access(slicer.path(x), arguments[min(reached)], offset, size))
    left_out = {at for name, at in arguments.items() if name in unclear}
    thread.footprint = thread.footprint._replace(nodes=tuple(slicer.nodes))
    return tuple(access for access in found if access.argument not in left_out)


def _bytes_moved(x: Instruction) -> int | None:
    if x.callee:
        return integer_of(x.operands[2].name)
    return size_of(x.type) if is_scalar(element_of(x.type) or x.type) else None


def record_loops(thread: Thread) -> None:
    function, reason = thread.function, obstacle(thread)
    if reason or not (nests := eligible_loops(thread)):
        reason = reason or "a block's threads may not stop together"
        thread.footprint = thread.footprint._replace(why_no_checkpoints=reason)
        return
    slicer = _slicer(thread)
    paths = tuple(tuple(slicer.path(function.blocks[head][0]) for head in x) for x in nests)
    thread.footprint = thread.footprint._replace(nodes=tuple(slicer.nodes), nests=paths)


def record_allocations(thread: Thread) -> None:
    if not (calls := [x for x in thread.function if x.callee == "malloc"]):
        return
    slicer = _slicer(thread)
    sizes = (x.operands[0] if slicer.is_reducible else Value("i64", "poison") for x in calls)
    frees = {slicer.home[x] for x in thread.function if x.callee == FREE_TO_MARK}
    reused = {block for blocks in slicer.loops.values() if blocks & frees for block in blocks}

    def doubles(call: Instruction) -> bool:
        return DOUBLING in thread.module.attributes_of(call) and slicer.home[call] in looping

    looping = cfg.looping_blocks(thread.function)
    found = tuple(
        Allocation(
            slicer.path(x),
            slicer.node(size),
            doubles(x),
            slicer.home[x] in reused,
            RARE in thread.module.attributes_of(x),
        )
        for x, size in zip(calls, sizes, strict=True)
    )
    thread.footprint = thread.footprint._replace(nodes=tuple(slicer.nodes), allocations=found)
