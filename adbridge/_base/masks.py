"""Masks: tuples of flags that select some of a call's arrays."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress, repeat
from operator import is_not
from typing import TypeAlias, TypeVar

Mask: TypeAlias = tuple[bool, ...]
T = TypeVar("T")
_NONES = repeat(None)


def mask_of(items: Sequence[object]) -> Mask:
    """Which items are not `None`."""
    return (*map(is_not, items, _NONES),)


def both(first: Sequence[bool], second: Sequence[bool]) -> Mask:
    return tuple(a and b for a, b in zip(first, second, strict=True))


def pick(items: Sequence[T], mask: Sequence[bool]) -> list[T]:
    if len(items) != len(mask):
        raise ValueError(f"{len(items)} items, but a mask of {len(mask)}")
    return [*compress(items, mask)]


def spread(items: Sequence[T], mask: Sequence[bool]) -> list[T | None]:
    """The inverse of `pick`, with `None` in the gaps."""
    supply = iter(items)
    return [next(supply) if chosen else None for chosen in mask]
