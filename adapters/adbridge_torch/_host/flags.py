"""What matters here of the flags for nvcc, NVRTC or a C++ compiler."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable
from typing import NamedTuple

from adbridge import ArgumentError
from adbridge.compiler.host_code import FLUSH_SUBNORMALS

_LONG = {"--define-macro": "-D", "--undefine-macro": "-U", "--include-path": "-I"}
_LONG |= dict.fromkeys(["-isystem", "--system-include", "-iquote"], "-I")
_LONG |= dict.fromkeys(["-include", "--pre-include"], "-include") | {
    x: x for x in ("-D", "-U", "-I")
}
_LONG |= dict.fromkeys(["-Xcompiler", "--compiler-options"], "-Xcompiler")
_LONG |= dict.fromkeys(["-ftz", "--ftz"], "-ftz")


class Flags(NamedTuple):
    """All others choose optimisations, warnings and machine code, which adbridge decides."""

    defines: dict[str, str]
    include_dirs: list[str]
    capability: int
    """The oldest GPU that they name, as 80 for sm_80; or 0."""

    @classmethod
    def of(cls, flags: Iterable[str]) -> Flags:
        """As in PyTorch, one flag may be several words for a shell."""
        words = [word for flag in flags for word in shlex.split(flag)]
        named = re.findall(r"\b(?:sm|compute)_(\d+)", " ".join(words))
        found = cls({}, [], min(map(int, named), default=0))
        while words:
            word = words.pop(0)
            name, has_value, value = word.partition("=")
            if name not in _LONG and word[:2] in _LONG:
                name, has_value, value = word[:2], "=", word[2:]
            if name in _LONG:
                value = value if has_value or not words else words.pop(0)
                words[:0] = found._take(_LONG[name], value)
        return found

    def _take(self, option: str, value: str) -> list[str]:
        """Gives any flags that it passes on."""
        if option == "-Xcompiler":
            return re.split(r"[, ]", value)
        if option == "-include":
            raise ArgumentError(f"The flag -include {value} is not supported. #include that file.")
        if option == "-I":
            self.include_dirs.append(os.path.abspath(value))
        elif option == "-D" or (option, value) == ("-ftz", "true"):
            name, has_value, text = (value if option == "-D" else FLUSH_SUBNORMALS).partition("=")
            self.defines[name] = text if has_value else "1"
        else:
            self.defines.pop(value if option == "-U" else FLUSH_SUBNORMALS, None)
        return []
