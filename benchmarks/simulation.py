"""A wave through many steps of `scan`, with the gradient by its speeds."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import adbridge
from harness import Contest, Peer, Run

SOURCE = """
__global__ void wave(const float* now, const float* before, const float* c, float* next, int n) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= n || y >= n) return;
  const int at = y * n + x;
  float laplacian = -4 * now[at];
  if (x > 0) laplacian += now[at - 1];
  if (x + 1 < n) laplacian += now[at + 1];
  if (y > 0) laplacian += now[at - n];
  if (y + 1 < n) laplacian += now[at + n];
  next[at] = 2 * now[at] - before[at] + c[at] * c[at] * laplacian;
}"""
NO_BUDGET = 1 << 40
kernel = adbridge.cuda_kernel(
    SOURCE,
    "wave",
    out=lambda now, *_: now,
    values=lambda now, *_: {"n": now.shape[0]},
    grid=lambda now, *_: (-(-now.shape[0] // 32), -(-now.shape[0] // 8)),
    block=(32, 8),
)


def jax_ops(now: Any, before: Any, c: Any) -> Any:
    u = jnp.pad(now, 1)
    laplacian = u[1:-1, :-2] + u[1:-1, 2:] + u[:-2, 1:-1] + u[2:, 1:-1] - 4 * now
    return 2 * now - before + c * c * laplacian


def last_field(scan: Any, wave: Any, steps: int) -> Callable[[Any, Any], Any]:
    def run(start: Any, c: Any) -> Any:
        return scan(lambda u, _: ((wave(*u, c), u[0]), None), (start, start), length=steps)[0][0]

    return run


def ours(steps: int, memory: int | None) -> Callable[[Any, Any], Any]:
    return last_field(partial(adbridge.scan, memory=memory), kernel, steps)


def in_torch(f: Any, start: Any, speed: Any) -> Run:
    def run() -> Any:
        field = f(torch.from_numpy(start), c := torch.from_numpy(speed).requires_grad_())
        return field, *torch.autograd.grad(field, c, field.detach())

    return run


def in_jax(f: Any, start: Any, speed: Any) -> Run:
    def both(start: Any, speed: Any) -> Any:
        field, pull = jax.vjp(partial(f, start), speed)
        return field, *pull(field)

    return compiled(both, start, speed)


def compiled(f: Any, *arrays: Any) -> Run:
    jitted, given = jax.jit(f), jax.device_put(arrays)
    return lambda: jax.block_until_ready(jitted(*given))


def fields(n: int, centre: float = 0.5) -> tuple[Any, Any]:
    y, x = np.indices((n, n), "float32") / n
    start = np.exp(-((x - centre) ** 2 + (y - 0.4) ** 2) * 200) + np.float32(1e-3)  # no subnormals
    return start.astype("float32"), (0.4 + 0.1 * np.sin(9 * x) * y).astype("float32")


def _updates(size: int, steps: int) -> Iterator[Contest]:
    """No gradient. Each side copies the array once, and PyTorch's loop twice more."""
    source = "__global__ void poke(float* u) { u[7 * threadIdx.x] += 1; }"
    poke = adbridge.cuda_kernel(source, "poke", inout="u", out=lambda u: u, grid=1, block=10)

    def loop(u: Any) -> Any:
        return (adbridge.scan(lambda u, _: (poke(u), None), u, length=10 * steps)[0],)

    def own(u: Any) -> Any:
        return (jax.lax.fori_loop(0, 10 * steps, lambda _, u: u.at[:70:7].add(1), u),)

    u = np.zeros(size, "float32")
    peers = [Peer("JAX's own ops", compiled(own, u))]
    yield Contest("10 elements of 64 MB, in PyTorch", lambda: loop(torch.from_numpy(u)), peers)
    yield Contest("10 elements of 64 MB, in jax.jit", compiled(loop, u), peers)


def contests(scale: float, device: str) -> Iterator[Contest]:
    arrays, steps = fields(round(512 * scale)), round(1000 * scale)
    long = ours(10 * steps, None)
    alone = {
        "PyTorch": lambda: (long(*map(torch.from_numpy, arrays)),),
        "jax.jit": compiled(lambda *x: (long(*x),), *arrays),
    }
    peers = [Peer("JAX's own ops", in_jax(last_field(jax.lax.scan, jax_ops, steps), *arrays), 0.7)]
    if find_spec("warp"):
        import warp_kernels

        peers.append(Peer("Warp", warp_kernels.wave_and_gradient(*arrays, steps), 0.3))
    for name, run in ("PyTorch", in_torch), ("jax.jit", in_jax):
        forward = Peer("its forward", alone[name], 6, comparable=False)
        yield Contest(f"wave, 10,000 steps in 256 MiB, in {name}", run(long, *arrays), [forward])
        short = run(ours(steps, NO_BUDGET), *arrays)
        yield Contest(f"wave, 1,000 steps, in {name}", short, peers, 1e-2)
        peers = peers[:1]  # Warp takes long, and knows no jit
    shots = [fields(round(128 * scale), centre) for centre in (0.2, 0.4, 0.6, 0.8)]
    arrays = np.stack([start for start, _ in shots]), shots[0][1]
    own, theirs = (
        in_jax(jax.vmap(f, (0, None)), *arrays)
        for f in (ours(steps, None), last_field(jax.lax.scan, jax_ops, steps))
    )
    yield Contest(
        "wave, vmap over 4 shots, in jax.jit", own, [Peer("JAX's own ops", theirs, 1)], 1e-2
    )
    yield from _updates(round(2**24 * scale**2), steps)
