"""The derivative rules of the mathematics: at zeros, kinks and NaNs, and in long or 16-bit sums."""

import numpy as np
import pytest
import torch

import adbridge
from adbridge import tape
from frameworks import Tape, assert_close, host
from small_kernels import jacobians, kernel

NAN, INF = np.nan, np.inf
POINTS = {  # the formula in v, some points, and the first and second derivatives there
    "v > 0 ? v * log(v) : 0": ([-1, 0, 1], [0, 0, 1], [0, 0, 1]),
    "v > 0 ? sqrt(v) : 0": ([-1, 0, 4], [0, 0, 0.25], [0, 0, -1 / 32]),
    "v > 1e-6f ? 1 / v : 0": ([0, 1], [0, -1], [0, 2]),
    "[](T root, T v) { return v < 1 ? root : v; }(acos(v), v)": ([0, 2], [-1, 1], [0, 0]),
    "1 / (1 + exp(-v))": ([-1000, 0, 1000], [0, 0.25, 0], [0, 0, 0]),
    "log(1 / (1 + exp(-v)))": ([-60, 0, 1000], [1, 0.5, 0], [0, -0.25, 0]),
    "fmin(exp(v), T(2))": ([0, 1000], [1, 0], [1, 0]),
    "fabs(v)": ([-1, 0, 1], [-1, 0, 1], [0, 0, 0]),
    "fmax(v, T(0)) + 4 * fmin(v, T(1))": ([-1, 0, 1], [4, 4.5, 3], [0, 0, 0]),
    "fmin(v, T(2)) + fmax(T(NAN), floor(v) == 1 ? v : 0)": ([1, NAN], [2, 0], [0, 0]),
    "pow(v, floor(v)) + pow(v, T(2))": ([0, 1.5], [0, 4], [2, 2]),
    "sqrt(v)": ([0, 1], [INF, 0.5], [-INF, -0.25]),
    "v * v * v": ([0, NAN], [0, NAN], [0, NAN]),
    "(v - 1) * (v - 1)": ([1], [0], [2]),
}


@pytest.mark.parametrize("formula", POINTS)
@pytest.mark.slow
def test_zeros_kinks_and_nans(formula, device):
    """The forms alternate, so that each point is met one thread at a time and in lanes."""
    x, first, second = POINTS[formula]
    odd = len(formula) % 2
    for block, dtype in (3, "float64" if odd else "float32"), (32, "float32" if odd else "float64"):
        op = kernel(f"T v = x[i]; y[i] = {formula};", block=block, dtype=dtype)
        at, ones = Tape(device).arrays(np.array(x, dtype), np.ones(len(x), dtype))

        def backwards(x, op=op, ones=ones):
            return tape.vjp(op, x)[1](ones)[0]

        def forwards(x, op=op, ones=ones):
            return tape.jvp(op, (x,), (ones,))[1]

        for slope in backwards, forwards:
            np.testing.assert_allclose(host(slope(at)), first, 1e-5, 1e-6)
        slope = backwards if block == 3 else forwards
        np.testing.assert_allclose(host(tape.jvp(slope, (at,), (ones,))[1]), second, 1e-5, 1e-6)


BINARY = {
    "a / b": lambda a, b: a / b,
    "pow(a, b)": torch.pow,
    "atan2(a, -b)": lambda a, b: torch.atan2(a, -b),
    "hypot(a, b)": torch.hypot,
    "fmod(5 * a, b)": lambda a, b: torch.fmod(5 * a, b),
    "copysign(a * a, -b)": lambda a, b: -a * a,
    "fma(a, b, a * a)": lambda a, b: a * b + a * a,
    "__dmul_rn(__dsub_rn(a, b), a)": lambda a, b: (a - b) * a,
}


@pytest.mark.slow
def test_functions_of_two_numbers_match_pytorch(device):
    lines = "".join(f"y[{n}] = {formula};" for n, formula in enumerate(BINARY))
    op, x = kernel(f"T a = x[0], b = x[1]; {lines}", threads=1), np.linspace(0.7, 5, len(BINARY))

    def native(x):
        return torch.stack([f(x[0], x[1]) for f in BINARY.values()])

    for found in jacobians(op, x, device):
        assert_close(found, torch.func.jacrev(native)(torch.tensor(x)))
    weights = torch.linspace(1, 2, len(x), dtype=torch.float64, device=device)
    ours, theirs = (
        torch.func.hessian(lambda x, f=f: f(x) @ weights)(torch.tensor(x, device=device))
        for f in (op, native)
    )
    assert_close(ours, theirs)


def scaling(body, dtype, grid, block):
    source = f"""template <class T> __global__ void k(const T* x, const T* w, T* y, int n) {{
      int i = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x; {body}
    }}"""
    values = {"template": [np.dtype(dtype)], "values": lambda x, w: {"n": x.size}}
    return adbridge.cuda_kernel(source, "k", out=lambda x, w: x, grid=grid, block=block, **values)


@pytest.mark.parametrize(
    ("body", "grid", "block"),
    [
        ("y[i] = x[i] * w[0];", 8192, 4),
        ("y[i] = __float2half(__half2float(x[i]) * __half2float(w[0]));", 1024, 32),
        ("T s = w[0]; for (; i < n; i += step) y[i] = x[i] * s;", 1, 2),
        (
            "__shared__ T s[2]; if (i < 2) s[i] = w[0]; __syncthreads();"
            "for (; i < n; i += step) y[i] = x[i] * s[i & 1];",
            1,
            4,
        ),
    ],
)
@pytest.mark.slow
def test_half_gradients_are_summed_in_float32(body, grid, block, device):
    x = Tape(device).array(np.ones(32768, np.float16))
    gradient, weight = tape.vjp(scaling(body, "float16", grid, block), x, 3 * x[:1])[1](x)
    assert weight.dtype == np.float16
    assert_close((gradient, weight), (3 * x, np.array([32768])), 0)


def test_a_half_is_rounded_where_the_kernel_rounds_it(device):
    body = "T v = (float)x[i] / 3; float gap = (float)v - 0.333f; y[i] = 3072 * gap * gap;"
    for found in jacobians(kernel(body, dtype="float16"), np.ones(1, np.float16), device):
        assert_close(found[0, 0], 2048 * (float(np.float16(1 / 3)) - 0.333), 1e-3)  # not 0.683


@pytest.mark.parametrize(
    ("body", "grid", "block", "weights"),
    [
        ("y[i] = x[i] * w[0];", 1 << 20, 4, 1),
        ("y[i] = x[i] * w[0];", 1 << 14, 256, 1 << 22),
        ("y[i] = x[i] * w[i % 2];", 1 << 14, 256, 2),
        ("y[i] = x[i] * w[(int)x[i] - 1];", 1 << 14, 256, 3),
        ("T s = w[0]; for (; i < n; i += step) y[i] = x[i] * s;", 1, 2, 1),
        ("for (; i < n; i += step) y[i] = x[i] * w[i / n];", 1, 32, 1),
    ],
)
@pytest.mark.slow
def test_long_float32_sums_keep_their_digits(body, grid, block, weights, device):
    """In float32, four million tenths add up to 4% too little."""
    x, w = Tape(device).arrays(np.ones(1 << 22, "f"), np.ones(weights, "f"))
    gradient = tape.vjp(scaling(body, "float32", grid, block), x, w)[1](x / 10)[1]
    assert_close(gradient.sum() / (1 << 22), np.array(0.1), 1e-6)


def test_the_reverse_pass_rounds_a_quotient_as_the_kernel_does(device):
    """49 / 49 is 1, but 49 * (1 / 49) is just below it."""
    op = kernel("for (int j = 0; j < n; j++) y[j] = x[(int)(x[j] / x[0])];", threads=1)
    for found in jacobians(op, np.array([49.0, 1]), device):
        assert found.tolist() == [[0, 1], [1, 0]]
