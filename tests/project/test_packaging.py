"""The package as users install it. These tests reach the package index, for NumPy."""

import shutil
import subprocess
import sys
import tomllib
import venv

import pytest
from packaging.requirements import Requirement

from frameworks import ROOT, python

SCRIPT = """
import adbridge, adbridge_cupy, numpy

op = adbridge.op(out=lambda x: x)(lambda x: x * x)
op.pullback(lambda x, out: 2 * x.value * out.grad)
print(adbridge.tape.grad(op)(3.0), "site-packages" in adbridge.__file__)
for attempt in [lambda: __import__("adbridge_torch")] + [
    lambda to=to: adbridge.convert(numpy.ones(1), to) for to in ("jax", "cupy")
]:
    try:
        attempt()
    except ImportError as error:
        print(isinstance(error, adbridge.Error), error)
"""


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("route", ["wheel", "git"])
@pytest.mark.slow
def test_installs_and_runs_with_no_framework(route, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    source = tmp_path / "source"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "*env")
    )
    if route == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, source)  # by way of the sdist
        (target,) = tmp_path.glob("*.whl")
    else:
        run("git", "init", cwd=source)
        run("git", "add", ".", cwd=source)
        run(
            "git",
            "-c",
            "user.name=t",
            "-c",
            "user.email=t@example.com",
            "commit",
            "-mt",
            cwd=source,
        )
        target = f"git+{source.as_uri()}"
    venv.create(tmp_path / "env", symlinks=True)
    interpreter = tmp_path / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", interpreter, "install", "--no-compile", target)
    first, *errors = run(interpreter, "-c", SCRIPT, cwd=tmp_path).splitlines()
    assert first == "6.0 True"
    for line, extra in zip(errors, ["torch", "jax", "cuda12"], strict=True):
        assert line.startswith("True")
        assert f'pip install ".[{extra}]"' in line
    installed = next(tmp_path.glob("env/lib/*/site-packages"))
    for root in ROOT / "adbridge", *(ROOT / "adapters").glob("adbridge_*"):
        for file in root.rglob("*.*"):
            if file.suffix != ".pyc":
                assert (installed / file.relative_to(root.parent)).exists()


def test_import_loads_no_framework():
    script = (
        "import sys, adbridge, adbridge.tape, adbridge_cupy; adbridge.cuda_kernel;"
        "print({'torch', 'jax', 'cupy', 'scipy', 'ml_dtypes'} & set(sys.modules))"
    )
    assert python("-c", script).stdout.strip() == "set()"


@pytest.mark.parametrize(("mine", "other"), [("torch", "jax"), ("jax", "torch")])
@pytest.mark.slow
def test_an_adapter_needs_only_its_own_framework(mine, other):
    script = f"import sys, adbridge_{mine}; print({other!r} in sys.modules)"
    assert python("-c", script).stdout.strip() == "False"


@pytest.mark.parametrize("extra", ["cuda12", "cuda13"])
def test_cupy_comes_with_cudas_libraries(extra):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    cupy, *_ = map(Requirement, project["optional-dependencies"][extra])
    assert cupy.extras == {"ctk"}
