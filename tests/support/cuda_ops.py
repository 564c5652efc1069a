"""CUDA sources and helpers that several of the compiler's test files use."""

from unittest import mock

import numpy as np

import adbridge
from adbridge import tape
from adbridge._ops.op import definition_of
from adbridge.compiler._driver.triton import TritonFunction
from adbridge.compiler._ops.modes import PULLBACK
from adbridge.compiler._runtime.gpu_plan import GpuPlan

X = np.linspace(0.5, 4, 8)
SCALE = """template <class T> __global__ void k(const T* x, T* y, int n, T s) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = s * x[i] * x[i];
}"""


def op_from(source, **options):
    return adbridge.cuda_kernel(
        source, "k", **{"out": lambda x, *_: x, "grid": 1, "block": 8} | options
    )


def scale(**options):
    sizes = {"values": lambda x, *_: {"n": x.size}, "grid": lambda x, *_: -(-x.size // 8)}
    return op_from(SCALE, **sizes | options)


def gradient(f, x=X):
    return tape.grad(lambda x: f(x).sum())(x)


def plan_of(op, *inputs, **static):
    """The pullback's, for a GPU."""
    return definition_of(op).implementation.invocation(inputs, static).gpu_plan(PULLBACK, 90)


def cubins(op, *args, **options):
    """What a GPU would load for the kernel, and for each derivative."""
    found, built, compiled = [], GpuPlan.built, TritonFunction.compiled

    def noted(*given):
        found.append((code := built(*given)).binary)
        return code

    def by_triton(*given):
        found.append((made := compiled(*given)).cubin)
        return made

    with (
        mock.patch.object(GpuPlan, "built", noted),
        mock.patch.object(TritonFunction, "compiled", by_triton),
    ):
        adbridge.compiler.warm(op, *args, arch="sm_90", **options)
    return found


def assemble(op, *args, **options):
    """Has NVRTC or Triton make machine code of all that. Gives the derivatives' PTX."""
    assert all(cubin.startswith(b"\x7fELF") for cubin in cubins(op, *args, **options))
    derivatives = adbridge.compiler.warm(op, *args, arch="sm_90", **options)[1:]
    assert not any(b"malloc" in ptx for ptx in derivatives)
    return derivatives


PUBLISHED = """// Ünïcode in a comment; a brace { and a quote ".
#include <torch/extension.h>
#include "ATen/cuda/CUDAContext.h"
#include <cuda_runtime.h>
#include <stdio.h>
#include "near.cuh"
#include <far.h>
#include "near.cuh"
using at::Half;
using namespace torch::indexing;
#define CHECK(x) \\
  TORCH_CHECK(x.is_cuda(), #x " must be on a GPU")
static std::vector<int> history;
/*
#include "absent.h"
*/
#if 0
#include "absent.h"
#endif
template <typename scalar_t>
__global__ void other(torch::PackedTensorAccessor32<scalar_t, 2> t) { t[0][0] = at::native::f(); }

extern "C" {
__global__ void k(const double* __restrict__ x, double* __restrict__ y) {
  assert(blockDim.x == 8);
  const int forward = threadIdx.x;
  y[forward] = NEAR(x[forward]) * far::gain * GAIN;
}
}

torch::Tensor forward(torch::Tensor x) {
  CHECK(x);
  auto y = torch::empty_like(x);
  k<<<1, 8>>>(x.data_ptr<double>(), y.data_ptr<double>());
  return y;
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("forward", &forward, "docs"); }
"""


def write_project(folder, encode=str.encode):
    (folder / "include").mkdir(parents=True, exist_ok=True)
    for name, text in {
        "main.cu": PUBLISHED,
        "near.cuh": "#pragma once\n#define HD __host__ __device__\nstatic inline HD double\n"
        "square(double x) { return x * x; }\n#define NEAR square\nvoid launch(cudaStream_t);\n",
        "include/far.h": "#ifndef FAR\n#define FAR\n"
        "namespace far { constexpr int gain = 3; }\n#endif",
    }.items():
        (folder / name).write_bytes(encode(text))
    return op_from(folder / "main.cu", include_dirs=[folder / "include"], defines={"GAIN": 0.5})


BACKWARD = """
__global__ void k(const double* x, double* y) { y[threadIdx.x] = exp(x[threadIdx.x]); }
__global__ void back(int n, double* dy, double* y, double* dx, float boost) {
  int i = blockIdx.x;
  if (i < n) dx[i] += boost * dy[i] * y[i];
}"""


def loaded_codes(op):
    """The CPU code that the op has run so far, each with its steps of differentiation."""
    kernel = definition_of(op).implementation
    programs = kernel.programs.values() if hasattr(kernel, "programs") else [kernel.program]
    codes = (pair for program in programs for pair in program._cpu_codes.items())
    return [(steps, code) for (_, steps, _), code in codes if not code.watched]
