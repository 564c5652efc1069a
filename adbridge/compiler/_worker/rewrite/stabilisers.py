"""Takes no derivative through a maximum that only keeps an exponential from overflowing.

A softmax is the same whatever is subtracted from its row, so the terms through that *stabiliser*
cancel, at every order. A hand-written backward leaves them out. So does this, where invariance.py
proves it: in a log-sum-exp, with a running maximum, across lanes and on tiles.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache

from ..._abi.dtypes import FLOATS
from ..._abi.jobs import WARP
from .. import footprint
from ..analysis.objects import Objects
from ..intrinsics.table import call, primitive_of
from ..intrinsics.threads import FLOAT_SHUFFLES, REDUCTIONS
from ..intrinsics.tiles import Kind, tile_operation
from ..ir.cfg import closure
from ..ir.function import Line
from ..ir.nodes import Instruction, Value
from ..kernel.lower import lower
from ..kernel.structurise import structurise
from ..kernel.uniformity import Uniformity
from ..legalise.control import give_loops_one_entry
from ..thread import Thread
from .invariance import EXPONENTIALS, operation_of, without_effect
from .running_maxima import use_last_maxima

_SIGNS: dict[object, int] = {"maxnum": 1, "minnum": -1, Kind.MAX: 1, Kind.MIN: -1}
_SIGNS |= {"gt": 1, "ge": 1, "lt": -1, "le": -1}
_WAS_A_CHOICE = '"adbridge-choice"'
"""An attribute of a call, which its copies keep."""


def _extrema(thread: Thread) -> dict[str, int]:
    """The active ones: 1 for a maximum, and -1 for a minimum."""
    known, active = thread.function.definitions(), thread.active()

    def sign(x: Instruction) -> int:
        if x.opcode != "select" or not (test := known.get(x.operands[0].name)):
            found = tile_operation(x)
            return _SIGNS.get(found.kind if found else REDUCTIONS.get(x.callee, primitive_of(x)), 0)
        test, arms = thread.opaque.revealed(test), x.operands[1:]
        order = (test.operands == arms) - (test.operands == arms[::-1])
        return order * _SIGNS.get(test.operation[1:], 0) * (test.opcode == "fcmp")

    return {name: found for name, x in known.items() if name in active and (found := sign(x))}


def _stabilisers(thread: Thread, extrema: dict[str, int]) -> set[str]:
    """The maxima that an exponent loses, and the minima that it gains. This is only a guess."""
    known, sources = thread.function.definitions(), thread.objects().sources()

    def before(pair: tuple[str, int]) -> Iterator[tuple[str, int]]:
        (name, sign), x = pair, known.get(pair[0])
        if name not in extrema and not (x and operation_of(x) in EXPONENTIALS):
            negated = x.operands[-1].name if x and x.opcode in ("fsub", "fneg") else ""
            yield from ((other, -sign if other == negated else sign) for other in sources[name])

    exponents = [(x.operands[0].name, 1) for x in _exponentials(thread)]
    return {name for name, sign in closure(exponents, before) if extrema.get(name) == -sign}


def _exponentials(thread: Thread) -> list[Instruction]:
    return [x for x in thread.function if x.callee and operation_of(x) in EXPONENTIALS]


def _results(thread: Thread) -> list[str]:
    pairs = zip(thread.function.parameter_names, thread.instance.args, strict=False)
    return [name for name, arg in pairs if arg.is_output and arg.is_active]


def _leading_to(thread: Thread, names: Iterable[str]) -> set[str]:
    """Those floats and objects, and all that their derivatives depend on."""
    return closure(names, thread.objects().sources().__getitem__)


def _candidates(thread: Thread) -> set[str]:
    is_plain = not (thread.rules or thread.extrema) and _exponentials(thread)
    if not (is_plain and thread.objects().is_complete()):
        return set()
    return _stabilisers(thread, _extrema(thread))


def detach_stabilisers(thread: Thread) -> None:
    if not _candidates(thread):
        return
    give_loops_one_entry(thread)
    kernel = structurise(function := thread.function)

    @cache
    def analysed(in_warps: bool) -> Uniformity:
        constant, converges = thread.constant_parameters, thread.instance.converges
        return Uniformity(kernel, function, constant, in_warps, converges)

    active = Objects(kernel).active(thread.active().intersection(kernel.parameter_names))
    found, responses = without_effect(
        kernel,
        _candidates(thread) & {x.name for x in kernel},
        active,
        _results(thread),
        lambda width: analysed(width <= WARP and thread.has_whole_warps),
    )
    if found:
        if "vjp" in thread.instance.steps and use_last_maxima(kernel, found, active, responses):
            lower(kernel, function)
        _detach(thread, found)
        useful = _leading_to(thread, _results(thread))
        loads = {x.name for x in thread.function if x.opcode == "load" and x.type in FLOATS}
        _detach(thread, (loads & thread.active() | _extrema(thread).keys()) - useful)
        thread.has_stabilisers = True
        if "vjp" in thread.instance.steps and not thread.was_derived_as_tiles:
            footprint.record_accesses(thread)


def _detach(thread: Thread, names: set[str]) -> None:
    def detached(x: Instruction) -> list[Line] | None:
        if x.name not in names:
            return None
        fresh, lines = thread.function.fresh(), list[Line]()
        if x.callee in REDUCTIONS:  # its tangent would be a reduction too, which is never dropped
            lines.append(f"{fresh}.term = {call('detach', x.operands[:1])}")
            x = x.with_operand(0, f"{fresh}.term")
        return [*lines, x.but(name=fresh), f"{x.name} = {call('detach', [Value(x.type, fresh)])}"]

    thread.function.rewrite(detached)


def simplify_and_detach(thread: Thread, simplify: Callable[[Thread], None]) -> None:
    """`simplify` raises the reductions. Only then is a maximum seen to be the same in all threads;
    but one that travels through shuffles beside its sum is best followed before that.

    `a > b ? a : b` is no reduction's operation, as a NaN makes it depend on the order. That does
    not matter to a stabiliser, so a second attempt takes it for `fmax`.
    """
    if not FLOAT_SHUFFLES.isdisjoint(thread.function.callees()):
        thread.run(detach_stabilisers)
    trial = _with_choices_as_extrema(thread) if thread.has_barriers else None
    if trial:
        simplify(trial)
        trial.run(detach_stabilisers)
        useful = _leading_to(trial, _results(trial))
        if not any(x.name in useful and _may_be_a_choice(x) for x in trial.function):
            vars(thread).update(vars(trial))
            return
    simplify(thread)
    thread.run(detach_stabilisers)


def _may_be_a_choice(x: Instruction) -> bool:
    return _WAS_A_CHOICE in x.attributes or REDUCTIONS.get(x.callee, "fadd") != "fadd"


def _with_choices_as_extrema(thread: Thread) -> Thread | None:
    """A copy, if it has any such choices on the way to a stabiliser."""
    if not (candidates := _candidates(thread)):
        return None
    extrema, known = _extrema(thread), thread.function.definitions()
    before = _leading_to(thread, candidates)
    choices = {name: extrema[name] for name in before & extrema.keys() if not known[name].callee}
    if not choices:
        return None
    trial = replace(thread.copy(), shared=copy.deepcopy(thread.shared), scratch={})

    def extremum(x: Instruction) -> list[Line] | None:
        choice = x
        if x.opcode == "select" and x.operands[0].name == f"{x.operands[2].name}.tie":
            choice = known[x.operands[2].name]  # as share_ties_between_lanes has left it
        if choice.name not in choices:
            return None
        name = "maxnum" if choices[choice.name] > 0 else "minnum"
        return [f"{x.name} = {call(name, choice.operands[1:])} {_WAS_A_CHOICE}"]

    trial.function.rewrite(extremum)
    trial.declare_callees()
    return trial
