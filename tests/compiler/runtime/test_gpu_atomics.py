"""A derivative on a GPU has atomics only where threads can collide."""

import itertools
import re
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import adbridge
import interpreted_gpu
from adbridge import tape
from adbridge._ops.op import definition_of
from adbridge.compiler._ops.modes import PULLBACK
from adbridge.compiler._runtime.fit import Form
from frameworks import assert_close
from small_kernels import kernel

ATOMIC = re.compile(rb"^\s*(atom|red)\.", re.M)
START = """
#define SQUARE(at) y[at] = x[at] * x[at]
const int t = threadIdx.x, b = blockIdx.x, i = b * blockDim.x + t;
const int row = blockIdx.y * blockDim.y + threadIdx.y, W = n / H;"""


def op_with(body, grid, block):
    source = f"__global__ void k(const float* x, float* y, int n, int H) {{ {START} {body} }}"
    options = {"out": lambda x: x, "values": lambda x: {"n": x.size, "H": 6}}
    return adbridge.cuda_kernel(source, "k", grid=grid, block=block, **options)


def pullback(op, reference, cupy, size=120):
    """Compared with PyTorch's."""
    x, g = np.random.default_rng(0).uniform(0.5, 1.5, (2, size)).astype("f")
    expected = torch.func.vjp(reference, torch.tensor(x).double())[1](torch.tensor(g).double())[0]
    cotangent = cupy.array(g)
    assert_close(op.vjp_op(cupy.array(x), cotangent), expected, 1e-5)
    assert_close(cotangent, g, 0)


def transposed(x):
    return (x * x).view(6, -1).T.flatten()


APART = {
    "elementwise": ("if (i < n) SQUARE(i);", 4, 32),
    "grid-stride": ("for (int j = i; j < n; j += gridDim.x * blockDim.x) SQUARE(j);", 2, 8),
    "image": ("if (i < W && row < H) SQUARE(row * W + i);", (3, 2), (8, 4)),
    "thread per row": ("if (i < H) for (int j = 0; j < W; j++) SQUARE(i * W + j);", 1, 8),
    "block per row": ("for (int j = t; j < W; j += blockDim.x) SQUARE(b * W + j);", 6, 8),
    "warp per row": (
        "int r = i / 32; if (r < H) for (int j = t % 32; j < W; j += 32) SQUARE(r * W + j);", 3, 64
    ),
    "two iterations": (
        '_Pragma("unroll 1") for (int j = 0; j < 2; j++) SQUARE(j * 60 + t);', 1, 60
    ),
    "vectors": (
        "if (i < n / 4) { float4 v = ((const float4*)x)[i]; "
        "((float4*)y)[i] = {v.x * v.x, v.y * v.y, v.z * v.z, v.w * v.w}; }",
        *(1, 32),
    ),
    "halves of an array": (
        "if (i < n / 2) SQUARE(i), SQUARE(i + n / 2);", 2, 32
    ),
    "moving pointers": (
        "if (i < W) for (x += i, y += i; H--; x += W, y += W) *y = *x * *x;", 1, 32
    ),
    "transpose": ("if (i < n) y[i % W * H + i / W] = x[i] * x[i];", 4, 32),
}  # fmt: skip


@pytest.mark.parametrize("name", APART)
def test_threads_that_stay_apart_need_no_atomics_and_no_scratch(name, cupy):
    op = op_with(*APART[name])
    pullback(op, transposed if name == "transpose" else torch.square, cupy)
    assert not ATOMIC.search(adbridge.compiler.warm(op, np.ones(120, "f"), arch="sm_90")[1])
    invocation = definition_of(op).implementation.invocation([np.ones(120, "f")], {})
    plan = invocation.gpu_plan(PULLBACK, 90).plan
    assert [entry.origin.name for entry in plan.entries if entry.spec] == ["BUFFER"] * 3


@pytest.mark.parametrize(
    ("body", "grid", "block", "reference"),
    [
        (APART["elementwise"][0], 4, (32, 2), torch.square),
        (APART["elementwise"][0], (4, 3), 32, torch.square),
        ("if (i < n) y[i] = x[i] * x[(i + 1) % n];", 4, 32, lambda x: x * x.roll(-1)),
        ("if (i < n) y[i] = x[i / 2];", 4, 32, lambda x: x[torch.arange(120) // 2]),
        ("if (i < 2 * n) y[i / 2] = x[i / 2] * x[i / 2];", 8, 32, torch.square),
        (
            "if (i < n) y[i] = x[(unsigned char)(i * 4) / 4];",
            4,
            32,
            lambda x: x[torch.arange(120) % 64],
        ),
    ],
    ids=["a second row", "a second plane", "neighbours", "pairs", "equal stores", "wrapping"],
)
def test_threads_that_collide_keep_them(body, grid, block, reference, cupy):
    op = op_with(body, grid, block)
    pullback(op, reference, cupy)
    assert ATOMIC.search(adbridge.compiler.warm(op, np.ones(120, "f"), arch="sm_90")[1])


INDEXED = """__global__ void k(const float* x, float* y, int a, int b, int c, int d, int e, int f,
                              int by, int end, int step) {
  const int i = a * (int)threadIdx.x + b * (int)blockIdx.x;
  for (int j = i; j < end; j += step) {
    const int at = 500 + c * (int)threadIdx.y + d * (j / by) + e * (j % by);
    y[at] = x[at] * x[at + f];
  }
}"""


@pytest.fixture(scope="module")
def indexed():
    sizes = {"grid": lambda x, *, sizes: sizes[0], "block": lambda x, *, sizes: sizes[1:]}
    return adbridge.cuda_kernel(INDEXED, "k", out=lambda x: x, checked=False, **sizes)


@settings(max_examples=600)
@given(data=st.data())
def test_what_is_proved_of_an_index_is_true(indexed, data):
    """By listing every access."""
    sizes = data.draw(st.tuples(*[st.integers(1, 4)] * 3))
    strides = st.sampled_from([1, 1, 2, 3, 4, 4, 8, 12, 16, 48, 0, -1, -4])
    numbers = dict(zip("abcdef", data.draw(st.tuples(*[strides] * 6)), strict=True))
    by, end, step = data.draw(st.tuples(st.integers(1, 8), st.integers(0, 20), st.integers(1, 20)))
    static = numbers | {"by": by, "end": end, "step": step, "sizes": sizes}
    a, b, c, d, e, f = numbers.values()
    stores = [
        (500 + c * y + d * int(j / by) + e * int(np.fmod(j, by)), (block, x, y))
        for block, x, y in itertools.product(*map(range, sizes))
        for j in range(a * x + b * block, end, step)
    ]
    invocation = definition_of(indexed).implementation.invocation([np.ones(9, "f")], static)
    forms = dict(invocation.gpu_plan(PULLBACK, 90).fit.forms)
    for slot, accesses in (11, stores + [(at + f, who) for at, who in stores]), (12, stores):
        counted = accesses if forms.get(slot) is Form.READ_ONLY else set(accesses)
        assert slot not in forms or max(Counter(at for at, _ in counted).values(), default=0) < 2


@pytest.mark.parametrize(
    ("index", "block", "most"),
    [("0", 64, 4), ("b", 60, 4), ("i / 40", 64, 7), ("threadIdx.y", (16, 4), 8)],
)
def test_a_warp_reduces_before_it_adds_to_one_address(index, block, most, stand_in, monkeypatch):
    monkeypatch.setattr(interpreted_gpu.Module, "diverges", False)
    width = np.prod(block)
    op = op_with(
        f"const int j = b * {width} + threadIdx.y * blockDim.x + t; if (j < n) y[j] = x[{index}];",
        *(2, block),
    )
    j = torch.arange(120)
    at = {"0": 0 * j, "b": j // width, "i / 40": j // 40, "threadIdx.y": j % 64 // 16}[index]
    pullback(op, lambda x: x[at], stand_in)
    assert 0 < interpreted_gpu.launches[-1].log.atomics["global"] <= most


def test_lanes_that_have_drifted_apart_reduce_rightly(cupy):
    op = op_with("if (i % 7 && i < n) y[i] = x[i / 16] * x[b];", 4, 32)
    j = torch.arange(120)
    pullback(op, lambda x: x[j // 16] * x[j // 32] * (j % 7 > 0), cupy)


def test_a_gradient_that_nobody_wants_is_not_summed(stand_in):
    source = """__global__ void k(const float* x, const float* w, float* y, float* z) {
      y[threadIdx.x] = z[threadIdx.x] = x[threadIdx.x] * w[threadIdx.x % 2];
    }"""
    op = adbridge.cuda_kernel(source, "k", out=lambda x, w: (x, x), grid=1, block=8)
    w = stand_in.array(np.float32([2, 3]))
    gradient = tape.grad(lambda x: op(x, w)[0].sum())(stand_in.ones(8, "f"))
    assert_close(gradient, np.tile([2, 3], 4))
    log = interpreted_gpu.launches[-1].log
    assert not log.atomics
    assert len(log.stores) == 8


def test_a_pushforward_stores_only_the_tangent(stand_in):
    op, x = kernel("y[i] = x[i] * x[i];"), stand_in.arange(8.0)
    assert_close(op.jvp_op(x, x), 2 * np.arange(8) ** 2)
    assert len(interpreted_gpu.launches[-1].log.stores) == 8


@pytest.mark.parametrize(
    ("formula", "slope", "instruction"),
    [
        ("rsqrtf(v)", lambda x: -0.5 * x**-1.5, "rsqrt"),
        ("__expf(v)", np.exp, "ex2"),
        ("v * __logf(v)", lambda x: np.log(x) + 1, "lg2"),
        ("__sinf(v) + __cosf(v)", lambda x: np.cos(x) - np.sin(x), "sin"),
        ("__fdividef(2, v)", lambda x: -2 / x**2, "(div|rcp)"),
        ("__powf(v, 2.5f)", lambda x: 2.5 * x**1.5, "ex2"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_fast_intrinsics_stay_fast(formula, slope, instruction, cupy):
    op, x = kernel(f"T v = x[i]; y[i] = {formula};", dtype="float32"), np.float32([0.5, 1, 2, 3])
    assert_close(op.vjp_op(cupy.array(x), cupy.ones(4, "f")), slope(x), 1e-5)
    for ptx in adbridge.compiler.warm(op, x, arch="sm_90", order=2)[1:]:
        assert re.search(rf"\b{instruction}\.approx", ptx.decode())
        assert not re.search(rb"\b(sqrt|div|rcp)\.rn|\.local", ptx)


def test_a_choice_between_two_ids(cupy):
    op = op_with("y[n > 5 ? threadIdx.x : threadIdx.y] = x[t] * x[t];", 1, 120)
    pullback(op, torch.square, cupy)


def test_a_kernels_own_sum_in_shared_memory(cupy):
    body = """__shared__ float total; if (!t) total = 0; __syncthreads();
    atomicAdd(&total, x[t]); __syncthreads(); y[t] = x[t] * total;"""
    pullback(op_with(body, 1, 120), lambda x: x * x.sum(), cupy)


def test_a_choice_between_local_shared_and_global_memory(cupy):
    body = """__shared__ float s[120]; float own[2] = {x[t], 2 * x[t]}; s[t] = 3 * x[t];
    __syncthreads(); const float* p = t % 3 == 0 ? own + t % 2 : t % 3 == 1 ? s + 1 : x + 2;
    y[t] = *p * *p;"""
    t = torch.arange(120)

    def reference(x):
        return (
            torch.where(t % 3 == 0, x * (1 + t % 2), torch.where(t % 3 == 1, 3 * x[1], x[2])) ** 2
        )

    pullback(op_with(body, 1, 120), reference, cupy)
