"""Only what a kernel reaches can break it; and the C++ that device code uses."""

import numpy as np
import pytest
import torch

import adbridge
from adbridge import CompileError, NoRuleError
from cuda_ops import X, assemble, gradient, op_from
from frameworks import assert_close
from referee import agrees, random, rows_agree

pytestmark = pytest.mark.slow
T = torch.arange(32)

CROWDED = r"""#include <torch/extension.h>
#include <cuda_fp8.h>
#include <mma.h>
#include <vector>
#define OPEN namespace outer { inline namespace v2 {
#define CLOSE } }
#define BOTH(T) \
  __device__ T twice(T v) { return 2 * v; } \
  void launch_twice(at::Tensor t, T) { TORCH_CHECK(t.is_cuda()); }
#define STRING R"(__global__ void k( /* )"
#define TWO /* a comment
  over two lines */ 2
#pragma nv_diag_suppress 177
typedef unsigned long long uint64_t;
static std::vector<at::Tensor> history;
__device__ int calls;
__constant__ float unset[3];
static_assert(sizeof(at::Tensor) == 8);
namespace empty {}
using namespace empty;

OPEN
template <class T> struct Config;
template <> struct Config<double> { static constexpr int width = 8; };
template <> struct Config<__nv_fp8_e4m3> { at::Tensor table; };
constexpr int ALIGNMENT = 16;
enum { FIRST = 1, SECOND };
BOTH(double)

__device__ float power(float v) { asm volatile("ex2.approx.f32 %0, %0;" : "+f"(v)); return v; }
__device__ int power(int v) { return undeclared(v); }
__device__ double power(__nv_fp8_e4m3 v) { return double(v); }
__device__ double power(double v) { return exp2(v); }

class Scale {
  double by;
 public:
  Scale(const at::Tensor& t) : by(t.item<double>()) {}
  std::vector<int> sizes() const { return {1, 2}; }
  void print() const { std::cout << by; }
  __device__ Scale(double by) : by(by) {}
  template <class T> __device__ T operator()(T v) const;
};
template <class T> __device__ T Scale::operator()(T v) const { return by * v; }
struct Unused { cudaStream_t stream; };
__device__ Unused operator*(Unused, Unused) { calls++; return {}; }

__global__ void other(float* y, cudaTextureObject_t texture) {
  nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, 16, float> c;
#pragma unroll 4
  for (int j = 0; j < 4; j++) y[j] = tex1D<float>(texture, j) + unset[j] + missing;
}

template <class T> __global__ void k(const T* x, T* y) {
  alignas(ALIGNMENT) T other = 0;
#pragma unroll
  for (int j = FIRST; j <= SECOND; j++) other += twice(x[threadIdx.x]) / TWO;
#pragma unroll
  if (threadIdx.x < Config<T>::width) y[threadIdx.x] = Scale(3.0)(power(other));
}
CLOSE

void forward(at::Tensor x) {
#pragma omp parallel for
  for (int i = 0; i < 2; i++) outer::k<<<1, 8, 0,
    at::cuda::getCurrentCUDAStream()>>>(x.data_ptr<double>(), 0);
}
TORCH_LIBRARY(ours, m) { m.def("forward", forward); }
"""


def test_a_crowded_file(device):
    agrees(op_from(CROWDED), lambda x: 3 * (2 * x).exp2(), random(8), device=device)


NAMESAKES = {
    "norm": """extern "C" __global__ void norm(const double*, double*);
    __device__ double norm_(double v) { return v * v; }
    extern "C" __global__ void norm(const double* x, double* y) {
      y[blockIdx.x] = norm_(x[blockIdx.x]); }""",
    "square": """namespace ours { __device__ double square(double v) { return v * v; }
    __global__ void square(const double* x, double* y) { y[blockIdx.x] = square(x[blockIdx.x]); }
    }""",
    "power": """template <class T> __device__ T power(T v) { return v * v; }
    template <class T> __global__ void power(const T* x, T* y) { y[blockIdx.x] = power(-*x); }
    template <> __global__ void power<double>(const double* x, double* y) {
      y[blockIdx.x] = power(x[blockIdx.x]); }
    template __global__ void power<float>(const float*, float*);""",
}


@pytest.mark.parametrize("name", NAMESAKES)
def test_a_kernel_with_the_name_of_a_device_function(name, device):
    op = adbridge.cuda_kernel(NAMESAKES[name], name, out=lambda x: x, grid=8, block=1)
    agrees(op, lambda x: x * x, random(8), device=device)
    assemble(op, X)


def test_such_a_kernel_from_a_macro_is_refused_with_the_cure():
    source = """#define KERNEL(f) __global__ void n##f(const double* x, double* y) { *y = *x; }
    KERNEL(orm)"""
    with pytest.raises(CompileError, match="Rename the kernel"):
        adbridge.cuda_kernel(source, "norm", out=lambda x: x, grid=1, block=1)(X)


def test_a_broken_overload_is_refused_once_it_is_called():
    source = """__device__ double f(double v) { return v * v; }
    __device__ float f(float v) { return undeclared(v); }
    __device__ half f(half v) { asm("neg.f16 %0, %0; abs.f16 %0, %0;" : "+h"(v)); return v; }
    template <class T> __global__ void k(const T* x, T* y) { y[blockIdx.x] = f(x[blockIdx.x]); }"""
    op = op_from(source, grid=8, block=1)
    assert_close(gradient(op), 2 * X)
    with pytest.raises(
        CompileError, match=r"source.cu:4: it calls 'f', .*\nsource.cu:2:\d+: error: use of"
    ):
        op(X.astype("f"))
    with pytest.raises(CompileError, match=r"source.cu:3: it has inline PTX"):
        op(X.astype("e"))


@pytest.mark.parametrize(
    ("before", "message"),
    [
        (
            "struct S { cudaStream_t s; double by; };",
            r"(?s)'S' does not compile:\nsource.cu:2:\d+: .*cudaStream_t",
        ),
        (
            "#include <glm/glm.hpp>\nusing S = glm::vec3;",
            r"(?s)unknown type name .S.*from <glm/glm.hpp>, add .* include_dirs=",
        ),
        # Without this overload, the call would silently go to the other.
        (
            "struct S { double by; };\n__device__ double g(float) { return 1; "
            "}\nFAST double g(double v) { return v; }",
            "FAST",
        ),
    ],
)
def test_a_message_points_at_the_cause_and_at_nothing_else(before, message):
    unrelated = "__global__ void other() { unrelated(); }"
    call = "g(x[0])" if "g(" in before else "x[0]"
    entry = f"__global__ void k(const double* x, double* y) {{ S s; *y = {call}; }}"
    source = f"{unrelated}\n{before}\n{entry}"
    with pytest.raises(CompileError, match=message) as caught:
        op_from(source.replace("FAST", "FAST __device__"))(X)
    assert "unrelated" not in str(caught.value)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "using namespace nvcuda::wmma; fragment<accumulator, 16, 16, 16, float> c;"
            "fill_fragment(c, x[0]); store_matrix_sync(y, c, 16, mem_row_major);",
            "wmma::fill_fragment, on tensor cores.*Multiply in a loop",
        ),
        ("*y = tex2D<float>(n, *x, 0);", "tex2D, on a texture.*Pass an array"),
        (
            'asm("mov.f32 %0, %1; neg.f32 %0, %0;" : "=f"(*y) : "f"(*x));',
            "inline PTX.*Write that in CUDA C",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name(body, message):
    source = f"__global__ void k(const float* x, float* y, long n) {{\n\n{body}\n}}"
    op, x = op_from(source, values={"n": 0}), X.astype("f")
    with pytest.raises(CompileError, match=rf"source\.cu:3: it (calls|has) {message}"):
        op(x)
    with pytest.raises(NoRuleError, match=rf"source\.cu:3: it (calls|has) {message}"):
        op.vjp_op(x, x)
    assert adbridge.compiler.warm(op, x, arch="sm_90", order=0)[0].startswith(b"\x7fELF")


@pytest.mark.not_mirrored("the GPU has another form")
def test_a_function_with_a_form_for_each_gpu():
    source = """__device__ float newer(float v) { return __reduce_add_sync(1, 1) * v; }
    #if __CUDA_ARCH__ >= 800
    __device__ float f(float v) { return newer(v) * 2; }
    #else
    __device__ float f(float v) { return v * 3; }
    #endif
    __global__ void k(const float* x, float* y) { *y = f(*x); }"""
    x = np.float32([1])
    assert op_from(source)(x) == [3]
    assert op_from(source, defines={"__CUDA_ARCH__": 800}, block=1)(x) == [2]
    assert adbridge.compiler.warm(op_from(source), x, arch="sm_90", order=0)[0].startswith(
        b"\x7fELF"
    )


@pytest.mark.parametrize("std", ["std", "cuda::std"])
def test_the_standard_library(std, device):
    before = """#include <algorithm>
    #include <array>
    #include <cuda/std/type_traits>
    #include <limits>
    template <class T, STD::enable_if_t<STD::is_floating_point_v<T>,
      int> = 0> __device__ T f(T v) { return v * v; }
    template <class T, STD::enable_if_t<STD::is_integral<T>::value,
      int> = 0> __device__ T f(T v) { return 2; }
    constexpr size_t most(STD::initializer_list<size_t> sizes) { return STD::max(sizes); }
    template <size_t... I> __device__ double product(const double* x,
      STD::index_sequence<I...>) { return (x[I] * ...); }
    """
    table = {
        "r = f(v) * f(t)": lambda x: 2 * x * x,
        "STD::array<T, most({1, 3, 2})> a{v, v * v, 0.3}; "
        "r = *STD::max_element(a.begin(), a.end())": lambda x: x.maximum(x * x).clamp(min=0.3),
        "STD::array<T, 3> a; STD::copy(x, x + 3, a.begin()); STD::reverse(a.begin(), a.end()); "
        "r = a[t % 3] * v": (lambda x: x[2 - T % 3] * x),
        "r = STD::min({v, x[0], T(0.5)}) * STD::clamp(v, -0.5, 0.7)": lambda x: (
            x.minimum(x[0]).clamp(max=0.5) * x.clamp(-0.5, 0.7)
        ),
        "auto [a, b] = STD::make_pair(v, t); STD::tuple<T, int> c{a * a, b}; "
        "r = STD::get<0>(c) * STD::get<1>(c)": (lambda x: x * x * T),
        "T a = v, b = 2; STD::swap(a, b); r = STD::exchange(b, a) * STD::move(b) * product(x, "
        "STD::make_index_sequence<3>())": (lambda x: 2 * x * x[:3].prod()),
        "r = STD::exp(v) * STD::fabs(v) + STD::isnan(v) + STD::pow(v, 2)": lambda x: (
            x.exp() * x.abs() + x * x
        ),
        "r = STD::max(v, -STD::numeric_limits<T>::infinity()) * "
        "STD::numeric_limits<int8_t>::max()": lambda x: 127 * x,
        "using namespace std; r = max(v, T(0)) * sqrt(abs(v)) * "
        "numeric_limits<float>::radix": lambda x: 2 * x.relu() * x.abs().sqrt(),
        "r = STD::accumulate(x, x + t % 4, v, STD::multiplies<T>())": lambda x: (
            x * torch.cat([x.new_ones(1), x[:3].cumprod(0)])[T % 4]
        ),
    }
    rows_agree(table, random(32), device, before=before, defines={"STD": std})


def test_a_source_may_specialise_the_standard_library():
    source = """struct Fixed { int n; };
    namespace std { template <> struct numeric_limits<Fixed> { static constexpr int digits = 7; }; }
    __global__ void k(const double* x, double* y) { *y = std::max(*x,
      1) * std::numeric_limits<Fixed>::digits; }"""
    assert op_from(source, block=1)(np.array([2.0])) == [14]


LIBRARY = {
    "vectors/vectors.hpp": '#pragma once\n#include <cmath>\n#include "detail/vec.hpp"\n#include '
    '"detail/vec.hpp"\n',
    "vectors/detail/vec.hpp": """#pragma once
    #define FUNCTION __host__ __device__ inline
    namespace vectors {
    template <int N, class T> struct vec;
    template <class T> struct vec<3, T> {
      union { T x, r; }; union { T y, g; }; union { T z, b; };
      vec() = default;
      template <class A, class B> FUNCTION vec(A a, B b, T c);
      FUNCTION T& operator[](int i) { return (&x)[i]; }
    };
    using vec3 = vec<3, float>;
    #define OPERATOR +
    #include "operator.inl"
    #undef OPERATOR
    #define OPERATOR *
    #include "operator.inl"
    template <class T> template <class A, class B>
    FUNCTION vec<3, T>::vec(A a, B b, T c) : x(a), y(b), z(c) {}
    using std::sqrt;
    template <class T> FUNCTION T length(vec<3, T> v) {
      T sum = 0;
      #include "loop.inl"
      return sqrt(sum);
    }
    template <class T> std::string to_string(vec<3, T> v) { return std::to_string(v.x); }
    }""",
    "vectors/detail/operator.inl": """template <class T> FUNCTION vec<3,
    T> operator OPERATOR(vec<3, T> a, vec<3, T> b) {
      return {a.x OPERATOR b.x, a.y OPERATOR b.y, a.z OPERATOR b.z};
    }""",
    "vectors/detail/loop.inl": "for (int i = 0; i < 3; i++) sum += v[i] * v[i];",
}


def test_a_header_library(tmp_path, device):
    for name, text in LIBRARY.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    source = """#include <vectors/vectors.hpp>
    using vectors::vec3;
    __global__ void k(const vec3* x, vec3* y, vec3 shift) {
      __shared__ vec3 s[8];
      s[threadIdx.x] = x[threadIdx.x] + shift;
      __syncthreads();
      y[threadIdx.x] = s[7 - threadIdx.x] * vec3(1, 2.0, length(s[threadIdx.x]));
    }"""

    def reference(x):
        s = x + torch.tensor([1, 0, 0.5])
        return s.flip(0) * torch.stack([1 + 0 * s[:, 0], 2 + 0 * s[:, 0], s.norm(dim=1)], 1)

    op = op_from(source, include_dirs=tmp_path)
    agrees(op, reference, random(8, 3).float(), shift=(1, 0, 0.5), device=device)


def test_a_source_may_bring_its_own_part_of_the_standard_library():
    source = """namespace std {
    template <bool, class T = void> struct enable_if {};
    template <class T> struct enable_if<true, T> { using type = T; };
    }
    __global__ void k(const double* x, double* y) { *y = std::enable_if<true, int>::type(*x); }"""
    assert op_from(source, block=1)(np.array([2.5])) == [2]
