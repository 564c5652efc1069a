"""A thread's own store is computed again where it is read back, and no other thread's is."""

import pytest
import torch

import adbridge
from referee import agrees, random, rows_kernel

pytestmark = pytest.mark.slow
T = torch.arange(64)
BEFORE = "#define SYNC __syncthreads()"
START = "__shared__ T s[130]; T* own = s + t;"
FORWARDED = {
    "own[0] = sin(v); SYNC; r = own[0] * v": lambda x: x.sin() * x,
    "own += t; own[0] = v, own[1] = sin(v); SYNC; r = own[1] * own[0]": lambda x: x.sin() * x,
}
KEPT = {
    "own[0] = sin(v); SYNC; r = own[1]; if (t == 63) r = 0": lambda x: x.sin().roll(-1) * (T < 63),
    "own[0] = v; SYNC; own[1] = sin(v); SYNC; r = own[0]": lambda x: torch.where(
        T > 0, x.sin().roll(1), x
    ),
    """T local[65]; local[0] = v;
    for (int j = 0; j < n; j++) local[j + 1] = sin(local[j]), r += local[j] * (j == t % 2)""": (
        lambda x: torch.where(T % 2 == 1, x.sin(), x)
    ),
}


@pytest.mark.parametrize("code", FORWARDED | KEPT)
def test_a_load_gets_what_was_stored_last(code, device):
    op, x = rows_kernel([code], BEFORE, START, block=64), random(64)
    agrees(op, lambda x: (FORWARDED | KEPT)[code](x)[None], x, device=device, only=["pullback"])
    text = adbridge.compiler.pullback_source(op, x).partition("__global__")[2]
    assert code in KEPT or "__shared__" not in text
