"""The native launcher calls Python before a kind of launch first runs, after an alarm, and after
speculative code has given a NaN.

XLA launches with no Python in between, and has the data only then. So the call goes that way round.
"""

from __future__ import annotations

import ctypes
import enum
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from ..._abi.checks import Alarm, Guards
from ..host import Report, launcher_entries
from ..plan import Binding, LaunchPlan
from .checker import Checker
from .trial import Argument, Operand

_inspections: WeakValueDictionary[int, Inspection] = WeakValueDictionary()
_failures = threading.local()


class _Answer(enum.IntEnum):
    """include/launcher.h has the same numbers."""

    PROCEED = 0
    PASSED = 1
    """And there is no need to ask again."""
    RECONSIDER = 2
    """Other code is needed from now on, so launches that have passed are to ask again."""
    FINISHED = 3
    """The launch has been run in another form."""
    FAILED = 4


@dataclass
class Speculation:
    """A derivative that has once needed its strong zeros is likely to need them again."""

    has_failed: bool = False


class Alarmed(Exception):
    """From a launch that has no inspection, for its caller to look into."""

    def __init__(self, report: Report, is_stopped: bool) -> None:
        self.alarm, self.is_stopped = Alarm(report.alarm), is_stopped
        self.blocks, self.has_nan = range(report.first, report.last + 1), bool(report.has_nan)


def look_into(
    checker: Checker,
    plan: LaunchPlan,
    found: Alarmed,
    arguments_of: Callable[[int], Sequence[Argument]],
) -> None:
    """Raises, unless the launch's results stand. `arguments_of` gives an example's."""
    if found.alarm is Alarm.REPEAT:
        return
    count, blocks, steps = plan.launch.blocks, found.blocks, plan.instance.steps
    examples = range(blocks.start // count, blocks[-1] // count + 1)
    has_unused_loads = False
    for example in examples:
        own = range(
            max(blocks.start - example * count, 0), min(blocks.stop - example * count, count)
        )
        has_unused_loads |= checker.diagnose(arguments_of(example), found.alarm, own)
    if found.is_stopped or checker.is_fault_anyway(found.alarm, steps, has_unused_loads):
        raise checker.unexplained(found.alarm, blocks.start % count, steps)


class Inspection:
    """For one descriptor. `strides` has each buffer's, in bytes, for each axis of the `batch`.
    `again` plans the launch anew, and gives a function of its buffers' addresses."""

    def __init__(
        self,
        checker: Checker | None,
        speculation: Speculation,
        plan: LaunchPlan,
        bindings: Sequence[Binding],
        batch: Sequence[int],
        strides: Sequence[Sequence[int]],
        again: Callable[[], Callable[..., None]],
    ) -> None:
        self._checker, self._speculation, self._plan = checker, speculation, plan
        self._batch, self._strides, self._again = batch, strides, cache(again)
        self._bindings, self._guards = bindings[: len(self._plan.instance.args)], self._own_guards()
        positions = (at for x in bindings for at in (x.given, x.result) if at is not None)
        self._count = 1 + max(positions, default=-1)

    def _own_guards(self) -> Guards | None:
        return self._checker.guards(self._plan.instance.steps) if self._checker else None

    def known_as(self, key: int) -> Inspection:
        """It, or its like. That serves for as long as somebody holds it."""
        install()
        return _inspections.setdefault(key, self)

    def _arguments(self, buffers: Sequence[int], example: int) -> Iterator[Argument]:
        index = np.unravel_index(example, self._batch) if self._batch else ()
        for (spec, given, _, number, _), arg in zip(
            self._bindings, self._plan.instance.args, strict=True
        ):
            if spec is None:
                yield number
            elif given is None or not spec.size:
                yield Operand(spec.size * np.dtype(arg.dtype).itemsize)
            else:
                steps = (int(i) * axis[given] for i, axis in zip(index, self._strides, strict=True))
                start = buffers[given] + sum(steps)
                memory = ctypes.c_char * (spec.size * spec.dtype.itemsize)
                array = np.frombuffer(memoryview(memory.from_address(start)), spec.dtype)
                yield Operand.of(array.astype(arg.dtype, copy=False))

    def _run_again(self, buffers: Sequence[int]) -> None:
        self._again()(*(buffers[i] or 0 for i in range(self._count)))

    def before(self, buffers: Sequence[int]) -> _Answer:
        checker = self._checker
        if checker and checker.needs_sample and 0 not in self._batch:
            checker.sample([*self._arguments(buffers, 0)])
        has_failed = self._plan.code.is_speculative and self._speculation.has_failed
        if has_failed or self._own_guards() != self._guards:
            self._run_again(buffers)
            return _Answer.FINISHED
        return _Answer.PROCEED if checker and checker.needs_sample else _Answer.PASSED

    def after(self, buffers: Sequence[int], found: Alarmed) -> _Answer:
        has_repeats = False
        if found.alarm and (checker := self._checker):
            look_into(checker, self._plan, found, lambda at: [*self._arguments(buffers, at)])
            has_repeats = bool(self._plan.code.guards.claims) and checker.note_repeats()
        if found.has_nan:
            self._speculation.has_failed = True
            self._zero_results(buffers)
            self._run_again(buffers)
        return _Answer.RECONSIDER if has_repeats or found.has_nan else _Answer.PROCEED

    def _zero_results(self, buffers: Sequence[int]) -> None:
        """Those that the caller had zeroed."""
        for x in self._plan.entries:
            if x.spec and x.comes_zeroed and 0 not in self._batch:
                axes = zip(self._batch, self._strides, strict=True)
                last = sum((size - 1) * strides[x.value] for size, strides in axes)
                ctypes.memset(buffers[x.value], 0, last + x.spec.size * x.spec.dtype.itemsize)


@ctypes.CFUNCTYPE(
    ctypes.c_int64,
    ctypes.c_int64,
    ctypes.POINTER(ctypes.c_void_p),
    ctypes.POINTER(Report),
    ctypes.c_bool,
    ctypes.POINTER(ctypes.c_char_p),
)
def _inspect(key: int, buffers: Any, report: Any, is_stopped: bool, message: Any) -> int:
    try:
        if not report:
            return _inspections[key].before(buffers)
        found = Alarmed(report.contents, is_stopped)
        if not key:
            raise found
        return _inspections[key].after(buffers, found)
    except BaseException as error:  # it cannot pass through the launcher
        _failures.error = error
        message[0] = _failures.text = f"{type(error).__name__}: {error}".encode(errors="replace")
        return _Answer.FAILED


@cache
def install() -> None:
    ctypes.CFUNCTYPE(None, type(_inspect))(launcher_entries().inspect_by)(_inspect)


def take_failure() -> BaseException | None:
    """Why this thread's latest launch failed, if a check made it."""
    return vars(_failures).pop("error", None)
