"""The GPU's executor of a launch plan."""

import numpy as np
import pytest

import adbridge
from adbridge import tape
from adbridge.compiler._runtime import fit, gpu_plan
from cuda_ops import op_from
from cuda_sources import THREAD
from frameworks import assert_close
from small_kernels import kernel


def test_halves_are_widened_and_a_long_sum_does_not_stall(cupy):
    op = kernel("y[i] = x[0] + x[i];", dtype="float16", block=256)
    x, g = cupy.ones(6000, "e"), cupy.full(6000, 2**-4, "e")
    grad = tape.vjp(op, x)[1](g)[0].get()
    assert grad[0] == np.float16(6001 * 2**-4)  # a sum in half would stall at 128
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
        gpu_plan, "fitted", lambda *x: fit.fitted(*x).replace("*at = term", "*at = -term")
    )
    with pytest.raises(AssertionError, match=r"GPU form of \('vjp',\)"):
        tape.grad(lambda x: kernel("y[i] = x[i] * x[i];")(x).sum())(np.ones(4))


def test_a_long_sum_is_in_float64(cupy):
    op, g = kernel("y[i] = x[0] * x[i];", dtype="float32", block=256), np.ones(6000, "f")
    g[0] = 2**29  # after which a warp's 32 terms would be lost in float32
    found = tape.vjp(op, cupy.ones(6000, "f"))[1](cupy.array(g))[0].get()
    assert abs(found[0] - np.float64(2**30 + 5999)) <= 256


def test_one_op_serves_blocks_of_several_shapes_whatever_its_names(cupy):
    source = """__global__ void k(const double* x, double* y, int BLOCK) {
      const int THREADS = blockDim.x * blockDim.y;
      for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < BLOCK; i += THREADS)
        y[i] = x[i] * x[i] * blockDim.y; }"""
    blocks = {70: (32, 1), 71: (16, 2), 72: (8, 8), 73: (5, 3), 74: (3, 5)}
    op = op_from(source, values=lambda x: {"BLOCK": x.size}, block=lambda x: blocks[x.size])
    for size, (_, rows) in blocks.items():
        x = cupy.arange(size, dtype="d")
        assert_close(op.vjp_op(x, cupy.ones(size)), 2.0 * rows * np.arange(size))
