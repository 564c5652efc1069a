"""The `runtime` job: the launcher that all host kernels share."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from . import cpu, header
from .lanes.memory import PAGE_BITS, PAGE_MARKS
from .toolchain import clang

_ENTRIES = ["adbridge_launch", "adbridge_forked", "adbridge_handle"]


def run(job: dict[str, Any], folder: Path) -> dict[str, Any]:
    settings = f"#define ADBRIDGE_PAGE_BITS {PAGE_BITS}\n#define ADBRIDGE_PAGE_MARKS {PAGE_MARKS}\n"
    text, printed = clang(settings + header("runtime.h") + header("xla.h"), folder)
    assert text, printed
    (folder / "code").write_bytes(cpu.link([cpu.portable(text)], _ENTRIES, job))
    return {}
