"""Turns a pullback's atomic sums round, for a GPU: a thread for each element of a gradient finds
the threads and iterations that add to it, and computes their terms itself.

Where a gradient's elements are structs, each field is a *column*, and one thread has them all.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from ..._base.spec import Spec
from .._abi.jobs import HANDED_DEPTH, Gathers, Handed, Term
from .affine import Affine, Scope, Variable
from .cases import cases
from .fit import Table
from .inversion import NotInvertible, Search, search
from .launch import Launch
from .storage import aligned

_LEAST_TERMS = 1 << 16
"""Each launch's sizes take NVRTC some time, which fewer would not repay."""
_ENOUGH_THREADS, _BLOCK = 1 << 15, 128
_MOST_TRIES, _MOST_TRIES_AT_AN_EDGE = 4, 64
"""For each term that there is: on the whole, and if all elements took as many as the worst."""
_MOST_HEAVY_TRIES = 1.5
"""Likewise, for a heavy term. A warp pays for each try that any of its lanes passes."""
_LARGEST_TABLE = 2
"""As a multiple of the launch's arrays."""
_FEWEST_FOR_A_TABLE = 64
"""Terms of one element. Two launches do much of the work twice, which a few atomics do not cost."""
_MOST_CALLS = 256
"""Of the terms' functions, each of which is inlined."""
_SHORT = 4096
"""So many terms can be summed in float32."""
_BYTES = {"float": 4, "double": 8}


class _Column(NamedTuple):
    slot: int
    type: str
    first: int
    step: int
    length: int
    """These three count the gradient's numbers."""


class _Found(NamedTuple):
    number: int
    term: Term
    column: _Column
    search: Search
    amount: int
    """Of the terms, as if each thread took each iteration."""


class Gathering(NamedTuple):
    source: str
    launch: Launch
    slots: frozenset[int]
    """The gradients that it computes."""
    table: Table | None
    """What a first launch must fill."""
    filled: frozenset[int]
    """The gradients of which it computes every element."""


def gathering(
    gathers: Gathers,
    root: Scope,
    launch: Launch,
    specs: Mapping[int, Spec],
    contended: Collection[int],
    array_bytes: int,
) -> Gathering | None:
    """`specs` are those of the gradients that are wanted, by slot. The `contended` ones would take
    atomics; the others come along only if no other launch then remains. `array_bytes` is the size
    of all the launch's arrays."""
    found = {}
    for slot, spec in specs.items():
        own = [(at, x) for at, x in enumerate(gathers.terms) if x.slot == slot]
        with suppress(NotInvertible):
            found[slot] = [*_inverted(own, root, launch, spec)]
    found = _without_stragglers(found, contended, launch)
    alone = {slot for slot, own in found.items() if not any(x.term.handed for x in own)}
    choices = [alone] * (alone == specs.keys()) + [found.keys() & contended, alone & {*contended}]
    for slots in choices:
        terms = [x for slot in sorted(slots) for x in found[slot]]
        calls = defaultdict[tuple[int, Search], list[_Found]](list)
        for x in terms:
            calls[x.term.part, x.search].append(x)
        heavy = [part for (part, _), own in calls.items() if own[0].term.is_heavy]
        is_due = not slots.isdisjoint(contended) and sum(x.amount for x in terms) >= _LEAST_TERMS
        table = _table(gathers.handed, [x.term for x in terms], root, launch)
        if table:
            is_due &= table.bytes <= _LARGEST_TABLE * array_bytes
            is_due &= max(x.search.tries for x in terms) >= _FEWEST_FOR_A_TABLE
        is_due &= any(_is_parallel(x, launch) for x in terms)
        if is_due and len(calls) <= _MOST_CALLS and len(heavy) == len({*heavy}):
            threads = max(x.column.length for x in terms)
            own_launch = Launch((-(-threads // _BLOCK), 1, 1), (_BLOCK, 1, 1), 0)
            source = f"{gathers.source}\n\n{_kernel(calls, terms, launch)}"
            return Gathering(source, own_launch, frozenset(slots), table, _filled(terms))
    return None


def _filled(terms: Sequence[_Found]) -> frozenset[int]:
    """A gradient's columns have one step, and each goes on to its end."""
    columns = {x.column for x in terms}
    counts = Counter(x.slot for x in columns)
    return frozenset(x.slot for x in columns if counts[x.slot] == x.step)


def _is_parallel(x: _Found, launch: Launch) -> bool:
    return x.column.length >= min(launch.threads // 2, _ENOUGH_THREADS)


def _without_stragglers(
    found: Mapping[int, list[_Found]], contended: Collection[int], launch: Launch
) -> dict[int, list[_Found]]:
    """A short gradient, such as a bias's, has too few threads to be gathered by itself. It comes
    along if those take no longer than a long gradient's."""
    tries = {slot: sum(x.search.tries for x in own) for slot, own in found.items()}
    long = {slot for slot, own in found.items() if all(_is_parallel(x, launch) for x in own)}
    most = max((tries[slot] for slot in long & {*contended}), default=0)
    return {slot: own for slot, own in found.items() if slot in long or tries[slot] <= most}


def _table(
    handed: Sequence[Handed], terms: Sequence[Term], root: Scope, launch: Launch
) -> Table | None:
    counts = [[0] * HANDED_DEPTH for _ in handed]
    for term in terms:
        own = [x.range[1] + 1 for x in root.at(term.path).counters.values()]
        for at in term.handed:
            padded = own[: handed[at].depth] + [1] * HANDED_DEPTH
            counts[at] = [*map(max, counts[at], padded)]
    pairs = [*zip(handed, counts, strict=True)]
    sizes = (x.bytes * (launch.threads // x.sharers) * math.prod(n) for x, n in pairs)
    *starts, size = itertools.accumulate(map(aligned, sizes), initial=0)
    layouts = tuple((start, *n, x.sharers) for start, (x, n) in zip(starts, pairs, strict=True))
    return Table(launch.threads, layouts, size) if size else None


def _inverted(
    terms: Sequence[tuple[int, Term]], root: Scope, launch: Launch, spec: Spec
) -> Iterator[_Found]:
    """Of one gradient. It raises where that would be slower than atomics."""
    split = [
        (at, x, cases(scope, x.offset)) for at, x in terms if (scope := root.at(x.path)).is_reached
    ]
    step = math.gcd(*(by for *_, own in split for case in own for _, by in case.form.terms))
    item = max(spec.dtype.itemsize, 4)  # halves are summed in float32
    if not step or step % item or {_BYTES[x.type] for _, x in terms} != {item}:
        raise NotInvertible
    ids = [Variable("id", at, (0, n - 1)) for at, n in enumerate(launch.block + launch.grid)]
    for at, term, own in split:
        counters = [*root.at(term.path).counters.values()]
        count, work = launch.threads * math.prod(x.range[1] + 1 for x in counters), 0
        for case in own:
            start, first = divmod(case.form.constant, step)
            length = -(-(spec.size * item - first) // step)
            index = Affine(frozenset((x, by // step) for x, by in case.form.terms), start)
            # Neighbouring threads come last, in the innermost loop.
            found = search(case._replace(form=index), "own", [*counters, *ids[::-1]])
            work += found.tries * min(found.reach, length)
            is_cheap = (
                found.tries == 1 or found.tries * length <= _MOST_HEAVY_TRIES * count
                if term.is_heavy
                else max(work, found.idle_tries * length) <= _MOST_TRIES * count
                and found.tries * length <= _MOST_TRIES_AT_AN_EDGE * count
            )
            if first % item or length >= 2**30 or not is_cheap:
                raise NotInvertible
            column = _Column(term.slot, term.type, first // item, step // item, length)
            yield _Found(at, term, column, found, count // len(own))


def _kernel(
    calls: Mapping[tuple[int, Search], Sequence[_Found]], terms: Sequence[_Found], launch: Launch
) -> str:
    columns = {column: at for at, column in enumerate(dict.fromkeys(x.column for x in terms))}
    lines = [f"const int own = blockIdx.x * {_BLOCK} + threadIdx.x;"]
    for column, at in columns.items():
        is_long = sum(x.search.tries for x in terms if x.column == column) > _SHORT
        lines.append(f"{'double' if is_long else column.type} sum{at} = 0;")
    sizes = [f"{{{', '.join(map(str, x))}}}" for x in (launch.block, launch.grid)]
    for (part, (opening, values, *_)), own in calls.items():
        *indices, bz, by, bx, tz, ty, tx = values
        ids = (f"make_uint3({x})" for x in (f"{tx}, {ty}, {tz}", f"{bx}, {by}, {bz}"))
        sums = " ".join(f"if (number == {x.number}) sum{columns[x.column]} += term;" for x in own)
        given = ["slots", *ids, *sizes, *indices, f"[&](int number, auto term) {{ {sums} }}"]
        closing = "}" * (1 + sum(line.endswith("{") for line in opening))
        lines += ["{", *opening, f"part{part}::terms({', '.join(given)});", closing]
    for (slot, _, first, step, length), at in columns.items():
        given = ["slots", str(slot), f"{first} + own * {step}ll", f"sum{at}"]
        lines.append(f"if (own < {length}) add_total({', '.join(given)});")
    head = (
        'extern "C" __global__ void __launch_bounds__(THREADS) adbridge_kernel(const Slots slots) {'
    )
    return "\n".join([head, *(f"  {line}" for line in lines), "}\n"])
