"""A kernel's source and options, checked, and what the parser found in them."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..._base.errors import ArgumentError
from .._abi.dtypes import DTYPES
from .._abi.jobs import KernelArg, ParsedKernel, ParseJob
from . import cache
from .triton import TritonFunction

_NAME = re.compile(r"[A-Za-z_]\w*(::[A-Za-z_]\w*)*", re.ASCII)
_TEMPLATE_ARGUMENT = re.compile(r"[\w:<>,*&+\-() ]+", re.ASCII)
Folder = str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    entry: str
    place: str
    """The kernel's file and line."""
    parsed: ParsedKernel
    triton: TritonFunction | None = field(default=None, compare=False)
    """What it was translated from, and what a GPU runs."""

    @property
    def args(self) -> tuple[KernelArg, ...]:
        return self.parsed.args


def read_source(
    source: str | os.PathLike[str],
    entry: str,
    defines: Mapping[str, Any] | None,
    template: Mapping[str, Any] | Sequence[Any] | str | None,
    include_dirs: Iterable[Folder] | Folder,
    rules: Mapping[str, Sequence[str]] | None = None,
    owner: str = "",
    overload: Sequence[str] = (),
) -> Source:
    """Errors name the `owner`, if the entry's name is not the user's."""
    for name in entry, *(defines or ()), *(rules or ()):
        _require_name(entry, name)
    if isinstance(include_dirs, str | os.PathLike):
        include_dirs = [include_dirs]
    path, content = _read(entry, source)
    job = ParseJob(
        str(entry),
        str(path),
        source if isinstance(source, str) else None,
        tuple(str(Path(folder).absolute()) for folder in include_dirs),
        tuple((str(name), _define(entry, name, value)) for name, value in (defines or {}).items()),
        _template(entry, template),
        tuple((str(name), _rule(entry, name, parts)) for name, parts in (rules or {}).items()),
        tuple(overload),
    )
    parsed = cache.parsed(owner or entry, job, content, lambda found: _same_includes(job, found))
    return Source(entry, f"{path if job.text is None else '<string>'}:{parsed.line}", parsed)


def _read(entry: str, source: str | os.PathLike[str]) -> tuple[Path, bytes]:
    if isinstance(source, str):
        if re.fullmatch(r"[^\n;{]*\.(cuh?|h|cpp)", source):
            raise ArgumentError(
                f"{entry}: a string is source text. For a file, pass Path({source!r})."
            )
        return Path("source.cu").absolute(), source.encode()
    try:
        return Path(source).absolute(), Path(source).read_bytes()
    except (OSError, TypeError) as error:
        raise ArgumentError(f"{entry}: cannot read the source: {error}") from None


def _require_name(entry: str, name: Any) -> None:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ArgumentError(
            f"{entry}: {name!r} is not a C++ name. Template arguments go in template=."
        )


def _define(entry: str, name: str, value: Any) -> str:
    text = _as_cpp(1 if value is None else value)
    if re.search(r"[\r\n\0]|/[*/]|\\\s*$", text):
        raise ArgumentError(f"{entry}: defines[{name!r}] must be one line, with no comment.")
    return text


def _template(entry: str, given: Any) -> tuple[tuple[str | int, str], ...]:
    def argument(value: Any) -> str:
        if not _TEMPLATE_ARGUMENT.fullmatch(text := _as_cpp(value)):
            raise ArgumentError(
                f"{entry}: template= takes types, integers and dtypes, not {value!r}."
            )
        return text

    if isinstance(given, Mapping):
        return tuple((str(name), argument(value)) for name, value in given.items())
    values = given if isinstance(given, tuple | list) else [] if given is None else [given]
    return tuple(enumerate(map(argument, values)))


def _rule(entry: str, name: str, parts: Sequence[str]) -> tuple[str, ...]:
    if isinstance(parts, str) or len(parts) not in (2, 3):
        raise ArgumentError(
            f"{entry}: rules[{name!r}] names the functions (forward, reverse), or "
            "(forward, reverse, tangent)."
        )
    for part in parts:
        _require_name(entry, part)
    return tuple(map(str, parts))


def _same_includes(job: ParseJob, parsed: ParsedKernel) -> bool:
    """Whether each #include would find the same text again."""
    found: list[Path | None] = []
    for include in parsed.includes:
        includer = Path(job.path) if include.parent < 0 else found[include.parent]
        near = [includer.parent] if includer and include.quoted else []
        candidates = (Path(folder, include.name) for folder in [*map(str, near), *job.include_dirs])
        found.append(path := next(filter(Path.is_file, candidates), None))
        if (path and hashlib.sha256(path.read_bytes()).hexdigest()) != include.sha256:
            return False
    return True


def _as_cpp(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, np.dtype | type):
        return DTYPES[name].cuda if (name := np.dtype(value).name) in DTYPES else "?"
    return DTYPES[value].cuda if isinstance(value, str) and value in DTYPES else str(value)
