"""What only a GPU can show: Triton's ops beside Triton's own launches, and a launch by XLA."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import cuda_kernels
from harness import Contest, Peer
from large_arrays import value_and_gradient

_LAUNCHES = 100


def in_triton(scale: int, device: str) -> Iterator[Contest]:
    if device != "cuda":
        return
    import torch

    import triton_tiles as tiles

    attention = torch.nn.functional.scaled_dot_product_attention
    cases = [
        ("matmul", (4096, 4096), 2, (64, 64), {}, torch.matmul),
        ("attention", (1, 16, 2048, 64), 3, (32, 16), {"WIDTH": 64}, attention),
    ]
    for name, shape, count, grid, constants, theirs in cases:
        g, *inputs = (torch.randn(shape, device=device) for _ in range(count + 1))
        op, launch = tiles.op(name), partial(getattr(tiles, name)[grid], TILE=64, **constants)

        def by_triton(inputs: Any = inputs, launch: Any = launch) -> Any:
            launch(*inputs, y := torch.empty_like(inputs[0]), y.shape[-2])
            return (y,)

        forward = partial(lambda op, inputs: (op(*inputs),), op, inputs)
        yield Contest(f"{name} in Triton, forward", forward, [Peer("Triton", by_triton, 1.05)])
        both: list[Any] = [op, theirs]
        ours, peer = (value_and_gradient("torch", f, inputs, g) for f in both)
        yield Contest(f"{name} in Triton", ours, [Peer("PyTorch's own ops", peer)], 1e-2)


def under_jit(scale: int, device: str) -> Iterator[Contest]:
    """The goal is 10 µs more for each launch. Barriers keep XLA from fusing its own."""
    import jax

    def repeated(f: Any, x: Any) -> Any:
        for _ in range(_LAUNCHES):
            x = jax.lax.optimization_barrier(f(x))
        return (x,)

    x = jax.numpy.asarray(np.linspace(50, 60, 256, dtype=np.float32))
    ours, theirs = (
        partial(lambda f: jax.block_until_ready(f(x)), jax.jit(partial(repeated, f)))
        for f in (cuda_kernels.op("swish"), jax.nn.swish)
    )
    yield Contest(f"{_LAUNCHES} small launches under jit", ours, [Peer("JAX's own op", theirs)])
