"""Does jobs. Each kind imports only its own tools, as the others may not be installed."""

from __future__ import annotations

import gc
import json
import os
import pickle
import select
import sys
from contextlib import closing
from pathlib import Path

from .._abi import files
from .._abi.jobs import (
    Answer,
    CubinJob,
    HandlersJob,
    Job,
    LauncherJob,
    LayoutJob,
    NvrtcJob,
    ParseJob,
    PullbackJob,
    ReadersJob,
    SavableJob,
    SummaryJob,
    TritonJob,
)
from .._abi.refusals import MissingTool, Refusal
from .stages import Stages

_IDLE_SECONDS = 60
_MOST_JOBS = 500
"""For one process, as the tools do not give all their memory back."""
_DEEPEST_RECURSION = 200_000
"""The passes recurse over nested regions, and over chains of values."""


def run(job: Job, folder: Path) -> Answer:
    sys.setrecursionlimit(_DEEPEST_RECURSION)
    try:
        with closing(Stages(job, folder, verifies=False)) as stages:
            return _dispatch(job, stages)
    except (Refusal, ModuleNotFoundError):
        raise
    except Exception:  # an earlier pass may be to blame, and a second run stops at that one
        with closing(Stages(job, folder)) as stages:
            _dispatch(job, stages)
        raise


def _dispatch(job: Job, stages: Stages) -> Answer:
    if isinstance(job, ParseJob):
        from .frontends.cuda.parse import parse

        return parse(job, stages)
    if isinstance(job, NvrtcJob | CubinJob):
        from .gpu.nvrtc import compile_kernel, compile_printed

        return (
            compile_kernel(job, stages)
            if isinstance(job, NvrtcJob)
            else compile_printed(job, stages)
        )
    if isinstance(job, LauncherJob | HandlersJob):
        from .cpu.launcher import compile_handlers, compile_launcher

        return (
            compile_launcher(job, stages)
            if isinstance(job, LauncherJob)
            else compile_handlers(job, stages)
        )
    if isinstance(job, LayoutJob):
        from .frontends.cuda.translate import lay_out

        return lay_out(job.instance, stages)
    if isinstance(job, TritonJob):
        from .frontends.triton.translate import find_outputs

        return find_outputs(job.kernel)
    from .pipeline import build, find_readers, find_savable, print_pullback, summarise

    if isinstance(job, ReadersJob):
        return find_readers(job, stages)
    if isinstance(job, SavableJob):
        return find_savable(job, stages)
    if isinstance(job, PullbackJob):
        return print_pullback(job, stages)
    return summarise(job, stages) if isinstance(job, SummaryJob) else build(job, stages)


def _answer(job: Job, folder: Path) -> None:
    answer: Answer | Refusal
    try:
        answer = run(job, folder)
    except Refusal as refusal:
        answer = refusal
    except ModuleNotFoundError as error:
        answer = MissingTool(error.name)
    (folder / files.ANSWER).write_bytes(pickle.dumps(answer))


def serve() -> None:
    """A request is a line of JSON: the job's folder, and the one for dumps. The answer is left
    beside the job, and the reply is an empty line. A job that fails ends this process."""
    replies = os.dup(1)
    os.dup2(2, 1)
    gc.disable()  # a pass makes many objects, and few of them are garbage before it ends
    for _ in range(_MOST_JOBS):
        is_ready = select.select([sys.stdin], [], [], _IDLE_SECONDS)[0]
        if not (is_ready and (line := sys.stdin.readline())):
            break
        name, os.environ[files.DUMP_VARIABLE] = json.loads(line)
        _answer(pickle.loads(Path(name, files.JOB).read_bytes()), Path(name))
        os.write(replies, b"\n")
        gc.collect(0)
