"""A `CpuJob` or a `PtxJob`: the front end, the passes in their order, and a back end."""

from __future__ import annotations

from dataclasses import replace

from .._abi.jobs import Code, CpuJob, Instance, PtxJob, SharedRegion, Variant
from .backends import cpu, gpu
from .frontends.cuda.translate import has_own_barriers, mentions_barriers, translate
from .passes import (
    arithmetic,
    checks,
    fast_path,
    inlining,
    lowering,
    optimise,
    refusals,
    shared_memory,
    slots,
    sums,
    unswitch,
)
from .passes.derive import enzyme, products, reverse
from .passes.derive.step import Step
from .passes.lanes import NotVectorizable, offsets
from .passes.lanes.vectorise import Lanes, vectorise
from .passes.legalise import activity, aliasing, control, halves, moves
from .stages import Stages
from .thread import Thread


def build(job: CpuJob | PtxJob, stages: Stages) -> Code:
    steps = job.instance.steps
    # Reverse mode needs padded barriers, but only the optimiser can tell whether there are any.
    pads = "vjp" in steps and mentions_barriers(job.instance)
    thread = simplified(job.instance, stages, pads)
    if "vjp" in steps and pads != has_own_barriers(thread):
        thread = simplified(job.instance, stages, not pads)
    thread.run(
        refusals.refuse_unsupported,
        shared_memory.pass_shared_as_parameters,
        inlining.place_local_arrays,
        refusals.refuse_writes_to_inputs,
    )
    if steps:
        _legalise(thread)
    thread.run(inlining.drop_positions)
    if steps:
        _differentiate(thread)
    code = _facts(thread)
    if isinstance(job, CpuJob) and job.variant is Variant.CHECKED:
        code = replace(code, granules=checks.race_granules(thread))
        thread.run(checks.check_accesses)
    thread.run(slots.number_by_slots)
    if steps:
        fold = fast_path.fold_constant_factors
        thread.run(fold, optimise.simplify, fold, sums.find_long_sums)
    code = replace(code, long_sums=thread.long_sums)
    return _for_cpu(thread, job, code) if isinstance(job, CpuJob) else _for_gpu(thread, job, code)


def simplified(instance: Instance, stages: Stages, pads_barriers: bool) -> Thread:
    """The kernel as one function. For a derivative, its arithmetic is in primitives."""
    thread = translate(instance, stages, pads_barriers)
    thread.run(
        inlining.collect_rules,
        shared_memory.hide_shared_variables,
        inlining.fold_initialisers,
        arithmetic.define_arithmetic_as_on_a_gpu,
    )
    if instance.steps:
        thread.run(arithmetic.split_struct_copies, arithmetic.introduce_primitives)
    else:
        thread.run(lowering.lower_primitives)
    thread.run(inlining.inline_and_simplify)
    return thread


def _legalise(thread: Thread) -> None:
    thread.run(
        control.lower_switches,
        control.drop_hints,
        control.drop_endless_loops,
        moves.restore_pointers,
        moves.move_floats_as_floats,
        activity.analyse_activity,
        halves.widen_halves,
        activity.hide_inactive,
        control.structure_loops,
        control.zero_undefined_values,
        control.close_loops,
        control.hide_exit_tests,
        sums.note_doubles,
    )
    if "vjp" in thread.instance.steps:
        thread.run(control.tape_loop_results, aliasing.blur_stores, aliasing.escape_merged_arrays)


def _differentiate(thread: Thread) -> None:
    thread.run(enzyme.register_user_rules)
    for number in range(len(thread.instance.steps)):
        step = Step.begin(thread, number)
        thread.run_on(step, enzyme.add_active_zeros)
        if step.is_reverse:
            thread.run_on(
                step,
                reverse.widen_running_totals,
                products.expose_products,
                reverse.hide_recurrences,
                reverse.mark_stores,
            )
        thread.run_on(
            step,
            enzyme.hide_addresses,
            enzyme.annotate_types,
            enzyme.settle_activity,
            enzyme.run_enzyme,
            enzyme.inline_rules,
        )
        if step.is_reverse:
            thread.run_on(
                step,
                reverse.refuse_lost_values,
                products.restore_products,
                reverse.free_outgrown_tapes,
            )
    if "vjp" in thread.instance.steps:
        thread.run(reverse.exchange_marked)
    thread.run(enzyme.reveal_opaque)


def _for_cpu(thread: Thread, job: CpuJob, code: Code) -> Code:
    if job.width > 1:
        try:
            return _in_lanes(thread.copy(), job, code)
        except NotVectorizable as reason:
            code = replace(code, why_not_lanes=str(reason))
        except RuntimeError as error:  # LLVM refused the wide code, which only costs speed
            if job.variant is Variant.LANES:
                raise
            reason_text = f"the pass {thread.stages.current} failed: {error}"
            code = replace(code, why_not_lanes=reason_text)
    code = _with_slot_uses(thread, code)
    if thread.instance.steps:
        if not thread.has_barriers:
            thread.run(unswitch.unswitch_bounds_tests)
        thread.run(fast_path.add_fast_paths, lowering.lower_primitives, optimise.clean_up)
        # A coroutine is slow anyway.
        thread.run(sums.check_tags_in_place if thread.has_barriers else sums.check_tags_once)
    if job.variant is not Variant.ATOMIC:
        thread.run(sums.drop_private_atomics)
        code = replace(code, sums=frozenset(sums.gradient_slots(thread.instance)))
    return replace(code, binary=cpu.emit(thread, job))


def _in_lanes(thread: Thread, job: CpuJob, code: Code) -> Code:
    if thread.has_barriers:
        raise NotVectorizable("it has barriers")
    if thread.instance.steps:
        thread.run(fast_path.add_fast_paths_for_lanes, lowering.lower_primitives, optimise.clean_up)
    thread.run(
        lowering.split_sincos,
        offsets.expand_saturation,
        offsets.canonicalise_loops,
        offsets.pointers_to_offsets,
    )
    thread.run_on(lanes := Lanes(thread, job), vectorise)
    return replace(
        code,
        binary=cpu.emit(thread, job, job.width),
        used=frozenset(lanes.used),
        written=frozenset(lanes.written),
        sums=frozenset(lanes.sums),
        lanes=job.width,
        has_loops=lanes.has_loops,
    )


def _for_gpu(thread: Thread, job: PtxJob, code: Code) -> Code:
    code = _with_slot_uses(thread, code)
    thread.run(
        fast_path.add_fast_paths,
        lowering.lower_primitives,
        optimise.clean_up,
        lowering.split_sincos,
        sums.check_tags_once,
    )
    ptx, uses_heap = gpu.emit(thread, job.capability)
    return replace(code, binary=ptx, uses_heap=uses_heap)


def _facts(thread: Thread) -> Code:
    """What is the same on every target."""
    found, count = thread.activity, len(thread.instance.args)
    starts, static = shared_memory.shared_layout(thread.shared)
    dynamic = {count + i for i, variable in enumerate(thread.shared) if variable.bytes is None}
    return Code(
        b"",
        widened=frozenset(at for at in found.widened if at < count),
        needs_runtime_activity=found.needs_runtime_activity,
        dropped=found.dropped,
        static_shared=static,
        dynamic_shared_factor=2 if dynamic & found.widened else 1,
        shared_regions=tuple(
            SharedRegion(variable.name, start, variable.bytes, variable.item_bytes)
            for variable, start in zip(thread.shared, starts, strict=True)
        ),
    )


def _with_slot_uses(thread: Thread, code: Code) -> Code:
    """For code that runs one thread at a time."""
    instance, users = thread.instance, thread.function.users()
    names, every = thread.function.parameter_names, range(instance.slots.count)
    written = (s for s in every if instance.arg_at(s).is_output or instance.slots.is_adjoint(s))
    used = (slot for slot in every if names[slot] in users)
    return replace(code, used=frozenset(used), written=frozenset(written))
