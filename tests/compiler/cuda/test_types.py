"""16-bit floats, PyTorch's helpers, and floats that move under other types."""

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import adbridge
from adbridge import NoRuleError
from cuda_ops import gradient, loaded_codes, op_from
from frameworks import assert_close
from referee import C_TYPES, agrees, random, rows_agree, rows_kernel

pytestmark = pytest.mark.slow
T = torch.arange(32)
NARROW = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
PAIRS = {
    torch.float16: """#include <cuda_fp16.h>
    using T2 = half2;
    #define PAIR __floats2half2_rn
    #define FLOATS __half22float2
    #define NARROW(rounding) __float2half_##rounding
    """,
    torch.bfloat16: """#include <cuda_bf16.h>
    using T2 = __nv_bfloat162;
    #define PAIR __floats2bfloat162_rn
    #define FLOATS __bfloat1622float2
    #define NARROW(rounding) __float2bfloat16_##rounding
    """,
}


@NARROW
def test_the_intrinsics(dtype, device):
    def low(x):
        return x[T & ~1]

    def high(x):
        return x[T | 1]

    rows_agree(
        {
            "r = __hfma(v, __hadd(v, w), __hneg(w))": lambda x: x * (x + x[T ^ 1]) - x[T ^ 1],
            "r = __hdiv(__hsub(v, w), __hadd(__habs(w), T(1.f)))": lambda x: (
                (x - x[T ^ 1]) / (x[T ^ 1].abs() + 1)
            ),
            "r = __hmax(v, w) * __hmin(v, T(0.f))": lambda x: x.maximum(x[T ^ 1]) * x.clamp(max=0),
            "r = __hgt(v, w) ? hexp(v) : hsin(v)": lambda x: torch.where(
                x > x[T ^ 1], x.exp(), x.sin()
            ),
            "r = hrsqrt(v * v + T(1.f)) + hlog(hrcp(T(4.f) + v))": lambda x: (
                (x * x + 1).rsqrt() - (4 + x).log()
            ),
            "r = __hfma_relu(v, v, T(-0.3f)) + __hmul_sat(v, w)": lambda x: (
                (x * x - 0.3).relu() + (x * x[T ^ 1]).clamp(0, 1)
            ),
            "r = __high2float(__hfma2(p, p, __lowhigh2highlow(p)))": lambda x: (
                high(x) ** 2 + low(x)
            ),
            "T2 q = p * h2cos(p); q += PAIR(1, v); float2 f = FLOATS(q); r = f.x * f.y": lambda x: (
                (low(x) * low(x).cos() + 1) * (high(x) * high(x).cos() + x)
            ),
            "r = __hmul2(__hgt2(p, PAIR(0, 0)), p).x": lambda x: low(x).relu(),
            "r = __shfl_xor_sync(~0u, p, 2).y * __shfl_down_sync(~0u, v, 1)": lambda x: (
                high(x)[T ^ 2] * x[(T + 1).clamp(max=31)]
            ),
            "r = NARROW(rz)(float(v) * float(w))": lambda x: x * x[T ^ 1],
        },
        random(32, dtype=dtype).clamp(-2, 2),
        device,
        before=PAIRS[dtype],
        start="const T w = x[t ^ 1]; const T2 p = __ldg((const T2*)x + t / 2);",
    )


@pytest.fixture(scope="module", params=[torch.float16, torch.bfloat16], ids=str)
def rounding(request):
    name = str(request.param).removeprefix("torch.")
    source = f"""{PAIRS[request.param]}
    __global__ void k(const float* x, {C_TYPES[request.param]}* y) {{
      y[0] = NARROW(rn)(*x), y[1] = NARROW(rd)(*x), y[2] = NARROW(ru)(*x), y[3] = NARROW(rz)(*x);
    }}"""
    return op_from(source, out=lambda x: adbridge.Spec(4, name), block=1), np.dtype(name)


@given(st.floats(width=32, allow_nan=False))
def test_each_way_of_rounding(rounding, number):
    op, dtype = rounding
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        every, nearest = every.astype(float), float(np.float32(number).astype(dtype))
    down, up = every[every <= number].max(), every[every >= number].min()
    found = op(np.float32([number])).astype(float)
    assert [*found] == [nearest, down, up, down if number > 0 else up]


@NARROW
def test_atomics_and_long_sums(dtype, device):
    source = f"""{PAIRS[dtype]}
    __global__ void k(const T2* x, T2* y) {{ atomicAdd(y + threadIdx.x % 4,
      x[threadIdx.x] * x[0]); }}"""
    op = op_from(source, out=lambda x: adbridge.Spec((4, 2), x.dtype), block=16)
    agrees(op, lambda x: (x * x[0]).view(4, 4, 2).sum(0), random(16, 2, dtype=dtype), device=device)


def test_bfloat16_in_each_framework_is_summed_in_float32():
    source = """__global__ void k(const __nv_bfloat16* x, __nv_bfloat16* y, __nv_bfloat16 by) {
      int i = blockIdx.x * blockDim.x + threadIdx.x;
      y[i] = by * x[0] + x[i];
    }"""
    op, x = op_from(source, grid=8, block=128, values={"by": 2}), np.ones(1024, ml_dtypes.bfloat16)
    grads = (
        gradient(op, x),
        jax.jit(jax.grad(lambda x: op(x).sum()))(x),
        torch.func.grad(lambda x: op(x).sum())(torch.ones(1024, dtype=torch.bfloat16)),
    )
    for grad in grads:
        assert_close(grad, [2048] + [1] * 1023)  # a sum in bfloat16 would stall at 512


TORCH_STYLE = """#include <ATen/ATen.h>
#include <ATen/AccumulateType.h>
#include <ATen/OpMathType.h>
#include <ATen/cuda/Atomic.cuh>
#include <ATen/cuda/detail/KernelUtils.h>
template <typename scalar_t> C10_LAUNCH_BOUNDS_1(64)
__global__ void k(const scalar_t* x, const at::acc_type<scalar_t, true>* weight, scalar_t* y,
                  scalar_t* sums, at::opmath_type<scalar_t> gain, scalar_t shift, int n) {
  static_assert(sizeof(scalar_t) > 2 || std::is_same_v<scalar_t,
    at::Half> || std::is_same_v<scalar_t, c10::BFloat16>);
  CUDA_KERNEL_LOOP(i, n) {
    scalar_t v = __ldg(x + i) * 2 - 0.5f;
    if (v > std::numeric_limits<scalar_t>::lowest() && v != 100) v *= std::exp(-v * v);
    v += shift;
    y[i] = c10::cuda::compat::tanh(gain * v) * weight[i] + WARP_SHFL_XOR(v, 1);
    gpuAtomicAdd(sums + i % 16, v * x[i]);
  }
}"""


@pytest.mark.parametrize("dtype", C_TYPES, ids=str)
def test_pytorchs_helpers(dtype, device):
    def reference(x, weight):
        v = 2 * x - 0.5
        v = v * (-v * v).exp() + 0.25
        return (1.5 * v).tanh() * weight + v[torch.arange(64) ^ 1], (v * x).view(4, 16).sum(0)

    op = op_from(TORCH_STYLE, out=lambda x, _: (x, adbridge.Spec(16, x.dtype)), block=32)
    weight = random(64, dtype=torch.promote_types(dtype, torch.float32), seed=1)
    agrees(
        op, reference, random(64, dtype=dtype), weight, gain=1.5, shift=0.25, n=64, device=device
    )


def test_pytorchs_complex_numbers(device):
    source = """__global__ void k(const c10::complex<double>* x, c10::complex<double>* y) {
      if (threadIdx.x > 7) __trap();
      auto z = x[threadIdx.x];
      z *= z - 2.0;
      y[threadIdx.x] = (1.0 + z) / x[0];
    }"""

    def reference(x):
        z = torch.complex(x[:, 0], x[:, 1])
        z = (1 + z * (z - 2)) / z[0]
        return torch.stack([z.real, z.imag], 1)

    agrees(op_from(source), reference, random(8, 2), device=device)


def test_an_accumulation_type_is_checked():
    op = op_from(TORCH_STYLE, out=lambda x, _: (x, x), block=32)
    with pytest.raises(
        adbridge.ArgumentError, match=r"'weight' .* must be float32, as 'x' is float16"
    ):
        op(np.ones(64, "e"), np.ones(64, "e"), gain=1, shift=0, n=64)


PACKED = """template <class T, class Bits> struct alignas(sizeof(Bits)) Packed {
  static constexpr int N = sizeof(Bits) / sizeof(T);
  T at[N];
  __device__ static Packed load(const void* from) {
    Bits bits = __ldcs((const Bits*)from);
    Packed made;
    memcpy(&made, &bits, sizeof bits);
    return made;
  }
  __device__ void store(void* to) const { __stcg((Bits*)to, *(const Bits*)at); }
};
template <class T, class Bits> __device__ T carried(const T* x, int t, int n) {
  using P = Packed<T, Bits>;
  __shared__ Bits first[32], second[32];
  if (t < n / P::N) first[t] = t % 2 ? ((const Bits*)x)[t] : Bits{};
  __syncthreads();
  if (t < n / P::N) {
    P a = P::load(x + t * P::N), b = *(P*)(first + t);
    for (int i = 0; i < P::N; i++) a.at[i] = float(a.at[i]) * (1 + float(b.at[P::N - 1 - i]));
    *(P*)(second + t) = a;
  }
  __syncthreads();
  return ((T*)second)[t];
}
template <class T, class Bits> __global__ void wide(const T* x, T* y) {
  using P = Packed<T, Bits>;
  P a = P::load(x + threadIdx.x * P::N);
  a.at[0] = float(a.at[0]) * float(a.at[P::N - 1]);
  a.store(y + threadIdx.x * P::N);
}"""


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_floats_carried_as_other_types(dtype, device):
    def reference(size):
        def f(x):
            rows = x.view(-1, size // dtype.itemsize)
            return (rows * (1 + rows.flip(1) * (torch.arange(len(rows))[:, None] % 2))).flatten()

        return f

    sizes = {"int4": 16, "uint2": 8, "double": 8, "float4": 16, "unsigned": 4, "long long": 8}
    table = {f"r = carried<T, {bits}>(x, t, n)": reference(size) for bits, size in sizes.items()}
    rows_agree(table, random(32, dtype=dtype), device, before=PACKED)


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [
        (torch.float32, "uint4"),
        (torch.bfloat16, "int4"),
        (torch.float16, "float4"),
        (torch.float32, "double2"),
    ],
    ids=str,
)
def test_wide_loads_and_stores(dtype, bits, device):
    op = adbridge.cuda_kernel(
        PACKED, "wide", template={"Bits": bits}, out=lambda x: x, grid=1, block=8
    )
    x = random(8, 16 // dtype.itemsize, dtype=dtype)
    agrees(op, lambda x: torch.cat([x[:, :1] * x[:, -1:], x[:, 1:]], 1), x, device=device)


def test_a_view_need_not_be_aligned_on_the_cpu():
    op = adbridge.cuda_kernel(
        PACKED, "wide", template={"Bits": "int4"}, out=lambda x: x, grid=1, block=2
    )
    assert_close(op(np.arange(9, dtype="f")[1:]), [4, 2, 3, 4, 40, 6, 7, 8])


def test_bits_that_only_pass_through(device):
    rows_agree(
        {
            "r = v * __int_as_float(__shfl_xor_sync(~0u, __float_as_int(v), 1))": lambda x: (
                x * x[T ^ 1]
            ),
            "union { float f[2]; long l; } u = {{v, v * v}}; u.l = __shfl_xor_sync(~0u, u.l, 2); "
            "r = u.f[0] * u.f[1]": (lambda x: x[T ^ 2] ** 3),
            "int bits = 0; for (int j = 0; j < t % 5; "
            "j++) if (x[j] > 0) bits = ((const int*)x)[j]; "
            "r = v * __int_as_float(bits)": lambda x: x * last_positive(x),
        },
        random(32).float(),
        device,
    )


def last_positive(x):
    found = [[j for j in range(t % 5) if random(32)[j] > 0] for t in range(32)]
    return torch.stack([x[places[-1]] if places else 0 * x[0] for places in found])


def test_bfloat16_unpacked_by_shifts(device):
    row = """unsigned bits = ((const unsigned*)x)[t / 2];
    r = __uint_as_float(bits << 16) * __uint_as_float(bits & 0xffff0000)"""
    rows_agree({row: lambda x: x[T & ~1] * x[T | 1]}, random(32).bfloat16(), device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_shared_vectors_and_structs(dtype, device):
    before = """struct Point { float x, y; __device__ Point() {} __device__ Point(float x,
    float y) : x(x), y(y) {} };
    struct Tagged { int tag; float value; };
    __shared__ Point outside[32];"""
    rows_agree(
        {
            "__shared__ float3 s[32]; s[t] = make_float3(v, 2, f * f); __syncthreads(); "
            "r = s[31 - t].z * s[t].x": (lambda x: x.flip(0) ** 2 * x),
            "__shared__ Point s[32]; s[t] = Point(v, f * f); __syncthreads(); "
            "outside[t] = s[t ^ 1]; "
            "__syncthreads(); r = outside[t ^ 2].x * outside[t].y": lambda x: (
                x[T ^ 3] * x[T ^ 1] ** 2
            ),
            # One dynamic block, with integers, floats and the input's type in it.
            "extern __shared__ __align__(16) char raw[]; Tagged* a = (Tagged*)raw; "
            "T* b = (T*)(a + 32); "
            "a[t] = {31 - t, f * f}; if (t < n * sizeof(T) / 16) ((int4*)b)[t] = ((const "
            "int4*)x)[t]; __syncthreads(); "
            "Tagged other = a[t ^ 1]; __syncthreads(); a[t] = other; __syncthreads(); "
            "r = a[t].value * float(b[a[t].tag])": (lambda x: x[T ^ 1] ** 2 * x[31 - (T ^ 1)]),
        },
        random(32, dtype=dtype),
        device,
        before=before,
        start="const float f = x[t];",
        shared=32 * 12,
    )


def test_pairs_of_floats_passed_by_value(device):
    """The host's calling convention makes each a vector."""
    before = """struct V { union { float x, r; }; union { float y, g; }; float z; };
    __device__ V minus(V a, V b) { return {{a.x - b.x}, {a.y - b.y}, a.z - b.z}; }"""
    row = "V d = minus(((const V*)x)[t % 8], *(const V*)(x + 29)); r = d.x * d.y * d.z"
    table = {row: lambda x: (x[:24].view(8, 3) - x[29:]).prod(1)[T % 8]}
    rows_agree(table, random(32).float(), device, before=before)


def test_a_test_of_alignment_on_halves(device):
    row = """const T* p = x + t % 5;
    if ((size_t)p % 4) r = p[0] * p[1]; else { __half2 both = *(const __half2*)p;
      r = both.x * both.y; }"""
    rows_agree({row: lambda x: x[T % 5] * x[T % 5 + 1]}, random(32).half(), device)


@pytest.mark.parametrize(
    ("row", "dtype", "message"),
    [
        ("r = __int_as_float(__float_as_int(v) >> 1)", torch.float32, "through an integer"),
        ("r = ((const float*)x)[t / 2] * 2", torch.float16, "reads a float where there is a half"),
        (
            "r = __ushort_as_bfloat16(__float_as_uint(float(v) * 3) >> 16)",
            torch.bfloat16,
            "integer",
        ),
        (
            "extern __shared__ double s[]; float* f = (float*)(s + 32); s[t] = v; f[t] = v; "
            "__syncthreads(); "
            "((int*)(f + 32))[t] = ((int*)f)[t ^ 1]; __syncthreads(); r = s[t] * f[32 + t]",
            torch.float64,
            "bytes that may be double or float",
        ),
    ],
)
def test_what_would_lose_a_derivative_is_refused(row, dtype, message):
    op = rows_kernel([row], dtype=dtype, shared=512)
    with pytest.raises(NoRuleError, match=rf"source\.cu:7: .*{message}"):
        torch.func.grad(lambda x: op(x).sum())(random(32, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_special_functions(dtype, device):
    def gamma(x):
        return x.lgamma().exp() * torch.where((x < 0) & (x.floor() % 2 == 1), -1, 1)

    table = {
        "r = lgamma(v)": torch.lgamma,
        "r = tgamma(v)": gamma,
        "r = lgamma(1 + 300 * v * v)": lambda x: (1 + 300 * x * x).lgamma(),
        "r = erfinv(v / 5)": lambda x: (x / 5).erfinv(),
        "r = erfcinv(1 + v / 5)": lambda x: -(x / 5).erfinv(),
        "r = normcdfinv(exp(-8 * v * v))": lambda x: torch.special.ndtri((-8 * x * x).exp()),
        "T whole; r = modf(v, &whole) * ldexp(v, 3) + fdim(v, T(1))": lambda x: (
            x.frac() * x * 8 + (x - 1).relu()
        ),
        "r = rhypot(v, T(2)) + norm3d(v, 1, v)": lambda x: (
            (x * x + 4).rsqrt() + (2 * x * x + 1).sqrt()
        ),
    }
    x = torch.linspace(-2.7, 3.1, 16, dtype=dtype)
    op = rows_kernel([*table], dtype=dtype, block=16)
    tol = 1e-7 if dtype == torch.float64 else 1e-4  # PyTorch's trigamma has no more digits
    agrees(op, lambda x: torch.stack([f(x) for f in table.values()]), x, tol=tol, device=device)


@pytest.mark.slow
@pytest.mark.parametrize("index", ["i", "(int)x[i] * 8"], ids=["proven", "guarded"])
def test_a_derivative_reads_halves_where_they_are(index):
    op = op_from(
        f"""#include <cuda_fp16.h>
        __global__ void k(const __half* x, const __half2* table, float* y) {{
          const int i = threadIdx.x;
          const float2 pair = __half22float2(table[{index}]);
          y[i] = pair.x * pair.y * (float)x[i];
        }}""",
        out=lambda x, _: adbridge.Spec(x.shape, "float32"),
    )
    x, table = torch.arange(8).half() + 0.5, random(57, 2, dtype=torch.float16)
    rows = torch.arange(8) * (1 if index == "i" else 8)
    agrees(op, lambda x, table: x * table[rows].prod(1), x, table)
    assert all(code.narrowed >= {0, 1} for steps, code in loaded_codes(op) if steps)
    if index != "i":  # the last row would be inside an array of float32
        with pytest.raises(adbridge.OutOfBoundsError, match="'table'"):
            op.vjp_op(x, table[:-1], x.float())
