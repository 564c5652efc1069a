"""What a launch's sizes prove of a kernel's accesses, and so which guards its code needs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ..._abi.checks import Guards, Place, Reach, Region, Site, Space, Summary, Use
from ..._abi.indices import Access
from ..._abi.jobs import Instance
from ..._abi.slots import Steps
from ..affine import Affine, Scope
from ..cases import cases
from ..collisions import Sharing, sharing
from ..launch import Launch


class Sizes(NamedTuple):
    """All that a proof uses of a launch."""

    launch: Launch
    extents: tuple[int, ...]
    """Each argument's bytes, as the kernel sees it."""
    numbers: tuple[int | range, ...]
    """The bits of each C scalar that addresses depend on; 0 for any other argument."""

    def scope(self, summary: Summary) -> Scope:
        return Scope(summary.nodes, self.launch, self.numbers)

    def extent(self, number: int, region: Region) -> int:
        """A local array of variable length counts as empty."""
        if region.space is Space.ARGUMENT:
            return self.extents[number]
        is_dynamic = region.space is Space.SHARED and region.bytes is None
        return self.launch.shared if is_dynamic else region.bytes or 0


class Verdict(NamedTuple):
    guards: Guards
    """For the kernel itself on the CPU."""
    may_race: tuple[Place, ...]
    most_stores: int = 0
    """A bound on those of all threads to the places that `may_race`."""


def judge(summary: Summary, sizes: Sizes, race_free: Collection[Place]) -> Verdict:
    """The `race_free` places are those whose accesses a front end has ordered by barriers."""
    if not sizes.launch.blocks:
        return Verdict(Guards(allows_ptx=summary.has_ptx), ())
    root, unbounded = sizes.scope(summary), set()
    for reach in summary.reaches:
        region = summary.regions[reach.region]
        if region.place not in unbounded and not _fits(
            root, reach, sizes.extent(reach.region, region)
        ):
            unbounded.add(region.place)
    may_race, scattered = set(), set()
    has_locks = any(site.use is Use.ACQUIRE for site in summary.sites)
    for region, group in _concurrent(summary, root):
        if region.place in race_free or not _may_conflict(group):
            continue
        # Each block has its own shared memory.
        grid = sizes.launch.grid if region.space is Space.ARGUMENT else (1, 1, 1)
        if not _are_apart(root, group, sizes.launch.block + grid):
            may_race.add(region.place)
            stores = [site for site in group if site.use in (Use.STORE, Use.UPDATE)]
            is_scattered = not has_locks and any(site.depends_on_data for site in stores)
            if is_scattered and not _are_apart(root, stores, sizes.launch.block + grid):
                scattered.add(region.place)
    can_fail = summary.is_cooperative or any(
        root.at(path).is_reached for path in summary.assertions
    )
    guards = Guards(tuple(sorted(unbounded)), has_assertions=can_fail, allows_ptx=summary.has_ptx)
    racing = (x for x in summary.sites if summary.regions[x.region].place in may_race)
    loops = (root.at(x.path).counters.values() for x in racing if x.use.is_plain_store)
    most = sizes.launch.threads * sum(math.prod(n.range[1] + 1 for n in own) for own in loops)
    return Verdict(with_claims(guards, summary, scattered), tuple(sorted(may_race)), most)


def with_claims(guards: Guards, summary: Summary, places: Iterable[Place]) -> Guards:
    claims = {*guards.claims, *places}
    stores = (x for x in summary.sites if x.use.is_plain_store)
    sizes = [x.bytes for x in stores if summary.regions[x.region].place in claims]
    return guards._replace(claims=tuple(sorted(claims)), granule=math.gcd(8, *sizes) * bool(claims))


def all_bounds(summary: Summary) -> tuple[Place, ...]:
    """Also of what only a function in `rules=` touches."""
    return tuple(sorted({Place(Space.LOCAL), *(region.place for region in summary.regions)}))


def for_steps(guards: Guards, summary: Summary, instance: Instance, steps: Steps) -> Guards:
    """Only the kernel itself returns a value, so only it has claims. The summary does not cover the
    functions in `rules=`."""
    if not steps:
        return guards._replace(contended=())
    bounds = all_bounds(summary) if instance.source.rules else guards.bounds
    contended = guards.contended * ("vjp" in steps)
    return guards._replace(bounds=bounds, claims=(), granule=0, contended=contended)


def for_any_launch(summary: Summary) -> Guards:
    """Code with these serves whatever the sizes prove."""
    stores = (x for x in summary.sites if x.use in (Use.STORE, Use.UPDATE) and x.depends_on_data)
    scattered = (summary.regions[site.region].place for site in stores)
    guards = Guards(
        all_bounds(summary), has_assertions=summary.may_fail, allows_ptx=summary.has_ptx
    )
    has_locks = any(site.use is Use.ACQUIRE for site in summary.sites)
    return with_claims(guards, summary, () if has_locks else scattered)


def _fits(root: Scope, reach: Reach, extent: int) -> bool:
    if not (scope := root.at(reach.path)).is_reached:
        return True
    last = extent - scope.range(scope.read(reach.bytes, signed=False))[1]

    def is_inside(where: Scope, offset: Affine) -> bool:
        low, high = where.range(offset)
        return low >= 0 and high <= last

    return is_inside(scope, scope.read(reach.offset, signed=True)) or all(
        is_inside(x.scope, x.form) for x in cases(scope, reach.offset)
    )


def _concurrent(summary: Summary, root: Scope) -> Iterable[tuple[Region, list[Site]]]:
    """The accesses to one region that no barrier is sure to order. Blocks share no barrier."""
    groups: dict[tuple[int, int], list[Site]] = defaultdict(list)
    for site in summary.sites:
        if root.at(site.path).is_reached:
            is_shared = summary.regions[site.region].space is Space.SHARED
            for phase in site.phases if is_shared else [0]:
                groups[site.region, phase].append(site)
    return ((summary.regions[region], group) for (region, _), group in groups.items())


def _may_conflict(group: Sequence[Site]) -> bool:
    uses = {site.use for site in group}
    has_atomics = not uses.isdisjoint([Use.ATOMIC, Use.ACQUIRE])
    return any(use.is_plain_store for use in uses) or (has_atomics and Use.READ in uses)


def _are_apart(root: Scope, group: Sequence[Site], sizes: Sequence[int]) -> bool:
    """Whether no two threads come to one byte."""
    accesses = [*{Access(site.path, 0, site.offset, site.bytes): None for site in group}]
    return all(x.bytes for x in accesses) and sharing(root, accesses, sizes) is not Sharing.ANY
