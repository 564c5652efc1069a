"""Rules for elementwise functions, under their NumPy names."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._base.spec import Array
from ._engine import Box, constant
from ._forms import Elementwise, Function, OnLastAxes, is_complex, like, xp_of

_LN2, _LN10 = math.log(2), math.log(10)


def _share(x: Any, y: Any) -> Any:
    """The part of a maximum's derivative that goes to `x`. A tie splits evenly; NaN wins."""
    return np.where(x == y, np.float16(0.5), (x > y) | (x != x))


def nonzero(x: Any) -> Any:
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
    "fmod": (1, lambda x, y, out: np.rint((out - x) / y)),
    # The guards give the limits at a zero exponent and at a zero base, in place of 0 * inf.
    "power": (
        lambda x, y: y * (x + ((x == 0) & (y == 0))) ** (y - 1),
        lambda x, out: out * np.log(nonzero(x) + np.zeros_like(out)),
    ),
    "square": (lambda x: 2 * x,),
    "sqrt": (lambda out: 0.5 / out,),
    "cbrt": (lambda out: 1 / (3 * out * out),),
    "hypot": (lambda x, out: x / nonzero(out), lambda y, out: y / nonzero(out)),
    "exp": (lambda out: out,),
    "exp2": (lambda out: _LN2 * out,),
    "expm1": (lambda x: np.exp(x),),
    "log": (lambda x: 1 / x,),
    "log2": (lambda x: 1 / (_LN2 * x),),
    "log10": (lambda x: 1 / (_LN10 * x),),
    "log1p": (lambda x: 1 / (1 + x),),
    "logaddexp": (lambda x, out: np.exp(x - out), lambda y, out: np.exp(y - out)),
    "logaddexp2": (lambda x, out: np.exp2(x - out), lambda y, out: np.exp2(y - out)),
    **dict.fromkeys(("deg2rad", "radians"), (math.pi / 180,)),
    **dict.fromkeys(("rad2deg", "degrees"), (180 / math.pi,)),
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

real = OnLastAxes(lambda x: x.real, lambda g, x: g)
imag = OnLastAxes(lambda x: x.imag, lambda g, x: g * 1j)


def absolute(x: Array) -> Array:
    return _RULES["hypot"](real(x), imag(x)) if is_complex(x) else _absolute(x)


def sign(x: Array) -> Array:
    return x / nonzero(absolute(x)) if is_complex(x) else _RULES["sign"](x)


def _side(i: int, chosen: Array, g: Array) -> Array:
    return _where(chosen, g, 0) if i == 1 else _where(chosen, 0, g)


_where: Function = Function(
    lambda chosen, a, b: xp_of(chosen).where(chosen, a, b),
    pull=lambda i, g, out, *args: like(_side(i, args[0], g), args[i]),
    push=lambda i, t, out, *args: _side(i, args[0], t),
)


def where(condition: Array, x: Any, y: Any, /) -> Array:
    """It selects derivatives too, so a NaN or an infinity on the other side does not spread."""
    chosen = constant(condition)
    if not isinstance(chosen, Box):
        chosen = xp_of(chosen, x, y).asarray(chosen, bool)
    return _where(chosen, x, y)


def _ignoring_nan(extreme: Elementwise) -> Callable[..., Array]:
    return lambda x, y, /: extreme(where(x != x, y, x), where(y != y, x, y))


def even_series(x: Array, coefficients: Sequence[float], f: Callable[[Array], Array]) -> Array:
    """`f(x)`, which is 0 / 0 at zero. Near there, its series in x² has the right derivatives."""
    is_small = abs(x) < 1
    square, total = where(is_small, x, 0) ** 2, 0
    for coefficient in reversed(coefficients):
        total = total * square + coefficient
    return where(is_small, total, f(where(is_small, 1, x)))


def sinc(x: Array) -> Array:
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(12)]
    return even_series(math.pi * x, series, lambda x: np.sin(x) / x)


def angle(z: Array, deg: bool = False) -> Array:
    return np.arctan2(imag(z), real(z)) * (180 / math.pi if deg else 1)


def nan_to_num(
    x: Array, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Array:
    if is_complex(x):
        parts = [nan_to_num(part, copy, nan, posinf, neginf) for part in (real(x), imag(x))]
        return parts[0] + 1j * parts[1]
    if x.dtype.kind != "f":
        return x
    largest = float(np.finfo(x.dtype).max)
    x, above, below = where(x != x, nan, x), x == math.inf, x == -math.inf
    x = where(above, largest if posinf is None else posinf, x)
    return where(below, -largest if neginf is None else neginf, x)


def real_if_close(a: Array, tol: float = 100) -> Array:
    limit = tol * np.finfo(a.dtype).eps if tol > 1 and is_complex(a) else tol
    return real(a) if is_complex(a) and np.all(abs(imag(a)) < limit) else a


def clip(
    x: Array, /, min: Any = None, max: Any = None, *, a_min: Any = None, a_max: Any = None
) -> Array:
    low, high = a_min if min is None else min, a_max if max is None else max
    x = x if low is None else _RULES["maximum"](x, low)
    return x if high is None else _RULES["minimum"](x, high)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_RULES,
    **{f.__name__: f for f in (absolute, angle, clip, nan_to_num, real_if_close, sinc)},
    "float_power": lambda x, y: np.multiply(x, np.float64(1)) ** y,
    "fmax": _ignoring_nan(_RULES["maximum"]),
    "fmin": _ignoring_nan(_RULES["minimum"]),
    "conjugate": OnLastAxes(lambda x: xp_of(x).conjugate(x), lambda g, x: np.conjugate(g)),
    "imag": imag,
    "real": real,
    "sign": sign,
    "where": lambda condition, *sides: where(condition, *sides) if sides else np.nonzero(condition),
}
