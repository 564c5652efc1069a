"""The headers that stand before a source take longer to read than most sources do. So a prelude
that is asked for a second time is precompiled, and kept for as long as this process lives."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path


@cache
def folder() -> Path:
    """It has every header that is not the user's. The server's temporary files go when it ends."""
    return Path(tempfile.mkdtemp(prefix="adbridge-headers-"))


def options_for(prelude: str, dialect: str, precompile: Callable[[Path, Path], None]) -> list[str]:
    """Those that have a compiler read `prelude` first. `precompile(header, result)` is that
    compiler's, and `dialect` tells apart the settings that cannot share its results."""
    header = folder() / f"{hashlib.sha256((dialect + prelude).encode()).hexdigest()}.h"
    if not header.exists():
        header.write_text(prelude, encoding="utf-8")
        return [f"-I{folder()}", "-include", str(header)]
    if not (result := header.with_suffix(".precompiled")).exists():
        precompile(header, result)
    return [f"-I{folder()}", "-include-pch", str(result)]
