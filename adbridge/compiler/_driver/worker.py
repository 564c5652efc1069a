"""Running a job in the compiler's process, where a crash or a hang does no harm."""

from __future__ import annotations

import os
import pickle
import sys
import tempfile
from pathlib import Path

from ..._base.errors import CompileError, Error, MissingDependencyError, NoRuleError
from .._abi import files
from .._abi.jobs import Answer, CpuJob, GpuJob, Job
from .._abi.refusals import MissingTool, NoDerivative, Refusal
from .folders import cache_folder
from .progress import showing
from .server import Ending, do_job

_BY_HAND = "Write the derivative with @op.pullback or @op.pushforward, or a part of it with rules=."


def run(owner: str, job: Job) -> Answer:
    limit = float(os.environ.get("ADBRIDGE_COMPILE_TIMEOUT", "300"))
    with tempfile.TemporaryDirectory(prefix="adbridge-") as name:
        folder = Path(name)
        (folder / files.JOB).write_bytes(pickle.dumps(job))
        try:
            with showing(lambda: f"compiling {_part(job)}{owner}{_stage(folder)}") as show:
                done = do_job(job.needs, folder, limit, show)
        except TimeoutError:
            raise CompileError(
                f"{owner}: the compiler was stopped after {limit:g} s{_stage(folder)}. Simplify "
                "the kernel, or raise ADBRIDGE_COMPILE_TIMEOUT."
            ) from None
        if not (folder / files.ANSWER).exists():
            raise _crash(owner, job, done, folder)
        answer: Answer | Refusal = pickle.loads((folder / files.ANSWER).read_bytes())
    if isinstance(answer, Refusal):
        raise as_error(owner, job, answer)
    return answer


def as_error(owner: str, job: Job, refusal: Refusal) -> Error:
    if isinstance(refusal, MissingTool) and sys.platform == "darwin" and "nvidia" in str(refusal):
        return MissingDependencyError(
            f"{owner} needs {refusal}, which NVIDIA does not publish for macOS. Compile it on "
            "Linux; or for the CPU, leave out `std::` and PyTorch's types."
        )
    if isinstance(refusal, MissingTool):
        extra = "cuda12" if job.needs == "cupy" else "compile"
        return MissingDependencyError(
            f"{owner} is not in the cache at {cache_folder()}, and compiling it needs {refusal}. "
            f'In adbridge\'s source folder, run: pip install ".[{extra}]"'
        )
    if isinstance(refusal, NoDerivative):
        reason = str(refusal).rstrip(".")
        return NoRuleError(f"{owner}: no derivative can be derived: {reason}. {_BY_HAND}")
    return CompileError(f"{owner}: {refusal}")


def _part(job: Job) -> str:
    steps = job.instance.steps if isinstance(job, CpuJob | GpuJob) else ()
    names = {(): "", ("vjp",): "the pullback of ", ("jvp",): "the pushforward of "}
    return names.get(steps, "a higher derivative of ")


def _stage(folder: Path) -> str:
    path = folder / files.STAGES
    begun = path.read_text().split() if path.exists() else []
    return f" in the pass '{begun[-1]}'" if begun else ""


def _crash(owner: str, job: Job, done: Ending, folder: Path) -> Error:
    """What the compiler printed is mostly IR, so it goes to a file for a bug report."""
    with tempfile.NamedTemporaryFile(prefix="adbridge-crash-", suffix=".log", delete=False) as log:
        log.write(done.printed)
    is_derivative = isinstance(job, CpuJob | GpuJob) and job.instance.steps
    kind, cure = (NoRuleError, f" {_BY_HAND}") if is_derivative else (CompileError, "")
    return kind(
        f"{owner}: the compiler crashed (status {done.status}){_stage(folder)}. That is a "
        f"fault in adbridge; to report it, attach {log.name}.{cure}"
    )
