"""Which thread, in which iteration, stores to each element of an array.

The integer arithmetic is run for every *instance* of the store. A number that an instance knows,
such as its row, is then fitted as an affine function of the digits of its offset.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ..autodiff.policy import Forward, Path
from ..intrinsics.threads import THREAD_ID
from ..ir.nodes import Instruction
from ..ir.types import signed, size_of
from ..kernel.constants import constant_of, folded, is_on_integers, offset_of
from ..kernel.nodes import Builder, If, Loop
from .rematerialise import Declined

_MOST_INSTANCES = 1 << 13
_Known: TypeAlias = dict[str, int | None]
"""One instance's integers, and the offsets of its pointers into the array."""


class Digit(NamedTuple):
    stride: int
    length: int
    factor: int


class Fit(NamedTuple):
    """A number as a function of the offset."""

    start: int
    constant: int
    digits: tuple[Digit, ...]
    """The most significant first."""

    def _split(self, build: Builder, offset: str) -> tuple[list[str], str]:
        left, found = build.value(f"sub i32 {offset}, {self.start}"), []
        for digit in self.digits:
            found.append(build.value(f"udiv i32 {left}, {digit.stride}"))
            left = build.value(f"urem i32 {left}, {digit.stride}")
        return found, left

    def value(self, build: Builder, offset: str, kind: str) -> str:
        total = str(self.constant)
        for digit, name in zip(self.digits, self._split(build, offset)[0], strict=True):
            term = build.value(f"mul nsw i32 {name}, {digit.factor}")
            total = build.value(f"add nsw i32 {total}, {term}")
        return total if kind == "i32" else build.value(f"sext i32 {total} to {kind}")

    def covers(self, build: Builder, offset: str) -> str:
        """Whether some instance has that offset."""
        names, left = self._split(build, offset)
        found = build.value(f"icmp eq i32 {left}, 0")
        for digit, name in zip(self.digits, names, strict=True):
            is_inside = build.value(f"icmp ult i32 {name}, {digit.length}")
            found = build.value(f"and i1 {found}, {is_inside}")
        return found


def fitted(numbers: Mapping[int, int]) -> Fit | None:
    """`numbers` is by offset. The fit is exact, and covers just those offsets."""
    points, digits = sorted(numbers.items()), list[Digit]()
    while len(points) > 1:
        steps = [(b[0] - a[0], b[1] - a[1]) for a, b in itertools.pairwise(points)]
        count = next((at for at, step in enumerate(steps, 1) if step != steps[0]), len(points))
        is_even = all(step == steps[0] for at, step in enumerate(steps, 1) if at % count)
        if len(points) % count or not is_even:
            return None
        digits.insert(0, Digit(steps[0][0], count, steps[0][1]))
        points = points[::count]
    is_small = max(map(abs, numbers.values())) < 2**24
    return Fit(*points[0], tuple(digits)) if is_small else None


class Instances:
    def __init__(
        self,
        sweep: Forward,
        store: Instruction,
        path: Path,
        array: str,
        block: Sequence[int],
        size: Callable[[str], int],
    ) -> None:
        """`path` is the store's own branches and loops. With no `block`, it is about one thread."""
        self._sweep, self._block, self._size = sweep, block, size
        found: list[_Known] = [
            {array: 0, **{f"thread {axis}": at for axis, at in enumerate(thread)}}
            for thread in itertools.product(*map(range, block))
        ]
        self.guards: list[tuple[str, int]] = []
        """The branches that depend on more than the instance, each with the store's side."""
        for node, side in path:
            found = self._in(node, side, found) if isinstance(node, If) else self._each(node, found)
        self.by_offset: dict[int, _Known] = {}
        """Offsets count elements."""
        for known in found:
            if (at := self._number(store.address or "", known)) is None:
                raise Declined
            offset, rest = divmod(at, size_of(store.type))
            if rest or (self.guards and offset in self.by_offset):
                raise Declined
            self.by_offset[offset] = known

    def _in(self, branch: If, side: int, found: list[_Known]) -> list[_Known]:
        tests = [self._number(branch.condition, known) for known in found]
        self.guards += [(branch.condition, side)] * (None in tests)
        return [known for known, test in zip(found, tests, strict=True) if test != side]

    def _each(self, loop: Loop, found: list[_Known]) -> list[_Known]:
        def iterations(outer: _Known) -> Iterator[_Known]:
            for index in itertools.count():
                yield (known := {**outer, loop.index: index})
                if (again := self._number(loop.again, known)) is None:
                    raise Declined
                if not again:
                    return

        every = (known for outer in found for known in iterations(outer))
        if len(found := [*itertools.islice(every, _MOST_INSTANCES + 1)]) > _MOST_INSTANCES:
            raise Declined
        return found

    def _number(self, name: str, known: _Known) -> int | None:
        if name not in known:
            x = self._sweep.definitions.get(name)
            known[name] = self._computed(x, known) if x else constant_of(name)
        return known[name]

    def _computed(self, x: Instruction, known: _Known) -> int | None:
        if x.callee == THREAD_ID:
            kind, axis = divmod(int(x.operands[0].name), 3)
            size = self._block[axis] if self._block else None
            return {0: known.get(f"thread {axis}"), 2: size}.get(kind)
        if induction := self._sweep.inductions.get(x.name):
            (loop, _), update = self._sweep.paths[x.name][-1], induction.update
            names = getattr(loop, "index", ""), induction.start.name, induction.step.name
            index, start, step = (self._number(name, known) for name in names)
            if index is None or start is None or step is None:
                return None
            if not update:
                return step if index else start
            times = step * index % 2 ** int(induction.step.type[1:])
            return self._folded(update, [start, times])
        if x.opcode == "getelementptr" or (is_on_integers(x) and x.opcode != "phi"):
            return self._folded(x, [self._number(v.name, known) for v in x.operands])
        return None

    def _folded(self, x: Instruction, operands: Sequence[int | None]) -> int | None:
        return offset_of(x, operands, self._size) if x.element else folded(x, operands)

    def fit(self, name: str, kind: str) -> Fit | None:
        """Of an integer, if it follows from the instance alone."""
        numbers = {}
        for offset, known in self.by_offset.items():
            if (number := self._number(name, known)) is None:
                return None
            numbers[offset] = signed(number, kind)
        return fitted(numbers)
