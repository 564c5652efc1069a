"""Control flow, pointers and moves that are easy to get wrong; and what is refused instead."""

import numpy as np
import pytest

import adbridge
from adbridge import NoRuleError, Spec, tape
from frameworks import Tape, assert_close, host
from small_kernels import by_differences, jacobians, kernel

X = np.array([0.5, 0.9, 0.45, 1.2, 0.7, 1.4, 0.3, 0.8])
ALL_THREADS = {
    "an element or a scalar": "y[i] = (i >= 2 ? x[i - 2] : pad) * x[i];",
    "a reference to either": "const T& r = i >= 2 ? x[i - 2] : pad; y[i] = r * x[i];",
    "an element or a table": "y[i] = (i >= 2 ? x[i - 2] : edge[i]) * x[i];",
    "a row or local zeros": """T none[3] = {}; const T* row = i % 2 ? x + 3 : none;
        for (int j = 0; j < n / 3; j++) y[i] += row[j] * x[i];""",
    "an overwrite through a chosen pointer": """T w[2] = {x[0], x[i]}, v = sin(w[n % 7] * x[1]);
        *(x[i] > 0.6 ? w + 1 : y + i) = v; y[i] += w[i % 2];""",
    "a switch into a loop": """T a = x[i]; int m = i + 1, c = (m + 1) / 2, j = 0;
        switch (m % 2) { case 0: do { a = sin(a) * x[j++]; case 1: a = a * x[j++] + .3; }
                         while (--c > 0); }
        y[i] = a;""",
    "floats copied as int4": "if (i < 4) ((int4*)y)[i] = ((const int4*)x)[3 - i];",
    "floats copied as long": "((long*)y)[i] = ((const long*)x)[7 - i];",
    "a pointer rounded up": """__shared__ T s[16]; T* p = (T*)(((size_t)(s + 1) + 15) & ~15ul);
        p[i] = x[i] * x[i]; __syncthreads(); y[i] = p[7 - i];""",
    "equality with a constant": "y[i] = x[i] == 0.5 ? x[i] * x[i] : x[i] * x[i] + 0 * pad;",
    "noise from integer bits": "y[i] = x[i] * __int_as_float(0x3f800000 | i << 12);",
}
ONE_THREAD = {
    "a window shifted left": """T w[4] = {};
        for (int r = 0; r < n; r++) {
          for (int j = 0; j < 3; j++) w[j] = w[j + 1];
          w[3] = x[r]; y[r] = w[0] + w[1] * w[2] + w[3];
        }""",
    "a long overlapping move": """T w[40]; for (int j = 0; j < 40; j++) w[j] = x[j % n] * j;
        __builtin_memmove(w + n % 3, w, 3 * n * sizeof(T));
        __builtin_memmove(w, w + 1, 30 * sizeof(T));
        for (int j = 0; j < 40; j++) y[j % n] += sin(w[j]);""",
    "a state machine": """T a = x[0]; int s = n & 1, c = 0;
        while (s != 2) {
          if (s == 0) { a = sin(a); s = 1; } else { a = a * a + .3; s = ++c < n ? 0 : 2; }
        }
        y[0] = a;""",
    "a return from a triangular loop": """T a = x[0];
        for (int j = 0; j < n; j++)
          for (int l = 0; l < j; l++) {
            a = sin(a * x[l] + x[j]);
            if (a > .99) { y[0] = a * a; return; }
          }
        y[0] = a;""",
    "a do-while that runs once": """T v[4] = {x[0], x[1], x[2], x[3]}, a = x[4];
        for (int r = 0; r < n - 4; r++) {
          int j = 0;
          do { T old = v[j]; v[j] = a; a = sin(old); } while (++j < r % 5);
        }
        y[0] = a, y[1] = v[0] * v[1] + v[2];""",
    "a bound that moves": """T a = x[0]; size_t j = 0, end = n;
        for (; j < end; j++) { a = sin(a) + x[j]; if (x[j] > 1) end = j / 2; }
        y[0] = a;""",
    "a choice made in nested loops": """const T* p = x; T w[2] = {x[2], x[3]};
        for (int a = 0; a < n % 5; a++) {
          int b = 0;
          do { int c = 0; do p = c < 2 ? x : w; while (++c < a + 1 && x[0] < 1); }
          while (++b < a && x[1] < 1);
        }
        if (n > 3) y[0] = sin(p[1] * x[4]);""",
    "an overwrite through a moving pointer": """T w[8]; for (int j = 0; j < n; j++) w[j] = x[j];
        for (T* p = w; p < w + n; p++) *p = sin(w[n / 3] * *p);
        y[0] = w[2], y[1] = w[7];""",
    "storage that grows in an outer loop": """T w[4] = {x[1], x[2]}, b = x[0];
        for (int r = 0; r < 3; r++) {
          int j = 0;
          do { const T* rows[3] = {x, edge, w}; b += rows[r][j % 2] * b / 9; }
          while (++j < n && b < 99);
        }
        y[0] = b;""",
    "a sweep that reads ahead": """for (int j = 0; j < n; j++) y[j] = x[j];
        for (int j = 0; j < n - 2; j++) y[j] = sin(y[j + 2] * y[j]);
        for (int j = n - 1; j > 0; j--) y[j] = sin(y[j - 1] + y[j]);""",
    "a running maximum": "T m = -9; for (int j = 0; j < n; j++) y[j] = m = x[j] > m ? x[j] : m;",
    "a running quotient": "T m = x[0]; for (int j = 0; j < n; j++) y[j] = m /= x[j];",
}


@pytest.mark.parametrize("name", [*ALL_THREADS, *ONE_THREAD])
@pytest.mark.slow
def test_both_modes_match_finite_differences(name, device):
    body, threads = (ALL_THREADS[name], None) if name in ALL_THREADS else (ONE_THREAD[name], 1)
    op = kernel(body, "__constant__ double edge[2] = {1.5, 2};", threads)
    for found in jacobians(op, X, device):
        assert_close(found, by_differences(op, X), 1e-6)


def test_a_tangent_may_be_its_own_primal_where_pointers_are_chosen():
    op = kernel(ALL_THREADS["an element or a table"], "__constant__ double edge[2] = {1.5, 2};")
    assert_close(tape.jvp(op, (X,), (X,))[1], by_differences(op, X) @ X, 1e-6)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "__shared__ int top; if (!i) top = 0; __syncthreads();"
            "atomicOr(&top, __float_as_int(x[i])); __syncthreads();"
            "y[i] = x[i] / __int_as_float(top);",
            "passes through an integer",
        ),
        (
            "union { int bits[8]; float v[8]; } u = {}; u.bits[n % 7] = __float_as_int(x[i]) ^ i;"
            "y[i] = u.v[i];",
            "passes through an integer",
        ),
        ("y[i] = __int_as_float(__float_as_int(x[i]) & 0xffff0000);", "passes through an integer"),
        ("y[i] = __builtin_ldexpf(x[i], n);", "ldexp.* has no derivative here. .*rules="),
        ("y[i] = x[i] * *(const T*)((size_t)x ^ (size_t)y ^ n);", "not known which array"),
    ],
)
@pytest.mark.slow
def test_a_refusal_has_the_line_and_the_cure(body, message):
    op, x = kernel(body, dtype="float32"), X.astype("f")
    with pytest.raises(NoRuleError, match=rf"source\.cu:5: .*{message}"):
        adbridge.compiler.warm(op, x, arch="sm_90")


def test_a_function_with_no_derivative_is_fine_on_a_constant():
    assert_close(
        jacobians(kernel("y[i] = x[i] * __builtin_ldexp(pad, n);"), X)[0], 1280 * np.eye(8)
    )


WORKSPACE = """__global__ void k(const double* x, double* y, {}* work) {{
  double* s = (double*)work; int i = threadIdx.x;
  s[i] = x[i] * x[i]; __syncthreads(); y[i] = s[7 - i];
}}"""


def test_floats_in_a_byte_workspace_are_refused():
    source = WORKSPACE.format("unsigned char")
    op = adbridge.cuda_kernel(source, "k", out=lambda x: (x, Spec(64, "u1")), grid=1, block=8)
    with pytest.raises(NoRuleError, match=r"source\.cu:3: it keeps floats in 'work'"):
        tape.grad(lambda x: op(x)[0].sum())(X)


def test_a_derivative_is_followed_through_a_workspace(device):
    source, launch = WORKSPACE.format("double"), {"grid": 1, "block": 8}
    x = Tape(device).array(X)
    op = adbridge.cuda_kernel(source, "k", out=lambda x: (x, x), nondiff="work", **launch)
    assert_close(host(tape.grad(lambda x: op(x)[0].sum())(x)), 2 * X)
    op = adbridge.cuda_kernel(source, "k", out=lambda x: x, saved=lambda x: x, **launch)
    assert_close(host(tape.grad(lambda x: op(x).sum())(x)), 2 * X)
