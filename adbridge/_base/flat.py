"""Functions whose source is written for one signature, as `dataclasses` writes `__init__`.

They have no loops over arguments and look nothing up, which is most of a small call's time. Their
source holds only our own names: whatever a user supplied is a value in `constants`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from types import CodeType
from typing import Any


def flat_function(
    head: str, lines: Iterable[str], constants: Mapping[str, Any]
) -> Callable[..., Any]:
    """`head` is the name and the parameters, as in "f(x0, x1)"."""
    scope = dict(constants)
    exec(_compiled("\n    ".join([f"def {head}:", *lines])), scope)
    function: Callable[..., Any] = scope.pop(head.partition("(")[0])
    return function


@lru_cache(256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<adbridge>", "exec")


def listed(form: str, numbers: Iterable[int]) -> str:
    """With "x{0}" and 0, 1, it is "x0, x1, "."""
    return "".join(f"{form.format(i)}, " for i in numbers)


def numbered(name: str, values: Iterable[Any]) -> dict[str, Any]:
    return {f"{name}{i}": value for i, value in enumerate(values)}


class Name(str):
    """A variable. A container of these prints as the source that builds it."""

    __repr__ = str.__str__
