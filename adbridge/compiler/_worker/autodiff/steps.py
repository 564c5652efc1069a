"""Differentiates a thread's function, once for each of the instance's steps."""

from __future__ import annotations

from functools import cache, partial

from ..intrinsics.threads import SHUFFLES, is_for_whole_warp
from ..ir import optimiser
from ..kernel import simplify
from ..kernel.continuation import simplify_carried_values
from ..kernel.induction import count_iterations
from ..kernel.lower import lower
from ..kernel.nodes import Kernel, Loop, walk
from ..kernel.structurise import structurise
from ..kernel.text import printed
from ..kernel.uniformity import Uniformity
from ..kernel.verify import verify
from ..thread import KEEP_SIMPLE, Thread
from .combiners import combiners_of
from .description import describe_residuals
from .hoisting import hoist_loads
from .linearise import linearise
from .residuals import supply_residuals
from .searches import has_no_effect, shorten_searches, skip_unseeded
from .staging import Staging
from .steady import drop_steady_adjoints
from .transpose import transpose


def differentiate(thread: Thread, numbers: range) -> Kernel:
    """By these of the instance's steps. Each doubles the function's pointers: first all that it
    had, then their shadows."""
    stages, size_of = thread.stages, cache(partial(optimiser.allocation_size, thread.module))

    def done() -> None:
        if stages.dumps:
            stages.dump(printed(kernel), "kernel")
        verify(kernel)

    stages.begin("structurise")
    simplify_carried_values(kernel := structurise(thread.function))
    simplify.remove_dead_code(kernel)
    if thread.was_derived_as_tiles and not numbers.start:
        hoist_loads(kernel, thread.constant_parameters)
    done()
    combiners = combiners_of(thread)
    rules = {primal: parts for primal, *parts in thread.rules}
    for number in numbers:
        flags = thread.activity.is_active * 2**number
        active = [name for name, on in zip(kernel.parameter_names, flags, strict=True) if on]
        is_reverse = thread.instance.steps[number] == "vjp"
        is_plain = is_reverse and not (number or rules or thread.was_derived_as_tiles)
        is_plain &= "vjp" not in thread.instance.steps[1:]
        searches, quiet = 0, set[Loop]()
        if is_plain:
            stages.begin("shorten_searches")
            searches = shorten_searches(kernel, active, size_of)
            loops = (x for x in walk(kernel.body) if isinstance(x, Loop))
            quiet = {x for x in loops if x.is_search and has_no_effect(x)}
            done()
        shuffles = _convergent_shuffles(thread, kernel) if is_plain else ()
        stages.begin("linearise")
        is_last = number + 1 == len(thread.instance.steps)
        linear = linearise(
            kernel, active, rules, size_of, is_reverse or not number, is_reverse, is_last, combiners
        )
        simplify.remove_dead_code(kernel)
        done()
        if is_reverse:
            stages.begin("transpose")
            count_iterations(kernel)
            called = thread.rule_functions
            first, is_only = len(thread.instance.args), is_last and not number
            shared = kernel.parameter_names[first : first + len(thread.shared)]
            staging = Staging(kernel, shared * (is_plain and is_only))
            reverse, mirrored = transpose(kernel, linear, called, staging.restores, thread.is_large)
            if stages.dumps:
                stages.dump(printed(Kernel([], kernel.body + reverse, kernel.fresh)), "kernel")
            stages.begin("supply_residuals")
            constant = thread.constant_parameters
            choices = thread.is_for_gpu, thread.is_for_gpu and is_only
            found = supply_residuals(
                kernel, reverse, mirrored, constant, size_of, called, staging, *choices, shuffles
            )
            if is_only and searches:
                skip_unseeded(kernel, kernel.body, {x for x in mirrored if mirrored[x] in quiet})
            if not number:
                thread.residuals = describe_residuals(thread, kernel, *found, staging, searches)
            done()
    if rules:
        stages.begin("inline_rules")
        _lower(kernel, thread)
        thread.inline([thread.entry], "sroa", "aggressive_dce", "lower_switch")
        thread.rules, kernel = [], structurise(thread.function)
        done()
    stages.begin("drop_unread_outputs")
    named = zip(kernel.parameter_names, thread.instance.args, strict=False)
    # Nobody wants the kernel's own outputs from a derivative, so the launch need not allocate them.
    # A later step needs the outputs: their tangents are the derivatives by the cotangents.
    unwanted = {name for name, arg in named if arg.is_output}
    unwanted.update(kernel.parameter_names[len(thread.instance.args) :][: len(thread.shared)])
    simplify.drop_unread(kernel, unwanted if is_last else set())
    if is_last:
        simplify.drop_detaches(kernel)
        if drop_steady_adjoints(kernel):
            simplify.remove_dead_code(kernel)
    done()
    stages.begin("lower")
    _lower(kernel, thread)
    thread.finish_stage()
    return kernel


def _convergent_shuffles(thread: Thread, kernel: Kernel) -> set[str]:
    """On a GPU, a shuffle costs less than a tape's word."""
    found = {x for x in kernel if x.callee in SHUFFLES.values() and is_for_whole_warp(x)}
    if not (found and thread.is_for_gpu and thread.has_whole_warps):
        return set()
    given = kernel, thread.function, thread.constant_parameters
    return {x.name for x in found - Uniformity(*given, True, thread.instance.converges).controlled}


def _lower(kernel: Kernel, thread: Thread) -> None:
    lower(kernel, thread.function)
    thread.function.reset_attributes(KEEP_SIMPLE)
