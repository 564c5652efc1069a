"""Timing contestants in turn, after checking that they agree."""

import gc
import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Run = Callable[[], Any]
"""Does the job once, and gives a tuple of its results."""


@dataclass(frozen=True)
class Peer:
    name: str
    run: Run
    goal: float | None = None
    """The most that adbridge may take, as a multiple of this peer's time."""
    comparable: bool = True
    """It computes what adbridge does."""


@dataclass(frozen=True)
class Contest:
    title: str
    ours: Run
    peers: Sequence[Peer]
    tolerance: float = 1e-5
    """Of each result's largest magnitude."""


@dataclass(frozen=True)
class Result:
    title: str
    peer: str
    ours: float
    theirs: float
    """Median seconds."""
    ratio: float
    low: float
    high: float
    """The median and the quartiles of the rounds' ratios."""
    goal: float | None
    our_bytes: int
    their_bytes: int


def on_host(x: Any) -> np.ndarray:
    """Without adbridge's own conversion, which is among the things checked."""
    if hasattr(x, "detach"):
        x = x.detach().cpu()
        x = x.float() if "bfloat16" in str(x.dtype) else x  # NumPy has none
    return np.asarray(x.numpy() if hasattr(x, "numpy") else x.get() if hasattr(x, "get") else x)


def require_agreement(
    who: str, ours: Sequence[Any], theirs: Sequence[Any], tolerance: float
) -> None:
    for a, b in zip(map(on_host, ours), map(on_host, theirs), strict=True):
        if a.shape != b.shape:
            raise AssertionError(f"{who}: the shapes differ: {a.shape} and {b.shape}")
        limit = tolerance * max(b.max(), -b.min())
        pieces = (np.array_split(x.ravel(), 1 + x.size // 10**7) for x in (a, b))
        if not all(np.abs(p - q).max() <= limit for p, q in zip(*pieces, strict=True)):
            raise AssertionError(f"{who}: the results differ by more than {limit:g}")


def _memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def with_peak(run: Run) -> tuple[Any, int]:
    """The results, and how far the process's resident memory rose meanwhile. It needs Linux."""
    gc.collect()
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:  # as in a sandbox
        return run(), 0
    before = _memory("VmRSS")
    return run(), _memory("VmHWM") - before


def measure(contest: Contest, rounds: int, sample: float, wait: Callable[[], Any]) -> list[Result]:
    """Each round times every side for about `sample` seconds, starting with a different one."""
    runs = [contest.ours, *(peer.run for peer in contest.peers)]

    def seconds(run: Run, calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            run()
        wait()
        return (time.perf_counter() - started) / calls

    for run in runs:  # this compiles
        seconds(run, 1)
    ours, *peaks = with_peak(contest.ours)
    for peer in contest.peers:
        theirs, peak = with_peak(peer.run)
        peaks.append(peak)
        if peer.comparable:
            require_agreement(
                f"{contest.title}, beside {peer.name}", ours, theirs, contest.tolerance
            )
        del theirs
    del ours
    calls = [math.ceil(sample / min(seconds(run, 1) for _ in range(2))) for run in runs]
    times = np.empty((rounds, len(runs)))
    for turn, step in np.ndindex(times.shape):
        side = (turn + step) % len(runs)
        time.sleep(sample / 4)  # the last side's threads stop spinning
        times[turn, side] = seconds(runs[side], calls[side])
    median = np.median(times, axis=0).tolist()
    results = []
    for side, peer in enumerate(contest.peers, 1):
        low, ratio, high = np.percentile(times[:, 0] / times[:, side], [25, 50, 75]).tolist()
        figures = median[0], median[side], ratio, low, high, peer.goal, peaks[0], peaks[side]
        results.append(Result(contest.title, peer.name, *figures))
    return results


def random(device: str, *shapes: int | tuple[int, ...]) -> list[Any]:
    """Seeded float32 arrays in [0, 1): NumPy's on "cpu", CuPy's on "cuda"."""
    rng = np.random.default_rng(0)
    return [kernel_module(device).asarray(rng.random(shape, np.float32)) for shape in shapes]


def kernel_module(device: str) -> Any:
    return __import__("numpy" if device == "cpu" else "cupy")


def child_environment(**more: str) -> dict[str, str]:
    """For a Python that finds this checkout, installed or not."""
    root = Path(__file__).resolve().parent.parent
    folders = [root, root / "adapters", root / "examples", root / "benchmarks"]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))} | more


@contextmanager
def in_a_child(*arguments: object, **variables: str) -> Iterator[Run]:
    """A job that a Python of its own does, by `serve`. Its results stay there."""
    command, pipe = [sys.executable, *map(str, arguments)], subprocess.PIPE
    environment = child_environment(**variables)
    with subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, env=environment) as child:

        def run() -> None:
            assert child.stdin
            assert child.stdout
            child.stdin.write(b"\n")
            if not child.stdout.read(1):
                raise RuntimeError(f"{command} failed")

        yield run


def serve(run: Run) -> None:
    for _ in sys.stdin:
        run()
        print(flush=True)
