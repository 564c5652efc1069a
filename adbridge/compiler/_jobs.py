"""Running the compiler in a subprocess, and keeping what it makes on disk."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from .._base.errors import CompileError, MissingDependencyError, NoRuleError
from ._worker import toolchain

_WORKER = Path(__file__).parent / "_worker"
_BY_HAND = "Write the derivative with @op.pullback or @op.pushforward, or a part of it with rules=."
_NEEDS = {"parse": "clang", "build": "enzyme_ad", "runtime": "enzyme_ad", "nvrtc": "cupy"}


def _folder(variable: str, xdg: str, default: str) -> Path:
    base = Path(os.environ.get(xdg) or Path.home() / default)
    return Path(os.environ.get(variable) or base / "adbridge")


def cache_folder() -> Path:
    return _folder("ADBRIDGE_CACHE", "XDG_CACHE_HOME", ".cache")


def toolchain_folder() -> Path:
    """The environment that `python -m adbridge setup-compiler` makes."""
    return _folder("ADBRIDGE_TOOLCHAIN", "XDG_DATA_HOME", ".local/share")


@cache
def _version() -> bytes:
    """The compiler's own files, which include the pinned versions of its tools."""
    files = sorted(p for pattern in ("**/*.py", "include/*.h") for p in _WORKER.glob(pattern))
    return hashlib.sha256(b"".join(p.read_bytes() for p in files)).digest()


def cached(
    owner: str,
    job: dict[str, Any],
    key: Any = None,
    is_current: Callable[[dict[str, Any]], bool] = lambda answer: True,
) -> tuple[dict[str, Any], bytes]:
    """The job's answer and the code that it made. `key` stands for the job, if given.

    An entry is its checksum, a line of JSON and the code. It appears whole, by a rename, or not at
    all; one that is damaged all the same is made again.
    """
    identity = json.dumps(job if key is None else key, sort_keys=True).encode()
    path = cache_folder() / hashlib.sha256(_version() + identity).hexdigest()
    try:
        stored = path.read_bytes()
    except OSError:
        stored = b""
    if hashlib.sha256(stored[32:]).digest() == stored[:32]:
        line, _, code = stored[32:].partition(b"\n")
        if is_current(answer := json.loads(line)):
            return answer, code
    answer, code = _run(owner, job)
    content = json.dumps(answer).encode() + b"\n" + code
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
        draft.write_bytes(hashlib.sha256(content).digest() + content)
        draft.replace(path)
    except OSError as error:
        warnings.warn(f"adbridge cannot keep compiled kernels: {error}", stacklevel=2)
    return answer, code


def _interpreter(task: str) -> str:
    other = toolchain_folder() / "bin" / "python"
    runs_here = importlib.util.find_spec(_NEEDS[task]) is not None
    if _NEEDS[task] == "enzyme_ad":
        runs_here = runs_here and sys.version.startswith(f"{toolchain.PYTHON}.")
    return str(other) if task != "nvrtc" and not runs_here and other.exists() else sys.executable


def working_toolchain() -> Path | None:
    """The environment in which Enzyme would run, if it has every pinned package."""
    python = _interpreter("build")
    probe = "import importlib.metadata as m, sys; print(sys.version, *map(m.version, sys.argv[1:]))"
    found = subprocess.run([python, "-c", probe, *toolchain.PINS], capture_output=True, text=True)
    ready = found.stdout.startswith(f"{toolchain.PYTHON}.")
    ready = ready and found.stdout.split()[-len(toolchain.PINS) :] == [*toolchain.PINS.values()]
    return Path(python).parent.parent if ready else None


def _run(owner: str, job: dict[str, Any]) -> tuple[dict[str, Any], bytes]:
    limit = float(os.environ.get("ADBRIDGE_COMPILE_TIMEOUT", "300"))
    with tempfile.TemporaryDirectory(prefix="adbridge-") as name:
        folder, python = Path(name), _interpreter(job["task"])
        (folder / "job.json").write_text(json.dumps(job), encoding="utf-8")
        # -P keeps the script's folder off the path; -I also hides this interpreter's packages.
        command = [python, "-P" if python == sys.executable else "-I", _WORKER / "main.py", folder]
        try:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=limit
            )
        except subprocess.TimeoutExpired:
            raise CompileError(
                f"{owner}: the compiler was stopped after {limit:g} s. Simplify the kernel, or "
                "raise ADBRIDGE_COMPILE_TIMEOUT."
            ) from None
        if not (folder / "answer.json").exists():
            raise _crash(owner, job, done, folder)
        answer = json.loads((folder / "answer.json").read_bytes())
        code = (folder / "code").read_bytes() if (folder / "code").exists() else b""
    if "missing" in answer:
        raise MissingDependencyError(
            f"{owner} is not in the cache at {cache_folder()}, and compiling it needs "
            f"{answer['missing']}. In adbridge's source folder, run: "
            + ('pip install ".[cuda12]"' if job["task"] == "nvrtc" else _install_command())
        )
    if answer.get("kind") == "NoDerivative":
        raise NoRuleError(
            f"{owner}: no derivative can be derived: {answer['refusal'].rstrip('.')}. {_BY_HAND}"
        )
    if "refusal" in answer:
        raise CompileError(f"{owner}: {answer['refusal']}")
    return answer, code


def _crash(
    owner: str, job: dict[str, Any], done: subprocess.CompletedProcess[bytes], folder: Path
) -> Exception:
    """What the compiler printed is mostly IR, so it goes to a file for a bug report."""
    printed = done.stderr + b"".join(log.read_bytes() for log in folder.glob("*.log"))
    if done.returncode == 1 and b" Enzyme: " in printed:  # LLVM exits on some of its errors
        reason = toolchain.enzyme_refusal(printed.decode(errors="replace"))
        return NoRuleError(f"{owner}: no derivative can be derived: {reason}. {_BY_HAND}")
    with tempfile.NamedTemporaryFile(prefix="adbridge-crash-", suffix=".log", delete=False) as log:
        log.write(printed)
    kind, cure = (NoRuleError, f" {_BY_HAND}") if job.get("steps") else (CompileError, "")
    return kind(
        f"{owner}: the compiler crashed (status {done.returncode}). That is a fault in adbridge; "
        f"to report it, attach {log.name}.{cure}"
    )


def _install_command() -> str:
    here = sys.version.startswith(f"{toolchain.PYTHON}.")
    return 'pip install ".[compile]"' + ("" if here else " && python -m adbridge setup-compiler")
