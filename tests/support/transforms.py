"""Each framework's transforms, as functions that apply one to an op or to its native twin."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from frameworks import assert_close, host


def scalar(f, xp=None):
    """Real, and not linear in the result, so that cotangents vary with the inputs."""

    def loss(x, y):
        z = f(x, y)
        return (xp.real(z * z + z) if xp else (z * z + z).real).sum()

    return loss


def on_reals(f, x, y):
    """PyTorch's and JAX's Jacobians take real arrays only."""
    if "complex" not in str(x.dtype):
        return f, x, y
    return (lambda a, b: (f(a * (1 + 2j), b * (2 - 1j)) * (1 + 3j)).real), x.real, y.imag


def real_only(transform):
    return lambda f, x, y: transform(*on_reals(f, x, y))


def leaves(x, y):
    return x.detach().requires_grad_(), y.detach().requires_grad_()


def torch_backward(f, x, y):
    x, y = leaves(x, y)
    scalar(f)(x, y).backward()
    return x.grad, y.grad


def torch_create_graph(f, x, y):
    x, y = leaves(x, y)
    gx, gy = torch.autograd.grad(scalar(f)(x, y), (x, y), create_graph=True)
    return torch.autograd.grad((gx * gy).real.sum(), (x, y))


def torch_forward_ad(f, x, y):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(x, y * 2), y)))


def torch_grads_batched(f, x, y):
    x, y = leaves(x, y)
    seeds = torch.stack([x, y, x * y]).detach()
    return torch.autograd.grad(f(x, y), (x, y), seeds, is_grads_batched=True)


def torch_inference_mode(f, x, y):
    with torch.inference_mode():
        return f(x + 1, y)


def torch_autocast(f, x, y):
    x, y = (a.to(torch.complex64 if a.is_complex() else torch.float32) for a in (x, y))
    with torch.autocast(x.device.type, torch.bfloat16):
        assert f(x, y).dtype == x.dtype
        return torch_backward(f, x, y)


class Holder(torch.nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f = f

    def forward(self, x, y):
        return self.f(x, y)


def exported(f, x, y, strict):
    return torch.export.export(Holder(f), (x, y), strict=strict).module()


def compiled(f, **options):
    torch.compiler.reset()
    return torch.compile(f, fullgraph=True, **{"backend": "aot_eager", **options})


def stacked(xp, x):
    return xp.stack([x, 2 * x, x + 1, x * x])


def two_by_two(xp, vmap):
    return {
        "vmap": lambda f, x, y: vmap(f)(stacked(xp, x), stacked(xp, y)),
        "vmap, one input": lambda f, x, y: vmap(f, (None, 2))(x, xp.moveaxis(stacked(xp, y), 0, 2)),
        "vmap, nested": lambda f, x, y: vmap(vmap(f, (0, None)), (None, 0))(
            stacked(xp, x), stacked(xp, y)[:2]
        ),
    }


def functional(xp, lib):
    """What torch.func and JAX spell alike."""
    both = (0, 1)

    def over_batch(f, x):
        return lambda a, b: lib.vmap(f, (0, None))(stacked(xp, a), b)

    return {
        "grad": lambda f, x, y: lib.grad(scalar(f), both)(x, y),
        "vjp": lambda f, x, y: lib.vjp(f, x, y)[1](x * y),
        "jvp": lambda f, x, y: lib.jvp(f, (x, y), (y, x * x)),
        **two_by_two(xp, lib.vmap),
        "vmap of grad": lambda f, x, y: lib.vmap(lib.grad(scalar(f), both), (0, None))(
            stacked(xp, x), y
        ),
        "grad of vmap": lambda f, x, y: lib.grad(scalar(over_batch(f, x)), both)(x, y),
        "jvp of vmap": lambda f, x, y: lib.jvp(lambda b: over_batch(f, x)(x, b), (y,), (x,)),
        "jacrev": real_only(lambda f, x, y: lib.jacrev(f, both)(x, y)),
        "jacfwd": real_only(lambda f, x, y: lib.jacfwd(f, both)(x, y)),
        "hessian": real_only(lambda f, x, y: lib.hessian(scalar(f), both)(x, y)),
        "hessian of vmap": real_only(
            lambda f, x, y: lib.hessian(scalar(over_batch(f, x)), both)(x, y)
        ),
        "jacrev of jacrev": real_only(lambda f, x, y: lib.jacrev(lib.jacrev(f, 1), both)(x, y)),
        "jacrev of jacfwd": real_only(lambda f, x, y: lib.jacrev(lib.jacfwd(f), both)(x, y)),
        "vjp in its cotangent": lambda f, x, y: lib.vjp(lib.vjp(f, x, y)[1], x)[1]((y, x)),
        "jvp in its tangent": lambda f, x, y: lib.vjp(lambda t: lib.jvp(f, (x, y), (t, y))[1], x)[
            1
        ](y),
    }


TORCH = {
    **functional(torch, func),
    "backward": torch_backward,
    "create_graph": torch_create_graph,
    "forward_ad": torch_forward_ad,
    "is_grads_batched": torch_grads_batched,
    "vectorized hessian": real_only(
        lambda f, x, y: torch.autograd.functional.hessian(scalar(f), (x, y), vectorize=True)
    ),
    "checkpoint": lambda f, x, y: torch_backward(
        lambda a, b: checkpoint(f, a, b, use_reentrant=False), x, y
    ),
    "checkpoint, reentrant": lambda f, x, y: torch_backward(
        lambda a, b: checkpoint(f, a, b, use_reentrant=True), x, y
    ),
    "inference_mode": torch_inference_mode,
    "autocast": torch_autocast,
    "compile": lambda f, x, y: torch_backward(compiled(f), x, y),
    "compile, dynamic": lambda f, x, y: torch_backward(compiled(f, dynamic=True), x, y),
    "compile of jvp": lambda f, x, y: compiled(lambda a, b: func.jvp(f, (a, b), (b, a)))(x, y),
    "compile of forward_ad": lambda f, x, y: compiled(lambda a, b: torch_forward_ad(f, a, b))(x, y),
    "compile of vmap of grad": lambda f, x, y: compiled(func.vmap(func.grad(scalar(f))))(
        stacked(torch, x), stacked(torch, y)
    ),
    "export": lambda f, x, y: torch_backward(exported(f, x, y, strict=False), x, y),
    "export, strict": lambda f, x, y: torch_backward(exported(f, x, y, strict=True), x, y),
    "jvp of export": lambda f, x, y: func.jvp(exported(f, x, y, strict=False), (x, y), (y, x)),
}


def jax_scan(f):
    return lambda x, y: jax.lax.scan(lambda c, _: (c + f(c, y) / 50, None), x, length=2)[0]


def jax_while(f):
    def body(state, y):
        return state[0] + 1, state[1] + f(state[1], y) / 50

    return lambda x, y: jax.lax.while_loop(lambda s: s[0] < 2, lambda s: body(s, y), (0, x))[1]


def jax_cond(f):
    return lambda x, y: jax.lax.cond(x.real.sum() > 7, f, lambda a, b: 2 * f(b, a), x, y)


def jax_grad(f):
    return jax.grad(scalar(f), (0, 1))


JAX = {
    **functional(jnp, jax),
    "linearize": lambda f, x, y: jax.linearize(f, x, y)[1](y, x),
    "grad of jit": lambda f, x, y: jax_grad(jax.jit(f))(x, y),
    "grad of scan": lambda f, x, y: jax_grad(jax_scan(f))(x, y),
    "jvp of while_loop": lambda f, x, y: jax.jvp(jax_while(f), (x, y), (y, x)),
    "vmap of grad of cond": lambda f, x, y: jax.vmap(jax_grad(jax_cond(f)), (0, None))(
        stacked(jnp, x), y
    ),
    "grad of checkpoint": lambda f, x, y: jax_grad(jax.checkpoint(f))(x, y),
    "hessian of scan of checkpoint": real_only(
        lambda f, x, y: jax.hessian(scalar(jax_scan(jax.checkpoint(f))))(x, y)
    ),
    "grad of grad": lambda f, x, y: jax_grad(jax.grad(scalar(f)))(x, y),
}

ANY_FRAMEWORK = {
    "grad": lambda fw, f, x, y: fw.grad(scalar(f, fw.xp), (0, 1))(x, y),
    "vjp": lambda fw, f, x, y: fw.vjp(f, x, y)[1](x * y),
    "jvp": lambda fw, f, x, y: fw.jvp(f, (x, y), (y, x * x)),
    "grad of grad": lambda fw, f, x, y: fw.grad(scalar(fw.grad(scalar(f, fw.xp)), fw.xp), (0, 1))(
        x, y
    ),
    "jvp of grad": lambda fw, f, x, y: fw.jvp(fw.grad(scalar(f, fw.xp), (0, 1)), (x, y), (y, x)),
    "grad of jvp": lambda fw, f, x, y: fw.grad(
        scalar(lambda a, b: fw.jvp(f, (a, b), (b, a))[1], fw.xp), (0, 1)
    )(x, y),
}


def compare(fw, transform, style, tol=1e-9):
    x, y = fw.arrays(*style.values())
    bridged, native = (jax.tree.leaves(transform(f, x, y)) for f in style.pair(fw))
    assert any(np.any(leaf) for leaf in host(native))
    assert_close(bridged, tuple(native), tol)
