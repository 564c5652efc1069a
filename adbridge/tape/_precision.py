"""Functions that the tape writes as formulas give NumPy's own value, and an accurate derivative.

Where all arrays are of one full-size float type, a formula rounds as NumPy does. With halves its
steps could overflow or stall, with integers they could wrap, and with mixed types NumPy has rules
of its own. There the formula is evaluated in a wider type, for its derivative alone.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from .._base.containers import leaves, map_leaves, with_leaves
from .._base.memory import is_kernel_array
from .._base.spec import Array, is_inexact
from ._engine import Box, Pull, apply, constant
from ._forms import scipy_of, to_dtype, xp_of


class _WithValue:
    """The second argument, with the derivative of the first."""

    def evaluate(self, args: Sequence[Any]) -> Sequence[Array]:
        return args[1:]

    def keeps(self, active: Sequence[bool]) -> Sequence[int]:
        return ()

    def pullback(
        self, args: Sequence[Any], results: Sequence[Array], active: tuple[bool, ...]
    ) -> Pull:
        dtype = args[0].dtype
        return lambda cotangents: (to_dtype(cotangents[0], dtype), None)

    def pushforward(
        self, args: Sequence[Any], results: Sequence[Array], tangents: Sequence[Array | None]
    ) -> Sequence[Array | None]:
        return (to_dtype(tangents[0], results[0].dtype),)


def _own_function(name: str) -> Callable[..., Any]:
    module, _, last = name.partition(".")
    return getattr(scipy_of(np, module), last) if module == "special" else attrgetter(name)(np)


def _is_array(x: Any) -> bool:
    return isinstance(x, Box) or is_kernel_array(x)


def widened(
    name: str, formula: Callable[..., Any], keeps_integers: bool = False, always: bool = False
) -> Callable[..., Any]:
    """The `formula` of NumPy's function of this `name`, for every dtype.

    `keeps_integers` is for a function that NumPy lets wrap. `always` is for one that multiplies in
    another order than NumPy, and so needs float64's range. Under vmap and on a GPU, the value is
    the formula's, rounded to NumPy's dtype.
    """

    @functools.wraps(formula)
    def function(*args: Any, **options: Any) -> Any:
        types = {x.dtype.char for x in (*args, *options.values()) if _is_array(x)}
        if not always and (types <= {"d", "D"} or types <= {"f", "F"}):
            return formula(*args, **options)
        least = np.float32 if not always and types <= {*"eEfF"} else np.float64

        def wide(x: Any, _: str) -> Any:
            is_kept = not _is_array(x) or isinstance(x, np.integer)
            if is_kept or (keeps_integers and not is_inexact(x.dtype)):
                return x
            return x.astype(np.promote_types(x.dtype, least))

        given, own = [*leaves(tree := (args, options)).values()], _own_function(name)
        args, options = map_leaves(wide, tree)
        found, values = formula(*args, **options), [*map(constant, given)]
        if xp_of(*given) is np and not any(isinstance(x, Box) for x in values):
            args, options = with_leaves(tree, values)
            pairs = zip(leaves(found).values(), leaves(own(*args, **options)).values(), strict=True)
            return with_leaves(found, [apply(_WithValue(), pair)[0] for pair in pairs])
        args, options = map_leaves(_small_example, tree)
        with warnings.catch_warnings(action="ignore"):
            examples = leaves(own(*args, **options)).values()
        pairs = zip(leaves(found).values(), examples, strict=True)
        return with_leaves(found, [to_dtype(y, example.dtype) for y, example in pairs])

    return function


def _small_example(x: Any, _: str) -> Any:
    if isinstance(x, np.generic) or not _is_array(x):
        return x
    return np.ones([min(n, 3) for n in x.shape], x.dtype)
