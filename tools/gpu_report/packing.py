"""Makes the one file that a machine with no network and no compiler needs."""

import os
import pickle
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from checkout import PYTEST, ROOT, TOUR, environment

_PACKAGES = "pytest", "hypothesis", "autograd"
_NOT_NEEDED = "numpy", "scipy"
"""A GPU's frameworks have brought these."""
_MOST_BYTES = 50_000_000
_FOLDERS = "adbridge", "adapters", "benchmarks", "examples", "tests", "tools"
_WARM_BENCHMARKS = """
import sys, adbridge, cuda_kernels as kernels
for name in kernels.SIZES:
    adbridge.compiler.warm(kernels.op(name), *kernels.inputs(name, 1, "cpu")[:-1], arch=sys.argv[1])
    kernels.by_hand(name)
import numpy, triton_tiles
for name, shape, count in ("matmul", (4096, 4096), 2), ("attention", (1, 16, 2048, 64), 3):
    arrays = [numpy.zeros(shape, "f")] * count
    adbridge.compiler.warm(triton_tiles.op(name), *arrays, arch=sys.argv[1])
"""
_OBJECT_FILES = b"\1\0\x3e\0", b"\1\0\xb7\0"
"""For x86-64 and for Arm, from byte 16 of an ELF file."""
_TESTS = [
    TOUR,
    *(f"tests/compiler/runtime/test_{name}.py" for name in ("xla_on_gpus", "gpu_*")),
    "tests/compiler/triton_language/test_triton_on_gpus.py",
    "tests/compiler/triton_language/test_gathering_tiles.py",
    "tests/compiler/triton_language/test_own_scans.py",
]
"""Those that say the most about the code that only a GPU runs."""


def pack(
    to: Path,
    capability: int,
    python: str,
    triton: str | None,
    tests: Sequence[str] | None,
    benchmarks: Sequence[str],
) -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--only-binary=:all:"]
        pip += ["--target", str(folder / "packages"), "--python-version", python, *_PACKAGES]
        subprocess.run(pip, check=True)
        given = environment(
            ADBRIDGE_CACHE=str(folder / "cache"), ADBRIDGE_CAPABILITY=f"{capability}"
        )
        if triton:  # the cache's keys have its IR
            own = ["--no-deps", "--target", str(folder / "triton"), f"triton=={triton}"]
            subprocess.run([*pip[: pip.index("--target")], *own], check=True)
            given["PYTHONPATH"] = os.pathsep.join([str(folder / "triton"), given["PYTHONPATH"]])
        if benchmarks:
            warm = [sys.executable, "-c", _WARM_BENCHMARKS, f"sm_{capability}"]
            subprocess.run(warm, env=given, check=True)
        usual = [str(path) for pattern in _TESTS for path in sorted(ROOT.glob(pattern))]
        command = [*PYTEST, "-rf", "-n", "2", "-p", "compiling_plugin", *(tests or usual)]
        if tests != [] and subprocess.run(command, cwd=ROOT, env=given).returncode:
            print("Some tests failed here, so the pack may lack their kernels.")
        _write(to, folder)
    print(f"{to} has {(size := to.stat().st_size) / 1e6:.1f} MB. There, run: python {to.name}")
    return int(size > _MOST_BYTES)


def _write(to: Path, folder: Path) -> None:
    sources = [ROOT / "pyproject.toml", *(x for f in _FOLDERS for x in (ROOT / f).rglob("*"))]
    packages = (x for x in folder.glob("packages/*") if not x.name.startswith(_NOT_NEEDED))
    brought = [x for package in packages for x in (package, *package.rglob("*"))]
    with zipfile.ZipFile(to, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(Path(__file__).with_name("unpack.py"), "__main__.py")
        for path in sources:
            if path.is_file() and "__pycache__" not in path.parts:
                archive.write(path, Path("source", path.relative_to(ROOT)))
        for path in [
            *brought,
            *filter(_serves_a_gpu, filter(Path.is_file, folder.glob("cache/*"))),
        ]:
            archive.write(path, path.relative_to(folder))


def _serves_a_gpu(entry: Path) -> bool:
    """An entry of the cache is a checksum of 32 bytes, and the pickled answer."""
    binary = getattr(pickle.loads(entry.read_bytes()[32:]), "binary", b"")
    return not (binary.startswith(b"\x7fELF") and binary[16:20] in _OBJECT_FILES)
