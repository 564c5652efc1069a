"""Softmax and layer norm in Triton, beside Triton's interpreter and their CUDA C++ forms."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl

import adbridge
import cooperative
import cuda_kernels
from harness import Contest, Peer, in_a_child, serve
from large_arrays import value_and_gradient

_INTERPRETED_ROWS = 64


@triton.jit
def softmax(x: tl.tensor, y: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    columns = tl.arange(0, BLOCK)
    at, is_inside = tl.program_id(0) * width + columns, columns < width
    row = tl.load(x + at, is_inside, -float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(y + at, weights / tl.sum(weights), is_inside)


@triton.jit
def layer_norm(
    x: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    at, is_inside = tl.program_id(0) * width + columns, columns < width
    row = tl.load(x + at, is_inside, 0)
    centred = tl.where(is_inside, row - tl.sum(row) / width, 0)
    normal = centred * tl.rsqrt(tl.sum(centred * centred) / width + 1e-5)
    result = normal * tl.load(gain + columns, is_inside) + tl.load(bias + columns, is_inside)
    tl.store(y + at, result, is_inside)


def _values(x: Any, *_: Any) -> dict[str, int]:
    return {"width": x.shape[1], "BLOCK": triton.next_power_of_2(x.shape[1])}


def op(name: str, checked: bool | None = None) -> adbridge.Op:
    return adbridge.triton_kernel(
        globals()[name],
        inputs=("x",) if name == "softmax" else ("x", "gain", "bias"),
        outputs=("y",),
        out=lambda x, *_: x,
        values=_values,
        grid=lambda x, *_: x.shape[0],
        checked=checked,
    )


def contests(name: str, scale: int, device: str) -> Iterator[Contest]:
    *inputs, g = adbridge.convert(cooperative.inputs(name, scale, device), "torch")
    ours, in_cuda = (value_and_gradient("torch", f(name), inputs, g) for f in (op, cooperative.op))
    peer = Peer("its CUDA C++ form", in_cuda, 2)
    yield Contest(f"{name} in Triton", ours, [peer], cuda_kernels.tolerance(name))
    forward, rows = op(name), [inputs[0][: _INTERPRETED_ROWS * scale], *inputs[1:]]
    with in_a_child(__file__, name, scale, TRITON_INTERPRET="1") as interpreted:
        peer = Peer("Triton's interpreter", interpreted, 1 / 20, comparable=False)
        yield Contest(f"{name} in Triton, value", lambda: (forward(*rows),), [peer])


if __name__ == "__main__":
    x, *others, _ = map(torch.from_numpy, cooperative.inputs(sys.argv[1], 1, "cpu"))
    x = x[:_INTERPRETED_ROWS].repeat(int(sys.argv[2]), 1)
    launch = globals()[sys.argv[1]][len(x),]
    serve(lambda: launch(x, *others, torch.empty_like(x), **_values(x)))
