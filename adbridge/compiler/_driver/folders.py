"""Where the cache and the toolchain are kept."""

from __future__ import annotations

import os
from pathlib import Path


def _folder(variable: str, xdg: str, default: str) -> Path:
    base = Path(os.environ.get(xdg) or Path.home() / default)
    return Path(os.environ.get(variable) or base / "adbridge")


def cache_folder() -> Path:
    return _folder("ADBRIDGE_CACHE", "XDG_CACHE_HOME", ".cache")


def toolchain_folder() -> Path:
    """The environment that `python -m adbridge setup-compiler` makes."""
    return _folder("ADBRIDGE_TOOLCHAIN", "XDG_DATA_HOME", ".local/share")
