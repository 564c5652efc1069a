"""Arrays so large that only copies matter."""

import ctypes
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

import adbridge
from harness import Contest, Peer, Run, kernel_module, random

ELEMENTS = 64 << 20
_seen: set[int] = set()


def forward(x: Any, out: Any) -> None:
    np.multiply(x, x, out=out)
    _seen.update(map(_address, (x, out)))


def backward(x: Any, g: Any, dx: Any) -> None:
    """It adds to `dx`, a piece at a time, so that it needs no large temporary."""
    step = 1 << 16 if isinstance(x, np.ndarray) else len(x)
    for at in (slice(i, i + step) for i in range(0, len(x), step)):
        dx[at] += 2 * x[at] * g[at]
    _seen.update(map(_address, (x, g, dx)))


square = adbridge.op(out=lambda x: x, zeroed=False)(forward)
square.pullback(reads="x")(lambda x, out: backward(x.value, out.grad, x.grad))


def _address(x: Any) -> int:
    for method in "data_ptr", "unsafe_buffer_pointer":
        if hasattr(x, method):
            return getattr(x, method)()
    return x.ctypes.data if isinstance(x, np.ndarray) else x.data.ptr


def keep_freed_memory() -> None:
    """Puts allocation aside: glibc serves all threads from one heap that it never shrinks."""
    trim_threshold, mmap_max, arena_max = -1, -4, -8
    for option, value in (trim_threshold, -1), (mmap_max, 0), (arena_max, 1):
        ctypes.CDLL(None).mallopt(option, value)


def value_and_gradient(library: str, f: Callable[..., Any], inputs: Any, g: Any) -> Run:
    """For arrays of that library."""
    if library == "torch":
        import torch

        inputs = [x.detach().requires_grad_() for x in inputs]
        return lambda: (y := f(*inputs), *torch.autograd.grad(y, inputs, g))

    def both(vjp: Any, inputs: Any, g: Any) -> Any:
        y, pull = vjp(f, *inputs)
        return y, *pull(g)

    if library == "jax":
        import jax

        compiled = jax.jit(lambda *args: both(jax.vjp, *args))
        return lambda: jax.block_until_ready(compiled(inputs, g))
    return lambda: both(adbridge.tape.vjp, inputs, g)


def contests(library: str, scale: int, device: str) -> Iterator[Contest]:
    xp, size = kernel_module(device), ELEMENTS * scale
    target = xp.__name__ if library == "tape" else library
    x, g = adbridge.convert(random(device, size, size), target)
    plain_x, plain_g = (
        adbridge.convert((x, g), "numpy") if device == "cpu" else map(xp.asarray, (x, g))
    )
    ours = value_and_gradient(library, square, [x], g)
    _seen.clear()
    if {*map(_address, (x, g, *ours()))} != _seen:
        raise AssertionError("the kernels did not work on the framework's own memory")

    def bare(y: Any, dx: Any) -> Any:
        forward(plain_x, y)
        dx.fill(0)
        backward(plain_x, plain_g, dx)
        return y, dx

    title = f"256 MB, {library}"
    fresh = Peer(
        "bare kernels, new arrays", lambda: bare(xp.empty_like(plain_x), xp.empty_like(plain_x))
    )
    yield Contest(title, ours, [fresh])
    if scale > 1:  # a heap that never shrinks would take too much
        return
    keep_freed_memory()
    y, dx = xp.empty_like(plain_x), xp.empty_like(plain_x)
    reused = replace(fresh, name="bare kernels, preallocated", run=lambda: bare(y, dx), goal=1.1)
    for _ in range(8):  # until the heap has stopped growing
        ours()
    yield Contest(f"{title}, allocation aside", ours, [reused])


def conversions(scale: int, device: str) -> Iterator[Contest]:
    import jax
    import torch

    xp = kernel_module(device)
    for size, label in (16, "64 B"), (ELEMENTS, "256 MB"):
        (array,) = random(device, size * scale)
        tensor = torch.utils.dlpack.from_dlpack(array).clone()  # aligned, so that JAX can share it
        routes = [
            (array, "torch", torch.utils.dlpack.from_dlpack),
            (tensor, xp.__name__, xp.from_dlpack),
            (tensor, "jax", jax.numpy.from_dlpack),
            (jax.numpy.from_dlpack(tensor), xp.__name__, xp.from_dlpack),
        ]
        for source, route in zip((xp.__name__, "torch", "torch", "jax"), routes, strict=True):
            yield _conversion(f"convert {source} to {route[1]}, {label}", *route)


def _conversion(title: str, x: Any, to: str, theirs: Any) -> Contest:
    peer = Peer("from_dlpack", lambda: (theirs(x),), 1.5)
    return Contest(title, lambda: (adbridge.convert(x, to),), [peer])
