"""A tiled kernel as adbridge's first release ran it: one coroutine for each thread.

That release comes from this repository's history, and runs in a process of its own.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import Run, in_a_child, serve

COMMIT = "f5b19fb"
_GIT = "git", "-C", str(Path(__file__).parent.parent)


def is_in_history() -> bool:
    return not subprocess.run([*_GIT, "cat-file", "-e", COMMIT], capture_output=True).returncode


@contextmanager
def value_and_gradient(name: str, n: int) -> Iterator[Run]:
    """Gives a function that has it done once, on random n x n arrays."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output([*_GIT, "archive", COMMIT, "adbridge", "adapters"])
        subprocess.run(["tar", "-xC", folder], input=archive, check=True)
        own = {"PYTHONPATH": f"{folder}:{folder}/adapters", "ADBRIDGE_CACHE": f"{folder}/cache"}
        with in_a_child(__file__, name, n, **own) as run:
            yield run


def _serve(name: str, n: int) -> None:
    import numpy as np

    import adbridge

    text = Path(__file__).with_name("cooperative.cu").read_text()
    op = adbridge.cuda_kernel(
        text[text.index("constexpr int TILE") :],  # it had no shuffles
        name,
        out=lambda a, b: a,
        values={"n": n},
        grid=(-(-n // 16),) * 2,
        block=(16, 16),
    )
    a, b, g = np.random.default_rng(0).random((3, n, n), np.float32)
    serve(lambda: (op(a, b), op.vjp_op(a, b, g)))


if __name__ == "__main__":
    _serve(sys.argv[1], int(sys.argv[2]))
