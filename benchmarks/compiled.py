"""Compiled kernels with derived gradients, beside Warp, PyTorch and JAX."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax.scipy.ndimage import map_coordinates

import adbridge
import cuda_kernels
from harness import Contest, Peer
from large_arrays import keep_freed_memory, value_and_gradient


def _stencil(u: Any) -> Any:
    c = u[1:-1, 1:-1]
    return c * c + 0.25 * (u[1:-1, :-2] + u[1:-1, 2:] + u[:-2, 1:-1] + u[2:, 1:-1] - 4 * c)


def _all_pairs(rsqrt: Any, p: Any, mass: Any) -> Any:
    d = p[None] - p[:, None]
    r = rsqrt((d * d).sum(-1) + 0.01)
    return (d * (mass * r * r * r)[..., None]).sum(1)


def _grid_sample(image: Any, coords: Any) -> Any:
    grid = coords.flip(0).permute(1, 2, 0) * (2 / (image.shape[-1] - 1)) - 1
    return F.grid_sample(image[None], grid[None], align_corners=True)[0]


IN_TORCH: dict[str, Any] = {
    "bilinear": _grid_sample,
    "stencil": lambda u: F.pad(_stencil(u), (1, 1, 1, 1)),
    "all_pairs": lambda *args: _all_pairs(torch.rsqrt, *args),
}
IN_JAX: dict[str, Any] = {
    "bilinear": jax.vmap(lambda plane, coords: map_coordinates(plane, coords, 1), (0, None)),
    "stencil": lambda u: jnp.pad(_stencil(u), 1),
    "all_pairs": lambda *args: _all_pairs(jax.lax.rsqrt, *args),
}


def large_sampling(scale: int, device: str) -> Iterator[Contest]:
    *inputs, g = adbridge.convert(cuda_kernels.inputs("bilinear", 10 * scale, device), "torch")
    sides = cuda_kernels.op("bilinear"), _grid_sample
    ours, theirs = (value_and_gradient("torch", f, inputs, g) for f in sides)
    yield Contest("bilinear, at 10× the size", ours, [Peer("PyTorch eager", theirs, 0.5)], 2e-3)


def contests(name: str, scale: int, device: str) -> Iterator[Contest]:
    op, arrays = cuda_kernels.op(name), cuda_kernels.inputs(name, scale, device)
    tolerance = 2e-3 if name == "bilinear" else 1e-4  # grid_sample rounds the coordinates

    def run(library: str, f: Any) -> Any:
        *inputs, g = adbridge.convert(arrays, library)
        return value_and_gradient(library, f, inputs, g)

    peers = [
        Peer("PyTorch eager", run("torch", IN_TORCH[name]), 1 / (2 if name == "bilinear" else 3))
    ]
    if find_spec("warp"):
        import warp_kernels

        in_warp = warp_kernels.value_and_gradient(name, arrays[:-1], arrays[-1])
        peers.insert(0, Peer("Warp", in_warp, 1 / 5 if name == "all_pairs" else 1 / 2))
    yield Contest(f"{name}, in PyTorch", run("torch", op), peers, tolerance)
    peer = Peer("jax.jit", run("jax", IN_JAX[name]), 1)
    yield Contest(f"{name}, in jax.jit", run("jax", op), [peer], tolerance)
    forward = Peer("its forward", lambda: op(*arrays[:-1]), 4, comparable=False)
    yield Contest(f"{name}, derived pullback", lambda: op.vjp_op(*arrays), [forward])
    if name == "stencil":
        keep_freed_memory()
        yield Contest(f"{name}, in jax.jit, allocation aside", run("jax", op), [peer], tolerance)
