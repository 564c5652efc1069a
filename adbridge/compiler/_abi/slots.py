"""How a launch passes a kernel's arguments, on every target."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

Steps: TypeAlias = tuple[Literal["vjp", "jvp"], ...]
"""The differentiations applied to a kernel, innermost first."""


@dataclass(frozen=True)
class SlotLayout:
    """A *slot* is 8 bytes: an array's address, or a number itself.

    Set 0 has a slot for each argument. Each step of differentiation doubles the sets, by giving
    every earlier one a set of shadows. So bit `i` of a set's number says that it is a derivative
    by step `i`. Two more slots follow the sets. The thread's function has the same numbering: its
    parameter `i` is slot `i`, and then come the addresses of each set's shared memory.
    """

    arguments: int
    steps: Steps

    @property
    def sets(self) -> int:
        return 1 << len(self.steps)

    @property
    def count(self) -> int:
        """Of the slots in all sets."""
        return self.sets * self.arguments

    @property
    def extra(self) -> int:
        """The slot for the CPU's shared memory."""
        return self.count

    @property
    def shared_bytes(self) -> int:
        """The slot for the size of a block's shared memory. Each set has an equal part of it."""
        return self.count + 1

    @property
    def total(self) -> int:
        return self.count + 2

    def slot(self, set_number: int, argument: int) -> int:
        return set_number * self.arguments + argument

    def argument_of(self, slot: int) -> int:
        return slot % self.arguments

    def is_shadow(self, slot: int) -> bool:
        return slot >= self.arguments

    def is_adjoint(self, slot: int) -> bool:
        """Whether reverse mode accumulates into it. The adjoint of an adjoint is a tangent."""
        reverse = sum(1 << number for number, step in enumerate(self.steps) if step == "vjp")
        return bool((slot // self.arguments & reverse).bit_count() % 2)
