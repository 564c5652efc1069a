"""How a launch's windows connect to autograd's graph.

A node's inputs and outputs are the *roots* of the tensors that it writes. PyTorch's own handling of
views would copy a root's whole gradient for each launch.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adbridge import ArgumentError
from adbridge.adapter import is_inexact
from adbridge.compiler.host_code import InPlaceLaunch

from .._exchange import TORCH_DTYPE
from .places import Place, owners, root_of
from .pointers import elements_of

Tensors = Mapping[int, Tensor]
"""Those that a launch's pointers come from, by their arguments' positions."""


class Kept(NamedTuple):
    """A window whose old contents the backward reads."""

    window: int
    argument: int
    dtype: torch.dtype
    span: range
    is_written: bool


class Activity(NamedTuple):
    windows: tuple[bool, ...]
    """Those that need a gradient."""
    are_given: tuple[bool, ...]
    """The windows whose old contents the pullback is given."""


class Wiring:
    """It holds no tensor, so launches on tensors that are laid out alike can share it."""

    def __init__(self, plan: InPlaceLaunch, values: Sequence[Any], tensors: Tensors) -> None:
        self.plan, self.owner, windows = plan, plan.kernel.owner, plan.windows
        self.spans = [elements_of(x, values[x.members[0]]) for x in windows]
        self.kept = [
            Kept(at, x.members[0], TORCH_DTYPE[x.spec.dtype], self.spans[at], x.is_written)
            for at, x in enumerate(windows)
            if x.is_read or not x.is_written
        ]
        self.sources: list[list[int]] = []
        """For each window, the node's inputs that own its old contents."""
        self._roots: list[int] = []
        """The node's first inputs, each as an argument that it is the root of."""
        self._owners: list[tuple[int, range, int | None]] = []
        """Its others: an argument, its window's span, and a position among their `owners`. That is
        `None` for the very tensor that was passed."""
        self._activities: dict[tuple[bool, ...], Activity] = {}
        self._connect(tensors)
        self.roots = len(self._roots)
        self.places = [*map(Place.of, self.inputs(tensors))]
        for at, sources in enumerate(self.sources):
            if not all(self.places[i].is_injective for i in sources):
                raise ArgumentError(
                    f"{self.owner}: '{self.name(at)}' overlaps itself. Pass a copy."
                )

    def name(self, window: int) -> str:
        return self.plan.kernel.args[self.plan.windows[window].members[0]].name

    def _connect(self, tensors: Tensors) -> None:
        numbers: dict[int, int] = {}
        """The roots', by their identities."""
        for at, window in enumerate(self.plan.windows):
            if window.is_written:
                root = self._written_root(at, [tensors[i] for i in window.members])
                if is_inexact(window.spec.dtype) and id(root) not in numbers:
                    numbers[id(root)] = len(self._roots)
                    self._roots.append(window.members[0])
        for at, window in enumerate(self.plan.windows):
            own = tensors[argument := window.members[0]]
            if (number := numbers.get(id(root_of(own)))) is not None:
                self.sources.append([number])
                continue
            self.sources.append([])
            for i, x in enumerate(owners(own, self.spans[at])):
                if x.requires_grad:
                    self.sources[-1].append(len(self._roots) + len(self._owners))
                    self._owners.append((argument, self.spans[at], None if x is own else i))

    def _written_root(self, window: int, tensors: Sequence[Tensor]) -> Tensor:
        root, *others = map(root_of, tensors)
        if any(x is not root for x in others) and any(x.is_floating_point() for x in tensors):
            raise ArgumentError(
                f"{self.owner}: it writes to memory that '{self.name(window)}' shares with another "
                "argument, but autograd does not know them to be views of one tensor. Pass views "
                "that are not detached, or a clone."
            )
        return root

    def inputs(self, tensors: Tensors) -> list[Tensor]:
        """The node's. It raises if the history of a tensor does not let a launch write to it."""
        found = [root_of(tensors[at]) for at in self._roots]
        for at, root in zip(self._roots, found, strict=True):
            if root.requires_grad and (root.is_leaf or root._is_view()):
                raise ArgumentError(
                    f"{self.owner}: it writes to '{self.plan.kernel.args[at].name}', which is a "
                    "leaf that requires a gradient, or a view of one. Pass a clone, or launch "
                    "under torch.no_grad()."
                )
        return found + [
            tensors[at] if i is None else owners(tensors[at], span)[i]
            for at, span, i in self._owners
        ]

    def activity(self, inputs: tuple[bool, ...]) -> Activity:
        if (found := self._activities.get(inputs)) is None:
            windows = tuple(any(inputs[i] for i in sources) for sources in self.sources)
            kept = {x.window for x in self.kept}
            are_given = tuple(on or at in kept for at, on in enumerate(windows))
            found = self._activities[inputs] = Activity(windows, are_given)
        return found
