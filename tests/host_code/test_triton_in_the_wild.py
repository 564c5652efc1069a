"""Sorting, histograms, tuples, descriptors, locks, 8-bit floats and printing."""

import ctypes
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch.autograd import gradcheck, gradgradcheck
from triton.tools.tensor_descriptor import TensorDescriptor

import adbridge
from adbridge_torch import launcher
from frameworks import assert_close
from referee import random


def run(kernel, grid, *args, **keywords):
    launcher(lambda *args: kernel[grid](*args, **keywords))(*args)


@triton.jit
def reorder(x, y, HOW: tl.constexpr):
    at = tl.arange(0, 2)[:, None] * 8 + tl.arange(0, 8)[None, :]
    v = tl.load(x + at)
    if HOW == "sort":
        v = tl.sort(v, descending=True)
    elif HOW == "rows":
        v = v.flip(0)
    else:
        v = tl.flip(v, 1)
    tl.store(y + at, v * v)


@pytest.mark.parametrize(
    "how, dtype, reference",
    [
        ("sort", torch.float64, lambda x: x.sort(descending=True)[0]),
        ("rows", torch.float32, lambda x: x.flip(0)),
        ("columns", torch.float16, lambda x: x.flip(1)),
    ],
)
def test_sort_and_flip(how, dtype, reference):
    x, y = (
        (random(2, 8) * 8).round().add(torch.arange(8) / 16).to(dtype).requires_grad_(),
        torch.empty(2, 8, dtype=dtype),
    )
    run(reorder, (1,), x, y, how)
    seed, expected = torch.arange(16).view(2, 8).to(dtype), reference(x) ** 2
    assert_close(y, expected, 1e-3)
    assert_close(*(torch.autograd.grad(z, x, seed) for z in (y, expected)), 1e-3)


@triton.jit
def count(bins, x, y, n):
    at, each = tl.arange(0, 64), tl.arange(0, 8)
    counts = tl.histogram(tl.load(bins + at, at < n, 0), 8, at < n)
    tl.store(y + each, counts * tl.load(x + each))


def test_histogram():
    bins, x, y = (
        torch.arange(50, dtype=torch.int32) ** 2 % 11,
        random(8).requires_grad_(),
        random(8),
    )
    run(count, (1,), bins, x, y, 50)
    counts = torch.bincount(bins, minlength=11)[:8]
    assert_close((y, *torch.autograd.grad(y.sum(), x)), (counts * x, counts))


class Affine(NamedTuple):
    scale: float
    shift: object


@triton.jit
def with_tuples(arrays, y, shape, affine):
    at = tl.arange(0, 4)
    v = tl.load(arrays[0] + at * shape[1][0], at < shape[0]) * tl.load(
        arrays[1] + at, at < shape[0]
    )
    tl.store(y + at, v * affine.scale + tl.load(affine.shift), at < shape[0])


def test_tuples():
    def f(a, b, shift):
        y = torch.empty_like(b)
        run(with_tuples, (1,), (a, b), y, (3, (2, 1)), Affine(0.5, shift))
        return y

    a, b, shift = inputs = [random(n, seed=n).requires_grad_() for n in (6, 3, 1)]
    assert_close(f(*inputs), a[::2] * b / 2 + shift)
    assert gradcheck(f, inputs)


@triton.jit
def with_descriptors(x, y):
    corner = [tl.program_id(0) * 4, 0]
    v = x.load(corner)
    y.store(corner, v * v + tl.sum(v))


def test_descriptors_from_the_host():
    @launcher
    def f(x):
        y = torch.empty_like(x)
        with_descriptors[(2,)](*(TensorDescriptor.from_tensor(z, [4, 8]) for z in (x, y)))
        return y

    x = random(6, 4).requires_grad_()
    assert_close(f(x), torch.cat([part * part + part.sum() for part in x.split(4)]))
    assert gradcheck(f, x)


@triton.jit
def under_a_lock(x, total, lock, count):
    at = tl.arange(0, 4)
    v = tl.load(x + (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * 4 + at)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    if tl.load(count) == 0:
        tl.atomic_xchg(count, 1)
    else:
        v *= tl.load(total + at)
    tl.store(total + at, v)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


def test_a_product_under_a_lock():
    def f(x):
        total, state = torch.empty(4, dtype=x.dtype), torch.zeros(2, dtype=torch.int32)
        run(under_a_lock, (3, 2), x, total, state, state[1:])
        assert state.tolist() == [0, 1]
        return total

    x = random(6, 4).requires_grad_()
    assert_close((f(x), f(x.detach())), (x.prod(0), x.prod(0)))
    assert gradcheck(f, x)
    assert gradgradcheck(f, x, fast_mode=True)


def test_a_lock_that_nobody_frees_is_no_hang():
    state = torch.ones(2, dtype=torch.int32)
    with pytest.raises(adbridge.Error, match="waits for a later program"):
        run(under_a_lock, (2,), random(2, 4), random(4), state, state[1:])


@triton.jit
def requantise(x, scale, y, bits, back, N: tl.constexpr):
    at = tl.arange(0, N)
    v = (tl.load(x + at).to(tl.float32) * tl.load(scale)).to(y.dtype.element_ty)
    tl.store(y + at, v)
    tl.store(bits + at, v.to(tl.uint8, bitcast=True))
    tl.store(back + at, at.to(tl.uint8).to(y.dtype.element_ty, bitcast=True).to(tl.float32))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_8_bit_float(dtype):
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    y, bits, back = torch.empty_like(every), torch.empty(256, dtype=torch.uint8), torch.empty(256)
    most, is_number = torch.finfo(dtype).max, ~every.float().isnan()
    for factor in 1, 0.75, 1.0625, 0.3:
        run(requantise, (1,), every, torch.tensor([factor]).float(), y, bits, back, 256)
        expected = (every.float() * factor).clamp(-most, most).to(dtype)
        np.testing.assert_array_equal(y.float(), expected.float())
        assert torch.equal(bits[is_number].view(dtype).float(), expected[is_number].float())
    np.testing.assert_array_equal(back, every.float())


def test_a_gradient_passes_through_8_bit_floats_as_through_pytorchs_casts():
    x, scale = (
        torch.tensor([1.0, 2.5, -3, 0.25]).to(torch.float8_e4m3fn),
        torch.tensor([1.3], requires_grad=True),
    )
    y, others = torch.empty_like(x), (torch.empty(4, dtype=torch.uint8), torch.empty(4))
    run(requantise, (1,), x, scale, y, *others, 4)
    assert torch.autograd.grad(y.float().sum(), scale)[0].item() == 0.75
    on_numpy = np.zeros(4, ml_dtypes.float8_e4m3fn)
    given = x.float().numpy().astype(on_numpy.dtype), scale.detach().numpy(), on_numpy
    adbridge.kernel(requantise)(*given, *(z.detach().numpy() for z in others), 4, grid=1)
    assert on_numpy.astype(float).tolist() == y.tolist()


@triton.jit
def talks(x, y):
    at = tl.arange(0, 2)
    v = tl.load(x + at)
    tl.device_print('100% of "v"', v)
    tl.device_print("id", tl.program_id(0) - 3)
    tl.store(y + at, v * v)


def test_device_print_prints_once_and_not_in_the_backward(capfd):
    x, y = torch.tensor([1.5, -2], requires_grad=True), torch.empty(2)
    run(talks, (1,), x, y)
    y.sum().backward()
    ctypes.CDLL(None).fflush(None)
    assert sorted(capfd.readouterr().out.splitlines()) == [
        "pid (0, 0, 0) idx () id: -3",
        'pid (0, 0, 0) idx (0) 100% of "v": 1.500000',
        'pid (0, 0, 0) idx (1) 100% of "v": -2.000000',
    ]
    assert x.grad.tolist() == [3, -4]
