"""Tiled products, and attention."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import adbridge
import triton_tiles

from .spelling import Spelling, cuda, normal


def _product(entry: str, tile: int, block: Any) -> Callable[[], adbridge.Op]:
    return cuda(
        __file__,
        entry,
        values=lambda a, b: dict.fromkeys("mnk", a.shape[0]),
        grid=lambda a, b: (a.shape[0] // tile,) * 2,
        block=block,
    )


def _squares(side: int, scale: float, dtype: torch.dtype = torch.float32) -> list[torch.Tensor]:
    return normal(*[(64 * round(side / 64 * scale ** (1 / 3)),) * 2] * 2, dtype=dtype)


def _of_squares(make: Callable[[], adbridge.Op], side: int, **options: Any) -> Spelling:
    return Spelling(make, partial(_squares, side, **options), torch.matmul)


def _heads(width: int, scale: float) -> list[torch.Tensor]:
    return normal(*[(1, 4, 64 * round(8 * scale**0.5), width)] * 3)


SPELLINGS = {
    "product by elements, float64": _of_squares(
        _product("product_by_elements", 16, (16, 16)), 256, dtype=torch.float64
    ),
    "product in tiles": _of_squares(_product("product_in_tiles", 32, 1024), 384),
    "product in registers": _of_squares(_product("product_in_registers", 64, (16, 16)), 384),
    "attention by queries": Spelling(
        cuda(
            __file__,
            "attention_by_queries",
            template=[32],
            values=lambda q, *_: {"n": q.shape[2]},
            grid=lambda q, *_: (q.shape[2] // 64, q.shape[1]),
            block=64,
        ),
        partial(_heads, 32),
        F.scaled_dot_product_attention,
    ),
    "product in Triton": _of_squares(partial(triton_tiles.op, "matmul"), 512),
    "attention in Triton": Spelling(
        partial(triton_tiles.op, "attention"), partial(_heads, 64), F.scaled_dot_product_attention
    ),
    "product of rows by warps": Spelling(
        cuda(
            __file__,
            "product_by_warps",
            out=lambda a, b: adbridge.Spec((a.shape[0], b.shape[0]), a.dtype),
            values=lambda a, b: {"m": a.shape[0], "n": b.shape[0], "k": a.shape[1]},
            grid=lambda a, b: (b.shape[0] // 8, a.shape[0]),
            block=256,
        ),
        lambda scale: normal((round(128 * scale), 1024), (256, 1024)),
        F.linear,
    ),
    "correlation": Spelling(
        cuda(
            __file__,
            "correlate",
            out=lambda a, _: adbridge.Spec((49, *a.shape[1:]), a.dtype),
            values=lambda a, _: {"channels": a.shape[0], "side": a.shape[1], "reach": 3},
            grid=(5, 5, 49),
            block=(16, 16),
        ),
        lambda scale: normal(*[(round(48 * scale), 72, 72)] * 2),
        lambda a, b: (F.unfold(b, 7, padding=3).view(-1, 49, 72, 72) * a[:, None]).mean(0),
    ),
    "dense layer": Spelling(
        cuda(
            __file__,
            "dense",
            out=lambda x, w, _: adbridge.Spec((x.shape[0], w.shape[1]), x.dtype),
            values=lambda x, w, _: {"depth": w.shape[0], "width": w.shape[1]},
            grid=lambda x, w, _: (w.shape[1] // 128, x.shape[0] // 4),
            block=128,
        ),
        lambda scale: [x / 4 for x in normal((4 * round(128 * scale), 384), (384, 512), [512])],
        lambda x, w, bias: F.silu(x @ w + bias),
    ),
}
