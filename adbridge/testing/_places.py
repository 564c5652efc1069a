"""Where an op can be checked: each installed framework, on each device that it has."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .._base.spec import Array
from .._frameworks.convert import convert
from .._frameworks.dispatch import installed_adapters, kernel_adapter
from .._frameworks.engine import Engine, Harness


@dataclass(frozen=True)
class Place:
    harness: Harness
    engine: Engine
    device: str
    is_tape: bool
    """There the rules meet finite differences. The other places must agree with it."""

    def __str__(self) -> str:
        return f"{'the tape' if self.is_tape else self.harness.library} on {self.device}"

    def put(self, arrays: Sequence[Array]) -> list[Array]:
        moved = convert(list(arrays), "cupy") if self.device == "cuda" else list(arrays)
        return convert(moved, self.harness.library, copy=True)


def places(devices: Sequence[str]) -> Iterator[Place]:
    """On each device, the tape comes first."""
    for device in devices:
        if kernel_adapter().harness(device) is None:  # no kernel can run there
            continue
        for adapter in installed_adapters():
            # An adapter need not inherit from `Adapter`, and may then lack these methods.
            engine = adapter.engine() if hasattr(adapter, "engine") else None
            if engine is not None and (harness := adapter.harness(device)):
                yield Place(harness, engine, device, adapter is kernel_adapter())
