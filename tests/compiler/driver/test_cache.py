"""The compiler's subprocess and its cache."""

import json
import pickle
import shutil
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import adbridge
from adbridge._ops.op import definition_of
from adbridge.compiler._abi import files, pins
from adbridge.compiler._abi.jobs import CpuForm, CpuJob, CubinJob
from adbridge.compiler._driver import server, worker
from adbridge.compiler._driver.cache import compiler_files
from adbridge.compiler._runtime.host import host
from adbridge.compiler._runtime.program import Types
from cuda_ops import X, gradient, op_from, scale, write_project
from frameworks import ROOT, assert_close, python


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ADBRIDGE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compile_with(monkeypatch):
    """Sets the interpreter of the compiler's processes."""
    server.close_all()
    yield lambda path: monkeypatch.setattr(sys, "executable", str(path))
    server.close_all()


def forbid_the_compiler(monkeypatch):
    """But for NVRTC, which a machine with a GPU has."""

    def run(owner, job, run=worker.run):
        return run(owner, job) if isinstance(job, CubinJob) else pytest.fail("the compiler ran")

    monkeypatch.setattr(worker, "run", run)


@pytest.mark.slow
def test_warm_cache_serves_another_folder_with_no_compiler(cache, tmp_path, monkeypatch):
    op = write_project(tmp_path / "here")
    codes = adbridge.compiler.warm(op, X, arch="sm_90")
    adbridge.compiler.warm(op, X, arch="cpu")
    monkeypatch.setenv("ADBRIDGE_CACHE", str(shutil.move(cache, tmp_path / "moved")))
    forbid_the_compiler(monkeypatch)
    op = write_project(tmp_path / "there")
    assert_close(gradient(op), 3 * X)
    assert adbridge.compiler.warm(op, np.ones(11), arch="sm_90") == codes


@pytest.mark.slow
@pytest.mark.not_mirrored("no compiler is at hand")
def test_a_warm_cache_checks_launches_of_other_sizes(cache, monkeypatch):
    def doubled():
        return scale(out=lambda x: adbridge.Spec(8, x.dtype))

    def missing(*_):
        raise adbridge.MissingDependencyError("no compiler")

    adbridge.compiler.warm(doubled(), X, arch="cpu", s=1.0)
    monkeypatch.setattr(worker, "run", missing)
    assert_close(gradient(lambda x: doubled()(x, s=1.0), X[:5]), 2 * X[:5])
    with pytest.raises(adbridge.OutOfBoundsError, match="index 8 of 'y'"):
        doubled()(np.ones(9), s=1.0)


def test_a_change_to_headers_or_options_is_seen(cache, tmp_path):
    def value(**options):
        options = {
            "defines": {"GAIN": 1},
            "include_dirs": [tmp_path / "first", tmp_path / "include"],
        } | options
        return op_from(tmp_path / "main.cu", **options)(X)[1]

    write_project(tmp_path)
    assert value() == 3
    assert value(defines={"GAIN": 2}) == 6
    header = tmp_path / "include/far.h"
    header.write_text(header.read_text().replace("3", "4"))
    assert value() == 4
    (tmp_path / "first").mkdir()
    (tmp_path / "first/far.h").write_text(header.read_text().replace("4", "5"))
    assert value() == 5


def test_another_toolchain_version_compiles_again(cache, monkeypatch):
    scale()
    monkeypatch.setattr("adbridge.compiler._driver.cache._version", lambda: b"later")
    scale()
    assert len(list(cache.iterdir())) == 2


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:-1] + b"?"])
@pytest.mark.slow
def test_damaged_entry_is_rebuilt(cache, damage):
    scale()(X, s=1)
    for entry in cache.iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    assert_close(scale()(X, s=2), 2 * X**2)


SCRIPT = """
import adbridge, numpy, os, pathlib, sys
if sys.argv[1] == "die":
    def half(self, data, write=pathlib.Path.write_bytes):
        write(self, data[: len(data) // 2])
        os.kill(os.getpid(), 9)
    pathlib.Path.write_bytes = half
source = "__global__ void k(const double* x, double* y) { *y = *x * *x; }"
op = adbridge.cuda_kernel(source, "k", out=lambda x: x, grid=1, block=1)
print(adbridge.tape.grad(op)(3.0))
"""


@pytest.mark.slow
def test_processes_at_once_and_a_kill_in_mid_write(cache):
    assert python("-c", SCRIPT, "die", check=False).returncode == -9
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda _: python("-c", SCRIPT, "live").stdout, range(3)))
    assert runs == ["6.0\n"] * 3


def test_unwritable_cache_only_warns(cache):
    cache.write_text("a file, where a folder should be")
    with pytest.warns(UserWarning, match="cannot keep compiled kernels"):
        assert_close(scale()(X, s=2), 2 * X**2)


@pytest.mark.parametrize(
    ("script", "message"),
    [("kill -SEGV $$", r"crashed \(status -11\)"), ("exec sleep 60", "stopped after 1 s")],
)
def test_compiler_crash_or_hang_is_an_error(
    cache, tmp_path, monkeypatch, compile_with, script, message
):
    (tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "python").chmod(0o755)
    compile_with(tmp_path / "python")
    monkeypatch.setenv("ADBRIDGE_COMPILE_TIMEOUT", "1")
    with pytest.raises(adbridge.CompileError, match=message):
        scale()


def test_missing_compiler_gives_the_install_command(cache, tmp_path, compile_with, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    compile_with(tmp_path / "bare/bin/python")
    with pytest.raises(ImportError, match=r'not in the cache.*pip install "\.\[compile\]"'):
        scale()


def test_a_crash_does_not_show_what_the_compiler_printed(cache, tmp_path, compile_with):
    (tmp_path / "python").write_text("#!/bin/sh\necho '%x = load ptr' >&2; kill -ABRT $$\n")
    (tmp_path / "python").chmod(0o755)
    compile_with(tmp_path / "python")
    with pytest.raises(adbridge.CompileError, match="crashed") as raised:
        scale()
    assert "%x" not in str(raised.value)
    log = Path(str(raised.value).rpartition("attach ")[2].rstrip("."))
    assert log.read_text() == "%x = load ptr\n"
    log.unlink()


def test_the_extra_pins_the_toolchains_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = dict(
        line.partition(";")[0].split("==") for line in project["optional-dependencies"]["compile"]
    )
    assert listed == pins.PINS


def test_the_hash_covers_all_that_the_compiler_reads(tmp_path):
    """A build, in a process that notes every file of the package that it opens."""
    types = Types((("T", "float64"),), ("float64", "float64", "int32", "float64"))
    job = CpuJob(definition_of(scale()).implementation.program.instance(types, ("vjp",)), host())
    (tmp_path / files.JOB).write_bytes(pickle.dumps(job))
    script = (
        "import runpy, sys; main = sys.argv.pop(1); "
        "sys.addaudithook(lambda event, args: event == 'open' and print(args[0], flush=True)); "
        "runpy.run_path(main, run_name='__main__')"
    )
    fresh = ["-B", "-X", f"pycache_prefix={tmp_path}"]  # so that it opens the sources themselves
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, "-I", *fresh, "-c", script, server.MAIN, scratch]
    request = json.dumps([str(tmp_path), ""]) + "\n"
    done = subprocess.run(command, input=request, capture_output=True, text=True, check=True)
    printed = done.stdout + done.stderr
    opened = {Path(x) for x in printed.splitlines() if Path(x).is_relative_to(ROOT / "adbridge")}
    assert {"language.h", "dtypes.py", "table.py"} <= {path.name for path in opened}
    assert opened <= set(compiler_files())


def test_one_process_serves_many_jobs_and_is_replaced_when_it_ends(cache):
    def kept():
        return [x.process for x in server._idle["clang"]]

    server.close_all()
    scale()
    with pytest.raises(adbridge.CompileError):
        op_from("__global__ void k(float* y) { y[0] = ; }")(X)
    (first,) = kept()
    first.kill(), first.wait()
    assert_close(scale(defines={"OTHER": 1})(X, s=2), 2 * X**2)
    (second,) = kept()
    assert second is not first


def test_an_answer_does_not_depend_on_the_jobs_before_it():
    """A process reads its headers the first time, precompiles them the second, and then reuses
    that. Between them comes a kernel that has a struct of the same name, and other LLVM options."""
    source = """struct Pair { %s a, b; };
    __device__ Pair turn(Pair p) { return {sin(p.b), p.a * p.b}; }
    __global__ void k(const double* x, double* y) {
      Pair p[2] = {{1, 2}, {(float)x[threadIdx.x], 3}};
      y[threadIdx.x] = turn(p[threadIdx.x & 1]).b; %s
    }"""

    def job(*words):
        program = definition_of(op_from(source % words)).implementation.program
        instance = program.instance(Types((), ("float64", "float64")), ("vjp",))
        return CpuJob(instance, host(), CpuForm(width=8))

    ours = job("double", "")
    others = [job("float", "__syncthreads();" + " y[0] += 1;" * n) for n in range(3)]
    server.close_all()
    first = worker.run("k", ours)
    for other in others:
        assert worker.run("k", other) != first
    changed = replace(ours.instance.source, text=ours.instance.source.text + " ")  # so not recalled
    assert worker.run("k", replace(ours, instance=replace(ours.instance, source=changed))) == first


def test_a_forked_child_compiles_apart_from_its_parent(cache):
    script = """if True:
        import os, numpy as np, adbridge
        def check(n):
            fill = adbridge.kernel("__global__ void k(int* y) { *y = %d; }" % n, "k")
            fill(y := np.zeros(1, "i4"), grid=1, block=1)
            assert y[0] == n
        check(1)
        child = os.fork()
        check(2 if child else 3)
        assert not child or os.waitpid(child, 0)[1] == 0"""
    assert "ResourceWarning" not in python("-Walways::ResourceWarning", "-c", script).stderr


def test_a_job_that_is_stopped_leaves_no_process(cache, monkeypatch):
    op = scale()
    op(X, s=1)
    process = server._idle["llvmlite"][-1].process
    with monkeypatch.context() as patch:
        patch.setenv("ADBRIDGE_COMPILE_TIMEOUT", "0.01")
        with pytest.raises(adbridge.CompileError, match="stopped after"):
            gradient(lambda x: op(x, s=1))
    assert process.returncode == -9
    assert not Path(process.args[-1]).exists()  # its temporary files
    assert_close(gradient(lambda x: op(x, s=1)), 2 * X)
