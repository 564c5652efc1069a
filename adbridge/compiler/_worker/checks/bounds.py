"""Tests the accesses that a launch could not prove to be in bounds.

It works on a thread's finished function, numbered by slots, be that the kernel or a derivative.
A shadow has its primal's bounds.
"""

from __future__ import annotations

from collections.abc import Iterator

from ..._abi.checks import Alarm, Place, Region, Space
from ..analysis.objects import Objects, accesses, is_block_move
from ..intrinsics.guards import ALARM, WITHIN
from ..ir.function import Line
from ..ir.nodes import Instruction, Value
from ..ir.types import integer_of
from ..optimise.slots import separate_variables
from ..optimise.sums import is_sum
from ..prepare.assertions import failing
from ..thread import Thread
from .regions import Locator, Position, access_bytes, local_regions


def guard_bounds(thread: Thread) -> None:
    """On the CPU an access that fails is left out, and raises an alarm."""
    _guard(thread, is_for_gpu=False)


def assert_bounds(thread: Thread) -> None:
    """On a GPU an alarm ends the launch, so there is none for a load whose value may be unused, nor
    for the zero that a pullback adds in its place."""
    _guard(thread, is_for_gpu=True)


def _locator(thread: Thread, objects: Objects) -> tuple[Locator, dict[str, Place]]:
    instance, locator, places = thread.instance, Locator(thread, objects), {}
    regions = {name: (region, 0) for name, region in local_regions(thread).items()}
    for slot, name in enumerate(thread.function.parameter_names[: instance.slots.count]):
        if (arg := instance.arg_at(slot)).is_array:
            region = Region(Space.ARGUMENT, arg.declared.name, None, 1)
            regions[name] = region, instance.slots.argument_of(slot)
    for name, (variable, _) in separate_variables(thread).items():
        regions[name] = variable.region, len(instance.args)
    for name, (region, argument) in regions.items():
        locator.add(name, region, "0", argument)
        places[name] = region.place
    for slot in sorted(thread.activity.narrowed):
        locator.halve(thread.function.parameter_names[slot])
    return locator, places


def _guard(thread: Thread, is_for_gpu: bool) -> None:
    if not thread.guards.bounds:
        return
    function, objects, guards = thread.function, Objects(thread.function), thread.guards
    locator, places = _locator(thread, objects)
    replacements, users = {}, function.users()
    for x in function:
        lines: list[Line] = []
        tests, tested = [], set()
        for access in accesses(x):
            reached = {places.get(name) for name in locator.candidates(access.pointer)}
            if reached and (reached - thread.in_bounds).isdisjoint(guards.bounds):
                continue
            if (at := locator.locate(access.pointer, lines)) and not _is_inside(x, at):
                lines += _test(
                    t := function.fresh(), x, at, *locator.as_indexed(access.pointer, at)
                )
                tests.append((t, access.writes))
                tested |= {place for place in reached if place}
        if tests:
            alarms = _alarm_on_gpu(thread, x, tested) if is_for_gpu else _alarm_on_cpu(x, tests)
            branch = _branch(function.fresh(), x, tests, alarms, bool(users.get(x.name)))
            replacements[x] = [*lines, *branch]
    locator.rewrite(replacements)


def _is_inside(x: Instruction, at: Position) -> bool:
    offset, size, extent = map(integer_of, (at.offset, access_bytes(x), at.extent))
    return offset is not None and size is not None and 0 <= offset <= (extent or 0) - size


def _test(
    t: str, x: Instruction, at: Position, base: str, index: Value, step: int, constant: int
) -> list[str]:
    return [
        f"{t}.past = add i64 {at.extent}, 1",
        f"{t}.limit = call i64 @llvm.usub.sat.i64(i64 {t}.past, i64 {access_bytes(x)})",
        f"{t}.base = add i64 {base}, {constant}",
        f"{t} = call i1 @{WITHIN[index.type]}(i64 {t}.base, {index}, i64 {step}, i64 {t}.limit)",
    ]


def _alarm_on_cpu(x: Instruction, tests: list[tuple[str, bool]]) -> list[str]:
    """A copy that fails at either end counts as a load, until checked mode has looked at it."""
    writes = all(writes for _, writes in tests) and not (is_block_move(x) and tests[1:])
    return [f"call void @{ALARM}(i32 {Alarm.WRITE if writes else Alarm.LOAD:d})"]


def _alarm_on_gpu(thread: Thread, x: Instruction, places: set[Place]) -> list[str]:
    is_lenient = not places.isdisjoint(thread.guards.lenient)
    if is_lenient and x.opcode == "load":
        return []
    names = " or ".join(sorted(repr(place.name) if place.name else "an array" for place in places))
    alarm = failing(
        thread,
        f"an index is outside {names or 'an array'}. On the CPU, the error has the line and the "
        "index. checked=False turns this test off",
    )
    if not (is_lenient and is_sum(x)):
        return [alarm]
    return [
        f"{{t}}.matters = fcmp une {x.stored}, 0.0",
        *("br i1 {t}.matters, label {t}.alarm, label {t}.quiet", "{t}.alarm:"),
        *(alarm, "br label {t}.quiet", "{t}.quiet:"),
    ]


def _branch(
    t: str, x: Instruction, tests: list[tuple[str, bool]], alarms: list[str], is_used: bool
) -> Iterator[Line]:
    """The cost model of the SIMD lanes passes over a block whose name ends in `.slow`."""
    yield from [f"{t}.safe = and i1 {tests[0][0]}, {tests[-1][0]}"] * len(tests[1:])
    yield f"br i1 {f'{t}.safe' if tests[1:] else tests[0][0]}, label {t}.inside, label {t}.slow"
    yield from (f"{t}.inside:", x.but(name=x.name and f"{t}.value"), f"br label {t}.done")
    yield from (f"{t}.slow:", *(line.replace("{t}", t) for line in alarms))
    yield from (f"br label {t}.outside", f"{t}.outside:", f"br label {t}.done", f"{t}.done:")
    if is_used:
        kind = f"{{ {x.type}, i1 }}" if x.opcode == "cmpxchg" else x.type
        yield f"{x.name} = phi {kind} [ {t}.value, {t}.inside ], [ zeroinitializer, {t}.outside ]"
