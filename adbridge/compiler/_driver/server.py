"""Compiler processes that stay for the next job, as loading the tools takes longer than most jobs.

_worker/main.py is the other side.
"""

from __future__ import annotations

import atexit
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .._abi import files

MAIN = Path(__file__).parent.parent / "_worker" / "main.py"
_TICK = 0.2
"""The seconds between two calls of `meanwhile`."""


class Ending(NamedTuple):
    status: int
    printed: bytes


class _Server:
    def __init__(self) -> None:
        self.printed = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.scratch = tempfile.mkdtemp(prefix="adbridge-")
        self.process = subprocess.Popen(
            [sys.executable, "-P", MAIN, self.scratch],  # -P keeps the script's folder off the path
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.printed,
            start_new_session=True,  # so that one signal ends it and its clang
        )

    def ask(self, folder: Path, limit: float, meanwhile: Callable[[], None]) -> bool:
        """False if the server has ended before it could answer."""
        requests, replies = self.process.stdin, self.process.stdout
        assert requests
        assert replies
        dumps = os.environ.get(files.DUMP_VARIABLE, "")
        with suppress(BrokenPipeError):
            request = json.dumps([str(folder), dumps and os.path.abspath(dumps)])
            requests.write(f"{request}\n".encode())
        (ready := select.poll()).register(replies, select.POLLIN)
        deadline = time.monotonic() + limit
        while True:
            meanwhile()  # at once too, as a long compilation may consist of short jobs
            if ready.poll(1000 * min(max(deadline - time.monotonic(), 0), _TICK)):
                return bool(replies.readline())
            if time.monotonic() >= deadline:
                raise TimeoutError

    def ending(self, status: int) -> Ending:
        self.printed.seek(0)
        printed = self.printed.read()
        self.printed.truncate(self.printed.seek(0))
        return Ending(status, printed)

    def close(self) -> None:
        with self.process, self.printed:
            if self.process.returncode is None:
                os.killpg(self.process.pid, signal.SIGKILL)
        shutil.rmtree(self.scratch, ignore_errors=True)


_idle: defaultdict[str, list[_Server]] = defaultdict(list)


def _leave_to_parent() -> None:
    """A forked process closes its copies of the servers' files, and starts servers of its own."""
    while _idle:
        for server in _idle.popitem()[1]:
            with server.process, server.printed:  # it is no child of ours, so nothing waits
                pass


os.register_at_fork(after_in_child=_leave_to_parent)


@atexit.register
def close_all() -> None:
    while _idle:
        for server in _idle.popitem()[1]:
            server.close()


def do_job(tool: str, folder: Path, limit: float, meanwhile: Callable[[], None]) -> Ending:
    """Raises `TimeoutError` after `limit` seconds. A server loads only one `tool`."""
    while True:
        try:
            server, is_new = _idle[tool].pop(), False
        except IndexError:
            server, is_new = _Server(), True
        has_answered = False
        try:
            if has_answered := server.ask(folder, limit, meanwhile):
                return server.ending(0)
            if is_new:  # an older one may have tired of waiting, or been harmed by an earlier job
                return server.ending(server.process.wait())
        finally:
            if has_answered:
                _idle[tool].append(server)
            else:
                server.close()
