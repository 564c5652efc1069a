"""Stencils and convolutions."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from adbridge import Spec

from .spelling import Spelling, blocks, cuda, normal, tiles


@triton.jit
def causal(
    x: tl.tensor,
    w: tl.tensor,
    y: tl.tensor,
    length: tl.tensor,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    channel, time = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for tap in tl.static_range(TAPS):
        then = time - (TAPS - 1) + tap
        seen = tl.load(x + channel * length + then, mask=(then >= 0) & (then < length), other=0.0)
        total += seen.to(tl.float32) * tl.load(w + channel * TAPS + tap).to(tl.float32)
    tl.store(y + channel * length + time, total * tl.sigmoid(total), mask=time < length)


def _react(field: Any) -> Any:
    around = sum(field.roll(step, axis) for step in (-1, 1) for axis in (0, 1))
    made = field[..., :1] * field[..., 1:].square() * field.new_tensor([-1, 1])
    return field + field.new_tensor([0.2, 0.1]) * (around - 4 * field) + made


def _laplacian(u: Any) -> Any:
    around = sum(u.roll(step, axis) for step in (-1, 1) for axis in range(3))
    return F.pad((around - 6 * u)[1:-1, 1:-1, 1:-1], [1] * 6)


def _wave(now: Any, before: Any, speed: Any) -> Any:
    u = F.pad(now[None], [1] * 4, "replicate")[0]
    curvature = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * now
    return 2 * now - before + speed**2 * curvature


def _bilateral(image: Any) -> Any:
    others, inside = (F.unfold(x[None], 7, padding=3) for x in (image, torch.ones_like(image)))
    squares = (torch.arange(7) - 3).square().to(image.dtype)
    near = (squares[:, None] + squares).view(49, 1)
    weights = inside * (-0.1 * near - 2 * (others - image.flatten()).square()).exp()
    return ((weights * others).sum(0) / weights.sum(0)).view_as(image)


SPELLINGS = {
    "Laplacian by marching, float64": Spelling(
        cuda(
            __file__,
            "laplacian",
            values=lambda u: dict(zip(("nz", "ny", "nx"), u.shape, strict=True)),
            grid=(4, 32),
            block=(32, 4),
        ),
        lambda scale: normal((max(round(64 * scale), 3), 128, 128), dtype=torch.float64),
        _laplacian,
    ),
    "convolution in tiles": Spelling(
        cuda(
            __file__,
            "convolve_in_tiles",
            values=lambda x, _: {"height": x.shape[0], "width": x.shape[1]},
            grid=lambda x, _: (blocks(x.shape[1], 32), blocks(x.shape[0], 8)),
            block=(32, 8),
        ),
        lambda scale: normal((round(1000 * scale), 1000), (5, 5)),
        lambda x, w: F.conv2d(x[None], w[None, None], padding=2)[0],
    ),
    "direct convolution": Spelling(
        cuda(
            __file__,
            "convolve_directly",
            out=lambda x, w: Spec((w.shape[0], 64, 64), x.dtype),
            values=lambda x, w: (
                {"count": w.shape[0] * 64**2, "channels": x.shape[0], "side": 64, "window": 3}
            ),
            grid=lambda x, w: w.shape[0] * 16,
            block=256,
        ),
        lambda scale: normal((16, 64, 64), (round(32 * scale), 16, 3, 3)),
        lambda x, w: F.conv2d(x, w, padding=1),
    ),
    "wave with clamped edges": Spelling(
        cuda(
            __file__,
            "wave",
            values=lambda x, *_: {"n": x.shape[0]},
            grid=lambda x, *_: (blocks(x.shape[0], 16),) * 2,
            block=(16, 16),
        ),
        lambda scale: normal(*[(round(1000 * scale**0.5),) * 2] * 3),
        _wave,
    ),
    "causal convolution in Triton, bfloat16": Spelling(
        tiles(
            causal,
            "x w",
            values=lambda x, w: {"length": x.shape[1], "TAPS": w.shape[1], "BLOCK": 512},
            grid=lambda x, w: (blocks(x.shape[1], 512), x.shape[0]),
        ),
        lambda scale: normal((512, round(3000 * scale)), (512, 4), dtype=torch.bfloat16),
        lambda x, w: F.silu(F.conv1d(F.pad(x, (3, 0)), w[:, None], groups=len(w))),
    ),
    "depthwise convolution": Spelling(
        cuda(
            __file__,
            "depthwise",
            values=lambda x, _: dict(zip(("height", "width", "channels"), x.shape, strict=True)),
            grid=lambda x, _: (x.shape[1], x.shape[0]),
            block=96,
        ),
        lambda scale: normal((round(112 * scale), 112, 96), (3, 3, 96)),
        lambda x, w: F.conv2d(
            x.permute(2, 0, 1), w.permute(2, 0, 1)[:, None], None, 1, 1, 1, 96
        ).permute(1, 2, 0),
    ),
    "reaction on a torus": Spelling(
        cuda(
            __file__,
            "react",
            values=lambda x: {"height": x.shape[0], "width": x.shape[1]},
            grid=lambda x: blocks(x.size // 2, 256),
            block=256,
        ),
        lambda scale: [torch.rand(round(900 * scale), 1000, 2)],
        _react,
    ),
    "bilateral filter": Spelling(
        cuda(
            __file__,
            "bilateral",
            values=lambda x: {
                "height": x.shape[0],
                "width": x.shape[1],
                "radius": 3,
                "sharpness": 2,
            },
            grid=lambda x: (blocks(x.shape[1], 32), blocks(x.shape[0], 4)),
            block=(32, 4),
        ),
        lambda scale: [torch.rand(round(400 * scale), 400)],
        _bilateral,
    ),
}
