"""Derived pullbacks beside hand-written backward kernels."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import adbridge
import cuda_kernels
from harness import Contest, Peer


def _derived(op: adbridge.Op, arrays: list[Any]) -> tuple[Any, ...]:
    gradients = op.vjp_op(*arrays)
    return gradients if isinstance(gradients, tuple) else (gradients,)


def contests(scale: float, device: str) -> Iterator[Contest]:
    for name in cuda_kernels.SIZES:
        op, arrays = cuda_kernels.op(name), cuda_kernels.inputs(name, scale, device)
        peer = Peer("hand-written", partial(cuda_kernels.by_hand(name), *arrays), 1.5)
        ours = partial(_derived, op, arrays)
        yield Contest(f"{name}, derived pullback", ours, [peer], cuda_kernels.tolerance(name))
