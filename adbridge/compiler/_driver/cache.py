"""The compiler's answers, kept on disk."""

from __future__ import annotations

import hashlib
import os
import pickle
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from .._abi import files
from .._abi.checks import Summary
from .._abi.jobs import (
    Code,
    CodeJob,
    Job,
    Layout,
    LayoutJob,
    ParsedKernel,
    ParseJob,
    Pullback,
    PullbackJob,
    Readers,
    ReadersJob,
    SavableJob,
    SummaryJob,
    TritonJob,
)
from .._abi.saving import Savable
from . import worker
from .folders import cache_folder

_COMPILER = Path(__file__).parent.parent
_CHECKSUM_BYTES = 32


def compiler_files() -> list[Path]:
    """All that the compiler's process can read of adbridge. They have its tools' versions too."""
    found = (path for folder in ("_abi", "_worker") for path in (_COMPILER / folder).rglob("*"))
    return sorted(path for path in found if path.is_file() and path.suffix != ".pyc")


@cache
def _version() -> bytes:
    parts = ((str(path.relative_to(_COMPILER)), path.read_bytes()) for path in compiler_files())
    return hashlib.sha256(b"".join(b"%s %d " % (n.encode(), len(x)) + x for n, x in parts)).digest()


def compiled(owner: str, job: CodeJob) -> Code:
    code: Code = _cached(owner, job, repr(job), lambda _: True)
    return code


def summarised(owner: str, job: SummaryJob) -> Summary:
    summary: Summary = _cached(owner, job, repr(job), lambda _: True)
    return summary


def savable(owner: str, job: SavableJob) -> Savable:
    found: Savable = _cached(owner, job, repr(job), lambda _: True)
    return found


def readers(owner: str, job: ReadersJob) -> Readers:
    found: Readers = _cached(owner, job, repr(job), lambda _: True)
    return found


def laid_out(owner: str, job: LayoutJob) -> Layout:
    layout: Layout = _cached(owner, job, repr(job), lambda _: True)
    return layout


def printed(owner: str, job: PullbackJob) -> Pullback:
    pullback: Pullback = _cached(owner, job, repr(job), lambda _: True)
    return pullback


def with_outputs(owner: str, job: TritonJob) -> ParsedKernel:
    kernel: ParsedKernel = _cached(owner, job, repr(job), lambda _: True)
    return kernel


def parsed(
    owner: str, job: ParseJob, content: bytes, is_current: Callable[[ParsedKernel], bool]
) -> ParsedKernel:
    """`content` is the main file's. `is_current` says whether its includes are unchanged."""
    # No paths in the key: a cache that was warmed elsewhere must still match.
    key = repr(replace(job, path="", text=hashlib.sha256(content).hexdigest(), include_dirs=()))
    kernel: ParsedKernel = _cached(owner, job, key, is_current)
    return kernel


def _cached(owner: str, job: Job, key: str, is_current: Callable[[Any], bool]) -> Any:
    """An entry is a checksum and the pickled answer. It appears whole, by a rename, or not at all;
    one that is damaged all the same is made again."""
    path = cache_folder() / hashlib.sha256(_version() + key.encode()).hexdigest()
    stored = b""
    if not os.environ.get(files.DUMP_VARIABLE):  # a hit would have no stages to dump
        with suppress(OSError):
            stored = path.read_bytes()
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if hashlib.sha256(content).digest() == checksum and is_current(answer := pickle.loads(content)):
        return answer
    content = pickle.dumps(answer := worker.run(owner, job))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
        draft.write_bytes(hashlib.sha256(content).digest() + content)
        draft.replace(path)
    except OSError as error:
        warnings.warn(f"adbridge cannot keep compiled kernels: {error}", stacklevel=2)
    return answer
