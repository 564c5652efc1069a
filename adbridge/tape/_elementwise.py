"""Rules for elementwise functions, under their NumPy names."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._base.spec import Array
from ._engine import plain
from ._forms import Elementwise, Function, Linear, is_complex, sum_to, xp_of

_LN2, _LN10 = math.log(2), math.log(10)


def _share(x: Any, y: Any) -> Any:
    """The part of a maximum's derivative that goes to `x`. A tie splits evenly; NaN wins."""
    return np.where(x == y, np.float16(0.5), (x > y) | (x != x))


def _nonzero(x: Any) -> Any:
    return x + (x == 0)


_PARTIALS: dict[str, tuple[Any, ...]] = {
    "add": (1, 1),
    "subtract": (1, -1),
    "negative": (-1,),
    "positive": (1,),
    "multiply": (lambda y: y, lambda x: x),
    "divide": (lambda y: np.divide(1, y), lambda y, out: -out / y),
    "reciprocal": (lambda out: -out * out,),
    "remainder": (1, lambda x, y: -np.floor_divide(x, y)),
    # The guards give the limits at a zero exponent and at a zero base, in place of 0 * inf.
    "power": (
        lambda x, y: y * (x + ((x == 0) & (y == 0))) ** (y - 1),
        lambda x, out: out * np.log(_nonzero(x) + np.zeros_like(out)),
    ),
    "square": (lambda x: 2 * x,),
    "sqrt": (lambda out: 0.5 / out,),
    "cbrt": (lambda out: 1 / (3 * out * out),),
    "hypot": (lambda x, out: x / _nonzero(out), lambda y, out: y / _nonzero(out)),
    "exp": (lambda out: out,),
    "exp2": (lambda out: _LN2 * out,),
    "expm1": (lambda x: np.exp(x),),
    "log": (lambda x: 1 / x,),
    "log2": (lambda x: 1 / (_LN2 * x),),
    "log10": (lambda x: 1 / (_LN10 * x),),
    "log1p": (lambda x: 1 / (1 + x),),
    "logaddexp": (lambda x, out: np.exp(x - out), lambda y, out: np.exp(y - out)),
    "sin": (lambda x: np.cos(x),),
    "cos": (lambda x: -np.sin(x),),
    "tan": (lambda out: 1 + out * out,),
    "arcsin": (lambda x: 1 / np.sqrt((1 - x) * (1 + x)),),
    "arccos": (lambda x: -1 / np.sqrt((1 - x) * (1 + x)),),
    "arctan": (lambda x: 1 / (1 + x * x),),
    "arctan2": (lambda x, y: y / (x * x + y * y), lambda x, y: -x / (x * x + y * y)),
    "sinh": (lambda x: np.cosh(x),),
    "cosh": (lambda x: np.sinh(x),),
    "tanh": (lambda out: (1 - out) * (1 + out),),
    "arcsinh": (lambda out: 1 / np.cosh(out),),
    "arccosh": (lambda x: 1 / (np.sqrt(x - 1) * np.sqrt(x + 1)),),
    "arctanh": (lambda x: 1 / ((1 - x) * (1 + x)),),
    "fabs": (lambda x: np.sign(x),),
    "copysign": (lambda x, out: np.sign(x) * np.sign(out), None),
    "maximum": (lambda x, y: _share(x, y), lambda x, y: 1 - _share(x, y)),
    "minimum": (lambda x, y: _share(-x, -y), lambda x, y: 1 - _share(-x, -y)),
}
_STEPWISE = """
    floor ceil trunc rint sign floor_divide signbit isfinite isinf isnan
    equal not_equal less less_equal greater greater_equal
    logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor invert
    left_shift right_shift
"""
_RULES = {name: Elementwise(name, *partials) for name, partials in _PARTIALS.items()}
_RULES |= {name: Elementwise(name) for name in _STEPWISE.split()}
_absolute = Elementwise("absolute", lambda x: np.sign(x))

real = Linear(lambda x: x.real, lambda g, x: g)
imag = Linear(lambda x: x.imag, lambda g, x: g * 1j)


def absolute(x: Array) -> Array:
    return _RULES["hypot"](real(x), imag(x)) if is_complex(x) else _absolute(x)


def sign(x: Array) -> Array:
    return x / _nonzero(absolute(x)) if is_complex(x) else _RULES["sign"](x)


def where(condition: Array, x: Any, y: Any, /) -> Array:
    """It selects derivatives too, so a NaN or an infinity on the other side does not spread."""
    chosen = xp_of(condition, x, y).array(plain(condition), bool)
    sides = (lambda g: where(chosen, g, 0)), (lambda g: where(chosen, 0, g))
    return Function(
        lambda a, b: xp_of(chosen).where(chosen, a, b),
        pull=lambda i, g, out, *args: sum_to(sides[i](g), args[i].shape, args[i].dtype),
        push=lambda i, t, out, *args: sides[i](t),
    )(x, y)


def clip(
    x: Array, /, min: Any = None, max: Any = None, *, a_min: Any = None, a_max: Any = None
) -> Array:
    low, high = a_min if min is None else min, a_max if max is None else max
    x = x if low is None else _RULES["maximum"](x, low)
    return x if high is None else _RULES["minimum"](x, high)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_RULES,
    "absolute": absolute,
    "clip": clip,
    "conjugate": Linear(lambda x: xp_of(x).conjugate(x), lambda g, x: np.conjugate(g)),
    "imag": imag,
    "real": real,
    "sign": sign,
    "where": where,
}
