"""Functions whose derivative is zero wherever they have one. They give plain arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._base.containers import leaves, with_leaves
from .._base.spec import Array
from ._engine import Box, apply, by_example, constant
from ._forms import xp_of

_OF_THE_SPEC = """
    shape ndim size result_type can_cast iscomplexobj isrealobj zeros_like ones_like empty_like
"""
_ALONG_AN_AXIS = {"argsort": -1, **dict.fromkeys("argmax argmin all any count_nonzero".split())}
"""With the default of each."""
_OF_EACH_ELEMENT = "round around fix isneginf isposinf iscomplex isreal"
_OTHERS = """
    nonzero flatnonzero argwhere argpartition searchsorted digitize allclose isclose array_equal
    array_equiv linalg.matrix_rank
"""


@dataclass(frozen=True)
class _Constant:
    """Its arguments have no derivatives left, so it needs no rules but `batch`."""

    name: str
    tree: Any

    def evaluate(self, values: Sequence[Any]) -> Sequence[Array]:
        args, options = with_leaves(self.tree, values)
        return (attrgetter(self.name)(xp_of(*values))(*args, **options),)

    def batch(self, values: Sequence[Any], mapped: Sequence[bool], size: int) -> Sequence[Array]:
        (x, *others), options = with_leaves(self.tree, values)
        if self.name in _OF_EACH_ELEMENT.split():
            return (_constant(self.name, x, *others, **options),)
        if self.name not in _ALONG_AN_AXIS:
            return by_example(self, values, mapped, size)  # type: ignore[arg-type]
        axis = others.pop(0) if others else options.pop("axis", _ALONG_AN_AXIS[self.name])
        if axis is None:
            rows = x.reshape(size, int(np.prod(x.shape[1:])))
            found = _constant(self.name, rows, 1, *others, **options)
            return (found.reshape(size, *[1] * (x.ndim - 1)) if options.get("keepdims") else found,)
        axes = tuple(a + 1 for a in normalize_axis_tuple(axis, x.ndim - 1))
        return (_constant(self.name, x, axes if np.ndim(axis) else axes[0], *others, **options),)


def _constant(name: str, /, *args: Any, **options: Any) -> Any:
    values = [*map(constant, leaves(tree := (args, options)).values())]
    return apply(_Constant(name, tree), values)[0]  # type: ignore[arg-type]


def _of_the_spec(name: str, /, *args: Any, **options: Any) -> Any:
    def example(x: Any) -> Any:
        x = constant(x)
        return xp_of(x).empty(x.shape, x.dtype) if isinstance(x, Box) else x

    return getattr(xp_of(*args), name)(*map(example, args), **options)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(_of_the_spec, name) for name in _OF_THE_SPEC.split()},
    **{
        name: partial(_constant, name)
        for name in (*_ALONG_AN_AXIS, *_OF_EACH_ELEMENT.split(), *_OTHERS.split())
    },
}
