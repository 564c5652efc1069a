"""Atomics whose results depend on the order of the threads: maxima, minima and counters."""

from fractions import Fraction

import jax
import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import adbridge
from adbridge import Spec, tape
from referee import agrees, random

BITS = "#define U __float_as_int\n#define F __int_as_float\n"
SWAP = """int *bits = (int*)at, seen = *bits, expected;
  do expected = seen, seen = atomicCAS(bits, expected, U({})); while (seen != expected);"""
EXTREMA = {
    "fmaxf": (SWAP.format("fmaxf(v, F(expected))"), "amax"),
    "fminf": (SWAP.format("fminf(F(expected), v)"), "amin"),
    "a choice": (SWAP.format("F(expected) < v ? F(expected) : v"), "amin"),
    "while it is greater": (
        """int seen = U(*at);
        while (v > F(seen)) {
          int old = seen;
          if ((seen = atomicCAS((int*)at, old, U(v))) == old) break;
        }""",
        "amax",
    ),
    "returning early": (
        """int seen = *(int*)at, old;
        do {
          if (F(old = seen) <= v) return;
          seen = atomicCAS((int*)at, old, U(v));
        } while (seen != old);""",
        "amin",
    ),
    "by the sign": (
        "v >= 0 ? atomicMax((int*)at, U(v)) : atomicMin((unsigned*)at, (unsigned)U(v));",
        "amax",
    ),
}


def with_offer(code, parameters, body, **options):
    source = f"""{BITS} __device__ void offer(float* at, float v) {{ {code} }}
    __global__ void k({parameters}) {{ int i = blockIdx.x * blockDim.x + threadIdx.x; {body} }}"""
    return adbridge.cuda_kernel(source, "k", **options)


def scatter(code, body="offer(y + bin[i], x[i] * x[i] * x[i]);"):
    launch = {"out": lambda x, bin, y: y, "grid": 3, "block": 8, "inout": "y"}
    return with_offer(code, "const float* x, const long* bin, float* y", body, **launch)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXTREMA)
def test_an_extremum_in_an_argument(name, device):
    code, reduction = EXTREMA[name]
    x, y, bins = (
        random(24, dtype=torch.float32),
        torch.tensor([-9.0, 9, 0.1, -0.1, 3]),
        torch.arange(24) % 4,
    )

    def reference(x, bins, y):
        rows = [torch.cat([(x**3)[bins == n], y[n : n + 1]]) for n in range(5)]
        return torch.stack([getattr(row, reduction)() for row in rows])

    only = None if name == "fmaxf" else ["value", "pullback", "pushforward"]
    agrees(scatter(code), reference, x, bins, y, device=device, only=only)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fmaxf", "returning early", "by the sign"])
def test_an_extremum_in_shared_memory(name, device):
    code, reduction = EXTREMA[name]
    body = """__shared__ float top[2];
    for (int round = 0; round < 2; ++round) {
      if (threadIdx.x < 2) top[threadIdx.x] = x[blockIdx.x * 12 + threadIdx.x];
      __syncthreads();
      for (int j = threadIdx.x; j < 12; j += 4)
        offer(top + j % 2, x[blockIdx.x * 12 + j] + j * round);
      __syncthreads();
      y[2 * i + round] = top[0] * top[1] * x[i];
      __syncthreads();
    }"""
    launch = {"out": lambda x: Spec((8, 2), x.dtype), "grid": 2, "block": 4}
    op = with_offer(code, "const float* x, float* y", body, **launch)

    def reference(x):
        rows = x.view(2, 6, 2)
        moved = (
            torch.cat([rows[:, :1], rows + n * torch.arange(12).view(6, 2)], 1) for n in (0, 1)
        )
        tops = torch.stack([getattr(m, reduction)(1).prod(1) for m in moved], 1)
        return tops.repeat_interleave(4, 0) * x[:8, None]

    only = None if name == "fmaxf" else ["value", "pullback", "pushforward"]
    agrees(op, reference, random(24, dtype=torch.float32), device=device, only=only)


def test_the_bits_of_a_maximum_in_a_shared_integer(device):
    body = """__shared__ int top; if (!i) top = 0;
    __syncthreads(), atomicMax(&top, U(fabsf(x[i]))), __syncthreads();
    y[i] = x[i] / F(top);"""
    op = with_offer("", "const float* x, float* y", body, out=lambda x: x, grid=1, block=8)
    x, only = random(8, dtype=torch.float32), ["pullback", "pushforward"]
    agrees(op, lambda x: x / x.abs().max(), x, device=device, only=only)


@pytest.mark.not_mirrored("any of the tied threads may win")
def test_one_of_several_that_tie_takes_the_whole_gradient():
    op, x = scatter(EXTREMA["fmaxf"][0]), np.ones(24, "f")
    given = np.arange(24) % 2, np.zeros(2, "f")
    for grad in tape.grad, lambda f: jax.jit(jax.grad(f)):
        found = np.asarray(grad(lambda x: op(x, *given).sum())(x))
        assert np.sort(found.reshape(12, 2), 0).T.tolist() == [[0] * 11 + [3]] * 2


def test_a_winners_index_may_be_noted_in_passing():
    body = "if (atomicMax((int*)y, U(x[i])) < U(x[i])) *where = i;"
    launch = {"out": lambda x: (Spec(1, "f4"), Spec(1, "i4")), "grid": 1, "block": 3}
    op = with_offer("", "const float* x, float* y, int* where", body, **launch)
    assert tape.grad(lambda x: op(x)[0].sum())(np.float32([1, 3, 2])).tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("code", "body", "cause"),
    [
        (SWAP.format("v * F(expected)"), "offer(y, x[i]);", "no sum, maximum or minimum"),
        (SWAP.format("v"), "offer(y, x[i]);", "no sum, maximum or minimum"),
        (SWAP.format("fmaxf(v, 2 * F(expected))"), "offer(y, x[i]);", "no sum, maximum or minimum"),
        (
            EXTREMA["fmaxf"][0],
            "if (*(volatile float*)y < 5) offer(y, x[i]);",
            "before that is final",
        ),
        ("", "atomicAdd(y + 1, F(atomicMax((int*)y, U(x[i]))));", "before that is final"),
        (EXTREMA["fmaxf"][0], "if (!i) y[1] = x[0]; offer(y, x[i]);", "Fill that array beforehand"),
        (
            EXTREMA["fmaxf"][0],
            "__shared__ float s[8]; s[i % 8] = 0, offer(s + i % 8, x[i]); atomicAdd(y, s[i % 8]);",
            "before that is final",
        ),
    ],
)
def test_what_depends_on_the_order_is_refused(code, body, cause):
    given = np.ones(24, "f"), np.zeros(24, int), np.zeros(2, "f")
    with pytest.raises(adbridge.NoRuleError, match=cause):
        scatter(code, body).vjp_op(*given, np.ones(2, "f"))


COMPACTIONS = {
    "one counter": "if (keeps) at = atomicAdd(count, 1);",
    "atomicInc": "if (keeps) at = atomicInc(count, ~0u);",
    "by blocks": """__shared__ unsigned own, start;
        if (!threadIdx.x) own = 0;
        __syncthreads();
        if (keeps) at = atomicAdd(&own, 1);
        __syncthreads();
        if (!threadIdx.x) start = atomicAdd(count, own);
        __syncthreads();
        at += start;""",
    "by warps": """unsigned mask = __ballot_sync(~0u, keeps), lane = threadIdx.x % 32;
        if (!lane) at = atomicAdd(count, __popc(mask));
        at = __shfl_sync(~0u, at, 0) + __popc(mask & ~(~0u << lane));""",
}


def compaction(code, store="y[at] = v * v * v, origin[at] = i"):
    source = f"""__global__ void k(const double* x, double* y, int* origin, unsigned* count) {{
      int i = blockIdx.x * blockDim.x + threadIdx.x; unsigned at = 0;
      double v = x[i]; bool keeps = v > 0;
      {code}
      if (keeps) {store};
    }}"""
    return adbridge.cuda_kernel(
        source,
        "k",
        out=lambda x: (x, Spec(x.shape, "i4"), Spec(1, "u4")),
        grid=lambda x: x.size // 64,
        block=64,
    )


@pytest.mark.slow
@pytest.mark.not_mirrored("a GPU refuses it")
@pytest.mark.parametrize("name", COMPACTIONS)
def test_derivatives_take_the_forwards_own_slots(name):
    op, (x, w) = compaction(COMPACTIONS[name]), np.random.default_rng(0).normal(size=(2, 1 << 17))
    y, origin, (count,) = op(x)
    taken, weights = origin[:count], np.zeros_like(x)
    weights[taken] = w[:count]
    assert np.array_equal(np.sort(taken), np.flatnonzero(x > 0))
    np.testing.assert_allclose(y[:count], x[taken] ** 3)
    gradient = tape.grad(lambda x: (op(x)[0] * w).sum())
    np.testing.assert_allclose(gradient(x), 3 * x**2 * weights)
    np.testing.assert_allclose(tape.jvp(gradient, (x,), (w,))[1], 6 * x * w * weights)
    pushed = tape.jvp(lambda x: op(x)[0], (x,), (w,))[1]
    np.testing.assert_allclose(pushed[:count], (3 * x**2 * w)[taken])


@pytest.mark.not_mirrored("a GPU refuses it")
def test_a_slot_that_is_taken_twice_is_a_race():
    op = compaction(COMPACTIONS["one counter"], "y[at % 4] = v")
    with pytest.raises(adbridge.RaceError):
        tape.grad(lambda x: op(x)[0].sum())(np.arange(1.0, 129))


def test_the_last_block_may_not_read_what_the_others_wrote():
    code = """__shared__ bool is_last;
    y[i] = v * v, __threadfence(), __syncthreads();
    if (!threadIdx.x) is_last = atomicInc(count, ~0u) == gridDim.x - 1;
    __syncthreads(), keeps = is_last && !threadIdx.x;"""
    x = np.ones(128)
    with pytest.raises(adbridge.NoRuleError, match="cannot reverse that order"):
        compaction(code, "y[0] += y[1]").vjp_op(x, x)


@pytest.mark.slow
@pytest.mark.not_mirrored("each target's second launch needs its own first")
def test_a_winner_is_found_however_the_kernel_itself_rounds(cupy):
    """The kernel may fuse the product, and take `sinf` from a vector library."""
    body = "float p = x[i] * x[i]; offer(y + i / 2, sinf(p + x[i]) * p + p);"
    launch = {"out": lambda x: Spec(512, x.dtype), "grid": 32, "block": 32}
    op = with_offer(EXTREMA["by the sign"][0], "const float* x, float* y", body, **launch)

    def reference(x):
        return ((x * x + x).sin() * x * x + x * x).view(-1, 2).amax(1)

    x = random(1024, dtype=torch.float32).abs() / 2 + 0.01
    agrees(op, reference, x, only=["pullback", "pushforward"])
    on_a_gpu = op.vjp_op(cupy.array(x.numpy()), cupy.ones(512, "f")).get()
    np.testing.assert_allclose(
        on_a_gpu, torch.func.grad(lambda x: reference(x).sum())(x), 1e-3, 1e-4
    )


@pytest.mark.slow
@pytest.mark.not_mirrored("a GPU refuses it")
def test_a_test_that_rounding_decides_gives_the_same_slots():
    """The difference is fused, so it is a rounding error of either sign."""
    code = "double p = v * v; keeps = p - x[i ^ 1] > 0; v = sin(p);" + COMPACTIONS["one counter"]
    op, x = compaction(code, "y[at] = v, origin[at] = i"), np.random.default_rng(0).normal(size=256)
    x[1::2] = x[::2] ** 2
    _, origin, (count,) = op(x)
    w, expected = np.arange(256.0), np.zeros(256)
    expected[origin[:count]] = w[:count] * (2 * x * np.cos(x * x))[origin[:count]]
    fused = [i for i in range(256) if Fraction(x[i]) ** 2 > Fraction(x[i ^ 1])]
    assert origin[:count].tolist() == fused
    np.testing.assert_allclose(op.vjp_op(x, w), expected)


@triton.jit
def scatter_max(x, bins, y, B: tl.constexpr):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.atomic_max(y + tl.load(bins + at), tl.load(x + at) * 3)


@pytest.mark.slow
def test_tritons_atomic_max(device):
    op = adbridge.triton_kernel(
        scatter_max,
        inputs=("x", "bins", "y"),
        outputs=("y",),
        inout="y",
        out=lambda x, bins, y: y,
        values={"B": 32},
        grid=2,
    )
    x, bins, y = random(64, dtype=torch.float32) - 1, torch.arange(64) % 16, torch.full((16,), -4.0)

    def reference(x, bins, y):
        return (3 * x).view(4, 16).amax(0).maximum(y)

    agrees(op, reference, x, bins, y, device=device, only=["value", "pullback", "pushforward"])
    assert "is_first_launch" in adbridge.compiler.pullback_source(op, x, bins, y)
