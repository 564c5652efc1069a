"""Automatic differentiation of CuPy and NumPy code, called as in JAX. See docs/tape.md."""

from .._base.pickling import publish
from ._transforms import grad, jvp, value_and_grad, vjp
from ._variable import Variable

__all__ = ["Variable", "grad", "jvp", "value_and_grad", "vjp"]
publish(globals())
