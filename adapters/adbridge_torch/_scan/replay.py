"""Gives autograd tickets for what steps save, and redeems them by running the steps again."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from torch._functorch import pyfunctorch
from torch.autograd.graph import saved_tensors_hooks

from adbridge import RuleError
from adbridge.adapter import Checkpoints, Leaves, Loop, Progress

from .carries import are_alike, bytes_of, cut_off, fingerprint, physical
from .surroundings import Restore, Surroundings, Watch, frozen, parameters_behind, version

_WATCHED, _SETTLING, _INTERVAL = 2, 4, 32
"""The first steps are watched for what they take from outside. A few more are measured, as
gradients spread through the carry; after those, one in so many is, and has a fingerprint."""
Saved = list[tuple[Tensor, int]]
"""Each with its version."""


class _Checkpoint(NamedTuple):
    carry: Leaves
    random_states: list[Restore]


class Replay:
    def __init__(
        self, loop: Loop, step: Callable[..., tuple[Leaves, Leaves]], init: Leaves, xs: Leaves
    ) -> None:
        self._step, self._length, self._xs = step, loop.length, xs
        self._function = frozen(loop.function)
        self._around = Surroundings(x for x in (*init, *xs) if isinstance(x, Tensor))
        first = _Checkpoint(cut_off(init), self._around.at_start)
        self._checkpoints = Checkpoints(loop.length, loop.memory, first)
        self._at, self._saved = 0, Saved()
        """The step that is running, and what it has saved so far."""
        self._records: dict[int, Saved] = {}
        self._shapes: list[int] = []
        """For each step, a hash of those that it saves."""
        self._fingerprints: dict[int, list[Tensor]] = {}
        self._outside: dict[int, tuple[Tensor, int]] = {}
        self._counted = weakref.WeakSet[torch.UntypedStorage]()
        """What a step may save at no cost, as it lives anyway."""
        self._written: Tensor | None = None
        self._progress: Progress | None = None
        self._lock, self._first_node = threading.RLock(), torch._C._autograd._get_sequence_nr()

    def saving(self) -> saved_tensors_hooks:
        return saved_tensors_hooks(self._pack, self._unpack)

    def _pack(self, x: Tensor) -> tuple[int, int]:
        self._saved.append((x.detach(), x._version))
        return self._at, len(self._saved) - 1

    def _unpack(self, ticket: tuple[int, int]) -> Tensor:
        at, number = ticket
        with self._lock:  # each device has a thread of its own
            if at not in self._records:
                self._rewind(at)
            x, then = self._records[at][number]
        if x._version != then:
            raise RuntimeError(  # as PyTorch's own check does, which hooks turn off
                f"adbridge.scan: {_words(x)} that step {at:,} needs for its gradient has been "
                "modified by an inplace operation. Change a copy of it."
            )
        return x

    def _begin(self, at: int, carry: Leaves) -> None:
        """A step's own record is at hand while it runs, as it may take a gradient itself."""
        self._checkpoints.offer(
            at, lambda: _Checkpoint(cut_off(carry), self._around.random_states())
        )
        self._at, self._saved = at, []
        self._records[at] = self._saved

    def _end(self, at: int) -> int:
        if at < self._checkpoints.first_recorded:
            self._records.pop(at, None)
        return hash((*[x.shape for x, _ in self._saved],))

    def first_run(self, at: int, carry: Leaves) -> tuple[Leaves, Leaves]:
        self._begin(at, carry)
        carry, y = self._watched(at, carry) if at < _WATCHED else self._step(at, carry)
        if at < _SETTLING or not at % _INTERVAL or at == self._length - 1:
            self._measure(at, carry)
            if self._checkpoints.first_recorded:
                self._fingerprints[at] = fingerprint([*carry, *y])
        self._shapes.append(self._end(at))
        return carry, y

    def finish(self, results: Leaves) -> None:
        if self._checkpoints.first_recorded:
            tensors = (x for x in results if isinstance(x, Tensor))
            self._around.note(parameters_behind(tensors, self._first_node))

    def _watched(self, at: int, carry: Leaves) -> tuple[Leaves, Leaves]:
        """What only one step takes for an outside tensor, that step may have made unseen."""
        with Watch(carry, self._around.add_generator) as watch:
            found = self._step(at, carry)
        both = [pair for key, pair in watch.outside.items() if key in self._outside]
        self._written = next((x for x, then in both if version(x) != then), None)
        self._around.note([*(x for x, _ in both), *self._xs])
        self._counted |= _storages([*self._xs, *(x for x, _ in both)])
        self._outside = {} if at else watch.outside
        return found

    def _measure(self, at: int, carry: Leaves) -> None:
        own = _storages(x for x, _ in self._saved).difference(self._counted)
        self._counted |= own
        if at:  # the first step's has also what all steps share
            self._checkpoints.measure(sum(map(bytes_of, carry)), sum(x.nbytes() for x in own))
        if not (first := self._checkpoints.first_recorded):
            return
        if self._written is not None:
            raise RuleError(
                f"adbridge.scan: 'step' writes to {_words(self._written)} from outside, and would "
                "do so again in the backward pass. Put it in the carry, or return the values as y."
            )
        if next(iter(self._records)) < first:
            self._records = {at: saved for at, saved in self._records.items() if at >= first}

    def _rewind(self, last: int) -> None:
        if (x := self._around.changed()) is not None:
            raise RuntimeError(
                f"adbridge.scan: {_words(x)} that the steps read has been modified by an inplace "
                "operation, and they must run again. Change it after the backward pass."
            )
        self._records.clear()
        if not self._progress:
            self._progress = Progress()
            weakref.finalize(self, self._progress.erase)
        start, (carry, states) = self._checkpoints.rewind(last)
        try:
            with self._around.as_they_were(states), self.saving():
                carry = cut_off(carry)
                for at in range(start, last + 1):
                    self._progress.show(lambda: f"scan's backward, {last:,} steps to go")
                    carry = self._run_again(at, carry)
        except BaseException:
            self._records.clear()
            self._progress.erase()
            raise
        if not self._checkpoints.first_recorded:
            self._progress.erase()
            self._progress = None

    def _run_again(self, at: int, carry: Leaves) -> Leaves:
        self._begin(at, carry)
        carry, y = self._step(at, carry, self._function)
        then = self._fingerprints.get(at)
        if self._end(at) != self._shapes[at] or (
            then and not are_alike(then, fingerprint([*carry, *y]))
        ):
            _refuse_other_run(at)
        return carry


def _refuse_other_run(at: int) -> NoReturn:
    raise RuleError(
        f"adbridge.scan: step {at:,} did something else when it ran again for the gradient. It "
        "must depend only on its arguments, on random numbers from PyTorch, and on values that "
        "stay the same until the backward pass. Pass what changes in 'xs' or the carry."
    )


def _storages(tensors: Iterable[Tensor]) -> set[torch.UntypedStorage]:
    with pyfunctorch.temporarily_clear_interpreter_stack():
        return {physical(x).untyped_storage() for x in tensors if x.layout is torch.strided}


def _words(x: Tensor) -> str:
    return f"a tensor of shape {(*x.shape,)}"
