"""Setting the compiler up, and filling the cache ahead of time."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .._base.errors import ArgumentError, MissingDependencyError
from .._base.masks import spread
from .._base.spec import Spec
from .._ops.op import Op, bind, definition_of
from ._cuda_op import CompiledKernel
from ._derived import STEPS
from ._host import cached_runtime
from ._jobs import toolchain_folder, working_toolchain
from ._kernel import Kernel
from ._program import WIDTHS, Program, Steps, Types
from ._worker import toolchain


def warm(
    target: Op | Kernel, /, *args: Any, arch: str, order: int = 1, **static: Any
) -> list[bytes]:
    """Compile into the cache what a call like this needs on `arch`: "cpu", or a GPU like "sm_90".

    Only the arguments' dtypes matter. For an op with no hand-written pullback, this includes the
    derivatives up to `order`. No GPU is needed. The result is the code: for a GPU, a cubin and
    each derivative's PTX.
    """
    number = re.fullmatch(r"sm_(\d+)", arch)
    if arch != "cpu" and not (number and int(number[1]) >= toolchain.OLDEST_GPU):
        raise ArgumentError(
            f"warm: arch is 'cpu', or 'sm_{toolchain.OLDEST_GPU}' or later; not {arch!r}."
        )
    if isinstance(target, Kernel):
        program, types = target._instance(target._bind(args, static))
        return [_compile(program, types, (), arch)]
    definition = definition_of(target) if isinstance(target, Op) else None
    if (
        not definition
        or definition.parent
        or not isinstance(definition.implementation, CompiledKernel)
    ):
        raise ArgumentError(f"warm takes the result of cuda_kernel or kernel, not {target!r}.")
    adapter, call, arrays = bind(target, args, static)
    specs: list[Spec | None] = spread([adapter.spec(x) for x in arrays], call.layout.present)
    plan = definition.implementation._plan_for(specs, call.static)
    if not call.rules.is_default("pullback"):
        order = 0  # its author may have no Enzyme, or a kernel that Enzyme cannot take
    derived = [
        s
        for key, s in STEPS.items()
        if len(s) <= order
        and (
            call.rules.of_derivative(key[0])  # type: ignore[arg-type]
            if key[1:]
            else call.rules
        ).is_default(key[-1])
    ]
    return [_compile(plan.program, plan.types, steps, arch) for steps in [(), *derived]]


def _compile(program: Program, types: Types, steps: Steps, arch: str) -> bytes:
    if arch == "cpu":  # with all else that a launch of any size may ask for
        cached_runtime()
        for width in WIDTHS:
            program.compile(types, steps, arch, width=width)
    return program.compile(types, steps, arch)[1]


def _is_wanted_python(python: str | None) -> bool:
    probe = python and subprocess.run([python, "--version"], capture_output=True, text=True)
    return bool(probe and probe.stdout.startswith(f"Python {toolchain.PYTHON}."))


def _from_uv() -> str | None:
    """The wanted Python, which uv downloads if the machine has none."""
    uv = [sys.executable, "-m", "uv"] if find_spec("uv") else [shutil.which("uv") or ""]
    if not uv[0]:
        return None
    find = [*uv, "python", "find", "--no-project", "--system", toolchain.PYTHON]
    if subprocess.run(find, capture_output=True).returncode:
        subprocess.run([*uv, "python", "install", "--no-bin", toolchain.PYTHON])
    return subprocess.run(find, capture_output=True, text=True).stdout.strip() or None


def set_up(python: str | None, if_needed: bool = False) -> Path:
    """Install the pinned toolchain into an environment of its own, and give that folder."""
    if if_needed and (ready := working_toolchain()):
        return ready
    wanted = f"python{toolchain.PYTHON}"
    found = shutil.which(python or wanted)
    if not python and not _is_wanted_python(found):
        found = sys.executable if _is_wanted_python(sys.executable) else _from_uv()
    if not (found and _is_wanted_python(found)):
        problem = f"{python} is not that" if python else "none was found, nor could uv supply one"
        raise MissingDependencyError(
            f"Enzyme needs Python {toolchain.PYTHON}, and {problem}. "
            "Install it, and give its path with --python."
        )
    folder = toolchain_folder()
    pins = [f"{name}=={version}" for name, version in toolchain.PINS.items()]
    subprocess.run([found, "-m", "venv", folder], check=True)
    # --no-deps: Enzyme's wheel asks for JAX, which the compiler does not use.
    subprocess.run(
        [folder / "bin" / "python", "-m", "pip", "install", "--no-deps", *pins], check=True
    )
    return folder
