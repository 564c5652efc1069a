"""A kernel that cannot be right is refused, and the process lives."""

from pathlib import Path

import numpy as np
import pytest

import adbridge
from adbridge import ArgumentError, CompileError, NoRuleError, OutOfBoundsError, RuleError
from cuda_ops import BACKWARD, SCALE, X, gradient, op_from, scale
from frameworks import assert_close


def with_body(body, before="", **options):
    head = "__global__ void k(const double* x, double* y) { int i = threadIdx.x;"
    return op_from(f"{before}\n{head}\n{body}\n}}", **options)


def test_syntax_error_is_at_the_users_line(tmp_path):
    with pytest.raises(
        CompileError, match=r"source\.cu:3:\d+: error: expected ';'.*\n +y\[i\] = x"
    ):
        with_body("y[i] = x[i] y[0] = 1;")
    (tmp_path / "h.cuh").write_text("\n__device__ double f(double v) { return w; }")
    (tmp_path / "a.cu").write_text(
        '#include "h.cuh"\n__global__ void k(const double* x, double* y) { *y = f(*x); }'
    )
    with pytest.raises(CompileError, match=r"h\.cuh:2:40: error: use of undeclared identifier 'w'"):
        op_from(tmp_path / "a.cu")
    templated = op_from(
        "template <class T>\n__global__ void k(const T* x, T* y) {\n*y = x->field; }"
    )
    with pytest.raises(CompileError, match=r"source\.cu:3:\d+: error: member reference"):
        templated(X)


@pytest.mark.parametrize(
    ("body", "before", "message"),
    [
        (
            'double v; asm("mov.f64 %0, %1; neg.f64 %0, %0;" : "=d"(v) : "d"(x[i])); y[i] = v;',
            "",
            "inline PTX",
        ),
        ('asm volatile("membar.gl;"); y[i] = x[i];', "", "inline PTX"),
        ("y[i] = mystery(x[i]);", "__device__ double mystery(double);", "'mystery', which has no"),
        ("while (!*(volatile double*)y) {} y[i] = x[i];", "", "source.cu:3: it waits in a loop"),
        (
            "y[i] = f(x[i], i);",
            "__device__ double f(double v, int n) { return n ? sin(f(v, n - 1)) : v; }",
            "recursion",
        ),
        ("y[i] = x[i] + total++;", "__device__ double total;", "global variable total"),
        ("const_cast<double*>(x)[i] = y[i] = 1;", "", "writes to 'x', which is an input"),
    ],
)
@pytest.mark.slow
def test_what_the_cpu_cannot_run(body, before, message):
    x = X.copy()
    with pytest.raises(CompileError, match=message):
        with_body(body, before)(x)
    assert_close(x, X)


@pytest.mark.parametrize(
    "step",
    [
        "to[i] = 2 * from[7 - i]; double* old = from; from = to; to = old;",
        "double* both[2] = {x, y}; both[1 - s % 2][i] = 2 * both[s % 2][7 - i];",
    ],
)
@pytest.mark.slow
def test_an_input_that_takes_turns_with_an_output_is_not_overwritten(step):
    source = f"""__global__ void k(double* x, double* y, int n) {{
        int i = threadIdx.x;
        double *from = x, *to = y;
        for (int s = 0; s < n; s++) {{ {step} __syncthreads(); }}
    }}"""
    x = X.copy()
    with pytest.raises(CompileError, match="writes to 'x', which is an input"):
        op_from(source, outputs="y")(x, n=3)
    assert_close(x, X)
    assert_close(
        op_from(source, outputs="y", inout="x", out=lambda x: (x, x))(x, n=3)[1], 8 * X[::-1]
    )
    assert_close(x, X)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "__shared__ int n; if (!i) n = 0; __syncthreads(); y[i] = x[atomicExch(&n, i)];",
            "order of the threads",
        ),
        ("y[i] = __longlong_as_double(__double_as_longlong(x[i]) >> 1);", "derivative"),
        ("((long*)y)[i] = ((const long*)x)[i] + (1L << 52);", "derivative"),
    ],
)
@pytest.mark.slow
def test_what_cannot_be_differentiated(body, message):
    op = with_body(body)
    assert np.isfinite(op(X)).all()
    with pytest.raises(NoRuleError, match=f"(?s)(?=.*{message}).*@op.pullback"):
        gradient(op)


def test_bad_calls_are_refused_before_the_launch(fw):
    x = fw.array(X)
    pair = op_from("template <class T> __global__ void k(const T* a, const T* b, T* y) {}")
    vectors = op_from("__global__ void k(const double2* a, double* y) {}")
    for attempt, message in [
        (
            lambda: with_body("")(fw.array(X.astype("f"))),
            r"'x' is float32\[8\], but must be float64",
        ),
        (lambda: pair(x, fw.array(X.astype("f"))), "'b' .* must be float64, as 'a' is"),
        (lambda: pair(x * 1j, x * 1j), "'a' is complex128"),
        (lambda: vectors(x), "last axis of 2"),
        (lambda: scale()(x, x, s=1), "got 2 inputs"),
        (lambda: scale()(x), "C scalar 's' is missing"),
        (lambda: scale()(x, s="1"), "'s' must be a number"),
        (lambda: scale()(x, s=1, n=9), "'n' is given as both 8 and 9"),
        (lambda: op_from(SCALE)(x, s=1, n=2**31), "'n' must be a number that fits int32"),
        (lambda: op_from(SCALE)(x, s=1, n=1.5), "fits int32"),
        (lambda: scale(dynamic="s")(x, x), "'s' .* is a C scalar"),
        (lambda: scale(block=2048)(x, s=1), "block=2048"),
        (lambda: scale(block=(64, 32))(x, s=1), "over 1024 threads"),
        (lambda: scale(grid=(1, 70000))(x, s=1), r"grid=\(1, 70000\)"),
        (lambda: scale(grid=lambda x: x.size / 8)(x, s=1), "grid=1.0"),
        (lambda: scale(shared=1 << 20)(x, s=1), "shared="),
    ]:
        with pytest.raises(ArgumentError, match=message):
            fw.vjp(lambda _, attempt=attempt: attempt(), x)


@pytest.mark.parametrize(
    ("attempt", "kind", "message"),
    [
        (
            lambda: op_from("__global__ void other() {}"),
            CompileError,
            r"no __global__ .*\['other'\]",
        ),
        (lambda: op_from("kernel.cu"), ArgumentError, r"pass Path\('kernel.cu'\)"),
        (lambda: op_from(Path("absent.cu")), ArgumentError, "cannot read the source.*absent.cu"),
        (lambda: with_body("", '#include "mine.h"'), CompileError, "'mine.h' was not found"),
        (lambda: op_from("__global__ void k(double* x, double* y) {}"), RuleError, "outputs="),
        (lambda: op_from("__global__ void k(float** x) {}"), CompileError, "'x' has the type"),
        (
            lambda: op_from("union U { int n; float* p; }; __global__ void k(U u) {}"),
            CompileError,
            "plain structs",
        ),
        (
            lambda: op_from("template <int N> __global__ void k(float* y) {}"),
            CompileError,
            "'N' needs",
        ),
        (lambda: scale(template={"U": 1}), CompileError, r"template= gives \['U'\]"),
        (lambda: scale(inout=("x",)), RuleError, r"inout= names \['x'\]"),
        (lambda: scale(out=lambda x: (x, x))(X, s=1), RuleError, "declares 2 results"),
        (lambda: adbridge.kernel(SCALE, "k(); int z"), ArgumentError, "not a C\\+\\+ name"),
        (lambda: scale(defines={"A": '1\n#include "z"'}), ArgumentError, "must be one line"),
        (lambda: scale(template=["float>(); //"]), ArgumentError, "template= takes"),
    ],
)
def test_bad_definitions(attempt, kind, message):
    with pytest.raises(kind, match=message):
        attempt()


def test_bare_launcher_checks_its_arrays():
    back, launch = adbridge.kernel(BACKWARD, "back"), {"grid": 8, "block": 1}
    frozen = X.copy()
    frozen.flags.writeable = False
    for args, kind, message in [
        ((8, X, X), ArgumentError, r"takes \(n, dy, y, dx, boost\), but got 3"),
        ((8, X, X, [0], 1), ArgumentError, "'dx' is a list"),
        ((4, X, X[::2], X, 1), ArgumentError, "'y' .* not C-contiguous"),
        ((8, X, X, frozen, 1), CompileError, "writes to 'dx'"),
    ]:
        with pytest.raises(kind, match=message):
            back(*args, **launch)
    assert_close(frozen, X)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y[i] = x[i + 1];", "index 8 of 'x', which has 8 elements"),
        ("y[i * 100000000L] = x[i];", "index 100000000 of 'y'"),
        ("atomicAdd(y + i - 1, x[i]);", "index -1 of 'y'"),
        ("for (int j = 0; j < blockDim.x * 9999; j++) y[j] = x[j];", "of '[xy]'"),
        ("y[i] = *(i % 2 ? x + i : y + i + 8);", "of '[xy]'"),
        (
            "extern __shared__ double s[]; s[i] = x[i]; __syncthreads(); y[i] = s[0];",
            "shared memory",
        ),
    ],
)
@pytest.mark.slow
def test_checked_mode_names_the_argument(body, message):
    with pytest.raises(OutOfBoundsError, match=message):
        with_body(body, checked=True)(X)


def test_checked_mode_passes_a_right_kernel(fw):
    op = scale(checked=True)
    assert_close(fw.grad(lambda x: op(x, s=2).sum())(fw.array(X[:5])), 4 * X[:5])
