"""Finds a tool's file in its wheel."""

from __future__ import annotations

import importlib.metadata
from pathlib import Path

from ..._abi.pins import PINS


def installed(package: str, path: str) -> Path:
    try:
        found = importlib.metadata.distribution(package)
    except importlib.metadata.PackageNotFoundError:
        found = None
    if found is None or found.version != PINS[package]:
        raise ModuleNotFoundError(name=f"{package}=={PINS[package]}")
    return Path(str(found.locate_file(path)))
