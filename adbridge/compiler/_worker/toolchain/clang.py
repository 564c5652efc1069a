"""Runs clang, which comes in Zig's wheel."""

from __future__ import annotations

import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from .. import memo
from . import preludes
from .wheels import installed

DEVICE_TRIPLE = "x86_64-unknown-linux-gnu"
"""Device code is read as for this target on every host, so that a kernel means the same on all. It
has CUDA's types: a signed `char`, and a 64-bit `long`. The IR does not keep it."""
_QUIET = '#line 1 "<adbridge>"\n#pragma clang diagnostic ignored "-Weverything"\n'
_OPTIONS = (
    *("-x", "c++", "-std=c++17"),
    *("-O1", "-disable-llvm-passes"),  # with alias information, and not optimised
    *("-no-implicit-float", "-ffp-contract=off", "-mlong-double-64"),
    *(f"-f{name}-excess-precision=none" for name in ("float16", "bfloat16")),
    *("-fno-access-control", "-fno-rtti", "-fno-threadsafe-statics"),
    "-no-enable-noundef-analysis",  # a lane may shuffle a variable that only another lane has set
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
    source: str, prelude: str = "", lines: bool = False, triple: str = DEVICE_TRIPLE
) -> tuple[str, str]:
    """Compile C++ to IR that is not optimised; with `lines`, to IR that knows its source lines.
    Many sources share a `prelude`.

    Gives the IR (empty on failure), and what was printed.
    """
    options = "-triple", triple, *["-debug-info-kind=line-tables-only"] * lines
    text, printed = memo.recall(key := (source, prelude, options)), ""
    if not text:
        text, printed = _compile(source, prelude, options)
    memo.note(key, text)
    return text, printed


def shared_library(source: str) -> bytes:
    """For this machine, from C++ with no includes. The process that loads it has the C library."""
    with tempfile.TemporaryDirectory() as name:
        compile_it = ["clang", "-xc++", "-std=c++17", "-O2", "-fPIC", "-fno-exceptions", "-w"]
        compile_it += ["-fno-stack-protector", "-c", "-o", "own.o", "-"]
        link = ["build-lib", "-dynamic", "-fallow-shlib-undefined", "-fno-compiler-rt", "-fstrip"]
        link += ["--cache-dir", name, "--global-cache-dir", name, "-femit-bin=own", "own.o"]
        for command in compile_it, link:
            subprocess.run([_zig(), *command], input=source.encode(), cwd=name, check=True)
        return Path(name, "own").read_bytes()


def _compile(source: str, prelude: str, options: tuple[str, ...]) -> tuple[str, str]:
    command = [str(_zig()), "clang", "-cc1", *_OPTIONS, *options]

    def precompile(header: Path, result: Path) -> None:
        own = ["-emit-pch", "-fpch-instantiate-templates", f"-I{header.parent}"]
        subprocess.run([*command, *own, "-o", result, header], check=True)

    first = preludes.options_for(_QUIET + prelude, repr(options), precompile) if prelude else []
    done = subprocess.run(
        [*command, *first, "-emit-llvm", "-o", "-", "-"],
        input=_QUIET + source,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    printed = re.sub(r"^In file included from .*\n", "", done.stderr, flags=re.M)
    text = "" if done.returncode else _NOT_PORTABLE.sub(lambda x: x[1] or "", done.stdout)
    return text, printed.replace(f"{preludes.folder()}/", "")
