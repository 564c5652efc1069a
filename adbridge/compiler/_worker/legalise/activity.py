"""Activity analysis: what has a derivative."""

from __future__ import annotations

from dataclasses import replace
from itertools import compress, cycle

from ..._abi.dtypes import DTYPES, FLOAT_DTYPES, FLOATS, WIDER
from ..._abi.refusals import NoDerivative
from ..analysis.objects import Objects, floats_held, is_block_move
from ..analysis.provenance import INTEGER, Provenance
from ..ir.positions import message_prefix
from ..thread import ActivityAnalysis, Thread
from .halves import objects_to_widen
from .verify import Verifier


def declared_types(thread: Thread) -> dict[str, set[str]]:
    """The scalar types of each object that has a declaration to go by."""
    module, function = thread.module, thread.function
    kinds = [
        {DTYPES[arg.dtype].llvm if arg.dtype in FLOAT_DTYPES else INTEGER}
        for arg in thread.instance.args
    ]
    kinds += [variable.scalars for variable in thread.shared]
    for at in thread.activity.widened:  # empty until the halves have been widened
        kinds[at] = {WIDER.get(kind, kind) for kind in kinds[at]}
    found = dict(zip(function.parameter_names, cycle(kinds)))  # a shadow has its primal's
    found |= {x.name: module.scalars_of(x.type) for x in function if x.opcode == "alloca"}
    found |= {
        x.name: module.scalars_of(x.type) for x in module.globals.values() if x.kind == "constant"
    }
    return {name: scalars for name, scalars in found.items() if scalars}


def given_kinds(thread: Thread) -> dict[str, set[str]]:
    """The kinds of number in the objects that the kernel does not fill itself."""
    are_arguments = [True] * len(thread.instance.args) + [False] * len(thread.shared)
    arguments = {*compress(thread.function.parameter_names, cycle(are_arguments))}
    declared = declared_types(thread).items()
    given = ((name, kinds) for name, kinds in declared if name in arguments or name[0] == "@")
    return {name: {k if k in FLOATS else INTEGER for k in kinds} for name, kinds in given}


def _as_used(thread: Thread, objects: Objects) -> dict[str, set[str]]:
    """The declared types; but a shared or local array of floats may hold other floats."""
    declared, given = declared_types(thread), given_kinds(thread)
    for name, used in floats_held(objects, {}).items():
        if name in declared.keys() - given.keys() and declared[name] <= FLOATS.keys():
            declared[name] = used
    return declared


def analyse_activity(thread: Thread) -> None:
    """Refuses what is not on the verifier's list, and fills in `thread.activity`."""
    declared = _as_used(thread, objects := thread.objects())
    workspaces = _activate_workspaces(thread, objects)
    args, parameters = thread.instance.args, thread.function.parameter_names
    sources = {name for name, arg in zip(parameters, args, strict=False) if arg.is_active}
    settled = thread.extrema | thread.counters
    verifier = Verifier(objects, declared, sources, thread.rule_functions, settled)
    for x, problem in verifier.problems(Provenance(objects, given_kinds(thread))):
        prefix = message_prefix(thread.module, x, *verifier.users.get(x.name, []))
        raise NoDerivative(prefix + problem)
    shadowed = sources | verifier.active.intersection(parameters[len(args) :])
    may_mix = any(found & verifier.active and not found <= shadowed for found in objects.choices())
    wide = objects_to_widen(thread.module, objects, declared, verifier.floats)
    thread.activity = ActivityAnalysis(
        is_active=[name in shadowed for name in parameters],
        needs_runtime_activity=may_mix,
        workspaces=workspaces,
        wide_objects=wide,
        widened={i for i, name in enumerate(parameters) if name in wide},
    )


def _activate_workspaces(thread: Thread, objects: Objects) -> frozenset[int]:
    """The `nondiff` outputs in which active floats are stored, and that are read again. Without a
    shadow, the derivative that flows through one would be lost. Also the `nondiff` floats that a
    user's rule is given, as it adds to their derivative all the same."""
    args, names, read = [*thread.instance.args], thread.function.parameter_names, objects.read()
    active = objects.active({name for name, arg in zip(names, args, strict=False) if arg.is_active})
    plain = {names[i]: i for i, arg in enumerate(args) if names[i] in read and not arg.is_active}
    stores = (x for x in thread.function if x.stored and x.stored.name in active)
    found = {plain[name]: x for x in stores for name in objects.touched(x) & plain.keys()}
    for at, x in found.items():
        if args[at].dtype not in FLOAT_DTYPES:
            raise NoDerivative(
                f"{message_prefix(thread.module, x)}it keeps floats in '{args[at].declared.name}', "
                "an array of integers, which has no derivative. Make that a float array"
            )
    floats = (at for at, arg in enumerate(args) if arg.dtype in FLOAT_DTYPES and not arg.is_active)
    activated = frozenset([*found, *(at for at in floats if names[at] in objects.in_rules)])
    for at in activated:
        args[at] = replace(args[at], is_active=True)
    thread.instance = replace(thread.instance, args=tuple(args))
    return activated


def verify_inlined_rules(thread: Thread) -> None:
    """A higher derivative differentiates the user's rules, whose code nothing has checked yet."""
    sources = {*compress(thread.function.parameter_names, cycle(thread.activity.is_active))}
    verifier = Verifier(thread.objects(), declared_types(thread), sources, ())
    in_structs = (
        x for x in thread.function if x.opcode == "insertvalue" and x.name in verifier.active
    )
    if any(verifier.floats_as_integers()) or any(in_structs):
        raise NoDerivative(
            "a function in rules= packs floats with other data, and their higher derivatives "
            "would be lost. Keep the floats in a struct of their own"
        )


def refuse_copies_of_floats(thread: Thread) -> None:
    """A block move that is left has mixed data, so its transpose could not add up the floats."""
    objects, active = thread.objects(), thread.active()
    if any(is_block_move(x) and objects(x.operands[1].name) & active for x in thread.function):
        raise NoDerivative(
            "a function in rules= copies floats together with other data, so its pullback has no "
            "pullback. Copy them field by field, or take the higher derivative in forward mode"
        )
