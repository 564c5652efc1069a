"""Rules for elementwise functions, under their NumPy names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ._forms import Elementwise, Linear, xp_of

_PARTIALS: dict[str, tuple[Any, ...]] = {
    "add": (1, 1),
    "subtract": (1, -1),
    "negative": (-1,),
    "positive": (1,),
    "multiply": (lambda y: y, lambda x: x),
    "divide": (lambda y: 1 / y, lambda y, out: -out / y),
    # The guards give the limits at a zero exponent and at a zero base, in place of 0 * inf.
    "power": (
        lambda x, y: y * (x + ((x == 0) & (y == 0))) ** (y - 1),
        lambda x, out: out * np.log(x + (x == 0) + 0 * out),
    ),
    "log": (lambda x: 1 / x,),
}
_STEPWISE = "equal not_equal less less_equal greater greater_equal bitwise_and"

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: Elementwise(name, *partials) for name, partials in _PARTIALS.items()},
    **{name: Elementwise(name) for name in _STEPWISE.split()},
    "conjugate": Linear(lambda x: xp_of(x).conjugate(x), lambda g, x: np.conjugate(g)),
}
