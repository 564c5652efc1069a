"""Does one job. Each kind imports only its own tools, as an interpreter may lack the others."""

from __future__ import annotations

import pickle
from contextlib import closing
from pathlib import Path

from .._abi import files
from .._abi.jobs import Code, Job, LauncherJob, NvrtcJob, ParsedKernel, ParseJob
from .._abi.refusals import MissingTool, Refusal
from .stages import Stages


def run(job: Job, folder: Path) -> ParsedKernel | Code:
    with closing(Stages(job, folder)) as stages:
        return _dispatch(job, stages)


def _dispatch(job: Job, stages: Stages) -> ParsedKernel | Code:
    if isinstance(job, ParseJob):
        from .frontends.cuda.parse import parse

        return parse(job, stages)
    if isinstance(job, NvrtcJob):
        from .backends.nvrtc import compile_kernel

        return compile_kernel(job, stages)
    if isinstance(job, LauncherJob):
        from .backends.launcher import compile_launcher

        return compile_launcher(job, stages)
    from .pipeline import build

    return build(job, stages)


def serve(folder: Path) -> None:
    answer: ParsedKernel | Code | Refusal
    try:
        answer = run(pickle.loads((folder / files.JOB).read_bytes()), folder)
    except Refusal as refusal:
        answer = refusal
    except ModuleNotFoundError as error:
        answer = MissingTool(error.name)
    (folder / files.ANSWER).write_bytes(pickle.dumps(answer))
