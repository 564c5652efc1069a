"""NVRTC's options, as far as they change what a kernel means."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

_WITH_VALUE = re.compile(
    r"(?:-([DUI])\s*|--(define-macro|undefine-macro|include-path)[=\s]*)(.*)", re.S
)


class Options(NamedTuple):
    defines: dict[str, str]
    folders: list[str]
    flushes_subnormals: bool

    @classmethod
    def parse(cls, flags: Sequence[str]) -> Options:
        found, remaining = cls({}, [], True), iter([flags] if isinstance(flags, str) else flags)
        for flag in map(str.strip, remaining):
            if re.fullmatch(r"--?ftz[=\s]+false", flag):
                found = found._replace(flushes_subnormals=False)
            elif match := _WITH_VALUE.fullmatch(flag):
                kind, value = (match[1] or match[2])[0].upper(), match[3] or next(remaining, "")
                name, equals, text = value.partition("=")
                if kind == "D":
                    found.defines[name] = text if equals else "1"
                elif kind == "U":
                    found.defines.pop(name, None)
                else:
                    found.folders.append(value)
        return found
