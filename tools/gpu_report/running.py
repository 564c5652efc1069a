"""One part of the report: every kind of launch, the headline benchmarks, and then all the rest."""

import os
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from checkout import PYTEST, ROOT, TOUR, environment
from journal import DUE, STARTED, Journal, Record

WORKERS = max(1, min(6, (os.cpu_count() or 1) // 2))
_HEADLINES = "graphs backward xla triton-gpu".split()
BENCHMARKS = (
    _HEADLINES + "stencil all_pairs bilinear torch large-torch large-jax convert newton".split()
)
UNFINISHED = 3
"""The exit status that asks for another part. 1 means that something has failed."""
_MACHINE, _GPU, _BENCHMARK = "the machine", "the GPU", "benchmark "
_DESCRIBE_GPU = """
import cupy
about = cupy.cuda.runtime.getDeviceProperties(0)
print(about["name"].decode(), f"(sm_{about['major']}{about['minor']}), with a driver for CUDA",
      cupy.cuda.runtime.driverGetVersion())
"""
_MOST_TRIES = 2
"""For what the end of a part has cut short."""


class _Part:
    def __init__(self, folder: Path, minutes: float) -> None:
        self.folder, self.journal = folder, Journal(folder)
        self._end = time.monotonic() + 60 * minutes

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self._end

    def execute(self, command: Sequence[str], **more: str) -> tuple[int, str]:
        """Until the part ends. Gives the exit status, and what was printed."""
        given = environment(ADBRIDGE_REPORT=str(self.folder), PYTHONUNBUFFERED="1", **more)
        with subprocess.Popen(
            command,
            cwd=ROOT,
            env=given,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        ) as process:
            try:
                printed = process.communicate(timeout=self._end - time.monotonic())[0]
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                printed = process.communicate()[0]
        return process.returncode, printed

    def interrupted(self, name: str, printed: str) -> None:
        again = self.is_over and self.journal.count(name, STARTED) < _MOST_TRIES
        reason = "It outlasted its part." if self.is_over else "Its process ended."
        self.journal.add(Record(name, DUE if again else "failed", f"{reason}\n{printed[-4000:]}"))

    def begin(self, tests: Sequence[str] | None, benchmarks: Sequence[str]) -> None:
        status, gpu = self.execute([sys.executable, "-c", _DESCRIBE_GPU])
        machine = self.execute([sys.executable, "-m", "adbridge", "doctor"])[1]
        if tests != []:
            listing = [*PYTEST, "-p", "recording_plugin", "--continue-on-collection-errors"]
            listed, printed = self.execute([*listing, *(tests or ())])
            if listed not in (1, 5) and not self.is_over:  # pytest's, for no test having run
                self.journal.add(Record("listing the tests", "failed", printed[-4000:]))
        if not self.is_over:
            self.journal.add(
                *(Record(_BENCHMARK + name, DUE) for name in benchmarks),
                Record(_GPU, "noted", "" if status else gpu.strip().splitlines()[-1]),
                Record(_MACHINE, "noted", machine),
            )

    def work(self, start: str, workers: int, worker: int) -> None:
        """On the tests whose names have this `start`. A process that has crashed, or whose CUDA
        context has died, is followed by another."""
        while not self.is_over:
            due = [name for name in self.journal.with_outcome(DUE) if name.startswith(start)]
            if not (files := sorted({name.partition("::")[0] for name in due})):
                return
            command = [*PYTEST, "-p", "recording_plugin", *files]
            status, printed = self.execute(command, ADBRIDGE_WORKER=f"{worker}/{workers}/{start}")
            cut = [
                x.name for x in self.journal.latest().values() if x[1:] == (STARTED, f"{worker}")
            ]
            for name in cut:
                self.interrupted(name, printed)
            if not cut and (status in (0, 1, 5) or set(due) <= set(self.journal.with_outcome(DUE))):
                return

    def benchmark(self, name: str) -> None:
        self.journal.add(Record(name, STARTED))
        device = "cuda" if self.journal.latest()[_GPU].detail else "cpu"
        options = [name.removeprefix(_BENCHMARK), f"--device={device}", "--rounds=5", "--no-plot"]
        options += ["--quick"] * (options[0] in _HEADLINES)
        status, printed = self.execute([sys.executable, "benchmarks/run.py", *options])
        if status:
            self.interrupted(name, printed)
        else:
            self.journal.add(Record(name, "timed", printed))


def run(
    to: Path, minutes: float, workers: int, tests: Sequence[str] | None, benchmarks: Sequence[str]
) -> int:
    to.mkdir(parents=True, exist_ok=True)
    part = _Part(to.resolve(), minutes)
    journal = part.journal
    journal.add(*(Record(name, DUE) for name in journal.with_outcome(STARTED)))
    if _MACHINE not in journal.latest():
        part.begin(tests, benchmarks)
    for start, cases in (TOUR, _HEADLINES), ("tests/", ""):
        with ThreadPoolExecutor(workers) as pool:
            [*pool.map(partial(part.work, start, workers), range(workers))]
        for name in journal.with_outcome(DUE):
            is_next = not cases or name.removeprefix(_BENCHMARK) in cases
            if name.startswith(_BENCHMARK) and is_next and not part.is_over:
                part.benchmark(name)
    records = journal.latest()
    is_whole = _MACHINE in records and not journal.with_outcome(DUE)
    (to / "report.md").write_text(
        "\n\n".join(_sections(records, is_whole)) + "\n", encoding="utf-8"
    )
    print(f"{_totals(records)} The report is {to / 'report.md'}.")
    if not is_whole:
        print("It is not whole yet. Run the same command again.")
    return int(bool(journal.with_outcome("failed"))) if is_whole else UNFINISHED


def _totals(records: dict[str, Record]) -> str:
    counts = Counter(record.outcome for record in records.values())
    return (
        ", ".join(f"{counts[x]} {x}" for x in ("passed", "failed", "skipped", "timed", DUE)) + "."
    )


def _sections(records: dict[str, Record], is_whole: bool) -> Iterator[str]:
    yield "# adbridge on a GPU" + " (unfinished)" * (not is_whole)
    if _GPU in records:
        yield records[_GPU].detail or (
            "**No GPU was found.** What passed ran on a stand-in for CuPy and in an interpreter of "
            "PTX. Any times are the CPU's."
        )
        yield from (_totals(records), f"````text\n{records[_MACHINE].detail.strip()}\n````")
    for name, outcome, detail in records.values():
        if outcome == "failed":
            yield from (f"## Failed: {name}", f"````text\n{detail.strip()}\n````")
    for name, outcome, detail in records.values():
        if outcome == "timed":
            yield from (f"## {name.capitalize()}", detail.strip())
    reasons = Counter(x.detail for x in records.values() if x.outcome == "skipped")
    yield from ("## Skipped", "\n".join(f"- {n}: {reason}" for reason, n in reasons.most_common()))
    files = Counter(x.name.partition("::")[0] for x in records.values() if x.outcome == "passed")
    yield from ("## Passed", "\n".join(f"- {n} in {file}" for file, n in sorted(files.items())))
