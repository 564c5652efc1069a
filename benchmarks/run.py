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
    gigabytes: int = 0
    """The memory without which the run at 10 times the size is left out."""
    most_rounds: int = 1000


FAMILIES = "rows", "neighbours", "scans", "stencils", "gathers", "products", "compositing"
CASES = {
    **{n: Case("families", "contests", (n,), scales=False) for n in FAMILIES},
    "backward": Case("backward_kernels", "contests", gpu=True),
    "graphs": Case("backward_kernels", "in_graphs", gpu=True),
    "triton-gpu": Case("on_gpus", "in_triton", gpu=True, scales=False),
    "xla": Case("on_gpus", "under_jit", gpu=True, scales=False),
    "torch": Case("small_calls", "in_torch", gpu=True),
    "jax": Case("small_calls", "in_jax"),
    "scan": Case("small_calls", "in_scan"),
    "transforms": Case("small_calls", "transformed"),
    "changing": Case("changing_calls", "contests", scales=False),
    "tape": Case("small_calls", "on_the_tape"),
    **{
        f"large-{n}": Case("large_arrays", "contests", (n,), True, gigabytes=18)
        for n in ("torch", "jax", "tape")
    },
    **{n: Case("compiled", "contests", (n,), True) for n in ("bilinear", "stencil", "all_pairs")},
    "bilinear-large": Case("compiled", "large_sampling", scales=False),
    **{
        n: Case("cooperative", "contests", (n,))
        for n in ("softmax", "layer_norm", "matmul", "ssim")
    },
    **{n: Case("irregular", "contests", (n,)) for n in ("deformable", "nearest", "recurrence")},
    "simulation": Case("simulation", "contests", scales=False, most_rounds=3),
    "python": Case("python_kernels", "contests", scales=False),
    "strings": Case("strings", "contests", gpu=True, gigabytes=18),
    **{f"triton-{n}": Case("triton_forms", "contests", (n,)) for n in ("softmax", "layer_norm")},
    **{
        f"triton-{n}": Case("triton_tiles", "contests", (n,), scales=False)
        for n in ("matmul", "attention")
    },
    "checks": Case("checks", "contests", scales=False),
    "first-checks": Case("checks", "first_calls", scales=False),
    "extension": Case("extension", "contests", scales=False),
    "module": Case("foreign", "contests"),
    "convert": Case("large_arrays", "conversions", gpu=True, gigabytes=18),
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


def rows_of(case: Case, device: str, rounds: int, quick: bool) -> list[report.Row]:
    def isolated(scale: int, rounds: int) -> list[Result]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(run_case, case, scale, device, rounds).result()

    results, larger = isolated(1, min(rounds, case.most_rounds)), {}
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 30
    if case.scales and not quick and memory >= case.gigabytes:
        larger = {(r.title, r.peer): r for r in isolated(10, -(-rounds // 3))}
    return [report.Row(device, r, larger.get((r.title, r.peer))) for r in results]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=15, help="default: %(default)s")
    parser.add_argument("--quick", action="store_true", help="skip the runs at 10 times the size")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: each that is there")
    parser.add_argument("--plot", type=Path, default="benchmarks.png", help="default: %(default)s")
    parser.add_argument("--no-plot", action="store_true", help="it then needs no Matplotlib")
    options = parser.parse_args(arguments)
    if options.rounds < 1 or not CASES.keys() >= set(options.cases):
        parser.error(f"give 1 round or more, and cases among {', '.join(CASES)}")
    sys.path[:0] = child_environment()["PYTHONPATH"].split(os.pathsep)
    by_case: dict[str, list[report.Row]] = {}
    print(report.header(options.quick))
    for device in [options.device] if options.device else ["cpu", "cuda"][: 1 + has_gpu()]:
        for name in options.cases or CASES:
            if device == "cpu" or CASES[name].gpu:
                for row in rows_of(CASES[name], device, options.rounds, options.quick):
                    by_case.setdefault(name, []).append(row)
                    print(report.line(row, options.quick), flush=True)
    if families := {name: by_case[name] for name in FAMILIES if name in by_case}:
        print("", *report.by_family(families), sep="\n")
    rows = [row for own in by_case.values() for row in own]
    print(f"\nGoals missed: {sum(row.missed for row in rows)}.")
    if not options.no_plot:
        report.plot(rows, options.plot)
        print(f"The plot is {options.plot}.")


if __name__ == "__main__":
    main()
