"""The far corners of CUDA, with their derivatives. test_like_nvrtc.py has the special values."""

import re

import numpy as np
import pytest
import torch
from scipy import special

import adbridge
from adbridge import CompileError, DeviceAssertionError
from cuda_ops import X, gradient, op_from
from frameworks import assert_close
from referee import rows_agree, rows_kernel

pytestmark = pytest.mark.slow


def test_slopes_of_the_special_functions():
    x = np.linspace(0.3, 23, 8)
    slopes = {
        "j0(v) + j1(v) + jn(3, v)": sum(special.jvp(n, x) for n in (0, 1, 3)),
        "y0(v) + y1(v) + yn(2, v)": sum(special.yvp(n, x) for n in (0, 1, 2)),
        "cyl_bessel_i0(v) + cyl_bessel_i1(-v)": special.ivp(0, x) - special.ivp(1, x),
        "erfcx(v)": 2 * x * special.erfcx(x) - 2 / np.sqrt(np.pi),
        "remainder(7.0, v)": -np.rint(7 / x),
        "frexp(v, &e)": 2.0 ** -np.frexp(x)[1],
        "remquo(v, 2.0, &e) + nextafter(v, 0.0) + logb(v) + scalbln(v, 3)": 10 + 0 * x,
        "sinpi(v) + cospi(v)": np.pi * (np.cos(np.pi * x) - np.sin(np.pi * x)),
        "__dmul_rd(v, v) + __dsqrt_ru(v) + __drcp_rz(v)": 2 * x + 0.5 / np.sqrt(x) - x**-2,
        "v * v * 0.5L + (long double)v": x + 1,
    }
    op = rows_kernel([f"int e; r = {text}" for text in slopes], block=8)
    assert_close(op.jvp_op(x, np.ones(8)), np.stack([*slopes.values()]), 1e-9)
    assert_close(gradient(op, x), sum(slopes.values()), 1e-9)


def test_one_instruction_of_inline_ptx_is_differentiated(device):
    table = {
        'asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(v))': torch.exp2,
        'asm volatile("tanh.approx.f32 %0, %1;" : "=f"(r) : "f"(v))': torch.tanh,
        'asm("fma.rn.f32 %0, %1, %1, %2;" : "=f"(r) : "f"(v), "f"(x[0]))': lambda x: x * x + x[0],
        'asm("ld.global.nc.b32 %0, [%1];" : "=f"(r) : "l"(x + n - 1 - t))': lambda x: x.flip(0),
        'int l; asm("mov.u32 %0, %%laneid;" : "=r"(l)); r = l * v': lambda x: (
            x * torch.arange(8, device=x.device)
        ),
    }
    rows_agree(table, torch.linspace(-1, 1, 8), device)


OTHER_PTX = """__global__ void k(const double* x, double* y) {
  double v = x[threadIdx.x];
  if (%s) asm volatile("{ .reg .pred p; setp.gt.f64 p, %%0, 0.0; selp.f64 %%0, 1.0, 2.0, p; }" : "+d"(v));
  y[threadIdx.x] = v * v;
}"""  # noqa: E501


@pytest.mark.not_mirrored("a GPU's derivative is refused, as its kernel would run that PTX")
def test_other_inline_ptx_is_an_error_only_when_it_is_reached():
    op = op_from(OTHER_PTX % "v < 0")
    assert_close(gradient(op), 2 * X)
    with pytest.raises(DeviceAssertionError, match=r"source\.cu:3.*PTX"):
        op(-X)
    with pytest.raises(CompileError, match=r"source\.cu:3.*PTX"):
        op_from(OTHER_PTX % "true")(X)


def test_a_gpu_derives_a_kernel_whose_launch_never_reaches_its_ptx(cupy):
    op = op_from(OTHER_PTX % "blockDim.x == 64")
    assert_close(op.vjp_op(cupy.array(X), cupy.ones(8)), 2 * X)


@pytest.mark.not_mirrored("the two targets differ on purpose")
def test_a_gpus_derivative_takes_that_gpus_branch(cupy):
    op = op_from("""__global__ void k(const double* x, double* y) {
      #if __CUDA_ARCH__ > 700
        y[threadIdx.x] = 3 * x[threadIdx.x];
      #else
        y[threadIdx.x] = 2 * x[threadIdx.x];
      #endif
    }""")
    x = cupy.ones(8)
    assert_close(op.vjp_op(x, x), op(x))
    assert_close(gradient(op), np.full(8, 2))


def test_large_parameters_get_a_ptx_version_that_allows_them():
    op = op_from("""struct Taps { float w[140]; };
      __global__ void k(const float* x, float* y, Taps t) { y[0] = t.w[0] * x[0] * x[0]; }""",
      block=1)  # fmt: skip
    code = adbridge.compiler.warm(op, np.ones(1, "f"), arch="sm_90", order=2, t=(1.0,) * 140)[-1]
    assert int(re.search(rb"param_0\[(\d+)\]", code)[1]) > 4096
    assert float(re.search(rb"\.version (\S+)", code)[1]) >= 8.1


@pytest.mark.parametrize("end", ["\r", "\r\n", "\n"], ids=repr)
def test_any_line_ending(tmp_path, end):
    lines = ["// a comment", "#define FACTOR \\", "3", "__global__ void k(const double* x,"]
    lines += ["double* y) { y[threadIdx.x] = FACTOR * x[threadIdx.x + 1]; }"]
    (tmp_path / "k.cu").write_bytes(end.join(lines).encode())
    op = op_from(tmp_path / "k.cu")
    assert_close(op(np.ones(9))[:8], np.full(8, 3))
    with pytest.raises(adbridge.OutOfBoundsError, match=r"k\.cu:5"):
        op(X)


def test_a_constant_is_needed_only_by_an_instance_that_reads_it():
    source = """__constant__ float narrow; __constant__ double wide;
      template <class T> __device__ T gain() { return narrow; }
      template <> __device__ double gain<double>() { return wide; }
      template <class T> __global__ void k(const T* x, T* y) { y[0] = x[0] * gain<T>(); }"""
    op = op_from(source, values={"narrow": 2.0}, block=1)
    assert op(np.ones(1, "f")) == 2
    with pytest.raises(adbridge.ArgumentError, match="wide"):
        op(np.ones(1))
    launch, x, y = adbridge.kernel(source, "k"), np.ones(1), np.zeros(1)
    launch(x, y, wide=3.0, grid=1, block=1)
    assert y == 3
    with pytest.raises(adbridge.ArgumentError, match="wide"):
        launch(x, y, narrow=3.0, grid=1, block=1)


def test_a_half_is_atens_under_any_name():
    source = """#include <torch/extension.h>
      template <class U> __device__ U doubled(U v);
      template <> __device__ c10::Half doubled(c10::Half v) { return v + v; }
      template <class in_t> __global__ void k(const in_t* x, in_t* y) { y[0] = doubled(x[0]); }"""
    assert gradient(op_from(source, block=1), np.ones(1, "e")) == 2


def test_a_float_is_exchanged_atomically():
    swap = adbridge.kernel("__global__ void k(float* x) { x[1] = atomicExch(x, 5.f); }", "k")
    swap(x := np.ones(2, "f"), grid=1, block=1)
    assert list(x) == [5, 1]


def test_each_example_of_a_vmap_is_aligned_for_vectors():
    source = "__global__ void k(const float* x, float* y) { y[0] = ((size_t)x | (size_t)y) % 16; }"
    assert not torch.vmap(op_from(source, block=1))(torch.zeros(3, 10)).any()


def test_a_local_struct_that_is_passed_only_if_an_output_is_wanted():
    source = """struct Triple { float at[3]; };
      __device__ Triple made(float v) { return {{v, v * v, v * v * v}}; }
      __device__ void powers(float v, Triple* wanted) {
        if (wanted != nullptr) *wanted = made(v);
      }
      __global__ void k(const float* x, float* y) {
        Triple found;
        powers(x[threadIdx.x], y ? &found : nullptr);
        if (y != nullptr) y[threadIdx.x] = found.at[0] + found.at[1] + found.at[2];
      }"""
    assert_close(gradient(op_from(source), X.astype("f")), 1 + 2 * X + 3 * X**2, 1e-6)
