"""A kernel gets a contiguous copy of a view. Read with the view's own strides, which launchers
often pass, that copy would give other numbers. So such a call is refused."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..._base.errors import ArgumentError
from ..._base.spec import Spec

_STRIDE = re.compile(
    r"stride|strd|pitch|step|^(ld|inc)\w{0,3}$|^s_?\w{0,3}$(?<!size)(?<!seed)", re.I
)


def refuse_strides_of_views(
    owner: str, arrays: Mapping[str, Any], keywords: Mapping[str, Any]
) -> None:
    """The `keywords` are in the order of the kernel's parameters."""
    layouts = {name: found for name, x in arrays.items() if (found := _strides_of_view(x))}
    if not layouts:
        return
    numbers = [
        (name, x)
        for name, value in keywords.items()
        for x in (value if isinstance(value, tuple) else [value])
        if hasattr(x, "__index__") and not isinstance(x, bool)
    ]
    sizes = {n for x in arrays.values() for n in getattr(x, "shape", ()) if isinstance(n, int)}
    for name, (own, contiguous) in layouts.items():
        if suspects := _suspects(own, contiguous, numbers, sizes):
            raise ArgumentError(
                f"{owner}: '{name}' is a view with the strides {own}, and {suspects} seem to be "
                f"those. But the kernel gets a contiguous copy, with the strides {contiguous}. "
                f"Supply them in values=, from {name}.stride(), or pass a contiguous array."
            )


def follows_strides(owner: str, name: str, x: Any, numbers: Mapping[str, Any]) -> bool:
    """For a bare launch on a view: whether the kernel is told its strides, and so is to get its
    own memory. If not, it gets a contiguous copy. Where that is not clear, this raises."""
    if not (layout := _strides_of_view(x)):
        return True
    integers = [(key, n) for key, n in numbers.items() if type(n) is int]
    if _suspects(*layout, integers, {*x.shape}):
        return True
    odd = {a for a, b in zip(*layout, strict=True) if a != b and a > 1}
    if doubtful := [key for key, n in integers if n in odd]:
        raise ArgumentError(
            f"{owner}: '{name}' is a view with the strides {layout[0]}, and {doubtful} may or may "
            "not stand for those. If the kernel follows the view's strides, launch it inside "
            "adbridge_torch.launcher. If not, pass a contiguous array."
        )
    return False


def _strides_of_view(x: Any) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """In elements: its own, and those of a contiguous array. `None` if they are alike."""
    if callable(getattr(x, "stride", None)):
        if getattr(x, "is_sparse", False) or getattr(x, "is_nested", False) or x.is_contiguous():
            return None
        own = tuple(x.stride())
    elif strides := getattr(x, "strides", None):
        if getattr(getattr(x, "flags", None), "c_contiguous", False):
            return None
        own = tuple(stride // x.dtype.itemsize for stride in strides)
    else:
        return None
    usual = Spec(x.shape, bool).stride()
    # The stride of an axis of length 1 is never used.
    expected = tuple(a if n == 1 else b for n, a, b in zip(x.shape, own, usual, strict=True))
    return None if own == expected or 0 in x.shape else (own, expected)


def _suspects(
    own: Sequence[int],
    contiguous: Sequence[int],
    numbers: Sequence[tuple[str, int]],
    sizes: set[int],
) -> list[str]:
    """The keywords that have all the odd strides, and that are named like strides, or stand in
    their order. One number alone may be there by chance, if it is also a size."""
    odd = [a for a, b in zip(own, contiguous, strict=True) if a != b]
    named = [(name, x) for name, x in numbers if _STRIDE.search(name)]
    if all(any(x == stride for _, x in named) for stride in odd):
        return [*dict.fromkeys(name for name, x in named if x in odd)]
    runs = [[*own], [*own[:-1]]] if len(own) > 1 and own[-1] == contiguous[-1] else [[*own]]
    telling = (run for run in runs if len(run) > 1 or run[0] not in (0, 1, *sizes))
    for run, start in itertools.product(telling, range(len(numbers))):
        part = numbers[start : start + len(run)]
        if [x for _, x in part] == run and not all(name.isupper() for name, _ in part):
            return [*dict.fromkeys(name for name, _ in part)]
    return []
