"""The three kernels as adbridge ops, and their inputs."""

from pathlib import Path
from typing import Any

import adbridge
from bilinear_warp import cuda_warp
from harness import kernel_module, random

SOURCE = Path(__file__).with_name("kernels.cu")


def op(name: str) -> adbridge.Op:
    if name == "bilinear":
        return cuda_warp()
    if name == "stencil":
        return adbridge.cuda_kernel(
            SOURCE,
            name,
            out=lambda u: u,
            values=lambda u: {"height": u.shape[0], "width": u.shape[1]},
            grid=lambda u: (-(-u.shape[1] // 32), -(-u.shape[0] // 8)),
            block=(32, 8),
        )
    return adbridge.cuda_kernel(
        SOURCE,
        name,
        out=lambda p, mass: p,
        values=lambda p, mass: {"n": mass.size},
        grid=lambda p, mass: -(-mass.size // 128),
        block=128,
    )


def inputs(name: str, scale: float, device: str) -> list[Any]:
    """The inputs, then a cotangent. The work is in proportion to `scale`."""
    n = round(1000 * scale**0.5)
    if name == "stencil":
        return random(device, (n, n), (n, n))
    if name == "all_pairs":
        return random(device, (2 * n, 3), 2 * n, (2 * n, 3))
    xp = kernel_module(device)
    image, jitter, g = random(device, (3, n, n), (2, n, n), (3, n, n))
    # A turn by 3 degrees. No point is close to a pixel's edge, where the gradient jumps.
    rows, columns = xp.indices((n, n), xp.float32) - n // 2
    turned = xp.stack([0.9986 * rows + 0.0523 * columns, 0.9986 * columns - 0.0523 * rows])
    return [image, xp.floor(turned) + (n // 2 + 0.1) + 0.8 * jitter, g]
