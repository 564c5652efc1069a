"""One op for each way of writing a rule, each beside the same function in a framework's own ops.

Each style is a function of two arrays of shape (3, 2), with first and second derivatives.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import adbridge
from adbridge import Spec, namespace


@adbridge.op(out=lambda x, y, *, start: x)
def ramp(x, y, out, *, start):
    out[...] = (start + namespace(x).arange(x.size)) * x + y


@ramp.pullback
def _(x, y, out, *, start):
    x.grad += (start + namespace(x.value).arange(x.value.size)) * out.grad
    y.grad += out.grad


@adbridge.op(out=lambda x: x)
def square(x, out):
    """It has a pullback and nothing else."""
    out[...] = x * x


@square.pullback
def _(x, out):
    x.grad += 2 * x.value * out.grad


@adbridge.op(out=lambda x, y: x)
def passed_in(x, y, out):
    out[...] = x**3 * y


@passed_in.pullback
def _(x, y, out):
    x.grad += 3 * x.value**2 * y.value * out.grad
    y.grad += x.value**3 * out.grad


@passed_in.pushforward
def _(x, y, out):
    out.tangent += 3 * x.value**2 * y.value * x.tangent + x.value**3 * y.tangent


@passed_in.vjp_op.pullback
def _(x, y, g, out):
    u, v, a, b = out[0].grad, out[1].grad, x.value, y.value
    x.grad += (6 * a * b * u + 3 * a**2 * v) * g.value
    y.grad += 3 * a**2 * u * g.value
    g.grad += 3 * a**2 * b * u + a**3 * v


@passed_in.jvp_op.pushforward
def _(x, y, dx, dy, out):
    a, b, u, v = x.value, y.value, dx.value, dy.value
    return (
        (6 * a * b * u + 3 * a**2 * v) * x.tangent
        + 3 * a**2 * u * y.tangent
        + 3 * a**2 * b * dx.tangent
        + a**3 * dy.tangent
    )


@adbridge.op(out=lambda x, y: x)
def returned(x, y):
    return x / y


@returned.pullback(reads=("y", "out"))
def _(x, y, out):
    return out.grad / y.value, -out.grad * out.value / y.value


@returned.pushforward
def _(x, y, out):
    return (x.tangent - out.value * y.tangent) / y.value


@returned.vjp_op.pullback
def _(x, y, g, out):
    u, v, b = out[0].grad, out[1].grad, y.value
    # out[1].value is the first gradient for y, which has to be computed again to be read here.
    for_y = -u * g.value / b**2 - 2 * v * out[1].value / b
    return -v * g.value / b**2, for_y, u / b - v * x.value / b**2


@adbridge.op(out=lambda x, y: x, saved=lambda x, y: x, zeroed=False)
def residuals(x, y, out, saved):
    saved[...] = x * x
    out[...] = saved * y


@residuals.pullback
def _(x, y, out, saved):
    x.grad = 2 * x.value * y.value * out.grad
    y.grad = saved.value * out.grad


@residuals.pushforward
def _(x, y, out, saved):
    out.tangent = 2 * x.value * y.value * x.tangent + saved.value * y.tangent


@residuals.vjp_op.pullback
def _(x, y, g, out):
    u, v, a, b = out[0].grad, out[1].grad, x.value, y.value
    return 2 * (b * u + a * v) * g.value, 2 * a * u * g.value, 2 * a * b * u + a * a * v


@adbridge.op(out=lambda x, y: (x, Spec((), "int32"), Spec((), x.dtype)))
def several(x, y):
    return x * y, (x > y).sum(dtype="int32"), (x * x).sum()


@several.pullback
def _(x, y, out):
    return out[0].grad * y.value + 2 * out[2].grad * x.value, out[0].grad * x.value


@several.pushforward
def _(x, y, out):
    return x.tangent * y.value + x.value * y.tangent, None, 2 * (x.value * x.tangent).sum()


@several.vjp_op.pullback
def _(x, y, g, h, out):
    u, v = out[0].grad, out[1].grad
    for_g = u * y.value + v * x.value
    return 2 * h.value * u + g.value * v, g.value * u, for_g, 2 * (x.value * u).sum()


@adbridge.op(out=lambda x, index, y: y)
def gathered(x, index, y, out):
    out[...] = x[index] * y


@gathered.pullback
def _(x, index, y, out):
    namespace(x).add.at(x.grad, index.value, out.grad * y.value)
    y.grad += out.grad * x.value[index.value]


@gathered.pushforward
def _(x, index, y, out):
    return x.tangent[index.value] * y.value + x.value[index.value] * y.tangent


@gathered.vjp_op.pullback
def _(x, index, y, g, out):
    u, v = out[0].grad[index.value], out[1].grad
    namespace(x).add.at(x.grad, index.value, v * g.value)
    y.grad += u * g.value
    g.grad += u * y.value + v * x.value[index.value]


@adbridge.op(out=lambda z, w: z)
def complex_product(z, w):
    return z * z * w.conj()


@complex_product.pullback
def _(z, w, out):
    return (2 * z.value).conj() * w.value * out.grad, z.value**2 * out.grad.conj()


@complex_product.pushforward
def _(z, w, out):
    return 2 * z.value * w.value.conj() * z.tangent + z.value**2 * w.tangent.conj()


@complex_product.vjp_op.pullback
def _(z, w, g, out):
    u, v, a, b, c = out[0].grad, out[1].grad, z.value, w.value, g.value
    for_g = 2 * a * b.conj() * u + a * a * v.conj()
    return 2 * c * (b * u.conj() + a.conj() * v), 2 * a * c.conj() * u, for_g


@adbridge.op(out=lambda x, w: x, batched=("x",))
def weighted(x, w, out):
    out[...] = x * x * w


@weighted.pullback
def _(x, w, out):
    return 2 * x.value * w.value * out.grad, (x.value**2 * out.grad).sum(0)


@weighted.pushforward
def _(x, w, out):
    return 2 * x.value * w.value * x.tangent + x.value**2 * w.tangent


@weighted.vjp_op.pullback
def _(x, w, g, out):
    u, v, a, b = out[0].grad, out[1].grad, x.value, w.value
    return 2 * (b * u + a * v) * g.value, 2 * (a * u * g.value).sum(0), 2 * a * b * u + a * a * v


@adbridge.op(out=lambda x: Spec((x.shape[0] - 1, *x.shape[1:]), x.dtype))
def _difference(x):
    return x[1:] - 2 * x[:-1]


@adbridge.op(out=lambda y: Spec((y.shape[0] + 1, *y.shape[1:]), y.dtype))
def _difference_adjoint(y, out):
    out[1:] += y
    out[:-1] -= 2 * y


difference = adbridge.linear(_difference, _difference_adjoint)


@dataclass(frozen=True)
class Style:
    name: str
    bridged: Callable
    native: Callable
    dtype: type = np.float64

    def values(self, seed=0, batch=()):
        rng = np.random.default_rng(seed)
        real, imag = rng.uniform(0.5, 1.5, (2, 2, *batch, 3, 2))
        return list(real + 1j * imag if self.dtype is np.complex128 else real)

    def pair(self, fw):
        """The op and its twin, as functions of two arrays of `fw`."""
        index = fw.array([2, 0, 2])
        return (lambda x, y: self.bridged(x, y, index)), (lambda x, y: self.native(x, y, index))


def _join(product, count, total):
    return product * total + count


STYLES = [
    Style("passed in", lambda x, y, i: passed_in(x, y), lambda x, y, i: x * x * x * y),
    Style("returned", lambda x, y, i: returned(x, y), lambda x, y, i: x / y),
    Style("saved", lambda x, y, i: residuals(x, y), lambda x, y, i: x * x * y),
    Style(
        "several outputs",
        lambda x, y, i: _join(*several(x, y)),
        lambda x, y, i: _join(x * y, (x > y).sum(), (x * x).sum()),
    ),
    Style("integer input", lambda x, y, i: gathered(x, i, y), lambda x, y, i: x[i] * y),
    Style(
        "complex",
        lambda x, y, i: complex_product(x, y),
        lambda x, y, i: x * x * y.conj(),
        np.complex128,
    ),
    Style("batched", lambda x, y, i: weighted(x, y[1]), lambda x, y, i: x * x * y[1]),
    Style(
        "linear",
        lambda x, y, i: difference(x * y)[:1] * x,
        lambda x, y, i: ((x * y)[1:2] - 2 * (x * y)[:1]) * x,
    ),
]
