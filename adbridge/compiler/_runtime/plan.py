"""The launch plan: what each slot holds, and what is done before and after the kernel runs.

A plan has no addresses. It refers to the *buffers* of a call by their positions, so it serves every
call with the same shapes, from Python or from XLA, on the CPU or on a GPU.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ..._base.spec import Array, DType, Spec
from .._abi.checks import GuardSlots, Place, Space
from .._abi.dtypes import FLOAT_DTYPES, WIDER_INDEX
from .._abi.jobs import Code, Instance
from .affine import Scope
from .launch import Launch
from .sums import needing_float64

NONE, ZERO = -2, -1
"""For `Entry.fill` and `Entry.store`; from 0 on, they are a buffer's position."""
_NOT_NULL = 64
"""For an array that the code never follows, but may test for null."""


class Binding(NamedTuple):
    """What the caller means by one slot. With no `spec`, it is the `number`, or a null pointer."""

    spec: Spec | None = None
    given: int | None = None
    """The buffer with its first contents, which are otherwise zeros. It is only read, unless it is
    the `result` too."""
    result: int | None = None
    """The buffer that is to have its final contents."""
    number: np.generic | None = None
    spread: int = 1
    """The proofs are for the aligned range of so many integers that has the `number`."""

    @property
    def bits(self) -> range:
        first = bits_of(self.number) & -self.spread
        return range(first, first + self.spread)

    @property
    def for_proofs(self) -> int | range:
        return bits_of(self.number) if self.spread == 1 else self.bits


class Origin(enum.IntEnum):
    """include/launcher.h has the same numbers."""

    NUMBER = 0
    BUFFER = 1
    SCRATCH = 2
    """Memory of the launch's own."""
    UNTOUCHED = 3
    """Likewise, on the CPU, but as zeros that are new from the system."""


class Entry(NamedTuple):
    origin: Origin
    value: int = 0
    """The number's bits, or the buffer's position."""
    spec: Spec | None = None
    fill: int = NONE
    """What it starts as."""
    store: int = NONE
    """The buffer that scratch is copied to at the end."""
    buffer_dtype: DType | None = None
    """That of `fill` and `store`, where the copies convert."""
    is_tagged: bool = False
    """The kernel gets its address with the lowest bit set. That means float64 sums; or, for a
    cotangent on the CPU, that it is only to be read."""
    comes_zeroed: bool = False
    is_table: bool = False
    """Of tickets, or of values for a gather. On a GPU, one launch fills it for the next."""
    aligns: int = 0
    """1 if the buffer is copied where it is not aligned to 16 bytes, and 2 if also back again."""
    window: int = 0
    plane: int = 0
    """In elements, as windows.py describes them."""
    refuses_nan: bool = False
    """It is a result of speculative code."""

    @property
    def refill(self) -> int:
        """What it starts as if the launch has to run again."""
        return ZERO if self.comes_zeroed else self.fill


@dataclass(frozen=True)
class LaunchPlan:
    owner: str
    instance: Instance
    code: Code
    launch: Launch
    entries: tuple[Entry, ...]
    """One for each slot; one for each of the guards' slots; and then one for each result that the
    kernel never sees, but is zeroed."""
    can_repeat: bool
    """No buffer is changed in place, so a launch whose storage runs out can start over."""
    is_sequential: bool = False
    """One core runs all the blocks, in their order."""

    @property
    def shared_bytes(self) -> int:
        return shared_bytes(self.instance, self.code, self.launch)

    def number_entry(self, slot: int, number: np.generic) -> Entry:
        return _number_entry(number, self.instance.slots.argument_of(slot) in self.code.widened)

    @property
    def guard_slots(self) -> GuardSlots:
        return GuardSlots(self.instance.slots.total, len(self.instance.args), self.code.guards)


class Executor(Protocol):
    plan: LaunchPlan

    def run(self, buffers: Sequence[Array]) -> None:
        """Carry a plan out, on contiguous arrays."""


def shared_bytes(instance: Instance, code: Code, launch: Launch) -> int:
    """For one block. Each set of slots has its own, aligned to 16 bytes."""
    size = code.static_shared + launch.shared * code.dynamic_shared_factor
    sets = instance.slots.sets
    return sets * -(-size // 16) * 16 if sets > 1 else size


def bits_of(number: np.generic | None) -> int:
    return 0 if number is None else int.from_bytes(number.tobytes(), "little")


def can_repeat(bindings: Sequence[Binding]) -> bool:
    """As in `LaunchPlan`."""
    return all(x.given is None or x.given != x.result for x in bindings)


def scope_of(code: Code, launch: Launch, bindings: Sequence[Binding]) -> Scope:
    """To work the code's footprint out in."""
    return Scope(code.footprint.nodes, launch, [binding.for_proofs for binding in bindings])


def _wider(dtype: DType) -> DType:
    """What code takes a widened argument as. It may be a wide array that is accessed as halves."""
    return np.dtype(FLOAT_DTYPES[dtype.name].summed_as or dtype)


def _number_entry(number: np.generic | None, is_widened: bool) -> Entry:
    if is_widened and number is not None:
        number = _wider(number.dtype).type(number)
    return Entry(Origin.NUMBER, bits_of(number))


def extents_of(instance: Instance, bindings: Sequence[Binding]) -> tuple[int, ...]:
    """Each argument's bytes, as the kernel itself sees it."""
    pairs = zip(instance.args, bindings, strict=False)
    return tuple(x.spec.size * np.dtype(arg.dtype).itemsize if x.spec else 0 for arg, x in pairs)


def _guard_entries(
    instance: Instance, code: Code, launch: Launch, bindings: Sequence[Binding]
) -> list[Entry]:
    """As `GuardSlots` has them."""
    guards, extents = code.guards, extents_of(instance, bindings)
    sizes = [
        extent * (_wider(dtype := np.dtype(arg.dtype)).itemsize // dtype.itemsize)
        if at in code.widened
        else extent
        for at, (arg, extent) in enumerate(zip(instance.args, extents, strict=True))
    ]
    entries = [
        Entry(Origin.NUMBER, n) for n in (*sizes, launch.shared * code.dynamic_shared_factor)
    ]
    for arg, extent in zip(instance.args, extents, strict=True):
        if Place(Space.ARGUMENT, arg.declared.name) in guards.claims + guards.owners:
            table = Spec(extent // guards.granule + 1, np.uint64)
            entries.append(Entry(Origin.SCRATCH, 0, table, ZERO, is_table=True))
        else:
            entries.append(Entry(Origin.NUMBER))
    entries.append(
        Entry(Origin.NUMBER, any(bindings[at].result is not None for at in code.extrema))
    )
    return entries[: GuardSlots(0, len(extents), guards).total]


def plan_launch(
    owner: str,
    instance: Instance,
    code: Code,
    launch: Launch,
    bindings: Sequence[Binding],
    zero_results: bool,
) -> LaunchPlan:
    """There is a binding for each slot. Without `zero_results`, a result's buffer that is not given
    other contents keeps its own."""
    slots = instance.slots
    sizes = [binding.spec.size if binding.spec else 0 for binding in bindings]
    in_float64 = needing_float64(code.long_sums, sizes, launch.threads)
    unseen: list[Entry] = []

    def entry(slot: int, binding: Binding) -> Entry:
        spec, given, result, number, _ = binding
        is_shadow = slots.is_shadow(slot)
        is_widened = slots.argument_of(slot) in code.widened and slot not in code.narrowed
        if spec is None:
            return _number_entry(number, is_widened)
        if is_shadow and not instance.arg_at(slot).is_active:
            if result is not None and zero_results:
                unseen.append(Entry(Origin.BUFFER, result, spec, ZERO))
            if slots.argument_of(slot) not in code.workspaces:
                return Entry(Origin.NUMBER)
            given = result = None
        dtype = spec.dtype
        if result is not None and slot in in_float64:
            dtype = np.dtype(np.float64)
        elif is_widened:
            dtype = _wider(dtype)
        elif dtype.name in WIDER_INDEX:
            dtype = np.dtype(instance.arg_at(slot).dtype)
        fill, store = ZERO if given is None else given, NONE if result is None else result
        if dtype == spec.dtype and result is not None:
            keeps = given == result or (given is None and not zero_results)
            zeroed = keeps and given is None
            return Entry(Origin.BUFFER, result, spec, NONE if keeps else fill, comes_zeroed=zeroed)
        # Copy a tangent that may alias its primal, which would then be taken to have no shadow.
        needs_copy = slot in code.written or (is_shadow and code.needs_runtime_activity)
        if dtype == spec.dtype and given is not None and not needs_copy:
            return Entry(Origin.BUFFER, given, spec)
        # Code in lanes skips a sum whose array is null.
        is_skipped = is_shadow and slot in code.sums and code.lanes > 1
        if result is None and (slot not in code.used or is_skipped):
            return Entry(Origin.NUMBER, 0 if is_shadow else _NOT_NULL)
        is_tagged = result is not None and slot in in_float64
        return Entry(Origin.SCRATCH, 0, Spec(spec.shape, dtype), fill, store, spec.dtype, is_tagged)

    entries = [*map(entry, range(slots.count), bindings)]
    may_repeat = can_repeat(bindings)
    for at in code.aligned if may_repeat else ():  # a bare launch keeps its caller's addresses
        if entries[at].origin is Origin.BUFFER:
            entries[at] = entries[at]._replace(aligns=1 + (bindings[at].result is not None))
    for slot, x in enumerate(entries) if code.is_speculative else ():
        if slots.is_shadow(slot) and bindings[slot].result is not None and x.spec:
            assert x.spec.dtype.name in ("float32", "float64"), x.spec
            entries[slot] = x._replace(refuses_nan=True)
    entries += _guard_entries(instance, code, launch, bindings)
    return LaunchPlan(owner, instance, code, launch, (*entries, *unseen), may_repeat)
