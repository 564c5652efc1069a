"""What the bridge costs per call: one NumPy kernel and its pullback, on 16 elements."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import adbridge
from harness import Contest, Peer, kernel_module, random


@adbridge.op(out=lambda x: x)
def sine(x: Any) -> Any:
    return np.sin(x)


@sine.pullback(reads="x")
def _(x: Any, out: Any) -> Any:
    return out.grad * np.cos(x.value)


@adbridge.op(out=lambda x: x, zeroed=False)
def sine_in_place(x: Any, out: Any) -> None:
    np.sin(x, out=out)


@sine_in_place.pullback(reads="x")
def _(x: Any, out: Any) -> None:
    np.multiply(out.grad, np.cos(x.value), out=x.grad)


def _compiled(blocks: int = 1) -> adbridge.Op:
    source = """__global__ void sine(const float* x, float* y) {
      const int i = blockIdx.x * 16 + threadIdx.x;
      y[i] = sinf(x[i]);
    }"""
    return adbridge.cuda_kernel(source, "sine", out=lambda x: x, grid=blocks, block=16)


def in_torch(scale: int, device: str) -> Iterator[Contest]:
    import torch

    xp = kernel_module(device)
    lend = torch.Tensor.numpy if device == "cpu" else xp.from_dlpack
    adopt: Any = torch.from_numpy if device == "cpu" else torch.utils.dlpack.from_dlpack

    class ByHand(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Any) -> Any:
            ctx.save_for_backward(x)
            return adopt(np.sin(lend(x.detach())))

        @staticmethod
        def backward(ctx: Any, g: Any) -> Any:
            (x,) = ctx.saved_tensors
            return adopt(lend(g) * np.cos(lend(x.detach())))

    x, g = map(adopt, random(device, 16 * scale, 16 * scale))
    x.requires_grad_()

    class Empty(torch.autograd.Function):
        """What PyTorch's own machinery takes."""

        @staticmethod
        def forward(ctx: Any, x: Any) -> Any:
            ctx.save_for_backward(x)
            return torch.empty_like(x)

        @staticmethod
        def backward(ctx: Any, g: Any) -> Any:
            return torch.empty_like(*ctx.saved_tensors)

    def both(f: Any) -> Any:
        return lambda: (y := f(x), *torch.autograd.grad(y, x, g))

    empty = Peer("one that does nothing", both(Empty.apply), comparable=False)
    for title, op, goal in ("A Python rule", sine, 1), ("A compiled kernel", _compiled(scale), 0.8):
        peer = Peer("autograd.Function", both(ByHand.apply), goal)
        yield Contest(f"{title}, in eager PyTorch", both(op), [peer, empty])


def in_jax(scale: int, device: str) -> Iterator[Contest]:
    import jax
    import jaxbind
    from jax.experimental.buffer_callback import buffer_callback

    @jax.custom_vjp
    def by_callback(x: Any) -> Any:
        return jax.pure_callback(np.sin, x, x)

    by_callback.defvjp(
        lambda x: (by_callback(x), x),
        lambda x, g: (jax.pure_callback(lambda x, g: np.asarray(g) * np.cos(x), x, x, g),),
    )

    def forward(out: Any, args: Any, _: Any) -> None:
        np.sin(args[0], out=out[0])

    def derivative(out: Any, args: Any, _: Any) -> None:
        np.multiply(args[1], np.cos(args[0]), out=out[0])

    def like(x: Any, *_: Any) -> Any:
        return ((x.shape, x.dtype),)

    def lent(kernel: Any, *args: Any) -> Any:
        def callback(context: Any, out: Any, *args: Any) -> None:
            kernel([np.asarray(out)], [*map(np.asarray, args)], None)

        return buffer_callback(callback, args[0])(*args)

    by_buffers: Any = jax.custom_vjp(lambda x: lent(forward, x))
    by_buffers.defvjp(lambda x: (by_buffers(x), x), lambda x, g: (lent(derivative, x, g),))
    bound = jaxbind.get_nonlinear_call(forward, (derivative, derivative), like, like)
    x = jax.numpy.asarray(random(device, 16 * scale)[0])

    def gradient(f: Any) -> Any:
        compiled = jax.jit(jax.grad(lambda x: (f(x) ** 2).sum()))  # it needs the forward too
        return lambda: (compiled(x).block_until_ready(),)

    peers = [
        Peer("custom_vjp + pure_callback", gradient(by_callback), 0.2),
        Peer("JAXbind", gradient(lambda x: bound(x)[0]), 1),
        Peer("custom_vjp + buffer_callback", gradient(by_buffers)),
    ]
    yield Contest("A Python rule, in jit(grad)", gradient(sine_in_place), peers)


def in_scan(scale: int, device: str) -> Iterator[Contest]:
    import jax
    from jax.experimental.buffer_callback import buffer_callback

    def kernel(context: Any, out: Any, x: Any) -> None:
        np.sin(np.asarray(x), out=np.asarray(out))

    x = jax.numpy.asarray(random(device, 16)[0])

    def loop(f: Any) -> Any:
        run = jax.jit(lambda x: jax.lax.scan(lambda x, _: (f(x), None), x, length=1000 * scale)[0])
        return lambda: (run(x).block_until_ready(),)

    peers = [
        Peer("buffer_callback", loop(lambda x: buffer_callback(kernel, x)(x)), 0.1),
        Peer("pure_callback", loop(lambda x: jax.pure_callback(np.sin, x, x)), 0.1),
    ]
    yield Contest("JAX scan, 1,000 kernel calls", loop(_compiled()), peers, 1e-3)


def transformed(scale: int, device: str) -> Iterator[Contest]:
    import jax

    compiled = _compiled()
    in_python = adbridge.op(out=lambda x: x)(lambda x: np.sin(x))
    in_python.pullback(lambda x, out: out.grad * np.cos(x.value))
    in_python.vjp_op.pullback(
        lambda x, g, out: (-out.grad * g.value * np.sin(x.value), out.grad * np.cos(x.value))
    )
    rows = jax.numpy.asarray(random(device, (1000 * scale, 16))[0])

    def second(f: Any) -> Any:
        gradient = jax.grad(lambda x: f(x).sum())
        return partial(jax.lax.map, jax.grad(lambda x: gradient(x).sum()))

    def run(f: Any) -> Any:
        jitted = jax.jit(f)
        return lambda: (jitted(rows).block_until_ready(),)

    for title, transform in ("vmap of 1,000", jax.vmap), ("1,000 second derivatives", second):
        peer = Peer("a Python rule", run(transform(in_python)), 0.1)
        yield Contest(f"JAX jit, {title}", run(transform(compiled)), [peer])


def on_the_tape(scale: int, device: str) -> Iterator[Contest]:
    import autograd
    import autograd.numpy

    def chain(xp: Any) -> Any:
        def f(x: Any) -> Any:
            y = x
            for _ in range(250 * scale):
                y = xp.sin(y * x) * 0.5 + x
            return y.sum()

        return f

    (x,) = random(device, 16)
    ours, theirs = adbridge.tape.grad(chain(np)), autograd.grad(chain(autograd.numpy))
    peer = Peer("HIPS autograd", lambda: (theirs(x),), 1 / 1.5)
    yield Contest("Tape, 1,000 small ops", lambda: (ours(x),), [peer])
