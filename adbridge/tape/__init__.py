"""Automatic differentiation of CuPy and NumPy code, called as in JAX. See docs/tape.md."""

from .._base.pickling import publish
from ._checkpoint import checkpoint
from ._transforms import at, grad, jvp, stop_gradient, value_and_grad, vjp
from ._variable import Variable
from ._vmap import vmap

__all__ = [
    "Variable",
    "at",
    "checkpoint",
    "grad",
    "jvp",
    "stop_gradient",
    "value_and_grad",
    "vjp",
    "vmap",
]
publish(globals())
