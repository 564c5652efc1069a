"""`python main.py` does the jobs that _driver/server.py sends, until none has come for a while."""

from __future__ import annotations

import gc
import importlib
import os
import sys
from pathlib import Path
from types import ModuleType


def _enter_package() -> None:
    """Make `adbridge.compiler` importable without running the two `__init__` files above this one,
    which need NumPy."""
    for name, depth in ("adbridge", 2), ("adbridge.compiler", 1):
        package = sys.modules[name] = ModuleType(name)
        package.__path__ = [str(Path(__file__).absolute().parents[depth])]


if __name__ == "__main__":
    gc.disable()  # each job's process is brief
    _enter_package()
    importlib.import_module("adbridge.compiler._worker.serve").serve()
    os._exit(0)  # taking LLVM down would add a tenth to the time
