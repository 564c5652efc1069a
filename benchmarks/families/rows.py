"""Row reductions and norms."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import triton_forms
from adbridge import Spec

from .spelling import Spelling, blocks, cuda, normal


def _width(x: Any, *_: Any) -> dict[str, int]:
    return {"width": x.shape[1]}


def _shape(x: Any, *_: Any) -> dict[str, int]:
    return {"rows": x.shape[0], "width": x.shape[1]}


def _layer_norm(x: Any, gain: Any, bias: Any) -> Any:
    return F.layer_norm(x, gain.shape, gain, bias)


_BY_BLOCKS = {"values": _width, "grid": lambda x, *_: x.shape[0], "block": 256}
_BY_WARPS = {"values": _shape, "grid": lambda x, *_: blocks(x.shape[0], 4), "block": (32, 4)}
SPELLINGS = {
    "softmax by blocks": Spelling(
        cuda(__file__, "softmax_by_blocks", shared=1024, **_BY_BLOCKS),
        lambda scale: normal((round(1024 * scale), 2048)),
        lambda x: x.softmax(1),
        goal=1.25,
    ),
    "log-softmax by warps, float16": Spelling(
        cuda(__file__, "log_softmax_by_warps", template=[16], **_BY_WARPS),
        lambda scale: normal((round(4096 * scale), 500), dtype=torch.float16),
        lambda x: x.log_softmax(1),
        goal=1.25,
    ),
    "layer norm by blocks, float4": Spelling(
        cuda(__file__, "layer_norm_by_blocks", **_BY_BLOCKS | {"block": 128}),
        lambda scale: normal((round(2048 * scale), 1024), [1024], [1024]),
        _layer_norm,
        goal=1.25,
    ),
    "online softmax": Spelling(
        cuda(__file__, "online_softmax", **_BY_WARPS | {"block": 128}),
        lambda scale: normal((round(2048 * scale), 1000)),
        lambda x: x.softmax(1),
        goal=1.25,
    ),
    "RMS norm by threads, float64": Spelling(
        cuda(__file__, "rms_norm_by_threads", values=_shape, grid=16, block=128),
        lambda scale: normal((round(16384 * scale), 64), [64], dtype=torch.float64),
        lambda x, gain: F.rms_norm(x, gain.shape, gain, 1e-5),
    ),
    "layer norm in Triton": Spelling(
        partial(triton_forms.op, "layer_norm"),
        lambda scale: normal((round(2048 * scale), 768), [768], [768]),
        _layer_norm,
    ),
    "standardising by half warps": Spelling(
        cuda(
            __file__,
            "standardise_by_half_warps",
            values=_shape,
            grid=lambda x: x.shape[0] // 8,
            block=128,
        ),
        lambda scale: normal((8 * round(512 * scale), 512)),
        lambda x: F.layer_norm(x, x.shape[1:]),
        goal=1.25,
    ),
    "cross entropy by cub": Spelling(
        cuda(
            __file__,
            "cross_entropy_by_cub",
            out=lambda x, _: Spec(x.shape[0], x.dtype),
            values=lambda x, _: {"classes": x.shape[1]},
            grid=lambda x, _: x.shape[0],
            block=128,
        ),
        lambda scale: [torch.randn(n := round(512 * scale), 5003), torch.randint(5003, (n,))],
        partial(F.cross_entropy, reduction="none"),
    ),
    "group norm by atomics": Spelling(
        cuda(
            __file__,
            "group_norm",
            values={"groups": 8, "channels": 8, "area": 1024},
            grid=lambda x, _: 8 * x.shape[0],
            block=256,
        ),
        lambda scale: normal((round(32 * scale), 64, 32, 32), [64]),
        lambda x, gain: F.group_norm(x, 8, gain),
    ),
}
