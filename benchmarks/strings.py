"""A formula in CuPy's strings, beside the same in PyTorch's ops and under `jax.jit`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import torch

import adbridge
from harness import Contest, Peer, random
from large_arrays import value_and_gradient

_TEN_OPERATIONS = "y = x * w / (1 + exp(-x)) + sqrt(x * x + w) * 0.5f"


def _formula(xp: Any, x: Any, w: Any) -> Any:
    return x * w / (1 + xp.exp(-x)) + xp.sqrt(x * x + w) * 0.5


def op(checked: bool | None = None) -> adbridge.Op:
    return adbridge.elementwise_kernel("T x, T w", "T y", _TEN_OPERATIONS, checked=checked)


def contests(scale: int, device: str) -> Iterator[Contest]:
    ours, arrays = op(), random(device, *[10_000_000 * scale] * 3)

    def run(library: str, f: Any) -> Any:
        *inputs, g = adbridge.convert(arrays, library)
        return value_and_gradient(library, f, inputs, g)

    peer = Peer("PyTorch eager", run("torch", partial(_formula, torch)), 1 / 3)
    yield Contest("elementwise, in PyTorch", run("torch", ours), [peer])
    peer = Peer("jax.jit", run("jax", partial(_formula, jnp)), 1)
    yield Contest("elementwise, in jax.jit", run("jax", ours), [peer])
