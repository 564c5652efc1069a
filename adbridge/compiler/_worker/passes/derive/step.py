"""The state that the passes around one run of Enzyme share."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir.function import Function
from ...ir.module import Module
from ...thread import Thread

ZERO = "%adbridge.zero."
"""With a float type after it, a parameter that is 0 and that Enzyme takes to be active."""


@dataclass
class Step:
    """Each step doubles the function's pointers: first all that it had, then their shadows."""

    thread: Thread
    number: int
    active: set[str]
    """The values and objects that may depend on an active argument."""

    @classmethod
    def begin(cls, thread: Thread, number: int) -> Step:
        flags = thread.activity.is_active * 2**number
        sources = [p for p, on in zip(thread.function.parameter_names, flags, strict=True) if on]
        return cls(thread, number, thread.objects().active(sources))

    @property
    def is_reverse(self) -> bool:
        return self.thread.instance.steps[self.number] == "vjp"

    @property
    def module(self) -> Module:
        return self.thread.module

    @property
    def function(self) -> Function:
        return self.thread.function
