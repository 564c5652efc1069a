"""A program's default checks: what each kind of launch proves, kept for the next of that kind."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from ...._base.errors import CompileError, MissingDependencyError
from ...._base.static import remember
from ..._abi.checks import NO_GUARDS, Guards, Place, Space, Summary
from ..._abi.jobs import WARP, Code, Instance, SummaryJob
from ..._abi.slots import Steps
from ..._driver.cache import summarised
from ..launch import Launch
from ..plan import Binding, extents_of
from .checker import Checker
from .proofs import Sizes, Verdict, for_any_launch, for_steps, judge
from .witnesses import certain_fault


class GpuGuards(NamedTuple):
    own: Guards = NO_GUARDS
    claiming: Guards | None = None
    """Those of the launch that comes first, to find who owns each scattered element."""


class ProgramChecks:
    def __init__(self, owner: str, race_free: Callable[[Place], bool]) -> None:
        """A front end knows that some places are `race_free`, as it put the barriers there."""
        self._owner, self._race_free = owner, race_free
        self._summaries: dict[Instance, Summary | None] = {}
        self._checkers: dict[Hashable, Checker] = {}
        self._on_gpu: dict[Hashable, Verdict] = {}

    def summary(self, instance: Instance) -> Summary | None:
        """`None` for a kernel that only NVRTC compiles, or where only that is installed."""
        if instance not in self._summaries:
            try:
                self._summaries[instance] = summarised(self._owner, SummaryJob(instance))
            except (CompileError, MissingDependencyError):
                self._summaries[instance] = None
        return self._summaries[instance]

    def _judged(self, summary: Summary, sizes: Sizes) -> Verdict:
        return judge(summary, sizes, {x.place for x in summary.regions if self._race_free(x.place)})

    def checker(
        self,
        instance: Instance,
        launch: Launch,
        bindings: Sequence[Binding],
        compiler: Callable[[tuple[Place, ...]], Code],
        overlaps: Sequence[Sequence[int]] = (),
    ) -> Checker:
        """For the CPU. No proof holds for the arguments whose memory `overlaps`."""
        summary = self.summary(instance) or summarised(self._owner, SummaryJob(instance))
        sizes = _sizes(instance, summary, launch, bindings)
        if not (
            found := self._checkers.get(key := (instance.types, instance.args, sizes, *overlaps))
        ):
            verdict = self._judged(summary, sizes)
            shared = {summary.regions[at].place for at, *_ in overlaps}
            verdict = verdict._replace(may_race=tuple(sorted({*verdict.may_race, *shared})))
            made = Checker(self._owner, instance, launch, summary, verdict, compiler)
            found = remember(self._checkers, key, made)
        return found

    def for_gpu(
        self,
        instance: Instance,
        steps: Steps,
        launch: Launch,
        bindings: Sequence[Binding],
        is_bare: bool,
    ) -> GpuGuards:
        """Raises if the launch's sizes prove a fault. `instance` is the kernel itself. A launch
        that `is_bare` has no derivative to agree with, so its stores need no owners."""
        if not (summary := self.summary(instance)):
            return GpuGuards()
        sizes = _sizes(instance, summary, launch, bindings)
        if not (verdict := self._on_gpu.get(key := (instance.types, instance.args, sizes))):
            verdict, is_absent = self._judged(summary, sizes), [x.spec is None for x in bindings]
            if summary.has_ptx and verdict.guards.has_assertions:
                return GpuGuards()  # a derivative is refused, which spares the device an assert
            if fault := certain_fault(self._owner, summary, sizes, verdict, is_absent):
                raise fault
            remember(self._on_gpu, key, verdict)
        is_one_warp = math.prod(launch.block) <= WARP
        lock_step = tuple(x for x in verdict.may_race if x.space is Space.SHARED and is_one_warp)
        guards = verdict.guards._replace(claims=() if is_bare else verdict.guards.claims)
        return _for_gpu(instance, summary, steps, guards._replace(lock_step=lock_step))

    def for_any_gpu_launch(self, instance: Instance, steps: Steps, known: GpuGuards) -> GpuGuards:
        """In place of the `known` guards, where no compiler is at hand to make those."""
        if not (summary := self.summary(instance)) or summary.has_ptx:
            return known
        guards = for_any_launch(summary)._replace(lock_step=known.own.lock_step)
        return _for_gpu(
            instance, summary, steps, guards._replace(claims=guards.claims * bool(known.claiming))
        )


def _sizes(
    instance: Instance, summary: Summary, launch: Launch, bindings: Sequence[Binding]
) -> Sizes:
    arguments = enumerate(bindings[: len(instance.args)])
    numbers = (x.for_proofs if at in summary.scalars else 0 for at, x in arguments)
    return Sizes(launch, extents_of(instance, bindings), tuple(numbers))


def _for_gpu(instance: Instance, summary: Summary, steps: Steps, guards: Guards) -> GpuGuards:
    """The kernel itself stays NVRTC's, unless its stores need owners. Who owns an element must not
    depend on the order of the threads, or change at a grid's barrier."""
    can_own = not (summary.reads_atomics or summary.is_cooperative)
    owners = tuple(x for x in guards.claims if x.space is Space.ARGUMENT and can_own)
    if not (steps or owners):
        return GpuGuards()
    bounds = for_steps(guards, summary, instance, steps).bounds
    spare = {summary.regions[site.region].place for site in summary.sites if not site.is_needed}
    needed = {summary.regions[site.region].place for site in summary.sites} - spare
    lenient = tuple(x for x in bounds if x not in needed and x.space is not Space.LOCAL)
    both = guards._replace(
        bounds=bounds, lenient=lenient, claims=(), granule=guards.granule * bool(owners)
    )
    return GpuGuards(both._replace(owners=owners), both._replace(claims=owners) if owners else None)
