# mypy: disable-error-code="attr-defined,index,misc,operator,call-overload,arg-type,return-value"
"""The tiled kernels of cooperative.cu, in Warp's tiles."""

from typing import Any

import numpy as np
import warp as wp

from harness import Run
from warp_kernels import differentiated

TILE, RADIUS = 16, 3
SIDE = 2 * RADIUS + 1


@wp.kernel(module="unique")
def matmul(a: wp.array2d[float], b: wp.array2d[float], c: wp.array2d[float]) -> None:
    i, j = wp.tid()
    total = wp.tile_zeros(shape=(TILE, TILE), dtype=float)
    for start in range(0, a.shape[1], TILE):
        left = wp.tile_load(a, shape=(TILE, TILE), offset=(i * TILE, start))
        right = wp.tile_load(b, shape=(TILE, TILE), offset=(start, j * TILE))
        wp.tile_matmul(left, right, total)
    wp.tile_store(c, total, offset=(i * TILE, j * TILE))


@wp.func
def similarity(means: wp.vec4) -> float:
    a, b = means[0], means[1]
    variances, covariance = means[2] - a * a - b * b, means[3] - a * b
    agreement = (2.0 * a * b + 1e-4) * (2.0 * covariance + 9e-4)
    return agreement / ((a * a + b * b + 1e-4) * (variances + 9e-4))


@wp.func
def moments(u: float, v: float) -> wp.vec4:
    return wp.vec4(u, v, u * u + v * v, u * v) / float(SIDE * SIDE)


@wp.kernel(module="unique")
def ssim(p: wp.array2d[float], q: wp.array2d[float], out: wp.array2d[float]) -> None:
    i, j = wp.tid()
    total = wp.tile_zeros(shape=(TILE, TILE), dtype=wp.vec4)
    for y in range(SIDE):  # Warp unrolls these. Through one of 49 passes, its gradient is wrong.
        for x in range(SIDE):
            u = wp.tile_load(p, shape=(TILE, TILE), offset=(i * TILE + y, j * TILE + x))
            v = wp.tile_load(q, shape=(TILE, TILE), offset=(i * TILE + y, j * TILE + x))
            total = total + wp.tile_map(moments, u, v)
    wp.tile_store(out, wp.tile_map(similarity, total), offset=(i * TILE, j * TILE))


def value_and_gradient(name: str, inputs: Any, g: Any) -> Run:
    kernel, tiles = globals()[name], [-(-size // TILE) for size in g.shape]

    def launch(arrays: Any, out: Any) -> None:
        wp.launch_tiled(
            kernel, dim=tiles, inputs=arrays, outputs=[out], block_dim=64, device=out.device
        )

    border = RADIUS * (name == "ssim")  # a tile cannot start before its array
    run = differentiated(kernel, launch, [np.pad(x, border) for x in inputs], g)

    def cropped() -> Any:
        out, *grads = run()
        return out, *(x.numpy()[border:, border:][: len(g), : len(g)] for x in grads)

    return cropped
