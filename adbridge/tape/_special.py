"""Rules for `scipy.special`, and for `cupyx.scipy.special`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from .._base.errors import NoRuleError
from .._base.spec import Array
from ._elementwise import even_series, nonzero, where
from ._engine import constant
from ._forms import Elementwise, arrays, is_complex, scipy_of, xp_of
from ._reductions import Axes

_ROOT_PI, _ROOT_TAU = math.sqrt(math.pi), math.sqrt(math.tau)


class _Special(Elementwise):
    def evaluate(self, args: Sequence[Any]) -> Sequence[Array]:
        xp = xp_of(*args)
        if self.name in ("polygamma", "yn"):  # CuPy's take the order as an array of integers
            args = xp.asarray(args[0]).astype(int), xp.asarray(args[1])
        return (getattr(scipy_of(xp, "special"), self.name)(*args),)


def _only_last(x: Array) -> NoReturn:
    raise NoRuleError(
        "adbridge.tape: this special function has a derivative only in its last argument. Pass "
        "the others through stop_gradient."
    )


def _trigamma(x: Array) -> Array:
    if is_complex(x):
        raise NoRuleError("adbridge.tape: digamma has a derivative only for real arguments.")
    return S.polygamma(1, x)


def _over_x(bessel: Callable[[Array], Array], sign: int, x: Array) -> Array:
    """J₁(x) / x or I₁(x) / x."""
    series = [sign**k / (2 * 4**k * math.factorial(k) * math.factorial(k + 1)) for k in range(10)]
    return even_series(x, series, lambda x: bessel(x) / x)


def _gamma_density(a: Array, x: Array) -> Array:
    return np.exp(S.xlogy(a - 1, x) - x - S.gammaln(a))


def _ratio(x: Array, y: Array) -> Array:
    """0 where both are, as the slope of `xlogy` along x = 0 is."""
    return x / (y + ((x == 0) & (y == 0)))


# The last argument is `y`, and the middle one of three is `b`.
_PARTIALS: dict[str, tuple[Any, ...]] = {
    "erf": (lambda x: 2 / _ROOT_PI * np.exp(-x * x),),
    "erfc": (lambda x: -2 / _ROOT_PI * np.exp(-x * x),),
    "erfcx": (lambda x, out: 2 * x * out - 2 / _ROOT_PI,),
    "erfinv": (lambda out: _ROOT_PI / 2 * np.exp(out * out),),
    "erfcinv": (lambda out: -_ROOT_PI / 2 * np.exp(out * out),),
    "ndtr": (lambda x: np.exp(-x * x / 2) / _ROOT_TAU,),
    "ndtri": (lambda out: np.exp(out * out / 2) * _ROOT_TAU,),
    "log_ndtr": (lambda x, out: np.exp(-x * x / 2 - out) / _ROOT_TAU,),
    "expit": (lambda x, out: out * S.expit(-x),),
    "log_expit": (lambda x: S.expit(-x),),
    "logit": (lambda x: 1 / (x * (1 - x)),),
    "xlogy": (lambda y: np.log(y), lambda x, y: _ratio(x, y)),
    "xlog1py": (lambda y: np.log1p(y), lambda x, y: _ratio(x, 1 + y)),
    "entr": (lambda x: -1 - np.log(x),),
    "rel_entr": (lambda x, y: 1 + np.log(x / y), lambda x, y: -_ratio(x, y)),
    "gamma": (lambda x, out: out * S.digamma(x),),
    "rgamma": (lambda x, out: -out * S.digamma(x),),
    "gammaln": (lambda x: S.digamma(x),),
    "loggamma": (lambda x: S.digamma(x),),
    "gammasgn": (),
    "digamma": (_trigamma,),
    "polygamma": (_only_last, lambda x, y: S.polygamma(x + 1, y)),
    "gammainc": (_only_last, lambda x, y: _gamma_density(x, y)),
    "gammaincc": (_only_last, lambda x, y: -_gamma_density(x, y)),
    "beta": (
        lambda x, y, out: out * (S.digamma(x) - S.digamma(x + y)),
        lambda x, y, out: out * (S.digamma(y) - S.digamma(x + y)),
    ),
    "betaln": (
        lambda x, y: S.digamma(x) - S.digamma(x + y),
        lambda x, y: S.digamma(y) - S.digamma(x + y),
    ),
    "betainc": (
        _only_last,
        _only_last,
        lambda x, b, y: np.exp(S.xlogy(x - 1, y) + S.xlog1py(b - 1, -y) - S.betaln(x, b)),
    ),
    "exp1": (lambda x: -np.exp(-x) / x,),
    "expi": (lambda x: np.exp(x) / x,),
    "j0": (lambda x: -S.j1(x),),
    "j1": (lambda x: S.j0(x) - _over_x(S.j1, -1, x),),
    "y0": (lambda x: -S.y1(x),),
    "y1": (lambda x, out: S.y0(x) - out / x,),
    "yn": (_only_last, lambda x, y, out: x * out / y - S.yn(x + 1, y)),
    "i0": (lambda x: S.i1(x),),
    "i1": (lambda x: S.i0(x) - _over_x(S.i1, 1, x),),
    "i0e": (lambda x, out: S.i1e(x) - np.sign(x) * out,),
    "i1e": (lambda x, out: S.i0e(x) - np.sign(x) * out - _i1e_over_x(x),),
    "k0": (lambda x: -S.k1(x),),
    "k1": (lambda x, out: -S.k0(x) - out / x,),
}
S: Any = SimpleNamespace(
    **{name: _Special(name, *partials) for name, partials in _PARTIALS.items()}
)


def _i1e_over_x(x: Array) -> Array:
    is_small = abs(x) < 1
    near = where(is_small, x, 0)
    return where(is_small, _over_x(S.i1, 1, near) * np.exp(-abs(near)), S.i1e(x) / nonzero(x))


def _shift(a: Array, axis: Axes) -> Array:
    """The largest element, which keeps `exp` in range. The result does not depend on it."""
    a = constant(a).real
    top = a.max(axis, keepdims=True) if a.size else a.sum(axis, keepdims=True)
    return np.where(np.isfinite(top), top, 0)


def logsumexp(
    a: Array, axis: Axes = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    if b is None:
        terms = np.exp((a := arrays(a)[0]) - (top := _shift(a, axis)))
    else:  # a term of weight 0 must neither set the shift nor overflow
        a, b = np.broadcast_arrays(*arrays(a, b))
        shifted = a - (top := _shift(where(b == 0, -np.inf, a), axis))
        terms = b * np.exp(where((b == 0) & (shifted.real > 80), 80, shifted))
    total = terms.sum(axis, keepdims=keepdims)
    found = np.log(abs(total) if return_sign else total) + top.reshape(total.shape)
    return (found, np.sign(total)) if return_sign else found


def log_softmax(x: Array, axis: Axes = None) -> Array:
    shifted = x - _shift(x, axis)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def softmax(x: Array, axis: Axes = None) -> Array:
    weights = np.exp(x - _shift(x, axis))
    return weights / weights.sum(axis, keepdims=True)


def multigammaln(a: Array, d: int) -> Array:
    return sum(S.gammaln(a - j / 2) for j in range(d)) + d * (d - 1) / 4 * np.log(math.pi)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"special.{name}": rule for name, rule in vars(S).items()},
    **{f"special.{f.__name__}": f for f in (logsumexp, log_softmax, softmax, multigammaln)},
    **{f"special.{name}": getattr(np, name) for name in "cbrt exp2 expm1 log1p sinc".split()},
    "special.psi": S.digamma,
}
