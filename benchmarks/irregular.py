"""Kernels with long loops, and with addresses that come from data."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.nn.functional as F

import adbridge
from adbridge import Spec
from harness import Contest, Peer, kernel_module, random
from large_arrays import value_and_gradient

SOURCE = Path(__file__).with_suffix(".cu")
_SIDE, _HEADS, _CHANNELS, _POINTS = 64, 8, 32, 16
_OPTIONS: dict[str, dict[str, Any]] = {
    "nearest": {
        "out": lambda p, q: Spec(p.shape[0], p.dtype),
        "values": lambda p, q: {"n": p.shape[0]},
        "grid": lambda p, q: -(-p.shape[0] // 128),
        "block": 128,
    },
    "recurrence": {
        "out": lambda query, *_: query,
        "values": lambda query, *_: {"steps": query.shape[0]},
        "grid": lambda query, *_: query.shape[1],
        "block": 64,
    },
    "deformable": {
        "out": lambda image, _, weights: Spec((*weights.shape[:2], _CHANNELS), image.dtype),
        "values": lambda image, _, weights: {
            "outputs": weights.size // _POINTS * _CHANNELS,
            **{"side": _SIDE, "heads": _HEADS, "channels": _CHANNELS, "points": _POINTS},
        },
        "grid": lambda image, _, weights: weights.shape[0],
        "block": _HEADS * _CHANNELS,
    },
}


def _deformable(image: Any, places: Any, weights: Any) -> Any:
    planes, grid = image.permute(2, 3, 0, 1), 2 * places.transpose(0, 1) - 1
    samples = F.grid_sample(planes, grid, align_corners=False)
    return (samples * weights.transpose(0, 1)[:, None]).sum(-1).permute(2, 0, 1)


def op(name: str, checked: bool | None = None) -> adbridge.Op:
    return adbridge.cuda_kernel(SOURCE, name, checked=checked, **_OPTIONS[name])


def inputs(name: str, scale: float, device: str) -> list[Any]:
    """The inputs, then a cotangent. The work is in proportion to `scale`."""
    if name == "nearest":
        n = round(8192 * scale**0.5)
        return random(device, (n, 3), (n, 3), n)
    if name == "recurrence":
        return random(device, *[(round(4096 * scale), 2, 64)] * 5)
    each = round(4096 * scale), _HEADS
    shapes = (_SIDE, _SIDE, _HEADS, _CHANNELS), (*each, _POINTS, 2), (*each, _POINTS)
    image, places, weights, g = random(device, *shapes, (*each, _CHANNELS))
    # Queries lie along the image's rows, and look up to 4 pixels away. No point is close to a
    # pixel's centre, where the gradient jumps.
    xp = kernel_module(device)
    row, column = xp.divmod(xp.arange(each[0], dtype=xp.float32) % _SIDE**2, _SIDE)
    steps, within = xp.divmod(places * 8, 1)
    pixels = xp.stack([column, row], -1)[:, None, None] + steps - 4
    return [image, (pixels + 0.6 + 0.8 * within) / _SIDE, weights, g]


def contests(name: str, scale: float, device: str) -> Iterator[Contest]:
    ours, arrays = op(name), inputs(name, scale, device)
    if name == "deformable":
        *given, g = adbridge.convert(arrays, "torch")
        peer = Peer("PyTorch's ops", value_and_gradient("torch", _deformable, given, g), 1)
        run = value_and_gradient("torch", ours, given, g)
        yield Contest(f"{name}, in PyTorch", run, [peer], 1e-4)
    forward = Peer("its forward", lambda: ours(*arrays[:-1]), 4, comparable=False)
    yield Contest(f"{name}, derived pullback", lambda: ours.vjp_op(*arrays), [forward])
