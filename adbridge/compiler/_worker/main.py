"""`python main.py FOLDER` does the jobs that _driver/server.py sends, until none has come for a
while. The folder is for its temporary files, and ends with it."""

from __future__ import annotations

import importlib
import os
import shutil
import sys
import tempfile
from pathlib import Path
from types import ModuleType


def _enter_package() -> None:
    """Make `adbridge.compiler` importable without running the two `__init__` files above this one,
    which need NumPy."""
    for name, depth in ("adbridge", 2), ("adbridge.compiler", 1):
        package = sys.modules[name] = ModuleType(name)
        package.__path__ = [str(Path(__file__).absolute().parents[depth])]


if __name__ == "__main__":
    _enter_package()
    _, tempfile.tempdir = sys.argv
    importlib.import_module("adbridge.compiler._worker.serve").serve()
    shutil.rmtree(tempfile.tempdir)  # the driver may be gone
    os._exit(0)  # taking LLVM down would add a tenth to the time
