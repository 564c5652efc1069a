"""What users stored with the second release still opens. format_2/write.py made the files."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import adbridge

FOLDER = Path(__file__).with_name("format_2")
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["kernel", "checked_kernel"])
def test_a_bare_kernel_runs_and_is_checked(name):
    kernel, y = pickle.loads((FOLDER / f"{name}.pickle").read_bytes()), np.zeros(2)
    kernel(np.array([1.0, 2]), y, 1, 4.0, grid=1, block=2)
    assert list(y) == [8, 8]
    with pytest.raises(adbridge.OutOfBoundsError, match="index 2 of 'x'"):
        kernel(np.array([1.0, 2]), y, 2, 4.0, grid=1, block=2)


def test_a_kernel_that_is_stored_now_keeps_checked_false():
    source = "__global__ void k(const double* x, double* y) { y[0] = x[2]; }"
    kernel = pickle.loads(pickle.dumps(adbridge.kernel(source, "k", checked=False)))
    kernel(np.arange(4.0)[:2], y := np.zeros(1), grid=1, block=1)
    assert y[0] == 2
