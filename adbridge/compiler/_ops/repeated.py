"""A bare launch on the CPU that is like an earlier one, but for its addresses and C scalars."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from types import NoneType
from typing import Any, TypeAlias

import numpy as np

from ..._base.memory import address_of
from ..._base.static import value_key
from .._runtime.bare import BareLaunch
from .._runtime.numbers import Numbers

OnArrays: TypeAlias = Callable[[Sequence[Any], Callable[[Sequence[int]], bool]], bool]
"""It takes a framework's arrays, and a function that tries the launch at its buffers' addresses.
It gives false if the launch has not happened."""


def likeness(args: Sequence[Any], named: Mapping[str, Any], sizes: Sequence[Any]) -> Hashable:
    """A framework's array counts by its type alone. Its `OnArrays` tests the rest."""
    parts: list[Any] = [*named]
    for x in (*args, *named.values()):
        if (kind := type(x)) is np.ndarray:
            if not (x.ndim and x.size):
                return None
            parts.append((x.shape, x.dtype, x.flags.num))
        else:
            parts.append(value_key(x) if isinstance(x, np.generic | bool) else kind)
    for x in sizes:
        if type(x) is not int and not (type(x) is tuple and all([type(n) is int for n in x])):
            return None
    return *parts, *sizes


def are_plain(values: Iterable[Any]) -> bool:
    """Whether `likeness` tells enough of them."""
    kinds = np.ndarray, int, float, bool, NoneType
    return all(type(x) in kinds or isinstance(x, np.generic) for x in values)


def are_apart(addresses: Sequence[int], arrays: Sequence[Any]) -> bool:
    spans = sorted([(at, at + x.nbytes) for at, x in zip(addresses, arrays, strict=True)])
    return not any([end > start for (_, end), (start, _) in pairwise(spans)])


def on_numpy(arrays: Sequence[np.ndarray], launch: Callable[[Sequence[int]], bool]) -> bool:
    addresses = [*map(address_of, arrays)]
    return are_apart(addresses, arrays) and launch(addresses)


class Repeated:
    def __init__(
        self,
        bare: BareLaunch,
        given: Mapping[str, Any],
        arrays: Sequence[str],
        on_arrays: OnArrays,
        fixed: Collection[str] = (),
    ) -> None:
        """`given` has the caller's arguments in their order. `on_arrays` takes those `arrays`.
        The `fixed` scalars may not change."""
        places, self.bare = {name: place for place, name in enumerate(given)}, bare
        self._arrays, self._on_arrays = [places[name] for name in arrays], on_arrays
        scalars = {places[n]: x for n, x in given.items() if type(x) in (int, float)}
        free = {
            place: at
            for at, arg in enumerate(bare.program.args)
            if (place := places.get(arg.name)) in scalars and arg.name not in fixed
        }
        numbers = [x if isinstance(x, np.generic) else None for x in bare.specs]
        self._scalars, self._numbers = [*scalars], Numbers(numbers, free, scalars)

    def has_other_numbers(self, given: Sequence[Any]) -> bool:
        return bool(self._bits(given))

    def _bits(self, given: Sequence[Any]) -> Sequence[int] | None:
        """Empty if they are those of the first call."""
        bits = self._numbers.with_values([(at, given[at]) for at in self._scalars])
        return () if bits == self._numbers.bits else bits

    def run_again(self, given: Sequence[Any]) -> bool:
        if (bits := self._bits(given)) is None:
            return False
        launch = partial(self.bare.try_at, bits=bits) if bits else self._run
        return self._on_arrays([given[at] for at in self._arrays], launch)

    def _run(self, addresses: Sequence[int]) -> bool:
        self.bare.run_at(addresses, "cpu")
        return True
