"""The passes that make one simplified function of a kernel, in their order."""

from __future__ import annotations

import pickle

from .._abi.checks import Guards, Space
from .._abi.jobs import Instance
from .._abi.saving import ARGUMENTS
from .._abi.slots import Steps
from . import memo
from .autodiff.saving import save_or_skip_long_loops
from .checks import lock_step
from .frontends.cuda import translate as cuda
from .frontends.numba import translate as numba
from .frontends.triton import translate as triton
from .ir.module import Module
from .ir.nodes import Parameter
from .legalise import swaps
from .optimise import llvm, lowering
from .prepare import (
    arithmetic,
    assertions,
    counters,
    fusion,
    inlining,
    labels,
    pointer_loops,
    refusals,
    shared_memory,
    undefined,
    variables,
    warps,
)
from .stages import Stages
from .thread import Thread
from .tiles.distribute import distribute_tiles


def translated(
    instance: Instance, stages: Stages, guards: Guards, keeps_names: bool = False
) -> Thread:
    frontend = triton if instance.source.triton else numba if instance.source.numba else cuda
    thread: Thread = frontend.translate(instance, stages)
    thread.guards, thread.is_for_people = guards, keeps_names
    thread.run(*[distribute_tiles] * bool(instance.source.triton))
    thread.run(
        inlining.collect_rules,
        assertions.lower_assertions,
        shared_memory.skip_constructors,
        variables.localise_variables,
        shared_memory.hide_shared_variables,
        undefined.add_missing_returns,
        inlining.fold_initialisers,
        undefined.define_arithmetic_as_on_a_gpu,
        *[inlining.drop_prints_and_fences, arithmetic.split_struct_copies] * bool(instance.steps),
        *[labels.label_variables] * keeps_names,
        arithmetic.wrap_sums_of_data,
        inlining.hoist_launch_sizes,
        fusion.fuse_before_decisions,
        undefined.assume_only_natural_alignment,
        undefined.allow_type_punning,
    )
    return thread


def prepared(
    instance: Instance,
    stages: Stages,
    is_for_gpu: bool,
    guards: Guards,
    keeps_names: bool = False,
    is_large: bool = False,
) -> Thread:
    """The kernel as one function that can be run. For a derivative, its arithmetic is in
    primitives. All derivatives and all forms of code start from the same, so jobs share it."""
    # The user's rules come in for the first step, and all other derivatives look alike.
    is_derived, saves = (
        bool(instance.steps and not instance.source.rules),
        bool(instance.saved_loops),
    )
    steps: Steps = ("jvp",) if is_derived or saves else instance.steps[:1]
    args = instance.args[: len(instance.args) - len(ARGUMENTS) * saves]
    plain = Instance(instance.source, instance.types, args, steps)
    own = Guards(
        (),
        has_assertions=guards.has_assertions,
        allows_ptx=guards.allows_ptx,
        lock_step=guards.lock_step,
    )
    # Unrolled, an index outside a local array would be optimised away, unseen.
    unrolls = (is_large or saves) and all(place.space is not Space.LOCAL for place in guards.bounds)
    given = plain, is_for_gpu and not steps, own, keeps_names, unrolls
    key = repr(given)
    if stages.verifies or not (known := memo.recall(key)):
        thread = _simplified(stages, *given)
        known = pickle.dumps((str(thread.module), {**vars(thread), "module": "", "stages": ""}))
    memo.note(key, known)
    text, facts = pickle.loads(known)
    of_this_job = {"stages": stages, "instance": instance, "guards": guards, "is_large": is_large}
    thread = Thread(**facts | of_this_job | {"module": Module(text)})
    thread.function.parameters += [Parameter("ptr", f"%{name}") for name in ARGUMENTS] * saves
    _check(thread)
    thread.run(*[save_or_skip_long_loops] * saves)
    return thread


def _simplified(
    stages: Stages,
    instance: Instance,
    is_for_gpu: bool,
    guards: Guards,
    keeps_names: bool,
    unrolls: bool,
) -> Thread:
    thread = translated(instance, stages, guards, keeps_names)
    if instance.steps:
        thread.run(arithmetic.introduce_primitives)
    elif not is_for_gpu:  # which has faster forms of some
        thread.run(lowering.lower_primitives)
    thread.run(variables.find_constants, *[lock_step.run_in_lock_step] * bool(guards.lock_step))
    thread.run(inlining.inline_and_simplify)
    thread.run(*[llvm.unroll_short_loops] * unrolls)
    thread.run(*[counters.simplify_counters, pointer_loops.compare_offsets] * bool(instance.steps))
    return thread


def _check(thread: Thread) -> None:
    thread.run(
        refusals.refuse_unsupported,
        shared_memory.pass_shared_as_parameters,
        swaps.raise_swapping_sums,
        refusals.refuse_spin_waits,
        warps.order_volatile_accesses,
        warps.number_convergence_points,
        inlining.place_local_arrays,
        refusals.refuse_writes_to_inputs,
        refusals.refuse_other_dtypes,
    )
