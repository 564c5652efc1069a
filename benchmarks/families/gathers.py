"""Gathers and scatters."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from adbridge import Spec

from .spelling import Spelling, blocks, cuda, normal, tiles


@triton.jit
def bag(
    table: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    y: tl.tensor,
    length: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    row, features = tl.program_id(0), tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for at in range(row * length, (row + 1) * length):
        total += tl.load(weights + at) * tl.load(table + tl.load(tokens + at) * WIDTH + features)
    tl.store(y + row * WIDTH + features, total)


@triton.jit
def combine(
    results: tl.tensor,
    weights: tl.tensor,
    slots: tl.tensor,
    y: tl.tensor,
    width: tl.tensor,
    TOP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, features = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    chosen, inside = token * TOP + tl.arange(0, TOP), features < width
    places = results + tl.load(slots + chosen)[:, None] * width + features[None, :]
    rows = tl.load(places, mask=inside[None, :], other=0).to(tl.float32)
    total = tl.sum(rows * tl.load(weights + chosen)[:, None], axis=0)
    tl.store(y + token * width + features, total, mask=inside)


def _deposit(place: Any, mass: Any) -> Any:
    cell, share = (place * 4096).long(), (place * 4096).frac()
    lower = mass.new_zeros(4096).index_add(0, cell, mass * (1 - share))
    return lower.index_add(0, (cell + 1) % 4096, mass * share)


def _indices(end: int, *shape: int) -> torch.Tensor:
    return torch.randint(end, shape, dtype=torch.int32)


def _graph(scale: float) -> list[torch.Tensor]:
    nodes, edges = round(4096 * scale), round(16384 * scale)
    return [*normal((nodes, 64), [edges]), *_indices(nodes, 2, edges)]


def _sparse(scale: float) -> list[torch.Tensor]:
    rows = round(8192 * scale)
    starts = F.pad(_indices(200, rows).cumsum(0), (1, 0)).int()
    count = int(starts[-1])
    return [*normal([rows], [count], dtype=torch.float64), starts, _indices(rows, count)]


def _sparse_product(x: Any, entries: Any, starts: Any, columns: Any) -> Any:
    rows = torch.repeat_interleave(starts.diff())
    return torch.zeros_like(x).index_add(0, rows, entries * x[columns])


def _image_and_points(scale: float) -> list[torch.Tensor]:
    """No point is close to a pixel's centre, where the gradient jumps."""
    count = round(100_000 * scale)
    pixels = _indices(258, count, 2) - 1.4 + 0.8 * torch.rand(count, 2)
    return [torch.randn(4, 256, 256), pixels / 256]


def _neighbourhoods(scale: float) -> list[torch.Tensor]:
    nodes = round(4096 * scale)
    return [
        torch.randn(nodes, 96),
        24 * torch.arange(nodes + 1),
        _indices(nodes, 24 * nodes).long(),
    ]


SPELLINGS = {
    "embedding, float16": Spelling(
        cuda(
            __file__,
            "embed",
            out=lambda table, tokens: Spec((tokens.size, table.shape[1]), table.dtype),
            values=lambda table, tokens: {"count": tokens.size * 384, "width": 384},
            grid=lambda table, tokens: blocks(tokens.size * 384, 256),
            block=256,
        ),
        lambda scale: [torch.randn(4096, 384).half(), _indices(4096, round(8192 * scale)).long()],
        lambda table, tokens: table[tokens],
    ),
    "messages by atomics": Spelling(
        cuda(
            __file__,
            "pass_messages",
            values=lambda x, weight, *_: {"edges": weight.size, "width": x.shape[1]},
            grid=1024,
            block=64,
        ),
        _graph,
        lambda x, w, source, to: torch.zeros_like(x).index_add(0, to, w[:, None] * x[source]),
    ),
    "sparse product by warps, float64": Spelling(
        cuda(
            __file__,
            "sparse_by_warps",
            values=lambda x, *_: {"rows": x.size},
            grid=lambda x, *_: blocks(x.size, 8),
            block=256,
        ),
        _sparse,
        _sparse_product,
    ),
    "sampling at points": Spelling(
        cuda(
            __file__,
            "sample",
            out=lambda image, points: Spec((4, points.shape[0]), image.dtype),
            values=lambda image, points: {"count": points.shape[0], "planes": 4, "side": 256},
            grid=lambda image, points: blocks(points.shape[0], 256),
            block=256,
        ),
        _image_and_points,
        lambda x, at: F.grid_sample(x[None], 2 * at[None, None] - 1, align_corners=False)[0, :, 0],
    ),
    "embedding bag in Triton": Spelling(
        tiles(
            bag,
            "table weights tokens",
            out=lambda table, weights, _: Spec((weights.shape[0], 128), table.dtype),
            values={"length": 20, "WIDTH": 128},
            grid=lambda table, weights, _: weights.shape[0],
        ),
        lambda scale: [
            *normal((8192, 128), (rows := round(2048 * scale), 20)),
            _indices(8192, rows, 20),
        ],
        lambda table, w, tokens: F.embedding_bag(tokens, table, mode="sum", per_sample_weights=w),
    ),
    "deposit on a ring, float64": Spelling(
        cuda(
            __file__,
            "deposit",
            out=lambda place, _: Spec(4096, place.dtype),
            values=lambda place, _: {"count": place.size, "size": 4096},
            grid=80,
            block=256,
        ),
        lambda scale: [*torch.rand(2, round(500_000 * scale), dtype=torch.float64)],
        _deposit,
    ),
    "experts' results in Triton, bfloat16": Spelling(
        tiles(
            combine,
            "results weights slots",
            out=lambda x, weights, _: Spec((weights.shape[0], x.shape[1]), x.dtype),
            values=lambda x, weights, _: {"width": x.shape[1], "TOP": 2, "BLOCK": 256},
            grid=lambda x, weights, _: (weights.shape[0], blocks(x.shape[1], 256)),
        ),
        lambda scale: [
            *normal((2 * (n := round(2048 * scale)), 640), (n, 2), dtype=torch.bfloat16),
            torch.randperm(2 * n).view(n, 2),
        ],
        lambda x, weights, slots: (x[slots] * weights[..., None]).sum(1),
    ),
    "maximum over neighbours": Spelling(
        cuda(
            __file__,
            "neighbours_maximum",
            values=lambda x, *_: {"width": x.shape[1]},
            grid=lambda x, *_: x.shape[0],
            block=32,
        ),
        _neighbourhoods,
        lambda x, _, others: torch.cat([x[:, None], x[others.view(-1, 24)]], 1).max(1)[0],
    ),
}
