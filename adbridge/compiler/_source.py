"""A kernel's source and options, checked, and its parameters as the parser found them."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .._base.errors import ArgumentError
from ._jobs import cached
from ._worker.wrapper import C_TYPES

_NAME = re.compile(r"[A-Za-z_]\w*(::[A-Za-z_]\w*)*", re.ASCII)
_TEMPLATE_ARGUMENT = re.compile(r"[\w:<>,*+\- ]+", re.ASCII)
Folder = str | os.PathLike[str]


@dataclass(frozen=True)
class Leaf:
    """A number or a pointer among the parameters. A struct has one for each field."""

    name: str
    parameter: int
    path: str
    type: str
    """A dtype's name, or that of a template parameter if it is `open`."""
    open: bool
    bytes: int
    width: int = 0
    """For a pointer, the numbers in each element: 4 for `float4*`."""
    const: bool = False
    align: int = 1


class Source:
    def __init__(
        self,
        source: str | os.PathLike[str],
        entry: str,
        defines: Mapping[str, Any] | None,
        template: Mapping[str, Any] | Sequence[Any] | str | None,
        include_dirs: Iterable[Folder] | Folder,
        rules: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self.entry = entry
        for name in entry, *(defines or ()), *(rules or ()):
            self._require_name(name)
        if isinstance(include_dirs, str | os.PathLike):
            include_dirs = [include_dirs]
        self._folders = [Path(folder).absolute() for folder in include_dirs]
        self.path, content = self._read(source)
        options = {
            "task": "parse",
            "entry": entry,
            "defines": {name: self._define(name, v) for name, v in (defines or {}).items()},
            "template": self._template(template),
            "rules": {name: self._rule(name, parts) for name, parts in (rules or {}).items()},
        }
        places = {
            "path": str(self.path),
            "text": source if isinstance(source, str) else None,
            "include_dirs": [str(folder) for folder in self._folders],
        }
        # No paths in the key: a cache that was warmed elsewhere must still match.
        key = options | {"content": hashlib.sha256(content).hexdigest()}
        self.parsed, _ = cached(entry, options | places, key, self._same_headers)
        self.leaves = [Leaf(**leaf) for leaf in self.parsed["leaves"]]
        self.place = f"{self.path if places['text'] is None else '<string>'}:{self.parsed['line']}"

    def _read(self, source: str | os.PathLike[str]) -> tuple[Path, bytes]:
        if isinstance(source, str):
            if re.fullmatch(r"[^\n;{]*\.(cuh?|h|cpp)", source):
                raise ArgumentError(
                    f"{self.entry}: a string is source text. For a file, pass Path({source!r})."
                )
            return Path("source.cu").absolute(), source.encode()
        try:
            return Path(source).absolute(), Path(source).read_bytes()
        except (OSError, TypeError) as error:
            raise ArgumentError(f"{self.entry}: cannot read the source: {error}") from None

    def _require_name(self, name: Any) -> None:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise ArgumentError(
                f"{self.entry}: {name!r} is not a C++ name. Template arguments go in template=."
            )

    def _define(self, name: str, value: Any) -> str:
        text = _as_cpp(1 if value is None else value)
        if re.search(r"[\r\n\0]|/[*/]|\\\s*$", text):
            raise ArgumentError(
                f"{self.entry}: defines[{name!r}] must be one line, with no comment."
            )
        return text

    def _template(self, given: Any) -> dict[str, str] | list[str]:
        def argument(value: Any) -> str:
            if not _TEMPLATE_ARGUMENT.fullmatch(text := _as_cpp(value)):
                raise ArgumentError(
                    f"{self.entry}: template= takes types, integers and dtypes, not {value!r}."
                )
            return text

        if isinstance(given, Mapping):
            return {name: argument(value) for name, value in given.items()}
        values = given if isinstance(given, tuple | list) else [] if given is None else [given]
        return [argument(value) for value in values]

    def _rule(self, name: str, parts: Sequence[str]) -> list[str]:
        if isinstance(parts, str) or len(parts) not in (2, 3):
            raise ArgumentError(
                f"{self.entry}: rules[{name!r}] names the functions (forward, reverse), or "
                "(forward, reverse, tangent)."
            )
        for part in parts:
            self._require_name(part)
        return list(parts)

    def _same_headers(self, parsed: dict[str, Any]) -> bool:
        """Whether each #include would find the same text again."""
        found: list[Path | None] = []
        for header in parsed["headers"]:
            includer = self.path if header["from"] < 0 else found[header["from"]]
            near = [includer.parent] if includer and header["quoted"] else []
            candidates = (folder / header["name"] for folder in near + self._folders)
            found.append(path := next(filter(Path.is_file, candidates), None))
            if (path and hashlib.sha256(path.read_bytes()).hexdigest()) != header["sha256"]:
                return False
        return True


def _as_cpp(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, np.dtype | type):
        return C_TYPES.get(np.dtype(value).name, "?")
    return C_TYPES.get(value, value) if isinstance(value, str) else str(value)
