"""A PyTorch model that JAX differentiates, beside the same step in PyTorch."""

from collections.abc import Iterator
from typing import Any

import jax
import torch

import adbridge
from harness import Contest, Peer, random

_WIDTH, _LAYERS, _BATCH = 2000, 5, 256


def contests(scale: int, device: str) -> Iterator[Contest]:
    """20 million parameters. `scale` multiplies the batch."""
    torch.manual_seed(0)
    pairs = [(torch.nn.Linear(_WIDTH, _WIDTH), torch.nn.Tanh()) for _ in range(_LAYERS)]
    model = torch.nn.Sequential(*(layer for pair in pairs for layer in pair))
    own = dict(sorted(model.named_parameters()))
    (batch,) = adbridge.convert(random(device, (_BATCH * scale, _WIDTH)), "torch")
    params, x = adbridge.convert((own, batch), "jax", copy=True)
    apply = adbridge.from_torch(model)
    gradient = jax.jit(jax.grad(lambda params, x: (apply(x, params=params) ** 2).mean()))

    def in_torch() -> Any:
        return torch.autograd.grad((model(batch) ** 2).mean(), [*own.values()])

    def in_jax() -> Any:
        return tuple(jax.block_until_ready(gradient(params, x)).values())

    yield Contest("A Module, in jit(grad)", in_jax, [Peer("PyTorch", in_torch, 1.15)], 1e-4)
