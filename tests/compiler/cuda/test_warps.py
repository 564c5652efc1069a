"""Shuffles, votes and warp barriers, against the lanes that CUDA's programming guide gives."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import adbridge
from adbridge import RaceError, tape
from frameworks import assert_close
from referee import agrees, random, rows_agree, rows_kernel

pytestmark = pytest.mark.slow
T = torch.arange(64)
LANE = T % 32


def warp_sums(x):
    return x.view(-1, 32).sum(1).repeat_interleave(32)


SHUFFLES = {
    "r = v * __shfl_sync(~0u, v, 3)": lambda x: x * x[T - LANE + 3],
    "r = v * __shfl_sync(~0u, v, 13, 8)": lambda x: x * x[T - T % 8 + 5],
    "r = v * __shfl_sync(~0u, v, lane * lane)": lambda x: x * x[T - LANE + LANE**2 % 32],
    "r = v * __shfl_sync(~0u, v, lane - 1)": lambda x: x * x[T - LANE + (LANE - 1) % 32],
    "r = v * __shfl_up_sync(~0u, v, 5)": lambda x: x * x[T - 5 * (LANE >= 5)],
    "r = v * __shfl_up_sync(~0u, v, 3, 16)": lambda x: x * x[T - 3 * (T % 16 >= 3)],
    "r = v * __shfl_down_sync(~0u, v, 7)": lambda x: x * x[T + 7 * (LANE < 25)],
    "r = v * __shfl_down_sync(~0u, v, lane % 3, 4)": lambda x: (
        x * x[T + LANE % 3 * (T % 4 + LANE % 3 < 4)]
    ),
    "r = v * __shfl_xor_sync(~0u, v, 21)": lambda x: x * x[T ^ 21],
    # A lane may read from an earlier segment, but not from a later one.
    "r = v * __shfl_xor_sync(~0u, v, 8, 8)": lambda x: x * x[T & ~8],
    "r = x[__shfl_xor_sync(~0u, t, 1)] * x[__shfl_up_sync(~0u, (long)t << 32, "
    "1) >> 32]": lambda x: x[T ^ 1] * x[T - 1 * (LANE > 0)],
    "r = v * v; for (int by = 16; by; by /= 2) r += __shfl_xor_sync(~0u, r, by)": lambda x: (
        warp_sums(x * x)
    ),
}


@pytest.mark.parametrize(
    ("dtype", "block"),
    [(torch.float64, 64), (torch.float32, (4, 8, 2)), (torch.float64, (16, 4))],
    ids=["double", "float in 3-D", "double in 2-D"],
)
def test_shuffles(dtype, block, device):
    rows_agree(SHUFFLES, random(64, dtype=dtype), device, block=block)


def test_votes(device):
    def count(votes):
        return warp_sums(votes.double())

    rows_agree(
        {
            "r = v * __popc(__ballot_sync(~0u, v > 0))": lambda x: x * count(x > 0),
            "r = v * (__any_sync(~0u, t == 40) + 2 * __all_sync(~0u, t < 40))": lambda x: (
                x * torch.where(T < 32, 2, 1)
            ),
            "r = v * __uni_sync(~0u, t > 40)": lambda x: x * (T < 32),
            "r = v * __popc(__match_any_sync(~0u, t % 5))": lambda x: x * (6 + (LANE % 5 < 2)),
            "int all; r = v * (__match_all_sync(~0u, t / 40, &all) == ~0u) * all": lambda x: (
                x * (T < 32)
            ),
            "r = v * __reduce_add_sync(~0u, t)": lambda x: x * count(T),
            "r = v * (__reduce_min_sync(~0u, 9 - t) + __reduce_max_sync(~0u, t))": lambda x: x * 9,
            "r = v * __reduce_and_sync(~0u, t + 64u)": lambda x: x * (64 + T - LANE),
            "r = v * (__reduce_or_sync(~0u, 0u + t) + __reduce_xor_sync(~0u, t == 3u))": lambda x: (
                x * torch.where(T < 32, 32, 63)
            ),
            "r = v * __syncthreads_count(v > 0)": lambda x: x * (x > 0).sum(),
            "r = v * (1 + __syncthreads_count(0))": lambda x: x,
            "r = v * (__syncthreads_or(t == 9) + 2 * __syncthreads_or(0))": lambda x: x,
            "r = v * (__syncthreads_and(t != 9) + 2 * __syncthreads_and(7))": lambda x: 2 * x,
        },
        random(64),
        device,
    )


def test_divergent_code(device):
    odd, positive = T % 2 == 1, random(64) > 0
    first = torch.cat(
        [positive[:32].int().argmax().expand(32), 32 + positive[32:].int().argmax().expand(32)]
    )
    rows_agree(
        {
            "if (t >= 32) r = v * __shfl_xor_sync(~0u, v, 1)": lambda x: x * x[T ^ 1] * (T >= 32),
            "unsigned m = __ballot_sync(~0u, v > 0); "
            "if (v > 0) r = v * __shfl_sync(m, v, __ffs(m) - 1)": (
                lambda x: x * x[first] * positive
            ),
            "r = v * __shfl_xor_sync(lane < 16 ? 0xffff : 0xffff0000, v, 4)": lambda x: (
                x * x[T ^ 4]
            ),
            # Since Volta, lanes meet from different calls. Here only one has a derivative.
            "if (t % 2) r = sin(__shfl_xor_sync(~0u, T(2), 1)); "
            "else r = __shfl_xor_sync(~0u, v * v, 1)": (
                lambda x: torch.where(odd, (x * x)[T ^ 1].sin(), 2)
            ),
            "r = v; for (int j = 0; j < t / 8 % 4; "
            "j++) r *= __shfl_xor_sync(255u << (lane & 24), v, 1)": (
                lambda x: x * x[T ^ 1] ** (T // 8 % 4)
            ),
            "__shared__ T s[64]; s[t] = v; __syncwarp(); r = s[t ^ 5]; __syncwarp(); s[t] = r * v; "
            "__syncwarp(); r = s[t ^ 1] * s[t]": lambda x: (x * x[T ^ 5])[T ^ 1] * x * x[T ^ 5],
        },
        random(64),
        device,
        checked=True,
    )


def test_the_active_mask():
    """CUDA does not promise these, but it is how its lanes run."""
    rows = [
        "if (t % 3) r = __popc(__activemask())",
        "r = __popc(__activemask())",
        "for (int j = 0; j < t % 4; j++) { r += __popc(__activemask()); "
        "if (t < 8) r += __popc(__activemask()); }",
    ]
    found = rows_kernel(rows, block=40)(np.zeros(40))
    assert_close(found[0], [(t % 3 > 0) * (21 if t < 32 else 5) for t in range(40)])
    assert_close(found[1], [32] * 32 + [8] * 8)
    assert_close(found[2, :12], [0, 30, 50, 60] * 2 + [0, 24, 40, 48])


@pytest.mark.parametrize("block", [45, 64], ids=["a partial warp", "lanes that return"])
def test_lanes_that_are_missing(block, device):
    t = torch.arange(45)

    def tail_sums(x):
        return torch.cat([part.flip(0).cumsum(0).flip(0) for part in (x * x).split(32)])

    rows_agree(
        {
            "r = v * v; for (int by = 1; by < 32; by *= 2) { T o = __shfl_down_sync(~0u, r, by); "
            "if (lane + by < 32 && t + by < n) r += o; }": tail_sums,
            "r = v * __popc(__ballot_sync(~0u, 1))": lambda x: x * torch.where(t < 32, 32, 13),
            "r = v * __syncthreads_count(0) + v * __syncthreads_count(t % 2)": lambda x: x * 22,
            "r = v * __shfl_sync(~0u, v, 0)": lambda x: x * x[t - t % 32],
        },
        random(45),
        device,
        block=block,
        start="if (t >= n) return;",
        checked=True,
    )


def test_lanes_that_return_between_shuffles(device):
    source = """__global__ void k(const double* x, double* y) {
      int t = threadIdx.x;
      double v = x[t];
      for (int alive = 32; alive; alive /= 2) {
        if (t >= alive) return;
        y[t] = v = sin(v + __shfl_sync(~0u, v, alive - 1 - t));
      }
    }"""

    def reference(x):
        for alive in 32, 16, 8, 4, 2, 1:
            x = torch.cat([(x[:alive] + x[:alive].flip(0)).sin(), x[alive:]])
        return x

    op = adbridge.cuda_kernel(source, "k", out=lambda x: x, grid=1, block=32, checked=True)
    agrees(op, reference, random(32), device=device)


ANY_SOURCES = """__global__ void k(const double* x, const int* source, double* y, unsigned mask) {
  int t = threadIdx.x;
  if (mask >> t & 1) y[t] = __shfl_sync(mask, x[t], source[t]);
}"""


@pytest.fixture(scope="module")
def gather():
    return adbridge.cuda_kernel(ANY_SOURCES, "k", out=lambda x, _: x, grid=1, block=32)


@given(mask=st.integers(1, 2**32 - 1), data=st.data())
def test_a_cotangent_goes_back_to_the_source_lane(gather, mask, data):
    lanes = [t for t in range(32) if mask >> t & 1]
    source = np.int32(data.draw(st.lists(st.sampled_from(lanes), min_size=32, max_size=32)))
    seed = np.arange(1.0, 33)
    expected = np.bincount(source[lanes], seed[lanes], 32)

    assert_close(tape.vjp(lambda x: gather(x, source, mask=mask), seed)[1](seed)[0], expected)


@pytest.mark.parametrize("larger", ["fmax(m, o)", "m < o ? o : m", "m > o ? m : o"])
def test_a_softmax_of_equal_numbers(larger, device):
    row = f"""T m = v; for (int by = 16; by; by /= 2) {{ T o = __shfl_xor_sync(~0u, m, by);
    m = {larger}; }}
    T sum = r = exp(v - m); for (int by = 16; by; by /= 2) sum += __shfl_xor_sync(~0u, sum, by);
    r /= sum"""
    rows_agree({row: lambda x: x.softmax(0)}, random(32).round().clamp(max=0), device)


@pytest.mark.converged
def test_volatile(device):
    before = """__device__ void finish(volatile double* s, int t) {
      for (int by = 32; by; by /= 2) s[t] += s[t + by];
    }"""
    rows_agree(
        {
            "volatile __shared__ T s[64]; s[t] = v; __syncthreads(); r = s[63 - t] * s[t]": (
                lambda x: x * x.flip(0)
            ),
            "volatile T own = v; r = own * own": lambda x: x * x,
            # The classic last steps of a reduction, which count on a warp's running in step.
            "__shared__ T s[64]; s[t] = v * v; __syncthreads(); if (t < 32) finish(s, t); "
            "__syncthreads(); r = v * s[0]": lambda x: x * (x * x).sum(),
        },
        random(64),
        device,
        before=before,
        checked=True,
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            "if (t < 16) r = __shfl_xor_sync(~0u, v, 1); __syncthreads()",
            r"source.cu:7 undefined: the mask 0xffffffff names thread 16 of block 0, which is wait",
        ),
        ("if (t < 16) __syncwarp(); else r = __any_sync(~0u, t)", "which is waiting elsewhere"),
        ("r = __shfl_xor_sync(0xffff, v, 1)", "thread 16 of block 0 is not in its own mask"),
        ("r = __shfl_down_sync(~0u, v, 1, 6)", "a width other than 1, 2, 4"),
        ("if (t < 16) r = __shfl_down_sync(0xffff, v, 1)", "depends on .* source.cu:7, thread 15"),
        ("if (t > 20) return; r = fmax(v, __shfl_xor_sync(~0u, v, 1))", "lane that has returned"),
        ("if (t < 16) r = x[__shfl_down_sync(0xffff, t, 1)]", "CUDA leaves undefined"),
        ("__shared__ T s[32]; s[t] = v; r = s[t ^ 1]", "a race at index . of 's'"),
        (
            "__shared__ T s[32]; s[t] = v; __syncwarp(t < 16 ? 0xffff : 0xffff0000); r = s[31 - t]",
            "a race at",
        ),
        ("__shared__ T s[32]; s[t] = v; __syncwarp(); r = s[t ^ 1]; s[t] = r * v", "a race at"),
    ],
)
@pytest.mark.not_mirrored("some of these would hang a GPU")
def test_checked_mode_refuses_what_cuda_leaves_undefined(row, message):
    x = np.linspace(1, 2, 32)
    with pytest.raises(RaceError, match=message):
        rows_kernel([row], checked=True)(x)
    assert rows_kernel([row])(x).shape == (1, 32)  # unchecked, it ends all the same


def test_a_warp_barrier_does_not_order_two_warps():
    op = rows_kernel(
        ["__shared__ T s[64]; s[t] = v; __syncwarp(); r = s[63 - t]"], block=64, checked=True
    )
    with pytest.raises(RaceError, match="Put a __syncthreads"):
        op(np.linspace(1, 2, 64))
