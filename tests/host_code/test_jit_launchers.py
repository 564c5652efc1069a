"""`launcher`, for Python that launches the kernels of Numba and of `cupyx.jit`."""

import math

import cupy
import jax
import numpy as np
import pytest
import torch
from cupyx import jit
from numba import cuda
from torch.autograd import gradgradcheck

import adbridge
from adbridge_torch import launcher
from frameworks import assert_close, python
from referee import random

pytestmark = pytest.mark.slow


@cuda.jit
def scaled_sine(x, y, by):
    i = cuda.grid(1)
    if i < len(x):
        y[i] = by * math.sin(x[i])


@cuda.jit
def times_cosine(x, g):
    i = cuda.grid(1)
    if i < len(x):
        g[i] *= 2 * math.cos(x[i])


@jit.rawkernel()
def square(x, y):
    y[jit.grid(1)] = x[jit.grid(1)] * x[jit.grid(1)]


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        y = torch.empty(len(x), dtype=x.dtype, device="cuda")
        stream = cuda.external_stream(torch.cuda.current_stream().cuda_stream)
        scaled_sine[1, 32, stream](cuda.as_cuda_array(x.detach()), cuda.as_cuda_array(y), 2)
        cuda.synchronize()
        return y

    @staticmethod
    def backward(ctx, g):
        g = g.clone()
        times_cosine.forall(len(g))(ctx.saved_tensors[0].detach(), g)
        return g


@pytest.mark.parametrize("backward", ["own", "derived"])
def test_a_function_around_numbas_kernels(backward):
    f, x = launcher(Sine.apply, backward=backward), random(10).requires_grad_()
    assert_close(torch.autograd.grad(f(x[::2]).sum(), x)[0][::2], 2 * x[::2].cos())
    assert backward == "own" or gradgradcheck(f, x[::2])


def test_both_libraries_in_one_function_from_jax():
    @launcher
    def f(x):
        y, z = torch.empty_like(x), torch.empty_like(x)
        square((1,), (len(x),), (cupy.asarray(x), cupy.asarray(y)))
        square[1, len(x)](y, z)
        return Sine.apply(z)

    x = np.linspace(0, 1, 5, dtype="f")
    found = jax.jit(jax.grad(lambda x: adbridge.from_torch(f)(x).sum()))(x)
    assert_close(found, 8 * x**3 * np.cos(x**4), 1e-5)


def test_numbas_own_arrays_are_refused():
    with pytest.raises(adbridge.RuleError, match=r"numba\.cuda\.to_device.*Make a tensor"):
        launcher(lambda x: cuda.to_device(x))(random(2))


def test_a_module_whose_signatures_need_a_gpu_is_imported_in_a_launcher(tmp_path):
    (tmp_path / "theirs.py").write_text("""
from numba import cuda
@cuda.jit("float32(float32)", device=True)
def rounded(v): return v
@cuda.jit("void(float64[:], float32)")
def add(x, by): x[0] = rounded(x[0]) + by
def run(x):
    add[1, 1](x, 0.1)
    return x""")
    found = python(
        "-c",
        f"""
import importlib, sys, torch, adbridge_torch
sys.path.insert(0, {str(tmp_path)!r})
theirs = adbridge_torch.launcher(importlib.import_module)("theirs")
print(adbridge_torch.launcher(theirs.run)(torch.tensor([1 / 3], dtype=torch.float64)).item())""",
    )
    assert float(found.stdout) == np.float32(1 / 3) + np.float32(0.1)
