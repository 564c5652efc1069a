"""Turns a pullback's atomic sums round, for a GPU: a thread for each element of a gradient finds
the threads and iterations that add to it, and computes their terms itself.

Where a gradient's elements are structs, each field is a *column*, and one thread has them all.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from ..._base.spec import Spec
from .._abi.jobs import Gathers, Term
from .affine import Affine, Scope, Variable
from .cases import cases
from .inversion import NotInvertible, Search, search
from .launch import Launch

_LEAST_TERMS = 1 << 16
"""Each launch's sizes take NVRTC some time, which fewer would not repay."""
_ENOUGH_THREADS, _BLOCK = 1 << 15, 128
_MOST_TRIES, _MOST_TRIES_AT_AN_EDGE = 4, 64
"""For each term that there is: on the whole, and if all elements took as many as the worst."""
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


def gathering(
    gathers: Gathers,
    root: Scope,
    launch: Launch,
    specs: Mapping[int, Spec],
    contended: Collection[int],
) -> Gathering | None:
    """`specs` are those of the gradients that are wanted, by slot. The `contended`
    ones would take atomics; the others come along only if nothing then remains."""
    found = {}
    for slot, spec in specs.items():
        own = [(at, x) for at, x in enumerate(gathers.terms) if x.slot == slot]
        with suppress(NotInvertible):
            found[slot] = [*_inverted(own, root, launch, spec)]
    is_whole = found.keys() == specs.keys()
    for slots in [{*found}] * is_whole + [found.keys() & contended]:
        terms = [x for slot in sorted(slots) for x in found[slot]]
        calls = defaultdict[tuple[int, Search], list[_Found]](list)
        for x in terms:
            calls[x.term.part, x.search].append(x)
        heavy = [part for (part, _), own in calls.items() if own[0].term.is_heavy]
        is_due = not slots.isdisjoint(contended) and sum(x.amount for x in terms) >= _LEAST_TERMS
        if is_due and len(calls) <= _MOST_CALLS and len(heavy) == len({*heavy}):
            threads = max(x.column.length for x in terms)
            own_launch = Launch((-(-threads // _BLOCK), 1, 1), (_BLOCK, 1, 1), 0)
            return Gathering(
                f"{gathers.source}\n\n{_kernel(calls, terms, launch)}", own_launch, frozenset(slots)
            )
    return None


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
            is_parallel = min(launch.threads // 2, _ENOUGH_THREADS) <= length < 2**30
            is_cheap = (
                found.tries == 1
                if term.is_heavy
                else max(work, found.idle_tries * length) <= _MOST_TRIES * count
                and found.tries * length <= _MOST_TRIES_AT_AN_EDGE * count
            )
            if first % item or not (is_parallel and is_cheap):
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
    for (slot, kind, first, step, length), at in columns.items():
        element = f"(({kind}*)slots.at[{slot}])[{first} + own * {step}ll]"
        lines.append(f"if (own < {length}) {element} += sum{at};")
    head = (
        'extern "C" __global__ void __launch_bounds__(THREADS) adbridge_kernel(const Slots slots) {'
    )
    return "\n".join([head, *(f"  {line}" for line in lines), "}\n"])
