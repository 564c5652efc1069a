"""Whole processes: the import, and a kernel's first value and gradient."""

import compileall
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import adbridge
from harness import Contest, Peer, Run, child_environment

_INPUTS = """
import sys, numpy
p, mass, g = (numpy.random.default_rng(0).random(s, "float32") for s in [(64, 3), 64, (64, 3)])
"""
_OURS = f"""{_INPUTS}
import adbridge, cuda_kernels
y, pull = adbridge.tape.vjp(cuda_kernels.op("all_pairs"), p, mass)
numpy.save(sys.argv[1], pull(g)[0])
"""
_WARP = f"""{_INPUTS}
import warp_kernels
numpy.save(sys.argv[1], warp_kernels.value_and_gradient("all_pairs", [p, mass], g)()[1].numpy())
"""


def _python(*args: Any, **environment: str) -> None:
    command = [sys.executable, "-c", *args]
    subprocess.run(command, check=True, capture_output=True, env=child_environment(**environment))


def _first_call(program: str, cache: str | None) -> Run:
    def run() -> Any:
        with tempfile.TemporaryDirectory() as empty:
            result, folder = Path(empty, "result.npy"), cache or empty
            _python(program, result, ADBRIDGE_CACHE=folder, WARP_CACHE_PATH=folder)
            return (np.load(result),)

    return run


def contests(scale: int, device: str) -> Iterator[Contest]:
    compileall.compile_dir(Path(adbridge.__file__).parent, quiet=1)  # as an install does
    peer = Peer("import numpy", lambda: _python("import numpy"), 1.5, comparable=False)
    yield Contest("import adbridge", lambda: _python("import adbridge"), [peer])
    with tempfile.TemporaryDirectory() as kept:
        for state, cache, goal in ("cold", None, 0.5), ("warm", kept, 1):
            peer = Peer("Warp", _first_call(_WARP, cache), goal)
            yield Contest(f"First call, {state} cache", _first_call(_OURS, cache), [peer], 1e-4)
