"""Accessors, variables, `void*`, structs, enums, templates, and JAX's 32-bit indices."""

import pickle

import jax
import numpy as np
import pytest
import torch

import adbridge
from adbridge import ArgumentError, CompileError, Spec
from cuda_ops import X, op_from
from frameworks import assert_close
from referee import agrees, random

pytestmark = pytest.mark.slow

ACCESSORS = """#include <torch/extension.h>
template <class Row> __device__ auto dot(Row a, at::TensorAccessor<double, 1,
  at::RestrictPtrTraits, int> b) {
  double sum = 0;
  for (int j = 0; j < a.size(0); j++) sum += a[j] * b[j];
  return sum;
}
template <typename scalar_t> __global__ void k(
    const torch::PackedTensorAccessor32<scalar_t, 3, torch::RestrictPtrTraits> x,
    at::GenericPackedTensorAccessor<double, 2, at::RestrictPtrTraits, int> weight,
    at::TensorAccessor<int64_t, 1> order,
    torch::PackedTensorAccessor64<scalar_t, 2> y) {
  const int b = blockIdx.x, i = threadIdx.x;
  if (i < y.size(1)) y[b][i] += dot(x[b][order[i]],
    weight[i]) * x.data()[x.stride(0) + x.stride(1)];
}"""


@pytest.mark.parametrize("role", ["outputs", "inout"])
def test_accessors(role, device):
    op = op_from(
        ACCESSORS,
        **{role: "y"},
        out=lambda x, *_: Spec(x.shape[:2], x.dtype),
        grid=lambda x, *_: x.shape[0],
    )

    def reference(x, weight, order, y=0):
        return y + (x[:, order] * weight).sum(2) * x[1, 1, 0]

    start = [random(2, 3, seed=2)] * (role == "inout")
    agrees(
        op,
        reference,
        random(2, 3, 4),
        random(3, 4, seed=1),
        torch.tensor([2, 0, 0]),
        *start,
        device=device,
    )
    with pytest.raises(
        ArgumentError, match=r"'weight' is float64\[12\], but its accessor needs 2 axes"
    ):
        op(np.ones((2, 3, 4)), np.ones(12), np.zeros(3, int), *(x.numpy() for x in start))


def test_a_bare_kernel_takes_accessors():
    y, x = np.zeros((2, 3)), np.arange(24.0).reshape(2, 3, 4)
    adbridge.kernel(ACCESSORS, "k")(x, np.ones((3, 4)), np.arange(3), y, grid=2, block=4)
    assert_close(y, 16 * x.sum(2))


def test_an_array_too_large_for_its_accessor_is_refused():
    op = op_from(ACCESSORS, outputs="y", out=lambda x, *_: Spec(x.shape[:2], x.dtype))
    shapes = ((2**11, 2**10, 2**10), float), ((3, 4), float), ((3,), int)
    with pytest.raises(ArgumentError, match=r"'x' has 2147483648 elements.*Accessor64"):
        jax.eval_shape(op, *(jax.ShapeDtypeStruct(*x) for x in shapes))


VARIABLES = """struct Settings { int shift; float gain; };
namespace { __constant__ double step; }
extern __constant__ double taps[3];
__constant__ double taps[3], fixed[2] = {5, 7};
namespace tables { __device__ double2 pairs[2] = {{0, 0}}; }
__constant__ Settings settings;
__constant__ double unused[9];
__device__ double tap(int j) { return taps[j] * step; }
__device__ double plain(double step) { return step * fixed[1]; }
__global__ void k(const double* x, double* y) {
  const int i = threadIdx.x;
  for (int j = 0; j < 3; j++) y[i] += tap(j) * x[(i + j + settings.shift) % 8];
  y[i] = plain(y[i]) * tables::pairs[i % 2].y * settings.gain;
}
void set(double2* from) { cudaMemcpyToSymbol(tables::pairs, from, 32); }"""


def filtered(x, step, taps, pairs):
    sums = sum(taps[j] * step * x.roll(-j - 1) for j in range(3))
    return 7 * sums * pairs[:, 1].repeat(4) * 0.5


def test_variables_are_parameters(device):
    op = op_from(VARIABLES, dynamic="step", checked=True)
    args = random(8), torch.tensor(0.3, dtype=float), random(3, seed=1), random(2, 2, seed=2)
    agrees(op, filtered, *args, settings=(1, 0.5), device=device)


def test_a_bare_kernel_with_variables_survives_a_pickle():
    kernel, y = pickle.loads(pickle.dumps(adbridge.kernel(VARIABLES, "k"))), np.zeros(8)
    taps, pairs = np.array([1.0, 2, 3]), np.array([[0, 4.0], [0, 5]])
    kernel(X, y, 0.3, taps, pairs, 1, 0.5, grid=1, block=8)
    assert_close(y, filtered(torch.tensor(X), 0.3, taps, torch.tensor(pairs)))


@pytest.mark.parametrize(
    ("before", "body", "message"),
    [
        (
            "__constant__ double c[4];",
            "*y = sizeof(c) * c[0];",
            r"source.cu:2:\d+: 'c' becomes a parameter, so sizeof",
        ),
        (
            "__device__ double c[4];",
            "c[threadIdx.x % 4] = *x; *y = c[1];",
            "source.cu:2: it writes to the global variable c",
        ),
        (
            "__device__ int c;",
            "*y = atomicAdd(&c, 1);",
            "source.cu:2: it writes to the global variable c",
        ),
        (
            "__device__ int c; void f() { cudaMemcpyToSymbol(c, 0, 4); }",
            "*y = c++;",
            "both host code and the kernel",
        ),
        (
            "__constant__ double x; __device__ double f() { return x; }",
            "*y = f();",
            "'x' becomes a parameter, and another",
        ),
    ],
)
def test_variables_that_cannot_be_parameters(before, body, message):
    with pytest.raises(CompileError, match=message):
        op_from(f"{before}\n__global__ void k(const double* x, double* y) {{ {body} }}")(X)


UNTYPED = """enum class Mode : unsigned char { SQUARE, CUBE = 3 };
struct Base { int n; void* __restrict__ x; };
struct Params : Base { Mode mode; const void* bias; void* y; };
template <int THREADS, class In> struct Traits { using Input = In;
  static constexpr int threads = THREADS; };
template <class T> struct Power { __device__ static T of(T v, Mode m) {
  return m == Mode::CUBE ? v * v * v : v * v; } };
__device__ float half_of(float v) { return v / 2; }
template <class Traits, template <class> class F, float (*last)(float),
  class = std::enable_if_t<(Traits::threads > 1)>>
__global__ void k(const __grid_constant__ Params p) {
  using T = typename Traits::Input;
  for (int i = threadIdx.x; i < p.n; i += Traits::threads)
    ((T*)p.y)[i] = last(F<float>::of(((T*)p.x)[i], p.mode)) + (p.bias ? *(const float*)p.bias : 0);
}"""


def untyped(kind):
    template = [f"Traits<8, {kind}>", "Power", "&half_of"]
    return op_from(
        UNTYPED, template=template, outputs="p.y", values=lambda x, _: {"p.n": x.size, "p.mode": 3}
    )


@pytest.mark.parametrize(
    ("kind", "dtype"), [("float", torch.float32), ("at::BFloat16", torch.bfloat16)]
)
def test_void_pointers_enums_and_templates(kind, dtype, device):
    op, x = untyped(kind), random(20, dtype=dtype)
    agrees(op, lambda x, bias: x**3 / 2 + bias, x, random(1).float(), device=device)
    assert_close(op(x.to(device), None), x.float() ** 3 / 2, 1e-2)


@pytest.mark.parametrize("dtype", ["float64", "int32"])
def test_a_void_pointer_to_another_dtype_is_refused(dtype):
    with pytest.raises(
        CompileError,
        match=f"source.cu:[0-9]+: it takes 'p.x' to hold float32, but that array is {dtype}",
    ):
        untyped("float")(np.ones(8, dtype), None)


GATHER = """__global__ void k(const float* x, const int64_t* index, const uint64_t* times,
float* y) {
  y[threadIdx.x] = x[index[threadIdx.x] + 3] * times[threadIdx.x];
}"""


@pytest.mark.parametrize("checked", [False, True])
def test_jax_without_x64_passes_32_bit_indices(checked):
    op = op_from(GATHER, block=4, checked=checked)
    with jax.enable_x64(False):
        x, index, times = (
            jax.numpy.ones(4),
            jax.numpy.array([-3, 0, 0, -1]),
            np.uint32([1, 2, 3, 2**31]),
        )
        assert index.dtype == np.int32
        grad = jax.grad(lambda x: op(x, index, times).sum())
        for found in grad(x), jax.jit(grad)(x), jax.vmap(grad)(x[None])[0]:
            assert_close(found, [1, 0, 2**31, 5])


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_jax_without_x64_is_told_how_to_get_64_bit_results(dtype):
    op = op_from(
        "__global__ void k(const float* x, long* y) { *y = 1; }", out=lambda x: Spec(1, dtype)
    )
    with jax.enable_x64(False), pytest.raises(adbridge.Error, match="jax_enable_x64"):
        op(jax.numpy.ones(4))
