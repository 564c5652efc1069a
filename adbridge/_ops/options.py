"""The options that every kind of op takes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

DEVICES = ("cpu", "cuda")


@dataclass(frozen=True)
class Options:
    """docs/rules.md has their meaning. `module` and `qualname` say where the op was defined."""

    name: str
    module: str
    qualname: str
    zeroed: bool
    strides: str
    devices: tuple[str, ...]
    batched: bool | tuple[str, ...]
    samples: Callable[[], Iterable[Any]] | None


def as_names(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
