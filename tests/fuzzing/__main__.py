"""Kernels run in forked processes, so that a crash is counted too."""

import argparse
import copy
import functools
import gc
import importlib
import json
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import llvmlite.binding as llvm

import adbridge
from adbridge.compiler import _host, _jobs, _worker
from adbridge.compiler._worker import body, cpu, ir, toolchain

from . import compare, grammar, oracle

BATCH = 25


def run_here(owner, job):
    with tempfile.TemporaryDirectory() as name:
        task = importlib.import_module(f"{_worker.__name__}.{job['task']}")
        try:
            answer = task.run(json.loads(json.dumps(job)), Path(name))
        except _worker.NoDerivative as refusal:
            raise adbridge.NoRuleError(refusal) from None
        code = Path(name, "code")
        return json.loads(json.dumps(answer)), code.read_bytes() if code.exists() else b""


def compile_in_process():
    """Starting a compiler for each job would take most of the time."""
    _host.runtime()
    gc.disable()  # each process is brief
    if _jobs._interpreter("build") != sys.executable:
        return
    toolchain.configure_enzyme()
    importlib.import_module(f"{_worker.__name__}.parse")
    folder = Path(os.environ["ADBRIDGE_CACHE"])

    @functools.cache
    def clang(source, lines=False):
        (own := folder / str(os.getpid())).mkdir(exist_ok=True)
        return toolchain.clang(source, own, lines)

    body.clang = cpu.clang = lambda source, _, lines=False: clang(source, lines)
    optimised, known = body._optimised, {}

    def once(job, folder, pad):
        """With no rules=, all of a kernel's derivatives start from one body."""
        key = job["source"], bool(job["steps"]), pad
        known[key] = known.get(key) or optimised(job, folder, pad)
        return copy.deepcopy(known[key])

    body._optimised = once
    _jobs._run = run_here


@contextmanager
def optimising_lightly():
    """The last stage is LLVM's own optimiser, which takes a third of the time."""
    options, usual, link = llvm.create_pipeline_tuning_options, ir.host_machine, cpu.link

    def machine(*processor):
        target = llvm.Target.from_default_triple()
        return target.create_target_machine(*processor, opt=0, jit=True) if processor else usual()

    def lightly(*arguments):
        with (
            mock.patch.object(llvm, "create_pipeline_tuning_options", return_value=options(0)),
            mock.patch.object(ir, "host_machine", machine),
        ):
            return link(*arguments)

    with mock.patch.object(cpu, "link", lightly):
        yield


def outcome(seed):
    try:
        with optimising_lightly() if seed % 5 != 1 else nullcontext():
            return "right", sorted(compare.check(seed))
    except oracle.IllConditioned:
        return "no usable input", ""
    except adbridge.NoRuleError as error:
        return "refused", str(error)
    except AssertionError as error:
        return "wrong", str(error)
    except Exception:
        return "failed", traceback.format_exc(-3)


def outcomes(seeds):
    while seeds:
        batch, (ours, theirs) = seeds[:BATCH], multiprocessing.Pipe()

        def work(batch=batch, theirs=theirs):
            for seed in batch:
                theirs.send(outcome(seed))

        (child := multiprocessing.get_context("fork").Process(target=work)).start()
        for seed in batch:
            seeds = seeds[1:]
            multiprocessing.connection.wait([ours, child.sentinel], timeout=120)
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
    options = parser.parse_args()
    seeds, counts, start = (
        range(options.first, options.first + options.count),
        Counter(),
        time.time(),
    )
    if options.show:
        return print(*(grammar.Kernel(seed).source for seed in seeds), sep="\n")
    with tempfile.TemporaryDirectory() as os.environ["ADBRIDGE_CACHE"]:
        compile_in_process()
        for seed, result, detail in outcomes(seeds):
            counts.update([result, *(f"ran as {form}" for form in detail if result == "right")])
            if result not in ("right", "no usable input"):
                print(f"seed {seed}: {result}: {detail}", flush=True)
    print(f"{len(seeds)} kernels in {time.time() - start:.0f} s: {dict(counts)}")
    sys.exit(not counts.keys().isdisjoint(["wrong", "failed", "crashed", "refused"]))


if __name__ == "__main__":
    main()
