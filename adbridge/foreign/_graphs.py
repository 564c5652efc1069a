"""The graphs of foreign functions, kept by number from a forward run to its pullbacks."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from .._base.memory import address_of
from .._base.spec import Array

Pull: TypeAlias = Callable[..., Sequence[Array]]
numbers = itertools.count(1)


@dataclass
class _OnLoan:
    """The graph points into its inputs, and their owner may move or free those at any time. If the
    pullback gets them at the same addresses, then all that it points to is there."""

    pull: Pull | None
    addresses: list[int]


_graphs: dict[int, Pull] = {}
_on_loan: weakref.WeakValueDictionary[int, _OnLoan] = weakref.WeakValueDictionary()


def keep(number: int, pull: Pull, ticket: Array) -> None:
    """For as long as the ticket lives."""
    _graphs[number] = pull
    weakref.finalize(ticket if ticket.base is None else ticket.base, _graphs.pop, number)


def keep_on_loan(number: int, pull: Pull, inputs: Sequence[Array], keeper: list[object]) -> None:
    keeper[:] = [graph := _OnLoan(pull, [*map(address_of, inputs)])]
    _on_loan[number] = graph


def find(number: int, inputs: Sequence[Array]) -> Pull | None:
    if (graph := _on_loan.pop(number, None)) is None:
        return _graphs.get(number)
    pull, graph.pull = graph.pull, None
    return pull if graph.addresses == [*map(address_of, inputs)] else None
