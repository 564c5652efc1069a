"""`checked=True` and `check_op` find races, and derivatives that disagree."""

import numpy as np
import pytest

import adbridge
from adbridge import RaceError, RuleError, tape
from adbridge.testing import check_op
from frameworks import assert_close
from small_kernels import kernel

X = np.linspace(1, 2, 8)


@pytest.mark.parametrize(
    ("body", "block", "message"),
    [
        (
            "__shared__ T tile[8]; tile[i] = x[i]; y[i] = tile[(i + 1) % 8];",
            8,
            "index 1 of 'tile' in shared memory: thread 0 of block 0 reads it, and thread 1 of "
            "block 0 stores to it.*__syncthreads",
        ),
        (
            "__shared__ T s[8]; s[i] = x[i]; __syncthreads(); y[i] = s[7 - i]; s[i] = 2 * x[i];"
            "__syncthreads(); y[i] += s[0];",
            8,
            "index 3 of 's'.* thread 3 of block 0 stores to it, and thread 4 of block 0 reads it",
        ),
        (
            "y[threadIdx.x] = x[threadIdx.x];",
            4,
            "index 0 of 'y': thread 0 of block 0 stores to it, and thread 0 of block 1 stores",
        ),
        ("y[i / 2] += x[i];", 8, "index 0 of 'y': thread 0 .* thread 1 "),
        ("y[2] = x[i];", 8, "index 2 of 'y': thread 0 of block 0 stores to it, and thread 1"),
        ("if (!i) y[0] = 1; atomicAdd(y, x[i]);", 4, "thread 1 of block 0 atomically updates it"),
    ],
)
@pytest.mark.slow
def test_a_race_names_the_array_the_index_and_both_threads(body, block, message):
    with pytest.raises(RaceError, match=message):
        kernel(body, block=block, checked=True)(X)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("__shared__ T s[2]; s[n & 1] = x[0]; y[i] = s[n / 8 - 1];", np.ones(8)),
        ("atomicAdd(y + i / 4, x[0]);", [4, 4, 0, 0, 0, 0, 0, 0]),
        (
            "y[i] = x[i]; __syncthreads(); T v = y[i ^ 1]; __syncthreads(); y[i] = v;",
            X[np.arange(8) ^ 1],
        ),
    ],
)
@pytest.mark.slow
def test_what_is_no_race(body, expected):
    op = kernel(body, block=4, checked=True)
    value, pull = tape.vjp(op, X)
    assert_close(value, np.array(expected))
    assert_close(pull(np.ones(8))[0] @ X, value.sum())  # each is linear


def test_check_op_finds_a_race_in_an_unchecked_op():
    with pytest.raises(AssertionError, match=r"free of races.*a race at index 0 of 'y'"):
        check_op(kernel("y[threadIdx.x] = x[threadIdx.x];", block=4), X)


@pytest.mark.slow
def test_checked_mode_tests_the_pullback_against_the_pushforward():
    before = """
    __device__ double f(double v) { return v * v; }
    __device__ int f_forward(double v, double& y) { y = v * v; return 0; }
    __device__ void f_reverse(int, double v, double& dv, double dy) { dv += SLOPE * v * dy; }
    __device__ void f_tangent(double v, double dv, double& y, double& dy) {
      y = v * v, dy = 2 * v * dv;
    }
    """

    def gradient(slope):
        rules = {"f": ("f_forward", "f_reverse", "f_tangent")}
        op = kernel("y[i] = f(x[i]);", before, rules=rules, defines={"SLOPE": slope}, checked=True)
        return tape.grad(lambda x: op(x).sum())(X)

    assert_close(gradient(2), 2 * X)
    with pytest.raises(RuleError, match="pullback and pushforward disagree"):
        gradient(2.01)


def test_check_op_reports_a_gradient_that_is_not_finite():
    op = adbridge.op(out=lambda x: x)(lambda x: np.sqrt(x))
    op.pullback(lambda x, out: out.grad / (2 * out.value))
    with (
        np.errstate(all="ignore"),
        pytest.raises(AssertionError, match=r"finite.* at index \(1,\)"),
    ):
        check_op(op, np.array([1.0, 0.0]))
