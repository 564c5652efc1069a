"""A kernel by the name that a C++ compiler gives one instance of it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..._base.errors import CompileError
from .source import Folder, Source, read_source

_DEPTH = {"<": 1, "(": 1, ">": -1, ")": -1}


def read_instance(
    source: str | os.PathLike[str],
    signature: str,
    defines: Mapping[str, Any],
    include_dirs: Iterable[Folder],
) -> Source:
    """`signature` is as a demangler prints it: `void ns::k<float, 3u>(float const*, int)`. The
    result's type and the parameters may be left out."""
    text = signature.replace("(anonymous namespace)::", "").removeprefix("void ")
    entry, rest = re.findall(r"([\w:]*)(.*)", text, re.S)[0]
    if re.search(r"\{lambda|\$_\d|\{unnamed", rest):
        raise CompileError(
            f"{entry}: it is launched with a lambda, which device code cannot name. Pass a struct "
            "with a __device__ operator()."
        )
    template, rest = _bracketed(rest) if rest.startswith("<") else ([], rest)
    overload = _bracketed(rest)[0] if rest.startswith("(") else []
    # A function stands as `&(float relu<float>(float))`, or as `&relu(float)`.
    template = [re.sub(r"^&\(?(?:[^(<]* )?([\w:]+(?:<.*>)?)\(.*", r"&\1", x) for x in template]
    return read_source(source, entry, defines, template, include_dirs, overload=overload)


def _bracketed(text: str) -> tuple[list[str], str]:
    """The items between its first bracket and the one that closes that, and the text after it."""
    depth, start, items = 0, 1, []
    for at, mark in enumerate(text):
        depth += _DEPTH.get(mark, 0)
        if not depth or (mark == "," and depth == 1):
            items.append(text[start:at].strip())
            start = at + 1
        if not depth:
            break
    return [*filter(None, items)], text[start:]
