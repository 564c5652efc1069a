"""Floats that are changed through their bits: sign masks, and sums by compare-and-swap."""

import numpy as np
import pytest

import adbridge
from frameworks import assert_close
from small_kernels import jacobians, kernel

X = np.array([-2, 3, 0.5, -0.25])
BITS = """#define U __float_as_uint
#define F __uint_as_float
#define SIGN 0x80000000u"""


@pytest.mark.parametrize(
    ("body", "dtype", "slopes"),
    [
        ("y[i] = F(U(x[i]) & ~SIGN);", "float32", np.sign(X)),
        ("y[i] = F(U(x[i] * x[i]) ^ SIGN);", "float32", -2 * X),
        ("y[i] = F(U(x[i]) | SIGN);", "float32", -np.sign(X)),
        ("y[i] = F(U(x[i]) & ~SIGN | U(x[3 - i]) & SIGN);", "float32", np.sign(X * X[::-1])),
        ("y[i] = F(U(x[i]) ^ (unsigned)i << 31);", "float32", [1, -1, 1, -1]),
        ("y[i] = F(U(x[i] - 0.5f) ^ U(x[3 - i]) & SIGN);", "float32", np.sign(X[::-1])),
        ("y[i] = x[i] * F(U(2.f) | U(x[i]) & SIGN);", "float32", 2 * np.sign(X)),
        ("((size_t*)y)[i] = ((const size_t*)x)[i] & ~0ul >> 1;", "float64", np.sign(X)),
        ("y[i] = __ushort_as_half(__half_as_ushort(x[i]) & 0x7fff);", "float16", np.sign(X)),
    ],
)
def test_a_mask_on_the_sign(body, dtype, slopes, device):
    for found in jacobians(kernel(body, BITS, dtype=dtype), X.astype(dtype), device):
        assert_close(found, np.diag(slopes))


SUMS = {
    "as in CUDA's guide": """int *bits = (int*)at, seen = *bits, expected;
        do expected = seen, seen = atomicCAS(bits, expected, U(v + F(expected)));
        while (seen != expected);""",
    "reading again": """while (true) {
          float old = *(volatile float*)at;
          if (atomicCAS((unsigned*)at, U(old), U(old - -v)) == U(old)) break;
        }""",
    "testing first": """unsigned *bits = (unsigned*)at, old = *bits, seen;
        while ((seen = atomicCAS(bits, old, U(F(old) + v))) != old) old = seen;""",
}


def adding(code, after=""):
    function = f"{BITS}\n__device__ void add(float* at, float v) {{ {code} }}"
    return kernel(f"add(y + i / 2, x[i] * x[i]); {after}", function, block=1, dtype="float32")


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_by_compare_and_swap(name, device):
    op, x, pairs = adding(SUMS[name]), X.astype("f"), np.arange(4)[:, None] == np.arange(4) // 2
    assert_close(op(x), pairs @ X**2)
    for found in jacobians(op, x, device):
        assert_close(found, pairs * 2 * X)


@pytest.mark.parametrize(
    ("old", "new"),
    [("v + F(expected)", "v - F(expected)"), ("seen != expected", "seen != expected && v > 1")],
)
@pytest.mark.not_mirrored("one of these loses terms")
def test_another_loop_is_not_taken_for_a_sum(old, new):
    with pytest.raises(adbridge.NoRuleError, match="atomic"):
        jacobians(adding(SUMS["as in CUDA's guide"].replace(old, new)), X.astype("f"))


@pytest.mark.parametrize(
    "table",
    [
        "const T* p[2] = {x, t};",
        "__shared__ const T* all[4][2]; all[i][0] = x, all[i][1] = t; const T** p = all[i];",
    ],
)
def test_an_array_of_pointers(table, device):
    op = kernel(f"T t[2] = {{x[i] * x[i], 3}}; {table} y[i] = p[i & 1][0] * p[~i & 1][1];")
    expected = [
        [3, 0, 0, 0],
        [0, 3 * X[1] ** 2, 0, 0],
        [3, 0, 0, 0],
        [0, X[3] ** 2, 0, 2 * X[3] * X[1]],
    ]
    for found in jacobians(op, X, device):
        assert_close(found, expected)
