"""Runs clang, which comes in Zig's wheel."""

from __future__ import annotations

import re
import subprocess
from functools import cache
from pathlib import Path

from .. import memo
from .wheels import installed

DEVICE_TRIPLE = "x86_64-unknown-linux-gnu"
"""Device code is read as for this target on every host, so that a kernel means the same on all. It
has CUDA's types: a signed `char`, and a 64-bit `long`. The IR does not keep it."""
_QUIET = '#line 1 "<adbridge>"\n#pragma clang diagnostic ignored "-Weverything"\n'
_OPTIONS = (
    *("-x", "c++", "-std=c++17", "-emit-llvm"),
    *("-O1", "-disable-llvm-passes"),  # with alias information, and not optimised
    *("-no-implicit-float", "-ffp-contract=off", "-mlong-double-64"),
    *(f"-f{name}-excess-precision=none" for name in ("float16", "bfloat16")),
    *("-fno-access-control", "-fno-rtti", "-fno-threadsafe-statics"),
    *("-nostdsysteminc", "-nobuiltininc"),
)
_NOT_PORTABLE = re.compile(
    "|".join(
        [
            r'(\] c"[^"]*")',  # but a string constant stays as it is
            r"^target (?:triple|datalayout) = .*\n",
            r' "(?:target-features|target-cpu|tune-cpu)"="[^"]*"',
            r", !llvm\.loop !\d+",
            r"^\$.* = comdat .*\n",
            r",? comdat(?:\([^)]*\))?(?=[ ,]|$)",
        ]
    ),
    re.M,
)
"""Each back end chooses its own target, linkage and unrolling."""


@cache
def _zig() -> Path:
    return installed("ziglang", "ziglang/zig")


def clang(
    source: str, folder: Path, lines: bool = False, triple: str = DEVICE_TRIPLE
) -> tuple[str, str]:
    """Compile C++ to IR that is not optimised; with `lines`, to IR that knows its source lines.

    Gives the IR (empty on failure), and what was printed.
    """
    options = "-triple", triple, *["-debug-info-kind=line-tables-only"] * lines
    text, printed = memo.recall((source, options)), ""
    if not text:
        text, printed = _compile(_QUIET + source, folder, options)
    memo.note((source, options), text)
    return text, printed


def _compile(source: str, folder: Path, options: tuple[str, ...]) -> tuple[str, str]:
    done = subprocess.run(
        [_zig(), "clang", "-cc1", *_OPTIONS, *options, f"-I{folder}", "-o", "-", "-"],
        input=source,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    printed = re.sub(r"^In file included from .*\n", "", done.stderr, flags=re.M)
    text = "" if done.returncode else _NOT_PORTABLE.sub(lambda x: x[1] or "", done.stdout)
    return text, printed.replace(f"{folder}/", "")
