"""Finds the programs of a Triton pullback that add to the same tile, for one of them to gather.

_worker/gpu/triton/gathers.py explains the kernel. Its keys are worked out for every program, so it
does not matter how a kernel spells its order of tiles. A *free digit* of a program's number is one
that no key depends on. The programs that differ only in those are one tile's members.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from .._abi.indices import Footprint, Node
from .._abi.jobs import Code, TileCode, TileNumbers, TilePart
from .._abi.slots import SlotLayout
from .collisions import Sharing, sharing
from .fit import Form
from .forms import only_reads
from .launch import Launch
from .plan import Binding, scope_of
from .program_numbers import ProgramNumbers, Undefined

_FEWEST_MEMBERS, _MOST_MEMBERS = 4, 4096
"""Of one program. Fewer would not repay what is computed again, and more need float64."""
_ENOUGH_PROGRAMS, _MOST_PROGRAMS = 512, 1 << 20
_MOST_IDLE = 4
"""The iterations that are tried, for each that some program has."""


class _Digit(NamedTuple):
    stride: int
    length: int


class _Gather(NamedTuple):
    programs: int
    numbers: TileNumbers
    iterations: tuple[int, ...]
    digits: tuple[_Digit, _Digit]
    is_regular: bool
    """A tile's members have equally long loops."""


class PartLaunch(NamedTuple):
    grid: tuple[int, ...]
    numbers: tuple[int, ...]
    """Those that follow the scratch."""


class TileGathering(NamedTuple):
    code: Code
    launches: tuple[PartLaunch, ...]
    saved_bytes: int
    """By each program of the first."""
    stored: frozenset[int]
    """The gradients whose elements now get one term each."""


def gathering(
    tiles: TileCode,
    slots: SlotLayout,
    launch: Launch,
    bindings: Sequence[Binding],
    forms: Mapping[int, Form],
    budget: int,
) -> TileGathering | None:
    """`forms` are those of the usual pullback. Several programs will read each cotangent, so none
    may need to be zeroed behind that."""
    code, gathers = tiles.code, tiles.gathers
    can_repeat = only_reads(forms, code.only_exchanged)
    if not (gathers and can_repeat and _FEWEST_MEMBERS <= launch.blocks <= _MOST_PROGRAMS):
        return None
    values = ProgramNumbers(gathers.nodes, launch.grid, [x.number for x in bindings])
    chosen, saved, apart, stored = dict[int, _Gather](), 0, set[int](), set[int]()
    left = {slot for slot in code.only_added if forms.get(slot) is not Form.ABSENT}
    for number, part in enumerate(gathers.parts, 1):
        sizes = [x.size for slot in part.slots if slot not in forms and (x := bindings[slot].spec)]
        if not sizes or (saved + part.saved_bytes) * launch.blocks > budget:
            continue
        if not (found := _gather(number, part, values, launch, max(sizes))):
            continue
        chosen[number], saved = found, saved + part.saved_bytes
        left -= (sole := {*part.slots}.intersection(gathers.sole))
        if found.is_regular:
            proven = {*_apart(sole, code.footprint, slots, launch, bindings, *found.digits)}
            apart |= proven
            stored |= proven if found.numbers.splits == 1 else set()
    if not chosen:
        return None
    depth = max(len(x.counts) for x in gathers.parts)
    runs = [(launch.grid, TileNumbers(0), tuple[int, ...]())] * bool(saved or left)
    runs += [((x.programs, 1, 1), x.numbers, x.iterations) for x in chosen.values()]
    launches = tuple(
        PartLaunch(grid, (*launch.grid, *numbers, *iterations, *[1] * (depth - len(iterations))))
        for grid, numbers, iterations in runs
    )
    flags = (f"GATHERS_{n} = tl.constexpr({n in chosen:d})" for n, _ in enumerate(gathers.parts, 1))
    long = tuple(x for x in code.long_sums if x.slot not in apart)
    code = replace(code, source="\n".join([gathers.source, *flags, ""]), long_sums=long)
    return TileGathering(code, launches, saved, frozenset(stored))


def _gather(
    number: int, part: TilePart, values: ProgramNumbers, launch: Launch, elements: int
) -> _Gather | None:
    """If it pays. `elements` are those of its gradient."""
    try:
        keys, counts = ([*map(values.of, nodes)] for nodes in (part.keys, part.counts))
    except Undefined:
        return None
    low, high = _free_digits(keys, launch.grid)
    members, iterations = low.length * high.length, tuple(int(x.max()) for x in counts)
    tiles = launch.blocks // members * math.prod(iterations)
    if members < _FEWEST_MEMBERS or not 0 < tiles <= elements:
        return None
    wanted = min(-(-min(launch.blocks, _ENOUGH_PROGRAMS) // tiles), members // _FEWEST_MEMBERS)
    splits = max(wanted, -(-members // _MOST_MEMBERS))
    useful = np.mean(reduce(np.multiply, counts, np.ones(launch.blocks)))
    if math.prod(iterations) > _MOST_IDLE * useful or tiles * splits >= 2**31:
        return None
    is_regular = all(_ignores(x, digit) for x in counts for digit in (low, high))
    numbers = TileNumbers(number, splits, *low, *high)
    return _Gather(tiles * splits, numbers, iterations, (low, high), is_regular)


def _ignores(values: np.ndarray, digit: _Digit) -> bool:
    split = values.reshape(-1, digit.length, digit.stride)
    return bool((split == split[:, :1]).all())


def _free_digits(keys: Sequence[np.ndarray], grid: Sequence[int]) -> tuple[_Digit, _Digit]:
    """The lowest two. Each lies within one of the grid's axes, and may have only one value."""
    is_like_first = np.ones(total := math.prod(grid), bool)
    for key in keys:
        is_like_first &= key == key[0]
    ends, found, unit = [math.prod(grid[:n]) for n in range(4)], list[_Digit](), 1
    while len(found) < 2 and (later := np.flatnonzero(is_like_first[unit::unit])).size:
        stride = (int(later[0]) + 1) * unit
        start, end = max(x for x in ends if x <= stride), min(x for x in ends if x > stride)
        if stride % start or end % stride:
            break
        run = int(np.argmin(np.append(is_like_first[:end:stride], False)))
        digits = (_Digit(stride, n) for n in range(run, 1, -1) if end // stride % n == 0)
        digit = next((x for x in digits if all(_ignores(key, x) for key in keys)), None)
        if not digit:
            break
        found, unit = [*found, digit], stride * digit.length
    found += [_Digit(total, 1)] * 2
    return found[0], found[1]


def _apart(
    gradients: Collection[int],
    footprint: Footprint,
    slots: SlotLayout,
    launch: Launch,
    bindings: Sequence[Binding],
    low: _Digit,
    high: _Digit,
) -> Iterator[int]:
    """Those in which no two tiles share an element. It proves that an element determines all but
    the member, in a launch that has an axis for each digit of a program's number. A block's second
    and third axes are unused, and take the free ones."""
    ends = low.stride, low.stride * low.length, high.stride, high.stride * high.length
    kept = ends[0], ends[2] // ends[1], launch.blocks // ends[3]
    strides = {3: 1, 1: ends[0], 4: ends[1], 2: ends[2], 5: ends[3]}
    own = Launch(kept, (launch.block[0], low.length, high.length), launch.shared)
    footprint = _with_digits(footprint, launch.grid, strides)
    root = scope_of(Code(b"", footprint=footprint), own, bindings)
    for slot in gradients:
        accesses = [x for x in footprint.accesses if x.argument == slots.argument_of(slot)]
        if accesses and sharing(root, accesses, (own.block[0], 1, 1, *kept)) is Sharing.ONE_ACCESS:
            yield slot


def _with_digits(
    footprint: Footprint, grid: Sequence[int], strides: Mapping[int, int]
) -> Footprint:
    """A program's number becomes a sum of ids, each times its stride."""
    nodes = [*footprint.nodes]

    def add(operation: str, *operands: int, number: int = 0) -> int:
        nodes.append(Node(operation, 32, operands, number))
        return len(nodes) - 1

    whole = add("constant")
    for which, stride in strides.items():
        whole = add(
            "add", whole, add("mul", add("id", number=which), add("constant", number=stride))
        )
    constants = {1: 0, 2: 0, 7: 1, 8: 1, **dict(enumerate(grid, 9))}
    for position, (operation, bits, _, which, _) in enumerate(footprint.nodes):
        if operation == "id" and which in constants:
            nodes[position] = Node("constant", bits, number=constants[which])
        elif operation == "id" and which in (3, 4, 5):
            above = add("udiv", whole, add("constant", number=math.prod(grid[: which - 3])))
            nodes[position] = Node("urem", bits, (above, add("constant", number=grid[which - 3])))
    return footprint._replace(nodes=tuple(nodes))
