"""The GPU's executor of a launch plan."""

import numpy as np
import pytest

import adbridge
from adbridge import tape
from adbridge.compiler._runtime import fit, gpu_plan
from cuda_sources import THREAD
from frameworks import assert_close
from small_kernels import kernel


def test_halves_are_widened_and_a_long_sum_is_tagged(cupy):
    op = kernel("y[i] = x[0] + x[i];", dtype="float16", block=256)
    x, g = cupy.ones(50_000, "e"), cupy.full(50_000, 2**-4, "e")
    grad = tape.vjp(op, x)[1](g)[0].get()
    assert grad[0] == np.float16(50_001 * 2**-4)  # a sum in half would stall at 128
    assert (grad[1:] == 2**-4).all()


def test_a_bare_launch_copies_a_misaligned_input_and_refuses_such_an_output(cupy):
    copy = adbridge.kernel(
        f"__global__ void k(const float4* x, float4* y) {{ {THREAD} y[i] = x[i]; }}", "k"
    )
    flat, y = cupy.arange(9, dtype="f"), cupy.zeros((2, 4), "f")
    copy(flat[1:].reshape(2, 4), y, grid=1, block=2)
    assert_close(y, np.arange(1, 9).reshape(2, 4))
    with pytest.raises(adbridge.ArgumentError, match=r"'y' .* not aligned for vectors"):
        copy(y, flat[1:].reshape(2, 4), grid=1, block=2)
    assert_close(flat, np.arange(9))


def test_the_mirror_notices_wrong_ptx(monkeypatch):
    monkeypatch.setattr(
        gpu_plan, "fitted", lambda *x: fit.fitted(*x).replace("*at += term", "*at -= term")
    )
    with pytest.raises(AssertionError, match=r"GPU form of \('vjp',\)"):
        tape.grad(lambda x: kernel("y[i] = x[i] * x[i];")(x).sum())(np.ones(4))
