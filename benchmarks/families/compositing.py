"""Compositing from front to back."""

from typing import Any

import torch
import triton
import triton.language as tl

from adbridge import Spec

from .spelling import Spelling, blocks, cuda, tiles


@triton.jit
def render(
    density: tl.tensor, colour: tl.tensor, y: tl.tensor, RAYS: tl.constexpr, SAMPLES: tl.constexpr
) -> None:
    rays = tl.program_id(0) * RAYS + tl.arange(0, RAYS)
    at = rays[:, None] * SAMPLES + tl.arange(0, SAMPLES)[None, :]
    sigma = tl.load(density + at)
    weights = tl.exp(sigma - tl.cumsum(sigma, 1)) * (1 - tl.exp(-sigma))
    tl.store(y + rays, tl.sum(weights * tl.load(colour + at), 1))


def _discs(discs: Any) -> Any:
    x, y, radius, depth, shade = discs.T
    u = (torch.arange(128)[:, None] + 0.5) / 128
    cover = (40 * (0.1 * radius - torch.hypot(u - x, u[:, None] - y))).sigmoid()
    weight = cover * (-4 * depth).exp()
    return (1 - (1 - cover).prod(2)) * (weight * shade).sum(2) / (weight.sum(2) + 1e-3)


def _weights(alpha: Any) -> Any:
    """Along the last axis."""
    return alpha * (1 - alpha).cumprod(-1) / (1 - alpha)


def _rays(scale: float) -> list[torch.Tensor]:
    starts = torch.randint(128, [round(8192 * scale)]).cumsum(0).int()
    return [torch.rand(int(starts[-1])) / 2, torch.rand(int(starts[-1]), 3), starts]


def _march(density: Any, colour: Any, starts: Any) -> Any:
    at = starts[:-1, None] + torch.arange(128)
    inside = at < starts[1:, None]
    weights = _weights(inside * (1 - (-density[at * inside]).exp()))
    return (weights[..., None] * colour[at * inside]).sum(1)


def _blobs(scale: float) -> list[torch.Tensor]:
    count = round(400 * scale)
    least, span = torch.tensor([[0, 0, 0.005, 0.1], [128, 128, 0.02, 0.8]])
    return [least + span * torch.rand(count, 4), torch.rand(count, 3)]


def _splat(blobs: Any, colours: Any) -> Any:
    (x, y, sharpness, opacity), at = blobs.T, torch.arange(128)
    squares = (x - at[:, None]) ** 2 + (y - at[:, None, None]) ** 2
    return _weights(opacity * (-sharpness * squares).exp()) @ colours


def _lists(scale: float) -> list[torch.Tensor]:
    shape = 12, round(30_000 * scale)
    points = torch.randint(5000, shape, dtype=torch.int32)
    points[torch.arange(12)[:, None] >= torch.randint(6, 13, shape[1:])] = -1
    return [torch.rand(4, 5000), 0.9 * torch.rand(shape), points]


SPELLINGS = {
    "ray marching": Spelling(
        cuda(
            __file__,
            "march",
            out=lambda density, _, starts: Spec((starts.size - 1, 3), density.dtype),
            values=lambda density, _, starts: {"rays": starts.size - 1},
            grid=lambda density, _, starts: blocks(starts.size, 128),
            block=128,
        ),
        _rays,
        _march,
    ),
    "splatting in tiles": Spelling(
        cuda(
            __file__,
            "splat",
            out=lambda blobs, _: Spec((128, 128, 3), blobs.dtype),
            values=lambda blobs, _: {"count": blobs.shape[0], "side": 128},
            grid=(8, 8),
            block=(16, 16),
        ),
        _blobs,
        _splat,
    ),
    "layers, float64": Spelling(
        cuda(
            __file__,
            "layers",
            out=lambda colour, _: Spec(colour.shape[1:], colour.dtype),
            values=lambda colour, _: {"depth": 10, "channels": 3, "pixels": colour.shape[2]},
            grid=128,
            block=64,
        ),
        lambda scale: [
            torch.rand(10, *shape, round(40_000 * scale), dtype=torch.float64)
            for shape in ([3], [])
        ],
        lambda colour, alpha: (_weights(alpha.T).T[:, None] * colour).sum(0),
    ),
    "rendering in Triton": Spelling(
        tiles(
            render,
            "density colour",
            out=lambda density, _: Spec(density.shape[0], density.dtype),
            values={"RAYS": 8, "SAMPLES": 128},
            grid=lambda density, _: density.shape[0] // 8,
        ),
        lambda scale: [*torch.rand(2, 8 * round(1024 * scale), 128) / 8],
        lambda density, colour: (_weights(1 - (-density).exp()) * colour).sum(1),
    ),
    "painting over": Spelling(
        cuda(
            __file__,
            "paint_over",
            out=lambda layers: Spec((layers.shape[1], 3), layers.dtype),
            values=lambda layers: {"depth": layers.shape[0], "pixels": layers.shape[1]},
            grid=lambda layers: blocks(layers.shape[1], 256),
            block=256,
        ),
        lambda scale: [0.9 * torch.rand(16, round(40_000 * scale), 4)],
        lambda layers: (_weights(layers[..., 3].T).T[..., None] * layers[..., :3]).sum(0),
    ),
    "soft discs": Spelling(
        cuda(
            __file__,
            "blend_discs",
            out=lambda discs: Spec((128, 128), discs.dtype),
            values=lambda discs: {"count": discs.shape[0], "side": 128},
            grid=128,
            block=128,
        ),
        lambda scale: [torch.rand(round(100 * scale), 5)],
        _discs,
    ),
    "lists of points": Spelling(
        cuda(
            __file__,
            "blend_points",
            out=lambda features, alphas, _: Spec((4, alphas.shape[1]), alphas.dtype),
            values=lambda features, alphas, _: {
                "count": 5000,
                "depth": 12,
                "pixels": alphas.shape[1],
            },
            grid=lambda features, alphas, _: (blocks(alphas.shape[1], 128), 4),
            block=128,
        ),
        _lists,
        lambda features, alphas, points: (
            features[:, points] * _weights((alphas * (points >= 0)).T).T
        ).sum(1),
    ),
}
