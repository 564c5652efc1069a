"""A function in `rules=` computes in 16 bits, but the gradients around it are summed in 32."""

import numpy as np
import pytest

import adbridge
from adbridge import NoRuleError, tape
from frameworks import assert_close

COUNT = 4096  # in float16, a sum of ones stops at 2048
BY_VALUE = """
__device__ T f(T v, T w) { return v * w; }
__device__ int f_forward(T v, T w, T& y) { return y = v * w, 0; }
__device__ void f_reverse(int, T v, T& dv, T w, T& dw, T dy) { dv += w * dy, dw += v * dy; }
#define CALL(i) f(x[i], w[1])"""
BY_POINTER = """
__device__ T f(T v, const T* w, int at) { return v * w[at]; }
__device__ int f_forward(T v, const T* w, int at, T& y) { return y = v * w[at], 0; }
__device__ void f_reverse(int, T v, T& dv, const T* w, T* dw, int at, T dy) {
  dv += w[at] * dy, atomicAdd(dw + at, v * dy);
}
#define CALL(i) f(x[i], w, blockDim.y)"""
BY_REFERENCE = """
__device__ T f(T v, const T& w) { return v * w; }
__device__ int f_forward(T v, const T& w, T& y) { return y = v * w, 0; }
__device__ void f_reverse(int, T v, T& dv, const T& w, T& dw, T dy) { dv += w * dy, dw += v * dy; }
#define CALL(i) f(x[i], w[1])"""
LOOP = """
__global__ void k(const T* x, const T* w, T* y, int n) {
  for (int i = 0; i < n; i++) y[i] = CALL(i);
}"""


def gradients(functions, kind="__half", dtype="float16"):
    op = adbridge.cuda_kernel(
        f"using T = {kind};{functions}{LOOP}",
        "k",
        rules={"f": ("f_forward", "f_reverse")},
        out=lambda x, w: x,
        grid=1,
        block=1,
    )
    x, w = np.ones(COUNT, adbridge.Spec((), dtype).dtype), np.array([5, 3]).astype(dtype)
    return tape.vjp(lambda x, w: op(x, w, n=COUNT), x, w)[1](x)


@pytest.mark.parametrize(
    "functions", [BY_VALUE, BY_POINTER, BY_REFERENCE], ids=["value", "pointer", "reference"]
)
@pytest.mark.parametrize(("kind", "dtype"), [("__half", "float16"), ("__nv_bfloat16", "bfloat16")])
def test_a_long_sum_does_not_stall(functions, kind, dtype):
    found = [x.astype(float) for x in gradients(functions, kind, dtype)]
    assert_close(tuple(found), (np.full(COUNT, 3), [0, COUNT]))


def test_halves_under_another_type_are_refused():
    disguised = BY_POINTER.replace("const T* w", "const float* w").replace("T* dw", "float* dw")
    with pytest.raises(NoRuleError, match="under another type"):
        gradients(
            disguised.replace("x[i], w,", "x[i], (const float*)w,").replace("blockDim.y", "0")
        )
