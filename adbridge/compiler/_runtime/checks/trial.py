"""One run of a kernel in checked mode. The structures are those of _worker/include/checks.h."""

from __future__ import annotations

import ctypes
import enum
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...._base.memory import address_of, aligned_empty
from ...._base.spec import Spec
from ..._abi.checks import Space
from ..._abi.jobs import Code
from ..host import Outcome, Report, load_kernel, storage_limit
from ..launch import Launch
from ..plan import bits_of

UNLIMITED = 2**62
_PAGE, _ELEMENT_BYTES, _SCRATCH, _ALIGNMENT = 256, 88, 8192, 64
_SUSPECTS = 1 << 16
_WORD, _POINTER = ctypes.c_int64, ctypes.c_void_p
_RUN = ctypes.CFUNCTYPE(
    ctypes.c_int, _POINTER, _POINTER, _WORD, _WORD, _POINTER, _WORD, ctypes.c_bool, _POINTER
)


class Fault(enum.IntEnum):
    NONE = 0
    OUT_OF_BOUNDS = enum.auto()
    RACE = enum.auto()
    RACE_IN_WARP = enum.auto()
    ASSERTION = enum.auto()
    ABSENT_LANE = enum.auto()
    NOT_IN_MASK = enum.auto()
    BAD_WIDTH = enum.auto()
    ABSENT_BLOCK = enum.auto()


def _words(names: str) -> list[tuple[str, Any]]:
    return [(name, _WORD) for name in names.split()]


class Side(ctypes.Structure):
    _fields_ = _words("use block thread line")


class _Region(ctypes.Structure):
    _fields_ = _words("copy original first bytes granule is_shared pages")


class Checks(ctypes.Structure):
    _fields_ = [
        *_words("is_strict fuel filler odd_loads odd_byte most_loads elements most_elements"),
        *_words("suspects spoils_reads"),
        *_words("fault region offset bytes extent"),
        ("sides", Side * 2),
        ("blind", Side),
        *_words("blind_reads loads suspect_count repeats far_repeats"),
        *_words("block thread phase settled has_acquired tick used_elements"),
        *_words("storage scratch known regions"),
    ]


class Operand(NamedTuple):
    """An array as a kernel is given it. Arrays that overlap have one `memory`."""

    extent: int
    memory: np.ndarray | None = None
    """As bytes. `None` stands for zeros."""
    first: int = 0

    @classmethod
    def of(cls, array: np.ndarray) -> Operand:
        return cls(array.nbytes, array.reshape(-1).view(np.uint8))


def table_of_suspects() -> np.ndarray:
    """For `Checks.suspects`, with no entries yet."""
    return np.zeros((_SUSPECTS, 3), np.int64)


Argument = Operand | np.generic | None


class Trial:
    """The kernel reads the arguments themselves, and writes to copies that are made page by page.
    So a run costs what it touches."""

    def __init__(
        self,
        code: Code,
        arguments: Sequence[Argument],
        launch: Launch,
        history_bytes: int = 0,
        **settings: int,
    ) -> None:
        """Races are looked for while their records fit in `history_bytes`. The `settings` are the
        first fields of `Checks`."""
        self.code, self.launch, self.arguments = code, launch, arguments
        self.found = Checks(**{"fuel": UNLIMITED, "most_loads": UNLIMITED, **settings})
        self.outcome = Outcome.DONE
        self.finished: list[range] = []
        """The blocks that have run to their end."""
        self._copies: dict[int, tuple[np.ndarray, np.ndarray, int]] = {}
        self._regions = (_Region * len(code.watched))()
        shared = aligned_empty(Spec(code.static_shared + launch.shared, np.uint8))
        slots = [self._slot(at, x) for at, x in enumerate(arguments)]
        extents = [x.extent if isinstance(x, Operand) else 0 for x in arguments]
        words = [*slots, address_of(shared), shared.size, *extents, launch.shared]
        self._slots = (ctypes.c_uint64 * len(words))(*words)
        self._kept = [shared, *(self._watch_shared(at, shared) for at in range(len(code.watched)))]
        granules = (size * _PAGE // granule for *_, size, granule in self._tracked())
        self.found.most_elements = min(sum(granules), history_bytes // _ELEMENT_BYTES)
        for name, size in [
            ("elements", self.found.most_elements * _ELEMENT_BYTES),
            ("scratch", _SCRATCH),
            ("known", 1024 * 32 * 4),
        ]:
            self._kept.append(memory := np.zeros(size, np.uint8))
            setattr(self.found, name, address_of(memory) if size else 0)
        self.found.regions, self.found.block = ctypes.addressof(self._regions), -1

    def _tracked(self) -> Iterable[tuple[int, int]]:
        """The pages and the granule of each region that is written."""
        return ((-(-x.bytes // _PAGE), x.granule) for x in self._regions if x.pages)

    def _slot(self, at: int, x: Argument) -> int:
        if not isinstance(x, Operand):
            return bits_of(x)
        group = [
            (i, y)
            for i, y in enumerate(self.arguments)
            if isinstance(y, Operand)
            and (i == at or (x.memory is not None and y.memory is x.memory))
        ]
        granules = [granule for i, _ in group if (granule := self.code.watched[i].granule)]
        if x.memory is not None and not granules:
            return address_of(x.memory) + x.first
        size = x.extent if x.memory is None else x.memory.size
        if (leader := group[0][0]) not in self._copies:
            pages, original = -(-size // _PAGE), 0 if x.memory is None else address_of(x.memory)
            room = np.zeros(pages * _PAGE + _ALIGNMENT, np.uint8)
            copy = room[(original - address_of(room)) % _ALIGNMENT :][: pages * _PAGE]
            self._copies[leader] = copy, np.zeros(pages + 1, np.uint64), original
        copy, table, original = self._copies[leader]
        if granules:
            granule = math.gcd(*granules, *(y.first for _, y in group))
            fields = address_of(copy), original, x.first, size, granule, False, address_of(table)
            self._regions[at] = _Region(*fields)
        return address_of(copy) + x.first

    def _watch_shared(self, at: int, shared: np.ndarray) -> np.ndarray:
        region, offset, granule, _ = self.code.watched[at]
        size = self.launch.shared if region.bytes is None else region.bytes
        table = np.zeros(size // _PAGE + 1 if region.space is Space.SHARED else 0, np.uint64)
        if table.size and granule:
            start = address_of(shared) + offset
            self._regions[at] = _Region(start, 0, 0, size, granule, True, address_of(table))
        return table

    def run(self, blocks: range) -> bool:
        """On this thread. False if it found a fault, or could not go on."""
        sizes = (ctypes.c_uint32 * 6)(*self.launch.block, *self.launch.grid)
        given = blocks.start, blocks.stop, ctypes.addressof(self.found), storage_limit(), False
        run = _RUN(load_kernel(self.code).run)
        self.outcome = Outcome(run(self._slots, sizes, *given, ctypes.byref(Report())))
        self.finished += [blocks] * (self.outcome is Outcome.DONE)
        return self.outcome is Outcome.DONE

    @property
    def fault(self) -> Fault:
        return Fault(self.found.fault)

    def touched(self, at: int) -> range:
        """The pages that it has used of an argument that is written, as bytes from its start."""
        pages = np.flatnonzero(self._copies[at][1])
        return (
            range(int(pages[0]) * _PAGE, (int(pages[-1]) + 1) * _PAGE) if pages.size else range(0)
        )

    def has_results_of(self, other: Trial) -> bool:
        """Whether both ran to the end, and left the same in the arguments."""
        if self.outcome is not Outcome.DONE or other.outcome is not Outcome.DONE:
            return False
        for (copy, table, _), (theirs, their_table, _) in zip(
            self._copies.values(), other._copies.values(), strict=True
        ):
            touched, pages = np.flatnonzero(table), [x.reshape(-1, _PAGE) for x in (copy, theirs)]
            if not np.array_equal(touched, np.flatnonzero(their_table)):
                return False
            if not np.array_equal(pages[0][touched], pages[1][touched]):
                return False
        return True
