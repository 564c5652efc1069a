"""Tiles that pass through shared memory, which a pullback restores and does not tape."""

from contextlib import nullcontext

import pytest
import torch

import adbridge
from cuda_ops import op_from, plan_of
from forcing import as_if_large
from referee import agrees, random

pytestmark = pytest.mark.slow
VERBS = "saves", "recomputes"
FILLS = {
    "by all threads": "tile[t] = sin(x[start + t]);",
    "by one thread": "if (t == 0) for (int j = 0; j < 32; ++j) tile[j] = sin(x[start + j]);",
    "twice over": "tile[t] = x[start]; __syncthreads(); tile[31 - t] = sin(x[start + 31 - t]);",
}


def pairs(fill):
    return op_from(
        f"""__global__ void k(const double* x, double* y, int n) {{
          __shared__ double tile[32];
          const int t = threadIdx.x, i = 32 * blockIdx.x + t;
          double sum = 0;
          for (int start = 0; start < n; start += 32) {{
            {fill}
            __syncthreads();
            for (int j = 0; j < 32; ++j) sum += cos(tile[j] * x[i]);
            __syncthreads();
          }}
          y[i] = sum;
        }}""",
        values=lambda x: {"n": x.size},
        grid=lambda x: x.size // 32,
        block=32,
    )


def reference(x):
    return torch.outer(x, x.sin()).cos().sum(1)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("fill", FILLS)
def test_the_reverse_sweep_sees_each_tile_as_it_was(fill, is_large):
    with as_if_large() if is_large else nullcontext():
        agrees(pairs(FILLS[fill]), reference, random(96), only=["value", "pullback"])


def test_higher_derivatives_and_what_explain_says():
    agrees(op := pairs(FILLS["by all threads"]), reference, x := random(64))
    said = adbridge.explain(op, x)
    assert "it restores the earlier contents of: 'tile'" in said
    saved, recomputed = (said.split(f"it {verb}: ")[1].split("\n")[0] for verb in VERBS)
    assert "what a store overwrites in 'tile'" in saved
    assert "a load from 'tile'" not in saved
    assert "a load from 'tile'" in recomputed


@pytest.mark.parametrize("end", ["n + t", "n - 32 + 2 * t"], ids=["alike", "some leave early"])
def test_a_loop_whose_bounds_both_have_the_threads_index(end):
    """Where all threads make the same iterations, none waits for others after its own end."""
    op = op_from(
        f"""__global__ void k(const double* x, double* y, int n, int step) {{
          __shared__ double tile[32];
          const int t = threadIdx.x;
          double state = 0;
          for (int at = t; at < {end}; at += step) {{
            __syncthreads();
            tile[t] = sin(x[at]);
            __syncthreads();
            y[at] = state = state * tile[31] + tile[30] * tile[t];
          }}
        }}""",
        values={"n": 96, "step": 32},
        block=32,
    )

    def reference(x):
        states = [0 * x[:32]]
        for row in x.view(3, 32).sin():
            states.append(states[-1] * row[31] + row[30] * row)
        return torch.cat(states[1:]) * (torch.arange(96) != (64 if "2 *" in end else -1))

    agrees(op, reference, x := random(96), only=["value", "pullback"])
    assert ("barriers.wait" in plan_of(op, x.numpy()).plan.code.source) == ("2 *" in end)
