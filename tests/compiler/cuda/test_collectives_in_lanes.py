"""Barriers, warp operations and a thread's own memory, where a vector of threads runs as one."""

import numpy as np
import pytest
import torch

import adbridge
from cuda_ops import loaded_codes, op_from
from forcing import as_if_large, lanes_at_any_cost
from frameworks import assert_close
from referee import agrees, random, rows_kernel

pytestmark = [pytest.mark.slow, pytest.mark.not_mirrored("only the CPU's code differs")]
T = torch.arange(64)
LANE = T % 32
FIRST_ORDER = "value", "pullback", "pushforward"


@pytest.fixture
def forced():
    with as_if_large(), lanes_at_any_cost():
        yield


def reasons(op):
    """Why code that has run was not in lanes."""
    return {code.why_not_lanes or "not asked" for _, code in loaded_codes(op) if code.lanes == 1}


def in_lanes(table, x, only=FIRST_ORDER, **options):
    op = rows_kernel([*table], dtype=x.dtype, **{"block": len(x)} | options)
    agrees(op, lambda x: torch.stack([f(x) + 0 * x for f in table.values()]), x, only=only)
    assert not reasons(op)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_shuffles_and_votes(forced, dtype):
    table = {
        "r = v * __shfl_sync(~0u, v, lane * lane)": lambda x: x * x[T - LANE + LANE**2 % 32],
        "r = v * __shfl_up_sync(~0u, v, 3, 16)": lambda x: x * x[T - 3 * (T % 16 >= 3)],
        "r = v * __shfl_sync(~0u, v, 3)": lambda x: x * x[T - LANE + 3],
        "r = v * __popc(__ballot_sync(~0u, t % 5 == 0))": lambda x: x * torch.where(T < 32, 7, 6),
        "r = v * __syncthreads_count(v > 0)": lambda x: x * (x > 0).sum(),
    }
    in_lanes(table, random(64, dtype=dtype), block=(32, 2))


def test_lanes_meet_from_different_places(forced):
    table = {
        "if (t % 2) r = sin(__shfl_xor_sync(~0u, T(2), 1)); "
        "else r = __shfl_xor_sync(~0u, v * v, 1)": (
            lambda x: torch.where(T % 2 == 1, (x * x)[T ^ 1].sin(), 2)
        ),
        "r = v; for (int j = 0; j < t / 8 % 4; j++) "
        "r *= __shfl_xor_sync(255u << (lane & 24), v, 1)": (lambda x: x * x[T ^ 1] ** (T // 8 % 4)),
    }
    in_lanes(table, random(64, dtype=torch.float32))


@pytest.mark.parametrize("block", [45, 64], ids=["a partial warp", "lanes that return"])
def test_lanes_that_are_missing(forced, block):
    t = torch.arange(45)
    table = {
        "r = v * __popc(__ballot_sync(~0u, 1))": lambda x: x * torch.where(t < 32, 32, 13),
        "r = v * __shfl_sync(~0u, v, 0)": lambda x: x * x[t - t % 32],
        "__shared__ T s[45]; s[t] = v; __syncthreads(); r = v * s[44 - t]": lambda x: x * x.flip(0),
    }
    in_lanes(table, random(45, dtype=torch.float32), block=block, start="if (t >= n) return;")


def test_a_tree_in_shared_memory_to_second_order(forced):
    row = """__shared__ T s[64]; s[t] = v * v; __syncthreads();
      for (int half = 32; half; half /= 2) { if (t < half) s[t] += s[t + half]; __syncthreads(); }
      r = v * s[0]"""
    table = {row: lambda x: x * (x * x).sum()}
    in_lanes(table, random(64), (*FIRST_ORDER, "Hessian"), block=(16, 4))


def test_local_arrays_and_tapes_of_any_length(forced):
    def iterated(x):
        for j in range(6):
            x = torch.where(j < T % 7, (x * x).sin(), x)
        return x

    table = {
        "T own[5] = {}; for (int j = 0; j < 5; j++) own[(j + t) % 5] = v * v * j; "
        "r = own[(2 + t) % 5] * own[(4 + t) % 5]": lambda x: 8 * x**4,
        "char c[7]; for (int j = 0; j < 7; j++) c[(j + t) % 7] = j; r = v * c[3]": (
            lambda x: x * ((3 - T) % 7)
        ),
        "r = v; for (int j = 0; j * j < t % 7 * (t % 7); j++) r = sin(r * r)": iterated,
    }
    in_lanes(table, random(64), start="__syncthreads();")  # or a tape of no bound rules lanes out


@pytest.mark.parametrize(
    ("body", "reason", "first"),
    [
        (
            "__shared__ int lock; lock = 0; __syncthreads(); while (atomicExch(&lock, 1)) {} "
            "atomicAdd(y, x[threadIdx.x]); atomicExch(&lock, 0);",
            "a loop may wait on an atomic operation",
            496,
        ),
        ("__syncthreads(); y[0] += x[threadIdx.x];", "may update one element", 496),
        ("y[threadIdx.x] = x[x[1] > 0 ? threadIdx.y + 1 : threadIdx.x + 1];", None, 1),
    ],
    ids=["a lock", "a plain sum", "a choice of index"],
)
def test_what_needs_threads_to_take_turns(forced, body, reason, first):
    source = f"__global__ void k(const float* x, float* y) {{ {body} }}"
    op = op_from(source, block=32, checked=False if "+=" in body else None)  # that one races
    x = np.arange(33, dtype=np.float32)
    assert op(x)[0] == first
    if reason:
        assert reason in min(reasons(op))
    else:
        assert_close(op(x)[:32], np.ones(32, np.float32))


@pytest.mark.parametrize(
    ("rows", "block", "report"),
    [
        (2, 32, "no, as its threads synchronise, and the launch is small"),
        (512, 32, "32 threads at a time"),
        (512, (16, 2), "no, as its warps span several rows"),
    ],
)
def test_a_large_launch_takes_lanes_by_itself(rows, block, report):
    op = op_from(
        """__global__ void k(const float* x, float* y) {
          const int i = blockIdx.x * 32 + threadIdx.y * blockDim.x + threadIdx.x;
          y[i] = x[i] * __shfl_xor_sync(~0u, x[i], 17);
        }""",
        grid=rows,
        block=block,
    )
    x = random(rows, 32, dtype=torch.float32)
    agrees(op, lambda x: x * x[:, T[:32] ^ 17], x, only=["value", "pullback"])
    assert f"pullback: {report}" in str(adbridge.explain(op, x))
