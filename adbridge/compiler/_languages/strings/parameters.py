"""A kernel's parameter lists, and the dtypes that a call settles for them."""

from __future__ import annotations

import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...._base.errors import ArgumentError, RuleError
from ...._base.spec import DType, Spec, as_dtype, is_inexact, is_supported

_PARAMETER = re.compile(r"((?:(?:raw|_non_const)\s+)*)(\w+)\s+([A-Za-z_]\w*)", re.ASCII)
_RESERVED = re.compile(r"i|_(ind|in_ind|out_ind|i|j|J)|_ab_.*")


class Parameter(NamedTuple):
    name: str
    type: str | DType
    """A string is a placeholder."""
    is_raw: bool
    text: str
    is_addressed: bool = False
    """The code may take its element's address, and so reach the neighbours."""
    is_indexed: bool = False
    """The code may use it as an array. If it does not, a raw one with no axes is a number."""


def as_used(parameters: Sequence[Parameter], code: str) -> list[Parameter]:
    return [
        x._replace(
            is_addressed=bool(re.search(rf"(^|[^\w\s&\]]|\breturn)\s*&[\s(]*{x.name}\b", code)),
            is_indexed=bool(re.search(rf"\b{x.name}[\s)]*[\[.]", code)),
        )
        for x in parameters
    ]


def parse(owner: str, inputs: Any, outputs: Any) -> tuple[list[Parameter], list[Parameter]]:
    sides = _parse(owner, "in_params", inputs), _parse(owner, "out_params", outputs)
    names = [x.name for side in sides for x in side]
    if twice := [name for name in names if names.count(name) > 1]:
        raise RuleError(f"{owner}: two parameters are named '{twice[0]}'. Rename one.")
    return sides


def _parse(owner: str, option: str, text: Any) -> list[Parameter]:
    if not isinstance(text, str) or not text.strip():
        raise RuleError(f"{owner}: {option} is {text!r}. Give a string such as 'T x, int32 n'.")
    found = []
    for item in map(str.strip, text.split(",")):
        who = f"{owner}: the parameter {item!r} in {option}"
        if not (match := _PARAMETER.fullmatch(item)):
            raise RuleError(f"{who} is not of the form 'T x' or 'raw float32 x'.")
        words, kind, name = match.groups()
        if _RESERVED.fullmatch(name):
            raise RuleError(f"{who} has a name that the kernel uses itself. Rename it.")
        found.append(Parameter(name, _type(who, kind), "raw" in words, " ".join(item.split())))
    return found


def _type(who: str, name: str) -> str | DType:
    if len(name) == 1 and name.isalpha():
        return name
    try:
        dtype = as_dtype(name)
    except RuleError:
        dtype = np.dtype(object)
    if not is_supported(dtype):
        raise RuleError(f"{who} has the type {name!r}. Use one letter, or a dtype like float32.")
    return dtype


def _rank(dtype: DType) -> int:
    return 3 if dtype.kind == "c" else 2 if is_inexact(dtype) else int(dtype.kind != "b")


def placeholders(
    parameters: Sequence[Parameter], arrays: Sequence[Spec | None]
) -> dict[str, DType]:
    """The first array with axes settles each; or else the first without."""
    given = [(p.type, x) for p, x in zip(parameters, arrays, strict=False) if x is not None]
    settled: dict[str, DType] = {}
    for kind, x in sorted(given, key=lambda pair: not pair[1].ndim):
        if isinstance(kind, str):
            settled.setdefault(kind, x.dtype)
    return settled


def dtype_of(parameter: Parameter, settled: Mapping[str, DType]) -> DType | None:
    return settled.get(parameter.type) if isinstance(parameter.type, str) else parameter.type


def require_dtype(owner: str, parameter: Parameter, x: Spec, needed: DType, is_input: bool) -> None:
    """An input with no axes is converted as a number is. JAX may have narrowed it."""
    converts = is_input and not (x.ndim or parameter.is_raw) and _rank(x.dtype) <= _rank(needed)
    if x.dtype != needed and not converts:
        reason = f", as {parameter.type} is" if isinstance(parameter.type, str) else ""
        raise ArgumentError(
            f"{owner}: '{parameter.text}' is {x}, but must be {needed}{reason}. Cast it."
        )


def number_dtype(
    owner: str, parameter: Parameter, number: Any, dtype: DType | None
) -> DType | None:
    """What a Python number is converted to. `dtype` is the parameter's, if that is settled."""
    own = np.asarray(number).dtype
    if dtype is None:
        return own if isinstance(number, np.generic | numbers.Integral) else None
    fits = _rank(own) <= _rank(dtype) and own.kind != "O"
    if dtype.kind in "iub" and own.kind != "c" and number % 1 == 0:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        fits = low <= int(number) <= high
    if not fits:
        raise ArgumentError(
            f"{owner}: '{parameter.text}' must be a number that fits {dtype}, not {number!r}."
        )
    return dtype
