"""Ladders of shuffles that are raised to reductions, and some that must not be."""

from random import Random

import pytest
import torch

import adbridge
from forcing import as_if_large
from referee import agrees, random, rows_kernel

BEFORE = """#include <cooperative_groups/reduce.h>
#include <cub/cub.cuh>
namespace cg = cooperative_groups;
#define XOR(by) __shfl_xor_sync(~0u, r, by)
#define DOWN(by) __shfl_down_sync(~0u, r, by)
#define LADDER for (int by = 16; by > 0; by /= 2)"""
LANE = torch.arange(64) % 32


def over(width, reduction):
    return lambda x: getattr(x.view(-1, width), reduction)(1).repeat_interleave(width)


def halves_down(x):
    for by in 16, 8, 4, 2, 1:
        x = x + x[torch.arange(64) + by * (by + LANE < 32)]
    return x


RAISED = {
    "LADDER r += XOR(by)": over(32, "sum"),
    "for (int by = 1; by < 8; by <<= 1) r = fmin(XOR(by), r)": over(8, "amin"),
    "r += XOR(2), r += XOR(1)": over(4, "sum"),
    "LADDER r = fmax(r, DOWN(by)); r = __shfl_sync(~0u, r, 0)": over(32, "amax"),
    "LADDER r += DOWN(by); if (lane) return": lambda x: over(32, "sum")(x) * (LANE == 0),
    "if (t / 32 == 1) return; LADDER r += XOR(by)": lambda x: (
        over(32, "sum")(x) * (torch.arange(64) < 32)
    ),
    "r = cg::reduce(cg::tiled_partition<16>(cg::this_thread_block()), r, cg::plus<T>())": over(
        16, "sum"
    ),
    """__shared__ cub::WarpReduce<T>::TempStorage s[2];
    r = cub::WarpReduce<T>(s[t / 32]).Sum(r); if (t) return""": lambda x: (
        x[:32].sum() * (torch.arange(64) == 0)
    ),
}
NOT_RAISED = {
    "LADDER r += DOWN(by)": halves_down,
    "r += XOR(1), r += XOR(1)": lambda x: 2 * over(2, "sum")(x),
    "r += XOR(4), r += XOR(1)": lambda x: (
        x.view(8, 2, 2, 2).sum((1, 3), True).expand(8, 2, 2, 2).flatten()
    ),
    "for (int by = 2; by; by /= 2) r = r / 2 + XOR(by)": lambda x: sum(
        weight * x[torch.arange(64) ^ by] for by, weight in enumerate([0.25, 0.5, 0.5, 1])
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("code", RAISED | NOT_RAISED)
def test_a_ladder_has_its_derivatives(code, device):
    op, x = rows_kernel([f"r = v * v * v; {code}"], BEFORE, block=64), random(64)
    reference, only = (RAISED | NOT_RAISED)[code], ["pullback", "Hessian"]
    with as_if_large():
        agrees(op, lambda x: reference(x**3)[None], x, device=device, only=only)
    text = adbridge.compiler.pullback_source(op, x)
    assert ("unshuffle" in text) == (code in NOT_RAISED)


def test_all_lanes_that_tie_share_evenly(device):
    op = rows_kernel(["r = v; LADDER r = fmax(r, XOR(by))"], BEFORE)
    x = torch.zeros(32, dtype=torch.float64, device=device)
    x[[0, 1, 16]] = 1
    with as_if_large():
        torch.testing.assert_close(op.vjp_op(x, torch.ones_like(x)[None]), x * 32 / 3)


def random_ladder(rng):
    """Its code and its reference. Most come near to a reduction, and miss it in one way."""
    name, combine = rng.choice([("add", torch.add), ("fmax", torch.fmax), ("fmin", torch.fmin)])
    width, kind = rng.choice([2, 4, 8, 32]), rng.choice(["xor", "down", "up"])
    offsets = rng.sample([by for by in (1, 2, 4, 8, 16) if by < width], width.bit_length() - 1)
    offsets = rng.choice([offsets, offsets, offsets[1:], [*offsets, offsets[0]], [*offsets, 3]])
    reader = rng.choice([None, 0, width - 1, 1])
    is_guarded, place = rng.random() < 0.4, LANE % width
    code = [f"T other = 0; const int at = lane % {width}"]
    for by in offsets:
        test = f"if (at {f'>= {by}' if kind == 'up' else f'+ {by} < {width}'})" * is_guarded
        code.append(
            f"other = __shfl_{kind}_sync(~0u, r, {by}, {width}); {test} r = {name}(r, other)"
        )
    code += [f"r = __shfl_sync(~0u, r, {reader}, {width})"] * (reader is not None)

    def reference(x):
        for by in offsets:
            fits = place >= by if kind == "up" else place + by < width
            moved = {"up": -by * fits, "down": by * fits, "xor": (LANE ^ by) - LANE}[kind]
            moved = moved * (place + moved < width)
            x = torch.where(fits | (not is_guarded), combine(x, x[torch.arange(64) + moved]), x)
        return x if reader is None else x[torch.arange(64) - place + reader]

    return "; ".join(code), reference


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_random_ladders(seed):
    rng, x = Random(seed), random(64)
    ladders = [random_ladder(rng) for _ in range(24)]
    add = "__device__ double add(double a, double b) { return a + b; }"
    op = rows_kernel(
        [f"r = v * {n + 1}; {code}" for n, (code, _) in enumerate(ladders)], add, block=64
    )

    def reference(x):
        return torch.stack([f(x * (n + 1)) for n, (_, f) in enumerate(ladders)])

    with as_if_large():
        agrees(op, reference, x, only=["pullback"])
    text = adbridge.compiler.pullback_source(op, x).partition("__global__")[2]
    assert all(word in text for word in ("warp_sum<", "warp_m", "unshuffle("))
