"""What the checks need to know of a kernel, and the guards that a launch can ask for.

A launch works a kernel's `Summary` out with its own sizes. What that does not prove safe is
guarded in the kernel and in each of its derivatives.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from .indices import Node, Parting, Path


class Space(enum.IntEnum):
    ARGUMENT = 0
    SHARED = 1
    LOCAL = 2
    """Local arrays, and constant tables."""


class Place(NamedTuple):
    """Names memory in a way that holds for all of a kernel's derivatives. All local arrays are one
    place, and so is all dynamic shared memory; those two have no name."""

    space: Space
    name: str = ""


class Region(NamedTuple):
    """Memory with bounds. A kernel's regions start with one for each argument."""

    space: Space
    name: str
    bytes: int | None
    """`None` if the launch gives it, or if it is known only at run time."""
    item_bytes: int

    @property
    def place(self) -> Place:
        is_named = self.space is Space.ARGUMENT or (self.space is Space.SHARED and self.bytes)
        return Place(self.space, self.name if is_named else "")


class Use(enum.IntEnum):
    """What an access does, as far as races go. include/checks.h has the same numbers."""

    READ = 0
    STORE = 1
    ATOMIC = 2
    INTEGER_STORE = 3
    SCATTERED_INTEGER_STORE = 4
    """Data decides where it goes, or whether it happens. Any thread's integer will do."""
    UPDATE = 5
    """A store of a value that was computed from what was there, as by `+=`."""
    PEEK = 6
    """A read that only prepares an atomic operation, or the setting of a flag, at its address."""
    ACQUIRE = 7
    """An atomic operation that orders other accesses, such as the taking of a lock."""

    @property
    def writes(self) -> bool:
        return self not in (Use.READ, Use.PEEK)

    @property
    def is_plain_store(self) -> bool:
        return self not in (Use.READ, Use.ATOMIC, Use.PEEK, Use.ACQUIRE)


class Reach(NamedTuple):
    """An access as the source has it. The optimiser may move or drop it, but adds none."""

    region: int
    path: Path
    offset: int
    bytes: int
    """Both are nodes."""


class Site(NamedTuple):
    """An access in the optimised kernel, to an argument or to shared memory."""

    region: int
    path: Path
    offset: int
    """A node."""
    bytes: int
    """0 if it is known only at run time."""
    use: Use
    line: str
    phases: frozenset[int]
    """The barriers after which it may come, with no other in between. The start counts as one."""
    depends_on_data: bool
    """In its address, or in whether it happens."""
    is_certain: bool
    """Every thread for which the `path` holds comes here."""
    is_needed: bool
    """For a load, that its value is sure to reach an output."""
    sources: tuple[int, ...]
    """For a store, the offsets of the inputs' elements that its value is computed from."""


class Summary(NamedTuple):
    nodes: tuple[Node, ...]
    regions: tuple[Region, ...]
    reaches: tuple[Reach, ...]
    sites: tuple[Site, ...]
    assertions: tuple[Path, ...]
    """Where one fails."""
    scalars: frozenset[int]
    """The C scalars that addresses and assertions depend on, by position."""
    reads_atomics: bool
    """It uses what an atomic operation returns, so its threads may depend on their order."""
    has_warp_operations: bool
    unread: frozenset[int]
    """The C scalars that it never reads."""
    has_ptx: bool
    """Some of its `assertions` stand for inline PTX, which only NVRTC compiles."""
    hides_floats: frozenset[int]
    """The arrays of integers in which it stores floats that come from its arguments."""
    readers: tuple[frozenset[int], ...]
    """For each argument, those whose derivatives may depend on its values. The optimiser may
    have hidden more, which a `ReadersJob` finds."""
    is_steered_by_writes: bool
    """An address or a branch may depend on memory that it writes."""
    is_cooperative: bool
    """It has a barrier for the whole grid, so its blocks may read what others have written."""
    loaded: frozenset[int]
    """The regions that the source loads from, though the optimiser may have left no such site."""
    partings: tuple[Parting, ...]

    @property
    def may_fail(self) -> bool:
        """That all blocks come to the grid's barriers counts as an assertion."""
        return bool(self.assertions) or self.is_cooperative


class Guards(NamedTuple):
    """What a kernel's code does beyond its source."""

    bounds: tuple[Place, ...] = ()
    """Accesses to these are tested. On the CPU, a load that fails the test gives 0."""
    claims: tuple[Place, ...] = ()
    """A thread that stores to an element of these notes that in a table of *tickets*."""
    owners: tuple[Place, ...] = ()
    """On a GPU, only the thread whose ticket is in that table stores to an element of these."""
    granule: int = 0
    """The bytes that one ticket stands for."""
    has_assertions: bool = False
    lock_step: tuple[Place, ...] = ()
    """A warp's lanes synchronise around each access to these."""
    contended: tuple[Place, ...] = ()
    """Several blocks may store to one element of these, so a pullback takes its cotangent by an
    atomic exchange on the CPU too."""
    lenient: tuple[Place, ...] = ()
    """On a GPU, a load outside these gives 0, as the kernel may never use its value."""
    allows_ptx: bool = False
    """Inline PTX counts as an assertion that fails. Otherwise it is refused."""
    runs_twice: bool = False
    """A derivative's first launch finds its atomic maxima and minima, and its second their winners.
    The compiler sets this."""
    watches: bool = False
    """On the CPU, a derivative calls `NOTE_NON_FINITE` at each NaN or infinity that it makes."""

    @property
    def may_alarm(self) -> bool:
        return bool(self.bounds or self.claims or self.has_assertions)


NO_GUARDS = Guards()
NOTE_NON_FINITE = "adbridge_note_non_finite"


class GuardSlots(NamedTuple):
    """The positions of the slots that follow the usual ones, in code that has guards: each
    argument's size in bytes, that of dynamic shared memory, each argument's tickets, and whether
    this is the first of two launches."""

    first: int
    arguments: int
    guards: Guards

    def extent(self, argument: int) -> int:
        """Dynamic shared memory counts as one more argument."""
        return self.first + argument

    def tickets(self, argument: int) -> int:
        return self.first + self.arguments + 1 + argument

    @property
    def is_first(self) -> int:
        return self.tickets(self.arguments)

    @property
    def total(self) -> int:
        if self.guards.runs_twice:
            return 2 * self.arguments + 2
        if self.guards.claims or self.guards.owners:
            return 2 * self.arguments + 1
        return self.arguments + 1 if self.guards.bounds else 0


class Alarm(enum.IntEnum):
    """What a guard has noticed. A later one is the graver. include/outcome.h has the numbers."""

    NONE = 0
    REPEAT = 1
    """Two blocks have stored the same value to one element. That is no fault."""
    LOAD = 2
    """It is a fault only if the value matters."""
    CLAIM = 3
    WRITE = 4
    ASSERTION = 5
    """A larger number is one too: checked mode adds the assertion's own."""
