"""`python -m adbridge setup-compiler`: the pinned toolchain, under the Python that it needs."""

from __future__ import annotations

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from ..._base.errors import MissingDependencyError
from .._abi import pins
from .._abi.jobs import CpuJob
from .folders import toolchain_folder
from .worker import interpreter


def working_toolchain() -> Path | None:
    """The environment in which Enzyme would run, if it has every pinned package."""
    python = interpreter(CpuJob.needs)
    probe = "import importlib.metadata as m, sys; print(sys.version, *map(m.version, sys.argv[1:]))"
    found = subprocess.run([python, "-c", probe, *pins.PINS], capture_output=True, text=True)
    ready = found.stdout.startswith(f"{pins.PYTHON}.")
    ready = ready and found.stdout.split()[-len(pins.PINS) :] == [*pins.PINS.values()]
    return Path(python).parent.parent if ready else None


def _is_wanted_python(python: str | None) -> bool:
    probe = python and subprocess.run([python, "--version"], capture_output=True, text=True)
    return bool(probe and probe.stdout.startswith(f"Python {pins.PYTHON}."))


def _from_uv() -> str | None:
    """The wanted Python, which uv downloads if the machine has none."""
    uv = [sys.executable, "-m", "uv"] if find_spec("uv") else [shutil.which("uv") or ""]
    if not uv[0]:
        return None
    find = [*uv, "python", "find", "--no-project", "--system", pins.PYTHON]
    if subprocess.run(find, capture_output=True).returncode:
        subprocess.run([*uv, "python", "install", "--no-bin", pins.PYTHON])
    return subprocess.run(find, capture_output=True, text=True).stdout.strip() or None


def set_up(python: str | None, if_needed: bool = False) -> Path:
    """Install the pinned toolchain into an environment of its own, and give that folder."""
    if if_needed and (ready := working_toolchain()):
        return ready
    wanted = f"python{pins.PYTHON}"
    found = shutil.which(python or wanted)
    if not python and not _is_wanted_python(found):
        found = sys.executable if _is_wanted_python(sys.executable) else _from_uv()
    if not (found and _is_wanted_python(found)):
        problem = f"{python} is not that" if python else "none was found, nor could uv supply one"
        raise MissingDependencyError(
            f"Enzyme needs Python {pins.PYTHON}, and {problem}. "
            "Install it, and give its path with --python."
        )
    folder = toolchain_folder()
    wanted_versions = [f"{name}=={version}" for name, version in pins.PINS.items()]
    subprocess.run([found, "-m", "venv", folder], check=True)
    # --no-deps: Enzyme's wheel asks for JAX, which the compiler does not use.
    subprocess.run(
        [folder / "bin" / "python", "-m", "pip", "install", "--no-deps", *wanted_versions],
        check=True,
    )
    return folder
