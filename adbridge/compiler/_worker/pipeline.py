"""A kernel's jobs: the front end, the passes in their order, and a back end."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from .._abi.checks import Guards, Summary
from .._abi.jobs import (
    WARP,
    Checkpoints,
    Code,
    CpuJob,
    GpuJob,
    Instance,
    Pullback,
    PullbackJob,
    Readers,
    ReadersJob,
    SavableJob,
    SummaryJob,
    Variant,
)
from .._abi.saving import Savable
from . import footprint
from .analysis.linearity import readers_of_arguments
from .analysis.objects import Objects
from .autodiff import saving
from .checks import bounds, checked_mode, claims, non_finite, summary
from .cpu import backend as cpu
from .cpu.lanes import NotVectorizable, offsets, scalars
from .cpu.lanes.moves import expand_moves
from .cpu.lanes.private import split_into_words
from .cpu.lanes.vectorise import Lanes, vectorise
from .derivatives import NotOnTiles, differentiate_thread, differentiate_tiles, share_tiles_out
from .gpu import atomics as gpu_atomics
from .gpu import backend as gpu
from .gpu import block_sums, gathers, pullback, shared_atomics, tapes, warp_sums
from .gpu.exclusive_sums import merge_exclusive_sums
from .gpu.final_sums import record_sums
from .gpu.fused_sums import fuse_sums
from .gpu.triton import backend as triton
from .gpu.triton.syntax import NoTileForm
from .kernel import simplify
from .kernel.lower import lower
from .kernel.nodes import Kernel
from .kernel.structurise import structurise
from .legalise import atomics, control
from .optimise import fast_path, llvm, lowering, narrowing, slots, sums, unswitch, zero_seeds
from .preparation import prepared, translated
from .prepare import (
    alignment,
    arithmetic,
    counters,
    inlining,
    pointer_loops,
    refusals,
    shared_memory,
    variables,
)
from .rewrite import reductions
from .stages import Stages
from .thread import Thread

_LONGEST_IF_SMALL = 1000
"""Instructions. Lanes for more would take seconds to compile, and save a small launch little."""


def summarise(job: SummaryJob, stages: Stages) -> Summary:
    thread = translated(job.instance, stages, Guards(has_assertions=True, allows_ptx=True))
    thread.run(
        lowering.lower_primitives,
        variables.find_constants,
        summary.mark_accesses,
        inlining.inline_and_simplify,
        counters.simplify_counters,
        pointer_loops.compare_offsets,
        refusals.refuse_unsupported,
        shared_memory.pass_shared_as_parameters,
        inlining.place_local_arrays,
        control.lower_switches,
    )
    stages.begin("summarise")
    return summary.summarise(thread)


def find_savable(job: SavableJob, stages: Stages) -> Savable:
    thread = prepared(job.instance, stages, False, job.guards, is_large=True)
    stages.begin("describe_long_loops")
    return saving.describe_long_loops(thread)


def find_readers(job: ReadersJob, stages: Stages) -> Readers:
    """A summary's code has only the kernel's values. There `x == 1 ? x * y : y` is just `y`."""
    thread = prepared(job.instance, stages, False, Guards(), is_large=True)
    stages.begin("find_readers")
    return readers_of_arguments(thread.objects(), len(job.instance.args))


def print_pullback(job: PullbackJob, stages: Stages) -> Pullback:
    tiled, why_not = _from_tiles(job.instance, stages, job.guards, None, True, True)
    if tiled:
        try:
            if job.why_not_triton:
                raise NoTileForm(job.why_not_triton)
            tiles, declared = triton.emit(
                tiled.whole, tiled.kernel, _facts(tiled.thread), f"{job.name}_pullback"
            )
            return Pullback(tiles.code.source, tiles.name, declared, False, False, tiles.code, True)
        except NoTileForm as reason:
            thread, why_not = tiled.thread, str(reason)
        thread.optimise("simplify_gently", "lower_switch")
        thread.run(control.drop_hints)
        kernel = structurise(thread.function)
    else:
        thread = prepared(job.instance, stages, True, job.guards, keeps_names=True)
        kernel = differentiate_thread(thread, None, True)
    simplify.share_values(kernel)
    tapes.place_in(kernel, tapes.LARGEST_FOR_PEOPLE)
    lower(kernel, thread.function)
    before = str(thread.function)
    thread.run(control.drop_hints, gpu_atomics.guard_private_atomics)
    if str(thread.function) != before:
        kernel = structurise(thread.function)
    thread.run(footprint.record_allocations)
    names, users = thread.function.parameter_names, thread.function.users()
    count = len(job.instance.args)
    slots = [*names[:count], *names[len(names) // 2 :][:count]]
    used = frozenset(slot for slot, name in enumerate(slots) if name in users)
    code = replace(_facts(thread), used=used, footprint=thread.footprint, why_not_triton=why_not)
    return pullback.emit(thread, kernel, code, job.name)


class _Tiled(NamedTuple):
    thread: Thread
    whole: Thread
    kernel: Kernel
    """These two are from before its tiles were shared out."""


def _from_tiles(
    instance: Instance,
    stages: Stages,
    guards: Guards,
    checkpoints: Checkpoints | None,
    on_gpu: bool,
    is_for_people: bool = False,
) -> tuple[_Tiled | None, str]:
    """A Triton kernel's derivative; or else why it must be taken thread by thread."""
    if not (instance.source.triton and instance.steps):
        return None, ""
    try:
        thread, kernel = differentiate_tiles(
            instance, stages, guards, checkpoints, is_for_people, on_gpu
        )
    except NotOnTiles as reason:
        return None, str(reason)
    whole, thread.is_for_gpu = thread.copy(), on_gpu
    share_tiles_out(thread)
    return _Tiled(thread, whole, kernel), ""


def _from_threads(
    job: CpuJob | GpuJob, stages: Stages, guards: Guards, checkpoints: Checkpoints | None
) -> tuple[Thread, Code]:
    is_checked = isinstance(job, CpuJob) and job.form.variant is Variant.CHECKED
    is_large = isinstance(job, CpuJob) and bool(job.form.unit)
    thread = prepared(job.instance, stages, isinstance(job, GpuJob), guards, is_large=is_large)
    watched = checked_mode.watched_regions(thread) if is_checked else ()
    thread.takes_slots = bool(atomics.counters(thread))
    aligned = alignment.observed_arguments(thread)
    thread.run(*[checked_mode.check_accesses] * is_checked)
    thread.run(*[claims.store_only_as_owner] * bool(guards.owners))
    if job.instance.steps:
        differentiate_thread(thread, checkpoints, isinstance(job, GpuJob))
        thread.run(narrowing.narrow_inputs, *[non_finite.report_at_watches] * guards.watches)
        if isinstance(job, GpuJob):
            thread.run(tapes.keep_in_registers, tapes.join_tapes, block_sums.sum_by_blocks)
            thread.run(shared_atomics.drop_uncontended_atomics, reductions.expand_in_blocks)
        else:
            thread.run(reductions.expand_for_cpu)
        thread.run(reductions.merge_barriers, arithmetic.reveal_comparisons)
    else:
        if job.instance.saved_loops:  # it was prepared as a derivative is
            thread.run(arithmetic.reveal_comparisons, lowering.lower_primitives, llvm.simplify)
        thread.run(*[footprint.record_accesses] * is_large, inlining.drop_positions)
    return thread, replace(_facts(thread), watched=watched, aligned=aligned)


def build(job: CpuJob | GpuJob, stages: Stages) -> Code:
    steps, form = job.instance.steps, job.form if isinstance(job, CpuJob) else job
    tiled, why_not = _from_tiles(
        job.instance, stages, form.guards, form.checkpoints, isinstance(job, GpuJob)
    )
    thread, code = (
        (tiled.thread, _facts(tiled.thread))
        if tiled
        else _from_threads(job, stages, form.guards, form.checkpoints)
    )
    thread.run(slots.number_by_slots)
    if steps:
        fold = fast_path.fold_constant_factors
        thread.run(fold, llvm.simplify)
        thread.run(fold, sums.find_long_sums)
    if tiled and "vjp" in steps:
        thread.run(footprint.record_accesses_to_adjoints)
    thread.run(footprint.record_allocations)
    code = replace(
        code, long_sums=thread.long_sums, footprint=thread.footprint, why_not_as_tiles=why_not
    )
    if isinstance(job, CpuJob) and "vjp" in steps:
        code = replace(code, only_exchanged=sums.slots_by_use(thread)[1])
    if isinstance(job, CpuJob):
        return _for_cpu(thread, job, code)
    if tiled and not job.checkpoints:
        try:
            code = replace(
                code, tiles=triton.emit(tiled.whole, tiled.kernel, code, "derivative")[0]
            )
        except NoTileForm as reason:
            why_not = str(reason)
    return _for_gpu(thread, replace(code, why_not_triton=why_not), job.gathered)


def _for_cpu(thread: Thread, job: CpuJob, code: Code) -> Code:
    code = replace(code, is_speculative=job.form.may_speculate and fast_path.can_speculate(thread))
    if job.form.width > 1:
        try:
            return _in_lanes(thread.copy(), job, code)
        except NotVectorizable as reason:
            code = replace(code, why_not_lanes=str(reason))
    code = _with_slot_uses(thread, code)
    if thread.instance.steps:
        if not thread.has_barriers:
            thread.run(unswitch.unswitch_bounds_tests)
        if "vjp" in thread.instance.steps:
            thread.run(zero_seeds.skip_zero_seeds)
    if job.form.variant is not Variant.CHECKED:
        _guard_on_cpu(thread)
    if thread.instance.steps:
        if "vjp" in thread.instance.steps:
            thread.run(sums.spare_tagged_cotangents)
        products = fast_path.multiply_plainly if code.is_speculative else fast_path.add_fast_paths
        thread.run(products, lowering.lower_primitives, llvm.clean_up)
        # A coroutine is slow anyway.
        thread.run(sums.check_tags_in_place if thread.has_barriers else sums.check_tags_once)
    thread.run(sums.drop_private_atomics)
    code = replace(code, sums=frozenset(sums.gradient_slots(thread.instance)))
    return replace(code, binary=cpu.emit(thread, job, 1, thread.has_warps))


def _guard_on_cpu(thread: Thread) -> None:
    thread.run(bounds.guard_bounds, claims.claim_on_cpu, slots.join_shared_variables)


def _in_lanes(thread: Thread, job: CpuJob, code: Code) -> Code:
    is_small = job.form.variant is Variant.FASTEST and not job.form.unit
    if is_small and sum(map(len, thread.function.blocks.values())) > _LONGEST_IF_SMALL:
        raise NotVectorizable("it is long, and the launch is small")
    has_warps = thread.has_warps
    width = WARP if has_warps else job.form.width
    lanes = Lanes(thread, job, width, sums.read_only_names(thread))
    if "vjp" in thread.instance.steps:
        thread.run(zero_seeds.skip_zero_seeds_in_lanes)
    if thread.instance.steps:
        careful = fast_path.add_fast_paths_for_lanes
        thread.run(fast_path.multiply_plainly if code.is_speculative else careful)
        thread.run(lowering.lower_primitives, llvm.clean_up)
    _guard_on_cpu(thread)
    thread.run(
        lowering.split_sincos,
        scalars.split_vectors,
        offsets.expand_saturation,
        offsets.canonicalise_loops,
        scalars.hold_bfloats_as_integers,
        offsets.mask_before_shifting,
        offsets.pointers_to_offsets,
        expand_moves,
        split_into_words,
    )
    thread.run_on(lanes, vectorise)
    return replace(
        code,
        binary=cpu.emit(thread, job, width, has_warps, lanes.is_in_step),
        used=frozenset(lanes.used),
        written=frozenset(lanes.written),
        sums=frozenset(lanes.sums),
        lanes=width,
        has_warps=has_warps,
        has_loops=lanes.has_loops,
    )


def _for_gpu(thread: Thread, code: Code, gathered: tuple[int, ...]) -> Code:
    is_reverse, thread.hands_over = "vjp" in thread.instance.steps, bool(gathered)
    thread.run(gpu.note_divisors)
    is_bound = thread.guards.may_alarm or thread.is_cooperative or code.footprint.allocations
    if is_reverse and not (is_bound or (thread.was_derived_as_tiles and thread.has_barriers)):
        own = thread if gathered else thread.copy()
        found, thread.footprint = gathers.find_terms(own, gathered)
        code = replace(code, gathers=found)
    code = _with_slot_uses(thread, code)
    if is_reverse:
        thread.run(fuse_sums, zero_seeds.skip_zero_seeds, merge_exclusive_sums)
        thread.run(warp_sums.sum_by_warps, record_sums)
    code = replace(code, footprint=thread.footprint, divisors=thread.divisors)
    thread.run(
        reductions.expand_in_warps,
        fast_path.add_short_fast_paths,
        llvm.clean_up,
        lowering.split_sincos,
        bounds.assert_bounds,
        claims.claim_on_gpu,
        slots.join_shared_variables,
        gpu_atomics.reduce_in_warps,
        gpu_atomics.guard_private_atomics,
    )
    added, exchanged = sums.slots_by_use(thread)
    halves = gpu.adjoints_of_halves(thread)
    code = replace(code, only_added=added, only_exchanged=exchanged, halves=halves)
    if sums.has_wide_totals(thread):
        code = replace(code, wide_source=gpu.emit(thread.copy()))
        thread.run(sums.narrow_totals)
    return replace(code, source=gpu.emit(thread))


def _facts(thread: Thread) -> Code:
    """What is the same on every target."""
    found, count = thread.activity, len(thread.instance.args)
    names = thread.function.parameter_names
    dynamic = {count + i for i, variable in enumerate(thread.shared) if variable.bytes is None}
    # With no shadows in shared memory, the first set has the room of all.
    sharers = thread.instance.slots.sets if thread.was_derived_as_tiles else 1
    has_atomics = any(x.opcode in ("atomicrmw", "cmpxchg") for x in thread.function)
    return Code(
        b"",
        takes_slots=thread.takes_slots,
        widened=frozenset(at for at in found.widened if at < count),
        narrowed=frozenset(found.narrowed),
        needs_runtime_activity=found.needs_runtime_activity,
        workspaces=found.workspaces,
        extrema=frozenset(at for at in range(count) if names[at] in thread.extrema),
        guards=thread.guards,
        has_barriers=thread.has_barriers,
        is_cooperative=thread.is_cooperative,
        needs_one_core=thread.is_cooperative and ("vjp" in thread.instance.steps or has_atomics),
        static_shared=-(-shared_memory.shared_layout(thread.shared)[1] // sharers),
        dynamic_shared_factor=2 if dynamic & found.widened else 1,
        residuals=thread.residuals,
        lines=thread.lines,
        assertions=thread.assertions,
    )


def _with_slot_uses(thread: Thread, code: Code) -> Code:
    """For code that runs one thread at a time."""
    instance, users = thread.instance, thread.function.users()
    names, every = thread.function.parameter_names, range(instance.slots.count)
    written = [s for s in every if instance.arg_at(s).is_output or instance.slots.is_adjoint(s)]
    if instance.steps and (objects := Objects(thread.function)).is_complete():
        reached = objects.written()
        written = [slot for slot in written if names[slot] in reached]
    used = (slot for slot in every if names[slot] in users)
    return replace(code, used=frozenset(used), written=frozenset(written))
