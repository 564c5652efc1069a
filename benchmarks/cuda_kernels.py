"""The CUDA kernels as adbridge ops, their hand-written backward kernels, and their inputs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import adbridge
from bilinear_warp import cuda_warp
from harness import kernel_module, random

SOURCE, BACKWARD = (Path(__file__).with_name(f"{name}.cu") for name in ("kernels", "backward"))


class Sizes(NamedTuple):
    """Of a launch. The functions take the kernel's inputs."""

    values: Callable[..., dict[str, int]]
    grid: Callable[..., Any]
    block: Any


SIZES = {
    "swish": Sizes(lambda x: {"n": x.size}, lambda x: -(-x.size // 256), 256),
    "stencil": Sizes(
        lambda u: {"height": u.shape[0], "width": u.shape[1]},
        lambda u: (-(-u.shape[1] // 32), -(-u.shape[0] // 8)),
        (32, 8),
    ),
    "bilinear": Sizes(
        lambda image, coords: dict(
            zip(("channels", "height", "width"), image.shape, strict=True), points=coords.size // 2
        ),
        lambda image, coords: -(-coords.size // 2 // 256),
        256,
    ),
    "all_pairs": Sizes(lambda p, mass: {"n": mass.size}, lambda p, mass: -(-mass.size // 128), 128),
    "softmax": Sizes(lambda x: {"width": x.shape[1]}, lambda x: x.shape[0], 256),
}


def tolerance(name: str) -> float:
    """A derived softmax also differentiates its shift by the maximum, whose terms cancel only to
    rounding. That is 5e-4 of its small gradient."""
    return 2e-3 if name == "softmax" else 1e-4


def op(name: str, checked: bool | None = None) -> adbridge.Op:
    if name == "bilinear":
        return cuda_warp(checked)
    sizes = SIZES[name]._asdict()
    return adbridge.cuda_kernel(SOURCE, name, out=lambda x, *_: x, checked=checked, **sizes)


def by_hand(name: str) -> Callable[..., tuple[Any, ...]]:
    """From the inputs and a cotangent, to the gradients."""
    kernel, sizes = adbridge.kernel(BACKWARD, f"{name}_backward"), SIZES[name]

    def pullback(*arrays: Any) -> tuple[Any, ...]:
        inputs, xp = arrays[:-1], adbridge.namespace(arrays[0])
        gradients = tuple(map(xp.empty_like, inputs))
        if name == "bilinear":
            gradients[0].fill(0)
        grid, numbers = sizes.grid(*inputs), sizes.values(*inputs)
        kernel(*arrays, *gradients, **numbers, grid=grid, block=sizes.block)
        return gradients

    return pullback


def inputs(name: str, scale: float, device: str) -> list[Any]:
    """The inputs, then a cotangent. The work is in proportion to `scale`."""
    n = round(1000 * scale**0.5)
    if name in ("stencil", "swish"):
        return random(device, (n, n), (n, n))
    if name == "softmax":
        return random(device, *[(round(1024 * scale), 1024)] * 2)
    if name == "all_pairs":
        return random(device, (2 * n, 3), 2 * n, (2 * n, 3))
    xp = kernel_module(device)
    image, jitter, g = random(device, (3, n, n), (2, n, n), (3, n, n))
    # A turn by 3 degrees. No point is close to a pixel's edge, where the gradient jumps.
    rows, columns = xp.indices((n, n), xp.float32) - n // 2
    turned = xp.stack([0.9986 * rows + 0.0523 * columns, 0.9986 * columns - 0.0523 * rows])
    return [image, xp.floor(turned) + (n // 2 + 0.1) + 0.8 * jitter, g]
