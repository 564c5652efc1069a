"""A seeded minute of the fuzzer, and that it can fail."""

import numpy as np
import pytest

from frameworks import needs_gpu, python
from fuzzing import compare, oracle


@pytest.mark.slow
def test_random_kernels_match_the_oracle():
    assert "'right': 32" in python("-m", "fuzzing", 0, 32).stdout


@needs_gpu
@pytest.mark.parametrize("seed", range(1, 13))
def test_random_kernels_match_the_oracle_on_a_gpu(seed):
    import cupy

    compare.check(seed, cupy)


def test_a_wrong_slope_is_noticed(monkeypatch):
    wrong = oracle.smooth(np.sin, lambda t: 1.01 * np.cos(t), lambda t: -np.sin(t))
    monkeypatch.setitem(oracle.FUNCTIONS, "sin", wrong)
    with pytest.raises(AssertionError, match="pullback, in blocks of"):
        compare.check(3)
