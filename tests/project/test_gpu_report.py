"""The pack for a borrowed GPU, and the report. Here the interpreter stands in for the device."""

import importlib
import shutil
import sys

import pytest

from frameworks import HAS_GPU, ROOT, python

pytestmark = [pytest.mark.slow, pytest.mark.skipif(HAS_GPU, reason="it is about having no GPU")]
TOOL, STORAGE = ROOT / "tools" / "gpu_report", "tests/compiler/runtime/test_gpu_storage.py"
PACKED = f"{STORAGE}::test_storage_grows_and_no_gradient_is_counted_twice"
NOT_PACKED = f"{STORAGE}::test_threads_stop_with_the_one_whose_storage_ran_out"
HIDE = """
import importlib.machinery, sys
find = importlib.machinery.PathFinder.find_spec
def unless_hidden(_, name, path=None, target=None):
    if name in ("autograd", "pytest", "_pytest"):  # only the pack's own copies
        path = [folder for folder in sys.path if folder.endswith("/packages")]
    return None if name in ("llvmlite", "clang") else find(name, path, target)
importlib.machinery.PathFinder.find_spec = classmethod(unless_hidden)
"""


def test_a_pack_runs_with_no_compiler(tmp_path):
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    python(TOOL, "pack", "--python", version, "--tests", PACKED, "--benchmarks", cwd=tmp_path)
    assert (tmp_path / "gpu-pack.zip").stat().st_size < 10_000_000
    (tmp_path / "sitecustomize.py").write_text(HIDE)
    given = {"PYTHONPATH": str(tmp_path)}
    command = "gpu-pack.zip", "--tests", PACKED, NOT_PACKED, "--benchmarks", "tape"
    first = python(*command, "--minutes=0.01", cwd=tmp_path, env=given, check=False)
    assert first.returncode == 3
    assert "Run the same command again" in first.stdout
    assert (
        "1 passed, 0 failed, 2 skipped, 1 timed, 0 due"
        in python(*command, cwd=tmp_path, env=given).stdout
    )
    report = (tmp_path / "gpu-report" / "report.md").read_text()
    for words in (
        "No GPU was found",
        "Compiler: not working",
        "2: it needs the compiler",
        "| HIPS autograd |",
    ):
        assert words in report


UNRULY = """
import os

def test_wrong(cupy):
    assert cupy.ones(1).item() == 2

def test_crash(cupy):
    os.abort()

def test_right(cupy):
    assert cupy.ones(1).item() == 1

def test_with_no_gpu():
    raise AssertionError
"""


def test_every_kind_of_launch_and_the_headlines_come_first(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(TOOL)
    running, steps = importlib.import_module("running"), []
    monkeypatch.setattr(running._Part, "execute", lambda *_, **__: (1, ""))
    monkeypatch.setattr(running._Part, "work", lambda _, start, *__: steps.append(start))

    def benchmark(part, name):
        steps.append(name.split()[1])
        part.journal.add(running.Record(name, "timed"))

    monkeypatch.setattr(running._Part, "benchmark", benchmark)
    running.run(tmp_path, 1, 1, None, ["newton", "backward"])
    assert steps == ["tests/project/test_every_launch.py", "backward", "tests/", "newton"]
    assert (ROOT / steps[0]).exists()


def test_the_report_outlives_a_crash(tmp_path):
    for name in "tools", "tests/support", "tests/ptx":
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in "pyproject.toml", "tests/conftest.py":
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "tests" / "test_unruly.py").write_text(UNRULY)
    command = "tools/gpu_report", "run", "--tests", "tests/test_unruly.py", "--benchmarks"
    done = python(*command, cwd=tmp_path, check=False)
    assert (done.returncode, done.stdout.partition(", 0 skipped")[0]) == (1, "1 passed, 2 failed")
    report = (tmp_path / "gpu-report" / "report.md").read_text()
    assert "assert 1.0 == 2" in report
    assert "test_crash\n\n````text\nIts process ended." in report
