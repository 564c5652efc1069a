"""Time adbridge beside its peers. docs/performance.md explains the method."""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import report
from harness import Result, child_environment, kernel_module, measure


class Case(NamedTuple):
    module: str
    function: str
    arguments: tuple[str, ...] = ()
    gpu: bool = False
    scales: bool = True


CASES = {
    "torch": Case("small_calls", "in_torch", gpu=True),
    "jax": Case("small_calls", "in_jax"),
    "scan": Case("small_calls", "in_scan"),
    "tape": Case("small_calls", "on_the_tape"),
    **{
        f"large-{n}": Case("large_arrays", "contests", (n,), True) for n in ("torch", "jax", "tape")
    },
    **{n: Case("compiled", "contests", (n,), True) for n in ("bilinear", "stencil", "all_pairs")},
    "convert": Case("large_arrays", "conversions", gpu=True),
    "startup": Case("startup", "contests", scales=False),
    "newton": Case("newton", "contests", gpu=True),
}


def run_case(case: Case, scale: int, device: str, rounds: int) -> list[Result]:
    """In a process of its own, so that no case inherits threads or memory from another."""
    os.environ |= {"JAX_PLATFORMS": device, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    wait = (lambda: None) if device == "cpu" else kernel_module(device).cuda.Device().synchronize
    contests = getattr(import_module(case.module), case.function)(*case.arguments, scale, device)
    return [result for contest in contests for result in measure(contest, rounds, 0.04, wait)]


def has_gpu() -> bool:
    try:
        return kernel_module("cuda").cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=15, help="default: %(default)s")
    parser.add_argument("--quick", action="store_true", help="skip the runs at 10 times the size")
    parser.add_argument("--plot", type=Path, default="benchmarks.png", help="default: %(default)s")
    options = parser.parse_args(arguments)
    if options.rounds < 1 or not CASES.keys() >= set(options.cases):
        parser.error(f"give 1 round or more, and cases among {', '.join(CASES)}")
    sys.path[:0] = child_environment()["PYTHONPATH"].split(os.pathsep)
    rows = []
    print(report.HEADER)
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for device in ["cpu", "cuda"] if has_gpu() else ["cpu"]:
            for case in (CASES[name] for name in options.cases or CASES):
                if device == "cuda" and not case.gpu:
                    continue
                results = pool.submit(run_case, case, 1, device, options.rounds).result()
                larger: Sequence[Result | None] = [None] * len(results)
                if case.scales and not options.quick:
                    larger = pool.submit(
                        run_case, case, 10, device, -(-options.rounds // 3)
                    ).result()
                for pair in zip(results, larger, strict=True):
                    rows.append(report.Row(device, *pair))
                    print(report.line(rows[-1]), flush=True)
    report.plot(rows, options.plot)
    print(f"\nGoals missed: {sum(row.missed for row in rows)}. The plot is {options.plot}.")


if __name__ == "__main__":
    main()
