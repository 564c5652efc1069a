"""Looks for a thread that is certain to fault, by working addresses out for a part of the launch.

A GPU cannot stop to tell of a fault, so a launch with such a *witness* is refused. Only accesses
whose addresses and conditions follow from the launch's sizes are looked at.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...._base.errors import Error
from ..._abi.checks import Site, Space, Summary, Use
from ..._abi.indices import Comparison, Loop
from ..._abi.jobs import WARP
from ..affine import ENDLESS, Scope
from . import messages
from .proofs import Sizes, Verdict

_MOST_VISITS, _MOST_RIVALS = 1 << 20, 12
"""For all sites together; and the sites of one region that are compared pair by pair."""
_ORDERS = {n: getattr(operator, n) for n in "eq ne lt le gt ge".split()}
_MODULAR: dict[str, Callable[[Any, Any], Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "shl": np.left_shift},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"ashr": np.right_shift, "smin": np.minimum, "smax": np.maximum, "srem": np.fmod},
    "sdiv": lambda a, b: (a - np.fmod(a, b)) // b,
}
_UNSIGNED: dict[str, Callable[[Any, Any], Any]] = {
    **{"udiv": np.floor_divide, "urem": np.remainder, "lshr": np.right_shift},
    **{"umin": np.minimum, "umax": np.maximum, "usub.sat": lambda a, b: a - np.minimum(a, b)},
}


class _Unknown(Exception):
    """A value comes from data, or from an earlier loop."""


class _Visits(NamedTuple):
    """Arrays, with an element for each time that a thread comes to the site."""

    site: Site
    offsets: np.ndarray
    blocks: np.ndarray
    threads: np.ndarray
    sources: list[np.ndarray]

    def visit(self, at: Any) -> messages.Visit:
        where = int(self.blocks[at]), int(self.threads[at])
        return messages.Visit(self.site.use, *where, self.site.line)


class _Values:
    """The nodes' values, as signed 64-bit arrays that broadcast."""

    def __init__(
        self, summary: Summary, sizes: Sizes, ids: Sequence[Any], counters: dict[int, Any]
    ):
        self._given, self._known = (summary, sizes, ids), dict(counters)
        self._nodes, self._counters = summary.nodes, counters

    def goes_on(self, loop: Loop) -> Any:
        """Whether its one test has held in all iterations before this."""
        (test,), count = loop.tests, self._counters[loop.counter]
        first, last = (
            _Values(*self._given, self._counters | {loop.counter: n}) for n in (0, count - 1)
        )
        holds = last.holds(test)
        if test.predicate == "ne":  # which holds again once the counter has passed its end
            one, other = (np.sign(x(test.left) - x(test.right)) for x in (first, last))
            holds = holds & (one == other)
        return holds | (count == 0)

    def __call__(self, position: int) -> Any:
        if position not in self._known:
            spare = 64 - self._nodes[position].bits
            if spare < 0:
                raise _Unknown
            self._known[position] = np.asarray(self._computed(position)).astype(np.int64)
            self._known[position] = self._known[position] << spare >> spare
        return self._known[position]

    def _unsigned(self, position: int) -> Any:
        return self(position).astype(np.uint64) & np.uint64(2 ** self._nodes[position].bits - 1)

    def holds(self, test: Comparison) -> Any:
        read = self._unsigned if test.predicate[0] == "u" else self
        return _ORDERS[test.predicate[-2:]](read(test.left), read(test.right))

    def _computed(self, position: int) -> Any:
        (_, sizes, ids), (name, _, operands, number, _) = self._given, self._nodes[position]
        if name in ("constant", "scalar"):
            if isinstance(value := sizes.numbers[number] if name == "scalar" else number, range):
                raise _Unknown
            return np.uint64(value % 2**64)
        if name == "id":
            return (*ids, *sizes.launch.block, *sizes.launch.grid)[number]
        if name in ("sext", "trunc", "zext"):
            return (self._unsigned if name == "zext" else self)(operands[0])
        if name == "select":
            return np.where(*map(self, operands))
        if name in _MODULAR:
            return _MODULAR[name](*map(self, operands))
        if name in _UNSIGNED:
            return _UNSIGNED[name](*map(self._unsigned, operands))
        if name[-2:] in _ORDERS and len(name) <= 3:
            return self.holds(Comparison(name, *operands))
        raise _Unknown


def _ends(sizes: Sequence[int], most: int) -> list[np.ndarray]:
    """An axis for each of these ranges, with as much of both its ends as fits. The block's own axes
    come first, and are cut last."""
    counts = [*sizes]
    while math.prod(counts) > most:
        later = max(range(3, len(counts)), key=counts.__getitem__)
        axis = later if counts[later] > 2 else max(range(len(counts)), key=counts.__getitem__)
        counts[axis] = -(-counts[axis] // 2)
    both = (
        np.r_[: n // 2, size - n + n // 2 : size] for n, size in zip(counts, sizes, strict=True)
    )
    return [*np.ix_(*both)]


def _visits(summary: Summary, sizes: Sizes, root: Scope, site: Site, most: int) -> _Visits | None:
    launch, scope = sizes.launch, root.at(site.path)
    loops = [step for step in site.path if isinstance(step, Loop)]
    if not (site.is_certain and site.bytes and scope.is_reached):
        return None
    # With one test, and an end that the launch has worked out, an iteration follows from the test
    # in the one before. Of any other loop, only the first is certain.
    lasts = (scope.counters[x.counter].range[1] * (len(x.tests) == 1) for x in loops)
    axes = _ends([*launch.block, *launch.grid, *(last % ENDLESS + 1 for last in lasts)], most)
    counters = {loop.counter: axis for loop, axis in zip(loops, axes[6:], strict=True)}
    values, comes = (
        _Values(summary, sizes, axes[:6], counters),
        np.ones([x.size for x in axes], bool),
    )
    try:
        with np.errstate(all="ignore"):
            for step in site.path:
                if isinstance(step, Comparison):
                    comes &= values.holds(step)
                elif counters[step.counter].size > 1:
                    comes &= values.goes_on(step)
            offsets = values(site.offset)
    except _Unknown:
        return None
    try:
        with np.errstate(all="ignore"):
            sources = [values(source) for source in site.sources]
    except _Unknown:
        sources = []
    block, thread = (
        np.ravel_multi_index(axes[first : first + 3], shape, order="F")
        for first, shape in ((3, launch.grid), (0, launch.block))
    )
    offsets, block, thread, *sources = (
        np.broadcast_to(x, comes.shape)[comes] for x in (offsets, block, thread, *sources)
    )
    return _Visits(site, offsets, block, thread, sources)


def certain_fault(
    owner: str, summary: Summary, sizes: Sizes, verdict: Verdict, is_absent: Sequence[bool]
) -> Error | None:
    root, launch, bounds = sizes.scope(summary), sizes.launch, verdict.guards.bounds
    doubtful = {*bounds, *verdict.may_race}
    sites = [x for x in summary.sites if summary.regions[x.region].place in doubtful]
    most = max(_MOST_VISITS // (len(sites) or 1), 4096)
    found = [v for x in sites if x.is_needed and (v := _visits(summary, sizes, root, x, most))]
    for visits in found:
        region = summary.regions[number := visits.site.region]
        extent = sizes.extent(number, region)
        for at in np.flatnonzero(
            (visits.offsets < 0) | (visits.offsets > extent - visits.site.bytes)
        ):
            size = None if region.space is Space.ARGUMENT and is_absent[number] else extent
            offset = int(visits.offsets[at])
            return messages.out_of_bounds(owner, launch, visits.visit(at), region, offset, size)
    if any(site.use is Use.ACQUIRE for site in summary.sites):
        return None
    for number, region in enumerate(summary.regions):
        own = [x for x in found if x.site.region == number and x.offsets.size]
        if summary.is_cooperative:  # its first barrier may be the grid's
            own = [x for x in own if x.site.phases == {-1}]
        if region.place in verdict.may_race:
            for pair, offset in _races(own[:_MOST_RIVALS], region.space is Space.SHARED):
                return messages.race(owner, launch, pair, region, offset)
    return None


def _races(found: Sequence[_Visits], is_shared: bool) -> Iterator[tuple[list[messages.Visit], int]]:
    stores = [x for x in found if x.site.use.is_plain_store]
    for store, other in itertools.product(stores, found):
        keys = [x.offsets + (x.blocks << 20) * is_shared for x in (store, other)]
        order = np.argsort(keys[0], kind="stable")
        for side in "left", "right":  # the first and the last store to each element
            near = np.searchsorted(keys[0], keys[1], side, order) - (side == "right")
            rival = order[near.clip(0, order.size - 1)]
            meet = (keys[0][rival] == keys[1]) & _are_concurrent(store, rival, other)
            for at in np.flatnonzero(meet & _conflict(store, rival, other, stores)):
                yield [store.visit(rival[at]), other.visit(at)], int(other.offsets[at])


def _are_concurrent(one: _Visits, rival: np.ndarray, other: _Visits) -> np.ndarray:
    """Within a warp only at one instruction, as its lanes may be meant to run in lock step."""
    a, b = one.site, other.site
    is_looped = any(isinstance(step, Loop) for step in a.path + b.path)
    is_one_phase = a.phases == b.phases == {-1} or (
        a.phases == b.phases and len(a.phases) == 1 and not is_looped
    )
    together = 1 if a is b and not is_looped else WARP
    in_block = is_one_phase & (one.threads[rival] // together != other.threads // together)
    return in_block | (one.blocks[rival] != other.blocks)


def _conflict(one: _Visits, rival: np.ndarray, other: _Visits, stores: Sequence[_Visits]) -> Any:
    """Threads may all store one value, and read it back."""
    if other.site.use is Use.ATOMIC or Use.UPDATE in (one.site.use, other.site.use):
        return other.site.use is not Use.PEEK
    if other.site.use is Use.READ:

        def who(x: _Visits) -> np.ndarray:
            return ((x.blocks << 10) + x.threads << 32) + x.offsets

        return ~np.isin(who(other), np.concatenate([*map(who, stores)]))
    pairs = zip(one.sources, other.sources, strict=True) if one is other else ()
    return np.any([a[rival] != b for a, b in pairs], axis=0)
