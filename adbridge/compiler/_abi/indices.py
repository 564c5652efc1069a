"""A kernel's integer arithmetic, for a launch to work out with its own sizes.

From it the launch learns whether threads can collide at an array, and how much they will store.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

OPPOSITES = {"eq": "ne", "slt": "sge", "sle": "sgt", "ult": "uge", "ule": "ugt"}
"""Each predicate of a comparison, with the one that holds where it does not."""
OPPOSITES |= {b: a for a, b in OPPOSITES.items()}


class Node(NamedTuple):
    """An integer, or a pointer as its offset in bytes."""

    operation: str
    """LLVM's name for it or for its comparison, or one of these:

    constant   `number`
    id         the `number`th of threadIdx, blockIdx, blockDim and gridDim, each as x, y and z
    scalar     the C scalar that is argument `number`
    counter    how many iterations of a loop have gone before
    shrinking  its operand, divided again in each pass
    unknown    anything, such as a number from an array
    """
    bits: int
    operands: tuple[int, ...] = ()
    """The positions of other nodes."""
    number: int = 0
    in_loop: bool = False


class Comparison(NamedTuple):
    """Of two nodes. It is known to hold."""

    predicate: str
    left: int
    right: int


class Loop(NamedTuple):
    counter: int
    tests: tuple[Comparison, ...]
    """They hold in every iteration but the last."""
    geometric: int | None = None
    """A node that each iteration doubles or divides, if that alone decides when the loop ends."""


Path: TypeAlias = tuple[Comparison | Loop, ...]
"""The branches and loops that a thread has entered at some instruction, outermost first."""


class Parting(NamedTuple):
    """A test that must come out alike in all of a warp's lanes, for those to stay together."""

    path: Path
    test: Comparison


class Access(NamedTuple):
    """To an argument's array."""

    path: Path
    argument: int
    offset: int
    """A node."""
    bytes: int


class Allocation(NamedTuple):
    path: Path
    bytes: int
    """A node."""
    doubles: bool
    """In its innermost loop it happens only now and then, and each time for twice as much."""
    is_reused: bool = False
    """Each iteration of its outermost loop takes the same memory again."""
    is_rare: bool = False
    """It is for the iterations of a search that matter, which are usually few."""


class Fusion(NamedTuple):
    """On a GPU, one loop may add the terms of others too, on these conditions."""

    gradients: frozenset[int] = frozenset()
    """Slots, each of under 4 GiB."""
    cotangents: frozenset[int] = frozenset()
    """Slots that may be read twice."""
    counts: frozenset[tuple[int, int]] = frozenset()
    """Pairs of nodes that are equal in each of a block's threads."""


class Footprint(NamedTuple):
    nodes: tuple[Node, ...] = ()
    accesses: tuple[Access, ...] = ()
    """For each argument that is among them, all of its accesses."""
    reaches: tuple[Access, ...] = ()
    """Likewise, in any set of slots. Those above are only an adjoint's, where that differs."""
    is_widened: bool = False
    """Whether both count the bytes of the arrays that hold halves as floats."""
    meetings: tuple[tuple[Parting, ...], ...] = ()
    """On a GPU, a warp adds up its lanes' terms before it adds to memory, if they agree on some
    tests. These are the different sets of such tests."""
    sums: tuple[Access, ...] = ()
    """A GPU's pullback's own accesses to the adjoints. One load may have led to several, and a
    warp's loads to one."""
    by_warps: frozenset[int] = frozenset()
    """The arguments for which those are right only if the lanes agree on all the tests."""
    fusion: Fusion = Fusion()
    """Those to its gradients are right only if its conditions hold."""
    allocations: tuple[Allocation, ...] = ()
    nests: tuple[tuple[Path, ...], ...] = ()
    """The loops that a pullback can run in segments: each outermost one, and then those in it."""
    why_no_checkpoints: str = ""
