"""`numba.cuda.jit` functions. Numba's simulator gives the values, and PyTorch the derivatives."""

import cmath
import ctypes
import math
import os
import pickle
import subprocess
import sys
from collections import namedtuple
from functools import cache

import jax
import numba_kernels as kernels
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numba import cuda, float32
from numba.cuda import libdevice
from numba.cuda import random as numbas_random

import adbridge
from adbridge import (
    ArgumentError,
    CompileError,
    DeviceAssertionError,
    OutOfBoundsError,
    RaceError,
    Spec,
    tape,
)
from forcing import as_if_large
from frameworks import assert_close
from referee import agrees, random

pytestmark = pytest.mark.slow


def op_of(f, inputs="x", outputs="y", **options):
    options = {"out": lambda x, *_: x, "grid": 1, "block": 8} | options
    return adbridge.python_kernel(f, inputs=inputs.split(), outputs=outputs.split(), **options)


@cache
def simulated():
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}
    return pickle.loads(
        subprocess.check_output([sys.executable, kernels.__file__], env=environment)
    )


@pytest.mark.parametrize("name", kernels.launches())
def test_a_launch_gives_what_the_simulator_does(name):
    grid, block, shared, args = kernels.launches()[name]
    adbridge.kernel(getattr(kernels, name))(*args, grid=grid, block=block, shared=shared)
    for found, expected in zip(args, simulated()[name], strict=True):
        assert_close(np.asarray(found), np.asarray(expected), 1e-5 if name == "product" else 1e-10)


def language(x, scale, limits):
    i = torch.arange(len(x))
    c, s = math.cos(0.5), math.sin(0.5)
    a, b = x[:, 0] * c - x[:, -1] * s, x[:, 0] * s + x[:, -1] * c
    own = torch.stack([w * x[:, 1].roll(k) for k, w in enumerate(kernels.WEIGHTS)], 1)

    def total(rows):
        return (rows / torch.arange(1, rows.shape[1] + 1)).sum(1)

    columns = [
        scale * total(x[:, 1:]) + total(own) + total(x[::2, i % 4].T),
        a.clamp(*limits) ** 2 + b.abs() ** 1.5 + x[i - 1, i // 3],
        2 * a * b / (1 + a.hypot(b)) + a.atan2(b) + a.erf() + (b * b).log1p(),
    ]
    return torch.stack(columns, 1)


def bins(x, which):
    zeros = x.new_zeros(5)
    sums = [zeros.index_add(0, which, v) for v in (x**2, -x.tanh())]
    return torch.stack(sums, 1), torch.stack([(x**2)[which == n].amax() for n in range(5)])


def heat(u, rate):
    for _ in range(4):
        before, u = u, u + rate * (u.roll(1) - 2 * u + torch.cat([u[1:], 0 * u[:1]])).tanh()
    return u, before


LIMITS = {"limits": (-0.5, 1)}
CASES = {
    "language": (
        {
            "inputs": "x scale",
            "out": lambda x, _: Spec((10, 3), x.dtype),
            "grid": 2,
            "values": LIMITS,
        },
        lambda x, scale: language(x, scale, **LIMITS),
        [random(10, 4), random()],
    ),
    "product": (
        {
            "inputs": "a b",
            "outputs": "c",
            "out": lambda *_: Spec((5, 9), "f"),
            "grid": 2,
            "block": (8, 8),
        },
        torch.matmul,
        [random(5, 11, dtype=torch.float32), random(11, 9, dtype=torch.float32)],
    ),
    "bins": (
        {
            "inputs": "x which",
            "outputs": "sums peaks counts",
            "out": lambda *_: (Spec((5, 2), "d"), Spec(5, "d"), Spec(5, "i")),
            "grid": 2,
        },
        bins,
        [random(50), torch.arange(50) * 7 % 5],
    ),
    "norms": (
        {"grid": 2, "block": 16, "shared": 256},
        lambda x: x / x.norm(dim=1, keepdim=True),
        [random(2, 16)],
    ),
    "heat": (
        {
            "inputs": "u rate",
            "outputs": "u spare",
            "inout": "u",
            "out": lambda u, _: (u, u),
            "grid": 3,
            "values": {"steps": 4},
        },
        heat,
        [random(20), random() / 4],
    ),
    "softmax": (
        {"grid": 3, "block": 32},
        lambda x: (x > 0).sum(1, keepdim=True) * x.softmax(1),
        [random(3, 32)],
    ),
}


def test_extrema_that_skip_nan_and_a_choice_by_an_integer(device):
    @cuda.jit
    def extrema(x, y):
        i, best = cuda.grid(1), cuda.shared.array(2, x.dtype)
        if i < 2:
            best[i] = math.nan
        cuda.syncthreads()
        offer = cuda.selp(i & 2, math.nan, x[i])
        cuda.atomic.nanmax(best, 0, offer)
        cuda.atomic.nanmin(best, 1, offer)
        cuda.syncthreads()
        y[i] = x[i] * best[i % 2]

    def reference(x):
        offers = x[[0, 1, 4, 5]]
        return x * torch.stack([offers.max(), offers.min()]).repeat(4)

    agrees(op_of(extrema), reference, random(8), device=device)


def test_libdevice_functions_with_several_results_or_with_bits(device):
    @cuda.jit
    def waves(x, y):
        i = cuda.grid(1)
        (s, c), (_, of_pi) = libdevice.sincos(x[i]), libdevice.sincospi(x[i])
        y[i] = s * c + of_pi * libdevice.sad(libdevice.hadd(4, 9), 1, 2)

    @cuda.jit
    def halves(x, bits, back):
        i = cuda.grid(1)
        bits[i] = libdevice.float2half_rn(x[i])
        back[i] = libdevice.half2float(bits[i])

    agrees(
        op_of(waves),
        lambda x: (2 * x).sin() / 2 + 7 * (math.pi * x).cos(),
        random(8),
        device=device,
    )
    x, bits, back = np.linspace(-3, 4.1, 8, dtype="f"), np.zeros(8, "h"), np.zeros(8, "f")
    adbridge.kernel(halves)(x, bits, back, grid=1, block=8)
    assert bits.tolist() == x.astype("e").view("h").tolist()
    assert back.tolist() == x.astype("e").tolist()


@pytest.mark.parametrize("name", CASES)
def test_derivatives(name, device):
    options, reference, args = CASES[name]
    only = None if name == "norms" else ["value", "pullback"]
    agrees(op_of(getattr(kernels, name), **options), reference, *args, device=device, only=only)


@pytest.mark.parametrize("name", ["product", "softmax"])
def test_in_lanes(name):
    options, reference, args = CASES[name]
    args = [x.float() for x in args]
    with as_if_large():
        agrees(
            op_of(getattr(kernels, name), **options), reference, *args, only=["value", "pullback"]
        )


@cuda.jit
def cube(x, y, by=1.0):
    i, j, k = cuda.grid(3)
    if i < x.shape[0] and j < x.shape[1] and k < x.shape[2]:
        y[i, j, k] = by * x[i, j, k] ** 3


def test_one_op_serves_all_three_frameworks_and_other_shapes():
    op = op_of(cube, grid=lambda x: x.shape, block=1)
    for shape in (2, 3, 4), (3, 1, 2):
        x = random(*shape, dtype=torch.float32).numpy()
        assert_close(tape.grad(lambda x: op(x).sum())(x), 3 * x**2, 1e-5)
        assert_close(jax.jit(jax.grad(lambda x: op(x, by=2.0).sum()))(x), 6 * x**2, 1e-5)
        batch = torch.from_numpy(np.stack([x, -x]))
        assert_close(torch.vmap(op)(batch), batch**3, 1e-5)


@cache
def bare():
    return adbridge.kernel(cube)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.permutations(range(3)), st.tuples(*[st.integers(1, 2)] * 3), st.booleans())
def test_views_of_any_strides(order, steps, in_torch):
    cut = tuple(slice(None, None, n) for n in steps)
    x, y = random(4, 4, 4).requires_grad_(), torch.zeros(4, 4, 4, dtype=torch.float64)
    given = [v.permute(order)[cut] for v in (x, y.mT)]
    expected = y.clone()
    expected.mT.permute(order)[cut] = given[0] ** 3
    bare()(*(given if in_torch else (v.detach().numpy() for v in given)), grid=(4, 4, 4), block=1)
    assert_close(y, expected)
    if in_torch:
        assert_close(*(torch.autograd.grad(v.sin().sum(), x)[0] for v in (y, expected)))


def test_a_numpy_view_that_overlaps_what_is_written_is_refused():
    x = np.ones((2, 2, 2))
    with pytest.raises(ArgumentError, match=r"'x' is not contiguous.*'y' overlaps it"):
        bare()(x.T, x, grid=(2, 2, 2), block=1)


def test_float16():
    @cuda.jit
    def halves(x, y):
        i = cuda.grid(1)
        y[i] = -(x[i] * x[i]) + math.sin(float32(x[i]))

    x = random(8, dtype=torch.float16)
    agrees(op_of(halves), lambda x: x.sin() - x * x, x, only=["value", "pullback"])


def test_complex_arrays_and_named_tuples():
    @cuda.jit
    def turn(x, y, by):
        y[cuda.grid(1)] *= by.size * cmath.exp(1j * by.rate * x[cuda.grid(1)])

    by = namedtuple("By", "size rate")(2, 0.5)
    op, x = op_of(turn, "x y", inout="y", values={"by": by}), random(8).requires_grad_()
    z = torch.view_as_complex(random(16, 2)).requires_grad_()
    launched = z.clone()[::2]
    adbridge.kernel(turn)(x * 1j, launched, by, grid=1, block=8)
    expected = z[::2] * 2 * (-0.5 * x).exp()
    for found in op(x * 1j, z[::2]), launched:
        assert_close(found, expected)
        pair = [
            torch.autograd.grad(y.sin().imag.sum(), (x, z), retain_graph=True)
            for y in (found, expected)
        ]
        for a, b in zip(*pair, strict=True):
            assert_close(a, b)


def test_numbas_random_numbers():
    @cuda.jit
    def draw(states, y):
        y[cuda.grid(1)] = numbas_random.xoroshiro128p_uniform_float64(states, cuda.grid(1))

    states, y = np.zeros(4, numbas_random.xoroshiro128p_dtype), np.zeros(4)
    states["s0"], states["s1"] = [1, 2**63, 5, 2**40], 2**62
    expected = ((states["s0"] + states["s1"]) >> 11) / 2**53
    adbridge.kernel(draw)(states, y, grid=1, block=4)
    assert_close(y, expected)
    assert (states["s1"] != 2**62).all()


def test_cuda_cpp_that_it_links(tmp_path):
    text = 'extern "C" __device__ int twice(double* y, double x) { *y = 2 * sin(x); return 0; }'
    (path := tmp_path / "twice.cu").write_text(text)
    twice = cuda.declare_device("twice", "float64(float64)")

    @cuda.jit(link=[str(path)], fastmath=True)
    def linked(x, y):
        y[cuda.grid(1)] = twice(x[cuda.grid(1)]) / 3

    agrees(op_of(linked), lambda x: 2 * x.sin() / 3, random(8), only=["value", "pullback"])


def test_print(capfd):
    @cuda.jit
    def talk(x):
        print("x is", x[0], cuda.threadIdx.x)

    adbridge.kernel(talk)(np.full(1, 1.5), grid=1, block=1)

    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == "x is 1.500000 0\n"


@cuda.jit(device=True)
def fetch(x, i):
    return x[i + 1]  # outside


@cuda.jit
def faulty(x, y, fault):
    i = cuda.grid(1)
    own = cuda.shared.array(64, float32)
    own[i] = x[i]  # stores
    if fault != 1:
        cuda.syncthreads()
    if fault == 2:
        raise ValueError("two")  # asserts
    y[i] = own[63 - i] + (fetch(x, i) if fault == 3 else 0)


@cuda.jit
def untyped(x, y):
    y[0] = x[0]
    y[1] = {"a": x}  # untyped


def line_of(comment):
    with open(__file__) as file:
        number = next(n for n, line in enumerate(file, 1) if line.endswith(f"# {comment}\n"))
    return rf"test_numba\.py:{number}\b"


@pytest.mark.parametrize(
    ("fault", "error", "comment", "message"),
    [
        (1, RaceError, "stores", "of 'own' in shared memory"),
        (2, DeviceAssertionError, "asserts", "it raises an exception"),
        (3, OutOfBoundsError, "outside", "thread 63 of block 0 reads index 64 of 'x'"),
    ],
)
def test_a_fault_names_its_python_line(fault, error, comment, message):
    with pytest.raises(error, match=f"{line_of(comment)}.*{message}"):
        op_of(faulty, block=64)(np.arange(64, dtype="f"), fault=fault)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: op_of(untyped)(np.ones(8)), CompileError, f"{line_of('untyped')}: Numba cannot"),
        (lambda: op_of(lambda x, y: 0), ArgumentError, "takes a function with the decorator"),
        (lambda: op_of(fetch), ArgumentError, "fetch is a device function"),
        (lambda: op_of(cube, inputs="z"), adbridge.RuleError, r"inputs= names \['z'\]"),
        (lambda: op_of(faulty)(np.ones(8)), ArgumentError, "'fault' is missing"),
        (lambda: op_of(faulty)(np.ones(8), fault="a"), ArgumentError, "'fault' cannot be a str"),
        (lambda: op_of(cube)(np.ones((1, 1, 1)), by=1j), ArgumentError, "'by' cannot be a complex"),
        (lambda: op_of(cube, "y", "x")(np.ones((1, 1, 1))), CompileError, "writes to 'y'.*inout="),
        (lambda: bare()(np.ones(8), grid=1, block=1), ArgumentError, "missing.*'y'"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_the_source_is_the_same_for_each_compilation_so_that_the_cache_knows_it():
    def source():
        fresh = cuda.jit(kernels.product.py_func)
        return adbridge.kernel(fresh)._instance_for([np.ones((1, 1), "f")] * 3, {})[0].source.parsed

    assert source() == source()
