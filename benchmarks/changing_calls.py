"""Calls that differ from the last in a scalar or a length, and repeated bare launches."""

from collections.abc import Iterator
from functools import partial
from itertools import count, cycle
from typing import Any

import torch
import triton
import triton.language as tl

import adbridge
from adbridge import tape
from harness import Contest, Peer, random

SOURCE = """__global__ void step(const float* x, float* y, int n, int turn, float dt) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = sinf(x[i] * dt) + turn % 7 * x[i];
}"""
_SIZE, _BLOCK = 16384, 128


@triton.jit
def _tiled_step(x: tl.tensor, y: tl.tensor, dt: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.sin(tl.load(x + at) * dt))


def contests(scale: int, device: str) -> Iterator[Contest]:
    op = adbridge.cuda_kernel(
        SOURCE,
        "step",
        out=lambda x: x,
        values=lambda x: {"n": x.size},
        grid=lambda x: -(-x.size // _BLOCK),
        block=_BLOCK,
    )
    n, turns = _SIZE * scale, count(1)
    plain, result, longer = random(device, n, n, 2 * n)
    x, g = torch.from_numpy(plain).requires_grad_(), torch.from_numpy(longer)

    def in_torch(turn: int = 3, dt: float = 0.1) -> Any:
        return torch.autograd.grad(op(x, turn=turn, dt=dt), x, g[:n])

    constant = [Peer("a constant one", in_torch, 1.2, comparable=False)]
    yield Contest("A changing int, in PyTorch", lambda: in_torch(turn=next(turns)), constant)
    yield Contest("A changing float, in PyTorch", lambda: in_torch(dt=1 / next(turns)), constant)

    def on_numpy(turn: int = 3) -> Any:
        return (op(plain, turn=turn, dt=0.1),)

    peer = Peer("a constant one", on_numpy, 1.2, comparable=False)
    yield Contest("A changing int, on NumPy arrays", lambda: on_numpy(next(turns)), [peer])

    def on_the_tape(turn: int = 3) -> Any:
        return tape.vjp(lambda x: op(x, turn=turn, dt=0.1), plain)[1](longer[:n])

    peer = Peer("a constant one", on_the_tape, 1.2, comparable=False)
    yield Contest("A changing int, on the tape", lambda: on_the_tape(next(turns)), [peer])
    tiled = adbridge.triton_kernel(
        _tiled_step, inputs=["x"], outputs=["y"], out=lambda x: x, grid=lambda x: x.size // _BLOCK
    )

    def in_triton(dt: float = 0.1) -> Any:
        return torch.autograd.grad(tiled(x, dt=dt, BLOCK=_BLOCK), x, g[:n])

    peer = Peer("a constant one", in_triton, 1.2, comparable=False)
    yield Contest("A changing float, in Triton", lambda: in_triton(1 / next(turns)), [peer])

    def at_length(length: int) -> Any:
        own = g[:length].detach().requires_grad_()
        return torch.autograd.grad(op(own, turn=3, dt=0.1), own, g[:length])

    lengths = cycle(range(n, 2 * n))
    peer = Peer("a constant one", lambda: at_length(n), comparable=False)
    yield Contest("A new length at each step", lambda: at_length(next(lengths)), [peer])

    kernel = adbridge.kernel(SOURCE, "step")

    def bare(given: Any, out: Any, turn: int = 3) -> Any:
        kernel(given, out, n, turn, 0.1, grid=n // _BLOCK, block=_BLOCK)
        return (out,)

    peer = Peer("the op", on_numpy, 1)
    yield Contest("A bare launch, on NumPy arrays", lambda: bare(plain, result), [peer])
    given, out = torch.from_numpy(plain), torch.from_numpy(result)
    peer = Peer("the op", lambda: (op(given, turn=3, dt=0.1),), 1)
    yield Contest("A bare launch, on tensors", lambda: bare(given, out), [peer])

    def changing(launch: Any) -> Any:
        return launch(next(turns))

    for name, arrays in ("NumPy arrays", (plain, result)), ("tensors", (given, out)):
        same = partial(bare, *arrays)
        peer = Peer("a constant one", same, 1.2, comparable=False)
        title = f"A changing int, in a bare launch on {name}"
        yield Contest(title, partial(changing, same), [peer])
