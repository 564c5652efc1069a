"""Does jobs. Each kind imports only its own tools, as the others may not be installed."""

from __future__ import annotations

import json
import os
import pickle
import select
import sys
import traceback
from contextlib import closing, suppress
from importlib import import_module
from pathlib import Path

from .._abi import files
from .._abi.jobs import (
    Answer,
    CubinJob,
    Job,
    LauncherJob,
    NvrtcJob,
    ParseJob,
    PullbackJob,
    SummaryJob,
    TritonJob,
)
from .._abi.refusals import MissingTool, Refusal
from . import memo
from .stages import Stages

_IDLE_SECONDS = 60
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
    if isinstance(job, LauncherJob):
        from .cpu.launcher import compile_launcher

        return compile_launcher(job, stages)
    if isinstance(job, TritonJob):
        from .frontends.triton.translate import find_outputs

        return find_outputs(job.kernel)
    from .pipeline import build, print_pullback, summarise

    if isinstance(job, PullbackJob):
        return print_pullback(job, stages)
    return summarise(job, stages) if isinstance(job, SummaryJob) else build(job, stages)


def _load_tools(job: Job) -> None:
    """Once, before the forks. It only saves time."""
    if isinstance(job, ParseJob):
        import_module(".frontends.cuda.parse", __package__)
    elif job.needs == "cupy":
        import_module(".gpu.nvrtc", __package__)
        import_module("cupy.cuda.nvrtc").getVersion()
    else:
        import_module(".pipeline", __package__)


def _answer(job: Job, folder: Path) -> None:
    answer: Answer | Refusal
    try:
        answer = run(job, folder)
    except Refusal as refusal:
        answer = refusal
    except ModuleNotFoundError as error:
        answer = MissingTool(error.name)
    (folder / files.ANSWER).write_bytes(pickle.dumps(answer))
    memo.hand_back(folder)


def serve() -> None:
    """A request is a line of JSON: the job's folder, and the one for dumps. The answer is left
    beside the job, and the reply is a line with the exit status of the process that did it."""
    replies = os.dup(1)
    os.dup2(2, 1)
    while select.select([sys.stdin], [], [], _IDLE_SECONDS)[0] and (line := sys.stdin.readline()):
        name, os.environ[files.DUMP_VARIABLE] = json.loads(line)
        job = pickle.loads(Path(name, files.JOB).read_bytes())
        with suppress(Exception):  # the job meets the same fault, and reports it
            _load_tools(job)
        if not (child := os.fork()):
            try:
                _answer(job, Path(name))
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        if not (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])):
            memo.take_over(Path(name))
        os.write(replies, b"%d\n" % status)
