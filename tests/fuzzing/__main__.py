"""Kernels run in forked processes, so that a crash is counted too."""

import argparse
import gc
import importlib
import math
import multiprocessing.connection
import os
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import cupy
import llvmlite.binding as llvm
import pytest

import adbridge
from adbridge.compiler._abi.refusals import Refusal
from adbridge.compiler._driver import worker
from adbridge.compiler._runtime import host
from adbridge.compiler._runtime.checks.checker import Checker
from adbridge.compiler._worker import serve
from adbridge.compiler._worker.cpu import backend as cpu
from adbridge.compiler._worker.ir import optimiser
from adbridge.compiler._worker.optimise import zero_seeds

from . import compare, faults, grammar, idioms, oracle, searches

BATCH = 25
PRINTED_SEEDS = 100
"""The tests run seeds below this, and those launch the printed pullback too."""
FAULTY, ON_A_GPU, TRITON, SEARCHES, IDIOMS = "faulty", "GPU", "Triton", "searches", "idioms"
ORDERS = "orders"
_one_job = threading.Lock()
"""A launch may ask for two at once, and LLVM's settings are the whole process's."""


def run_here(owner, job):
    with _one_job, tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        for module in cupy, cupy.cuda:  # the stand-in has no NVRTC
            patch.setitem(sys.modules, module.__name__, module)
        try:
            return serve.run(job, Path(name))
        except Refusal as refusal:
            raise worker.as_error(owner, job, refusal) from None


def compile_in_process():
    """Starting a compiler for each job would take most of the time."""
    host.launcher()
    gc.disable()  # each process is brief
    importlib.import_module("adbridge.compiler._worker.frontends.cuda.parse")
    worker.run = run_here
    Checker.compile_ahead = lambda _: None  # that thread would take the stand-in for CuPy away


@contextmanager
def optimising_lightly():
    """The last stage is LLVM's own optimiser, which takes a third of the time."""
    usual, run_passes, link = optimiser.host_machine, optimiser.run_passes, cpu.link

    def machine(*processor):
        target = llvm.Target.from_default_triple()
        return (
            target.create_target_machine(*processor[:2], opt=0, jit=True) if processor else usual()
        )

    def run_few(module, machine, *passes, **options):
        passes = ("O0", "sroa", "simplify_cfg") if passes == ("O3",) else passes
        run_passes(module, machine, *passes, **options)

    def lightly(*arguments):
        with (
            mock.patch.object(optimiser, "run_passes", run_few),
            mock.patch.object(optimiser, "host_machine", machine),
        ):
            return link(*arguments)

    with mock.patch.object(cpu, "link", lightly):
        yield


def tile_kernels(only):
    """Only these need PyTorch, which takes long to import."""
    return importlib.import_module("fuzzing.tiles" if only == TRITON else "fuzzing.orders")


def outcome(seed, only):
    is_light = seed % 5 != 1 and only != TRITON  # whose frames might then outgrow a thread's stack
    try:
        with (
            optimising_lightly() if is_light else nullcontext(),
            mock.patch.object(zero_seeds, "_LEAST_SKIPPED", [1, 1, math.inf][seed % 3]),
        ):
            if only == ON_A_GPU:
                found = compare.check(seed, cupy)
            elif only == SEARCHES:
                found = compare.check(seed, make=searches.Searching)
            elif only == IDIOMS:
                found = idioms.check(seed)
            elif only == TRITON:
                found = tile_kernels(only).check(seed, seed < PRINTED_SEEDS)
            elif only == ORDERS:
                found = tile_kernels(only).check(seed)
            else:
                found = (
                    faults.check(seed)
                    if only == FAULTY
                    else compare.check(seed, only=only, prints=seed < PRINTED_SEEDS)
                )
            return "right", sorted(found)
    except oracle.IllConditioned:
        return "no usable input", ""
    except adbridge.NoRuleError as error:
        return "refused", str(error)
    except AssertionError as error:
        return "wrong", str(error)
    except Exception:
        return "failed", traceback.format_exc(-3)


def outcomes(seeds, only):
    while seeds:
        batch, (ours, theirs) = seeds[:BATCH], multiprocessing.Pipe()

        def work(batch=batch, theirs=theirs):
            for seed in batch:
                theirs.send(outcome(seed, only))

        (child := multiprocessing.get_context("fork").Process(target=work)).start()
        for seed in batch:
            seeds = seeds[1:]
            multiprocessing.connection.wait([ours, child.sentinel], timeout=300)
            if not ours.poll():
                child.join(1)
                yield seed, "crashed", f"status {child.exitcode}"
                break
            yield seed, *ours.recv()
        child.kill()


def main():
    parser = argparse.ArgumentParser(description="Compare random kernels with the oracle.")
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int)
    parser.add_argument("--show", action="store_true", help="print the sources instead")
    parser.add_argument(
        "--only", choices=[*compare.FORMS, compare.INTERPRETED, compare.PRINTED], help="one form"
    )
    parser.add_argument(
        "--faults", action="store_const", const=FAULTY, dest="only", help="plant a fault in each"
    )
    parser.add_argument(
        "--gpu", action="store_const", const=ON_A_GPU, dest="only", help="launch on a real GPU"
    )
    parser.add_argument(
        "--triton", action="store_const", const=TRITON, dest="only", help="kernels on tiles"
    )
    parser.add_argument(
        "--searches",
        action="store_const",
        const=SEARCHES,
        dest="only",
        help="many searches and sums",
    )
    parser.add_argument(
        "--idioms", action="store_const", const=IDIOMS, dest="only", help="what is rewritten first"
    )
    parser.add_argument(
        "--orders",
        action="store_const",
        const=ORDERS,
        dest="only",
        help="programs that share tiles",
    )
    options = parser.parse_args()
    makers = {
        FAULTY: lambda seed: faults.planted(seed)[1],
        SEARCHES: searches.Searching,
        IDIOMS: idioms.Idiom,
    }
    if options.only in (TRITON, ORDERS):
        makers[options.only] = tile_kernels(options.only).Kernel
    seeds, counts, start = (
        range(options.first, options.first + options.count),
        Counter(),
        time.time(),
    )
    if options.show:
        make = makers.get(options.only, grammar.Kernel)
        return print(*(make(seed).source for seed in seeds), sep="\n")
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        os.environ["ADBRIDGE_CACHE"] = tempfile.tempdir
        compile_in_process()
        for seed, result, detail in outcomes(seeds, options.only):
            counts.update([result, *(f"ran as {form}" for form in detail if result == "right")])
            if result not in ("right", "no usable input"):
                print(f"seed {seed}: {result}: {detail}", flush=True)
    print(f"{len(seeds)} kernels in {time.time() - start:.0f} s: {dict(counts)}")
    sys.exit(not counts.keys().isdisjoint(["wrong", "failed", "crashed", "refused"]))


if __name__ == "__main__":
    main()
