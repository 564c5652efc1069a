"""A job's progress: which stage is running, and what each one made."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from .._abi import files
from .._abi.jobs import CubinJob, HandlersJob, Job, LauncherJob, ParseJob, TritonJob


class Stages:
    def __init__(self, job: Job, folder: Path, verifies: bool = True) -> None:
        """With `verifies`, the IR is verified after every pass, and not only when LLVM has it."""
        self.current, self._count = "", 0
        self._log = os.open(folder / files.STAGES, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        root = os.environ.get(files.DUMP_VARIABLE)
        self.dumps = Path(root, _title(job)) if root else None
        """The folder for each stage's output, if the user asked for that."""
        self.verifies = verifies or bool(root)

    def close(self) -> None:
        os.close(self._log)

    def begin(self, name: str) -> None:
        """The name goes to a file, since a crash in LLVM leaves no traceback."""
        self.current = name
        os.write(self._log, f"{name}\n".encode())

    def dump(self, text: str, suffix: str = "ll") -> None:
        """Record what the current stage made, if the user asked for that."""
        if self.dumps is not None:
            self.dumps.mkdir(parents=True, exist_ok=True)
            path = self.dumps / f"{self._count:03}-{self.current}.{suffix}"
            path.write_text(text, encoding="utf-8")
            self._count += 1


def _title(job: Job) -> str:
    """Such as `gaussian-vjp-cpu-1f0c93ab`. A kernel's name is a C++ name, so it is safe here."""
    if isinstance(job, LauncherJob | HandlersJob | CubinJob | TritonJob):
        words = []
    elif isinstance(job, ParseJob):
        words = [job.entry]
    else:
        words = [job.instance.source.name, *job.instance.steps]
    kind = type(job).__name__.removesuffix("Job").lower()
    digest = hashlib.sha256(repr(job).encode()).hexdigest()[:8]
    return "-".join([*words, kind, digest]).replace("::", ".")
