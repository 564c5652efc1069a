"""Nearest neighbours, and pooling."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from adbridge import Spec

from .spelling import Spelling, blocks, cuda, normal, tiles


@triton.jit
def nearest(
    p: tl.tensor, q: tl.tensor, y: tl.tensor, n: tl.tensor, m: tl.tensor, TILE: tl.constexpr
) -> None:
    own = tl.program_id(0) * TILE + tl.arange(0, TILE)
    least = tl.full((TILE,), float("inf"), tl.float32)
    for start in range(0, m, TILE):
        others, squares = start + tl.arange(0, TILE), tl.zeros((TILE, TILE), tl.float32)
        for axis in tl.static_range(3):
            gap = tl.load(p + own * 3 + axis)[None, :] - tl.load(q + others * 3 + axis)[:, None]
            squares += gap * gap
        least = tl.minimum(least, tl.min(squares, 0))
    tl.store(y + own, least)


def _clouds(scale: float) -> list[torch.Tensor]:
    return normal(*[(64 * round(64 * scale**0.5), 3)] * 2)


def _in_balls(p: Any, q: Any) -> Any:
    room = (0.125 - (p[:, None] - q).square().sum(2)).relu()
    return (room.square() * ((room > 0).cumsum(1) <= 32)).sum(1)


def _least(p: Any, q: Any, count: int) -> Any:
    index = torch.cat([torch.cdist(x, q).topk(count, 1, False)[1] for x in p.detach().split(1024)])
    return (p[:, None] - q[index]).square().sum(2).squeeze(1)


_CLOUDS = {
    "values": lambda p, q: {"n": p.shape[0], "m": q.shape[0]},
    "grid": lambda p, q: blocks(p.shape[0], 128),
    "block": 128,
}
SPELLINGS = {
    "nearest in tiles": Spelling(
        cuda(
            __file__,
            "nearest_in_tiles",
            out=lambda p, q: (Spec(p.shape[0], p.dtype), Spec(p.shape[0], "int32")),
            **_CLOUDS | {"grid": 8, "block": 256},
        ),
        _clouds,
        lambda p, q: _least(p, q, 1),
    ),
    "nearest by fmin, float64": Spelling(
        cuda(
            __file__,
            "nearest_by_fmin",
            out=lambda p, q: Spec(p.shape[1], p.dtype),
            values=lambda p, q: {"n": p.shape[1], "m": q.shape[1], "dims": p.shape[0]},
            grid=lambda p, q: blocks(p.shape[1], 64),
            block=64,
        ),
        lambda scale: normal(*[(5, round(2000 * scale**0.5))] * 2, dtype=torch.float64),
        lambda p, q: _least(p.T, q.T, 1).sqrt(),
    ),
    "three nearest": Spelling(
        cuda(__file__, "three_nearest", **_CLOUDS), _clouds, lambda p, q: _least(p, q, 3)
    ),
    "max pool": Spelling(
        cuda(
            __file__,
            "max_pool",
            out=lambda x: Spec((x.shape[0], 55, 55), x.dtype),
            values=lambda x: (
                {"count": x.shape[0] * 55**2, "side": 111, "pooled": 55, "window": 3, "stride": 2}
            ),
            grid=64,
            block=512,
        ),
        lambda scale: normal((round(128 * scale), 111, 111)),
        lambda x: F.max_pool2d(x, 3, 2),
    ),
    "nearest in Triton": Spelling(
        tiles(
            nearest,
            "p q",
            out=lambda p, q: Spec(p.shape[0], p.dtype),
            values=lambda p, q: {"n": p.shape[0], "m": q.shape[0], "TILE": 64},
            grid=lambda p, q: p.shape[0] // 64,
        ),
        _clouds,
        lambda p, q: _least(p, q, 1),
    ),
    "nearest by warps": Spelling(
        cuda(
            __file__,
            "nearest_by_warps",
            out=lambda p, q: Spec(p.shape[0], p.dtype),
            **_CLOUDS | {"grid": lambda p, q: blocks(p.shape[0], 8), "block": (32, 8)},
        ),
        _clouds,
        lambda p, q: _least(p, q, 1),
    ),
    "density in balls": Spelling(
        cuda(
            __file__,
            "density_in_balls",
            out=lambda p, q: Spec(p.shape[0], p.dtype),
            values=lambda p, q: {"n": p.shape[0], "m": q.shape[0], "reach": 0.125, "most": 32},
            grid=8,
            block=128,
        ),
        lambda scale: [(x * 256).round() / 256 for x in _clouds(scale / 2)],
        _in_balls,
    ),
    "eight nearest, by insertion": Spelling(
        cuda(
            __file__,
            "nearest_by_insertion",
            template=[8],
            out=lambda p, q: Spec((p.shape[0], 8), p.dtype),
            **_CLOUDS,
        ),
        lambda scale: _clouds(scale / 4),
        lambda p, q: _least(p, q, 8),
    ),
}
