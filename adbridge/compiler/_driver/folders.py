"""Where the cache is kept."""

from __future__ import annotations

import os
from pathlib import Path


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("ADBRIDGE_CACHE") or base / "adbridge")
