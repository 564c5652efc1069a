"""The errors of the checks. Each names the line, the array, the index and the thread."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...._base.errors import DeviceAssertionError, Error, OutOfBoundsError, RaceError
from ..._abi.checks import Region, Space, Use
from ..launch import Launch
from .trial import Fault, Side, Trial

WAY_OUT = "checked=False turns the checks off."


class Visit(NamedTuple):
    """One thread's access."""

    use: Use
    block: int
    thread: int
    line: str

    @property
    def verb(self) -> str:
        if self.use.is_plain_store:
            return "stores to"
        return "reads" if self.use in (Use.READ, Use.PEEK) else "atomically updates"


def _index(number: int, sizes: Sequence[int]) -> str:
    """As (x, y, z), or as x alone on one axis."""
    xyz = tuple(map(int, np.unravel_index(number, sizes, order="F")))
    return str(xyz if max(sizes[1:]) > 1 else xyz[0])


def block_name(block: int, launch: Launch) -> str:
    return f"block {_index(block, launch.grid)}"


def thread_name(thread: int, block: int, launch: Launch) -> str:
    return f"thread {_index(thread, launch.block)} of {block_name(block, launch)}"


def _thread(visit: Visit, launch: Launch) -> str:
    return thread_name(visit.thread, visit.block, launch)


def _element(region: Region, offset: int) -> str:
    where = {Space.SHARED: " in shared memory", Space.LOCAL: ", a local array or a table"}
    return f"index {offset // region.item_bytes} of '{region.name}'{where.get(region.space, '')}"


def _start(owner: str, *visits: Visit) -> str:
    lines = " and ".join(dict.fromkeys(visit.line for visit in visits if visit.line))
    return f"{owner}: {lines and lines + ': '}"


def out_of_bounds(
    owner: str, launch: Launch, visit: Visit, region: Region | None, offset: int, extent: int | None
) -> OutOfBoundsError:
    """There is no `region` for a null pointer, and no `extent` for an absent array."""
    target = "a null pointer"
    if region:
        size = "is absent" if extent is None else f"has {extent // region.item_bytes} elements"
        target = f"{_element(region, offset)}, which {size}"
    return OutOfBoundsError(
        f"{_start(owner, visit)}{_thread(visit, launch)} {visit.verb} {target}. Check the kernel's "
        f"bounds test, and the sizes and indices that it is given. {WAY_OUT}"
    )


def race(owner: str, launch: Launch, visits: Sequence[Visit], region: Region, offset: int) -> Error:
    first, second = (f"{_thread(visit, launch)} {visit.verb} it" for visit in visits)
    cure = (
        "Put a __syncthreads() between them, or use atomicAdd"
        if visits[0].block == visits[1].block
        else "Give each block its own elements, or use atomicAdd"
    )
    return RaceError(
        f"{_start(owner, *visits)}a race at {_element(region, offset)}: {first}, and {second}. "
        f"Neither the result nor its derivative is then defined. {cure}. {WAY_OUT}"
    )


def _visit(trial: Trial, side: Side) -> Visit:
    lines = trial.code.lines
    return Visit(Use(side.use), side.block, side.thread, lines[side.line] if lines else "")


def error_of(owner: str, trial: Trial) -> Error:
    """For the fault that it found."""
    found, launch, fault = trial.found, trial.launch, trial.fault
    earlier, visit = (_visit(trial, side) for side in found.sides)
    region = trial.code.watched[found.region].region if found.region >= 0 else None
    if fault is Fault.OUT_OF_BOUNDS:
        is_absent = region and region.space is Space.ARGUMENT and not trial.arguments[found.region]
        extent = None if is_absent else found.extent
        # Of a vector that starts inside, name the first element that is not.
        offset = found.offset if found.offset < 0 else max(found.offset, found.extent)
        return out_of_bounds(owner, launch, visit, region, offset, extent)
    if region and fault in (Fault.RACE, Fault.RACE_IN_WARP):
        return race(owner, launch, [earlier, visit], region, found.offset)
    if fault is Fault.ABSENT_BLOCK:
        return RaceError(
            f"{owner}: {block_name(found.offset, launch)} has ended while others wait in "
            "grid.sync(), where a GPU would hang. Let every block make the same calls of it, or "
            f"launch no block that returns at once. {WAY_OUT}"
        )
    who, mask = _thread(visit, launch), f"{found.offset:#010x}"
    if fault is Fault.ASSERTION:
        return DeviceAssertionError(
            f"{owner}: {trial.code.assertions[found.offset]}, in {who}. Check the arguments. "
            f"{WAY_OUT}"
        )
    problem = {
        Fault.ABSENT_LANE: f"the mask {mask} names {who}, which is waiting elsewhere. Let all "
        "those lanes make the same call, or take the mask from __ballot_sync before the branch",
        Fault.NOT_IN_MASK: f"{who} is not in its own mask, {mask}. Add its lane, or leave it out",
        Fault.BAD_WIDTH: f"{who} shuffles with a width other than 1, 2, 4, 8, 16 or 32. Change it",
    }[fault]
    return RaceError(
        f"{owner}: CUDA leaves the warp operation at {visit.line} undefined: {problem}."
    )


def undefined_shuffle(owner: str, trial: Trial) -> RaceError:
    visit = _visit(trial, trial.found.blind)
    return RaceError(
        f"{owner}: its result depends on a value that CUDA leaves undefined. First at "
        f"{visit.line}, {_thread(visit, trial.launch)} shuffles from a lane that has returned, "
        "does not exist, or is not in the mask. Let all lanes take part, or ignore what comes from "
        "the others."
    )
