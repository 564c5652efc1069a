"""The passes that differentiate a kernel, in their order: on its tiles, or on one thread's code."""

from __future__ import annotations

from .._abi.checks import Guards
from .._abi.jobs import Checkpoints, Instance
from .._abi.refusals import NoDerivative
from . import footprint
from .autodiff import synchronisation
from .autodiff.combiners import combiners_of
from .autodiff.steps import differentiate
from .checkpoints.schedule import keep_primal, schedule_segments
from .checkpoints.segments import Segments, split_into_segments
from .checks import non_finite
from .frontends.triton.translate import translate
from .intrinsics.tiles import WITH_HELPERS, Kind, tile_operation
from .ir import cfg
from .ir.positions import position_of
from .kernel.nodes import Kernel
from .legalise import activity, atomics, control, halves, moves, pieces, rule_halves, signs
from .optimise import narrowing, sums
from .prepare import (
    arithmetic,
    assertions,
    fusion,
    inlining,
    refusals,
    shared_memory,
    undefined,
    warps,
)
from .rewrite import copies, reductions, stabilisers
from .rewrite.cancelling import cancel_own_terms
from .rewrite.forwarding import forward_stores
from .stages import Stages
from .thread import Thread
from .tiles.distribute import distribute_tiles


class NotOnTiles(Exception):
    """The tiles must be shared out first. The message is the reason, for `explain`."""


def differentiate_tiles(
    instance: Instance,
    stages: Stages,
    guards: Guards,
    checkpoints: Checkpoints | None,
    is_for_people: bool,
    on_gpu: bool,
) -> tuple[Thread, Kernel]:
    """A Triton kernel's derivative, which still has tiles."""
    if guards.owners or guards.lock_step:
        raise NotOnTiles("its threads may store to one element")
    if guards.watches:
        raise NotOnTiles("each thread's operations are watched")
    if instance.steps.count("vjp") > 1:
        raise NotOnTiles("it takes two steps in reverse mode")
    thread = translate(instance, stages, is_for_people)
    thread.guards, thread.was_derived_as_tiles, thread.is_for_people = guards, True, is_for_people
    thread.run(
        assertions.lower_assertions,
        inlining.drop_prints_and_fences,
        refusals.refuse_writes_to_inputs,
        fusion.fuse_before_decisions,
        arithmetic.introduce_primitives,
        _analyse_tiles,
        *[_leave_reductions_to_threads] * (not on_gpu),
        stabilisers.detach_stabilisers,
        halves.widen_halves,
    )
    thread.has_barriers = bool(checkpoints)  # a block's threads share their storage
    _prepare_loops(thread, segments := checkpoints and Segments(thread, checkpoints))
    thread.run(inlining.drop_positions)
    return thread, _take_steps(thread, segments)


def share_tiles_out(thread: Thread) -> None:
    """It leaves one thread's part of what `differentiate_tiles` gave."""
    thread.run(
        *[narrowing.narrow_inputs] * (not thread.is_for_people),
        distribute_tiles,
        undefined.define_arithmetic_as_on_a_gpu,
        arithmetic.reveal_comparisons,
        arithmetic.wrap_sums_of_data,
        shared_memory.pass_shared_without_shadows,
        inlining.place_local_arrays,
        sums.note_doubles,
    )
    thread.note_collectives()


def _analyse_tiles(thread: Thread) -> None:
    """What only the passes on threads can differentiate is theirs, and so are all refusals."""
    try:
        activity.analyse_activity(thread)
    except NoDerivative:
        raise NotOnTiles("it uses the bits of floats, or an atomic other than a sum") from None
    active, combiners = thread.active(), combiners_of(thread)
    for x in thread.function:
        if (found := tile_operation(x)) and found.kind in WITH_HELPERS and x.name in active:
            if found.kind is not Kind.MAP and found.numbers[-2] in combiners:
                continue
            what = "of libdevice's" if found.kind is Kind.MAP else "that combines elements"
            place = position_of(thread.module, x)
            raise NotOnTiles(f"the function {what} at {place} has no rule for tiles")


def _leave_reductions_to_threads(thread: Thread) -> None:
    """On tiles, one with a function of its own is differentiated as a scan. On the CPU that takes
    four times as long, which only a product repays."""
    found = {x: operation.kind for x in thread.function if (operation := tile_operation(x))}
    active = thread.active() if Kind.DOT not in found.values() else ()
    for x in (x for x, kind in found.items() if kind is Kind.REDUCE and x.name in active):
        place = position_of(thread.module, x)
        raise NotOnTiles(f"that is quicker on the CPU for the reduction at {place}")


def differentiate_thread(thread: Thread, checkpoints: Checkpoints | None, on_gpu: bool) -> Kernel:
    """Gives what the last step made."""
    thread.is_for_gpu = on_gpu
    thread.run(cancel_own_terms, *[copies.read_from_sources] * on_gpu)
    _legalise(thread)
    thread.run(*[non_finite.mark_sites] * thread.guards.watches)
    _prepare_loops(thread, segments := checkpoints and Segments(thread, checkpoints))
    thread.run(control.give_loops_one_entry, control.zero_undefined_values, sums.note_doubles)
    if "vjp" in thread.instance.steps:
        thread.run(synchronisation.prepare_for_reverse_mode)
    if on_gpu and thread.counters:
        raise NoDerivative(
            "it takes slots from an atomic counter, and a GPU hands those out in another order "
            "each time. Keep the slots in saved= for a pullback of your own"
        )
    thread.run(inlining.drop_positions)
    return _take_steps(thread, segments)


def _legalise(thread: Thread) -> None:
    steps = thread.instance.steps
    thread.run(
        control.lower_switches,
        control.drop_hints,
        control.drop_endless_loops,
        moves.restore_pointers,
        atomics.settle_atomics,
        *[moves.copy_constants_for_rules] * bool(thread.rules),
        *[footprint.record_accesses] * ("vjp" in steps),
        moves.move_floats_as_floats,
        signs.raise_sign_masks,
        pieces.find_floats_in_integers,
        warps.share_ties_between_lanes,
        activity.analyse_activity,
        *[rule_halves.widen_halves_in_rules] * bool(thread.rules),
    )
    stabilisers.simplify_and_detach(thread, _simplify)
    unrolls = thread.is_for_gpu and steps[0] == "vjp" and not thread.is_for_people
    thread.run(*[reductions.unroll_other_ladders] * unrolls, halves.widen_halves)


def _simplify(thread: Thread) -> None:
    thread.run(reductions.raise_reductions, forward_stores, reductions.drop_idle_barriers)


def _prepare_loops(thread: Thread, segments: Segments | None) -> None:
    steps = thread.instance.steps
    if steps[0] == "vjp" and steps.count("vjp") == 1 and cfg.looping_blocks(thread.function):
        thread.run(control.close_loops, footprint.record_loops)
    if segments:
        thread.run_on(segments, split_into_segments)


def _take_steps(thread: Thread, segments: Segments | None) -> Kernel:
    """Gives what the last step made."""
    steps, done = thread.instance.steps, 0
    while done < len(steps):
        if done and not segments:
            _legalise_derivative(thread, steps[done] == "vjp")
        is_alone = not done and (segments or thread.rules)  # both end with the first step
        later = (n for n in range(done + 1, len(steps)) if is_alone or steps[n] == "vjp")
        numbers = range(done, done := next(later, len(steps)))
        if segments and not numbers.start:  # a later step takes the schedule as it takes any loop
            thread.run_on(segments, keep_primal)
            kernel = differentiate(thread, numbers)
            thread.run_on(segments, schedule_segments)
        else:
            kernel = differentiate(thread, numbers)
    return kernel


def _legalise_derivative(thread: Thread, for_reverse: bool) -> None:
    """For its next step. It has new code: the user's rules, and the copying of tapes that grow."""
    thread.run(
        control.drop_hints,
        moves.move_floats_as_floats,
        pieces.find_floats_in_integers,
        activity.verify_inlined_rules,
        *[activity.refuse_copies_of_floats] * for_reverse,
    )
