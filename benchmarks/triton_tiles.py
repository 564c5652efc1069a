"""A matrix product and attention in Triton, beside PyTorch's own ops."""

from collections.abc import Iterator

import numpy as np
import torch
import triton
import triton.language as tl

import adbridge
from harness import Contest, Peer
from large_arrays import value_and_gradient

_TILE, _WIDTH = 64, 64
_LENGTHS = {"matmul": (256, 1024, 2048), "attention": (256, 1024, 4096, 8192)}


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, y: tl.tensor, n: tl.tensor, TILE: tl.constexpr) -> None:
    rows = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    columns = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    inner, total = tl.arange(0, 32), tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, n, 32):
        left = tl.load(a + rows * n + start + inner[None, :])
        right = tl.load(b + (start + inner[:, None]) * n + columns)
        total = tl.dot(left, right, total)
    tl.store(y + rows * n + columns, total)


@triton.jit
def attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    y: tl.tensor,
    n: tl.tensor,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    rows = tl.program_id(1) * n + tl.arange(0, TILE)
    tile, own = rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], tl.program_id(0) * TILE
    query = tl.load(q + own * WIDTH + tile) * WIDTH**-0.5
    top, norm = tl.full((TILE,), -float("inf"), tl.float32), tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, WIDTH), tl.float32)
    for start in range(0, n, TILE):
        scores = tl.dot(query, tl.trans(tl.load(k + start * WIDTH + tile)))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        total = tl.dot(weights, tl.load(v + start * WIDTH + tile), total * shrink[:, None])
        norm, top = norm * shrink + tl.sum(weights, 1), higher
    tl.store(y + own * WIDTH + tile, total / norm[:, None])


def op(name: str) -> adbridge.Op:
    is_attention = name == "attention"
    constants = {"TILE": _TILE} | ({"WIDTH": _WIDTH} if is_attention else {})
    return adbridge.triton_kernel(
        globals()[name],
        inputs=("q", "k", "v") if is_attention else ("a", "b"),
        outputs=("y",),
        out=lambda x, *_: x,
        values=lambda x, *_: {"n": x.shape[-2], **constants},
        grid=lambda x, *_: (x.shape[-2] // _TILE, x.shape[1] // (1 if is_attention else _TILE)),
    )


def contests(name: str, scale: int, device: str) -> Iterator[Contest]:
    return (_at_length(name, length * scale) for length in _LENGTHS[name])


def _at_length(name: str, n: int) -> Contest:
    is_attention, ours, title = name == "attention", op(name), f"{name} in Triton, length {n:,}"
    heads = max(1, 2048 // n)
    shape, rng = (1, heads, n, _WIDTH) if is_attention else (n, n), np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for _ in range(3 + is_attention)]
    *inputs, g = adbridge.convert(arrays, "torch")
    theirs = torch.nn.functional.scaled_dot_product_attention if is_attention else torch.matmul
    peer = Peer("PyTorch's own ops", value_and_gradient("torch", theirs, inputs, g), 2)
    return Contest(title, value_and_gradient("torch", ours, inputs, g), [peer])
