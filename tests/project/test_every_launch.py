"""Each kind of launch once, from each framework. A report from a GPU starts with these."""

import importlib.util
from functools import cache

import numpy as np
import pytest
import torch

import adbridge
import adbridge_torch
from frameworks import assert_close
from small_kernels import kernel

pytestmark = pytest.mark.slow
X = np.linspace(-1, 1, 64)
SIZES = {"inputs": "x", "outputs": "y", "out": lambda x: x, "grid": 2}


def in_triton():
    pytest.importorskip("triton")
    import triton_kernels

    return adbridge.triton_kernel(triton_kernels.cubes, **SIZES)


def in_cupys_jit():
    from cupyx import jit

    @jit.rawkernel()
    def cubes(x, y):
        y[jit.grid(1)] = x[jit.grid(1)] * x[jit.grid(1)] * x[jit.grid(1)]

    return adbridge.python_kernel(cubes, block=32, **SIZES)


def in_numba():
    if not importlib.util.find_spec("numba_cuda"):
        pytest.skip("it needs numba-cuda")
    from numba import cuda

    @cuda.jit
    def cubes(x, y):
        y[cuda.grid(1)] = x[cuda.grid(1)] ** 3

    return adbridge.python_kernel(cubes, block=32, **SIZES)


def by_reduction():
    op = adbridge.reduction_kernel("T x", "T y", "x * x * x", "a + b", "y = a", "0", "cubes")
    return lambda x: op(x.reshape(64, 1), axis=1)


def in_a_scan():
    op = adbridge.elementwise_kernel("T a, T x", "T y", "y = a * x", "times")
    return lambda x: adbridge.scan(lambda a, _: (op(a, x), None), x, length=2, memory=1 << 10)[0]


CUBES = {
    "CUDA C++": lambda: kernel("y[i] = x[i] * x[i] * x[i];"),
    "loop storage": lambda: kernel(
        "T a = 1; for (int j = 0; j < n / 20; j++) a *= x[i]; y[i] = a;"
    ),
    "shared memory": lambda: kernel(
        "__shared__ T s[32]; s[31 - i % 32] = x[i]; __syncthreads(); "
        "y[i] = x[i] * x[i] * __shfl_xor_sync(~0u, s[i % 32], 31);"
    ),
    "elementwise": lambda: adbridge.elementwise_kernel("T x", "T y", "y = x * x * x", "cubes"),
    "reduction": by_reduction,
    "Triton": in_triton,
    "cupyx.jit": in_cupys_jit,
    "Numba": in_numba,
    "scan": in_a_scan,
}


@cache
def cube(kind):
    return CUBES[kind]()


@pytest.mark.parametrize("kind", CUBES)
def test_a_cube_and_its_gradient(kind, fw):
    y, pull = fw.vjp(cube(kind), fw.array(X))
    assert_close((y, *pull(fw.array(X + 2))), (X**3, 3 * X**2 * (X + 2)))


EXTENSION = """__global__ void k(const double* x, double* y) { y[threadIdx.x] = pow(x[threadIdx.x], 3); }
torch::Tensor cube(torch::Tensor x) {
  auto y = torch::empty_like(x);
  k<<<1, 64>>>(x.data_ptr<double>(), y.data_ptr<double>());
  return y;
}"""  # noqa: E501


@pytest.mark.gpu
def test_an_extension():
    declared = "torch::Tensor cube(torch::Tensor x);"
    ext = adbridge_torch.load_inline("cubes", declared, EXTENSION, functions="cube")
    x = torch.tensor(X, device="cuda", requires_grad=True)
    assert_close(torch.autograd.grad(ext.cube(x).sum(), x)[0], 3 * X**2)


def test_a_launch_on_tensors(device):
    x = torch.tensor(X, device=device, requires_grad=True)
    adbridge.kernel(EXTENSION.splitlines()[0], "k")(x, y := torch.empty_like(x), grid=1, block=64)
    assert_close(torch.autograd.grad(y.sum(), x)[0], 3 * X**2)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["CUDA C++", "loop storage", "Triton"])
def test_in_a_cuda_graph(kind):
    x, graph = torch.ones(64, dtype=torch.float64, device="cuda"), torch.cuda.CUDAGraph()
    op = cube(kind)
    op(x), op.vjp_op(x, x)
    with torch.cuda.graph(graph):
        found = op(x), op.vjp_op(x, x)
    x.copy_(torch.tensor(X))
    graph.replay()
    assert_close(found, (X**3, 3 * X**3))
