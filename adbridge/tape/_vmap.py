"""`vmap`. Each primitive's `batch` method does the work."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._base.errors import ArgumentError
from .._base.memory import is_kernel_array
from .._base.spec import Array
from .._base.structure import Branch, Static, Structure
from .._frameworks.trees import flatten, hidden_arrays
from ._engine import MAPPED, Box, Trace, box

_WHO = "adbridge.tape.vmap"


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """`f` for each index of an axis, in one call.

    `in_axes` and `out_axes` are an axis, `None` for no axis, or containers of those in the shape of
    the arguments and the result. Keyword arguments are mapped along their first axis.
    """

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **keywords: Any) -> Any:
        if isinstance(in_axes, tuple | list) and len(in_axes) != len(args):
            raise ArgumentError(f"{_WHO}: in_axes={in_axes} needs one entry for each argument.")
        leaves, structure = flatten((args, keywords))
        axes = _axes("in_axes", (in_axes, 0), structure)
        moved = {
            i: _to_front(leaves[i], axis, structure.paths[i])
            for i, axis in enumerate(axes)
            if axis is not None
        }
        if len(sizes := {x.shape[0] for x in moved.values()}) != 1:
            raise ArgumentError(
                f"{_WHO}: the mapped axes have the sizes {sorted(sizes)}. Map at least one array, "
                "and all along axes of one size."
            )
        with Trace(forward=True, size=sizes.pop()) as trace:
            boxes = {i: box(x, trace, MAPPED) for i, x in moved.items()}
            args, keywords = structure.unflatten(boxes.get(i, x) for i, x in enumerate(leaves))
            results, structure = flatten(f(*args, **keywords), lambda _, is_plain: is_plain)
        if fault := hidden_arrays(structure):
            raise ArgumentError(f"{_WHO}: result{fault}")
        pairs = zip(results, _axes("out_axes", out_axes, structure), strict=True)
        return structure.unflatten(_stacked(y, axis, trace) for y, axis in pairs)

    return mapped


def _axes(option: str, given: Any, structure: Structure) -> list[int | None]:
    """For each leaf, the entry of `given` whose path leads to it."""

    def entries(node: Branch | Static | None, path: str) -> Iterator[tuple[str, Any]]:
        if isinstance(node, Branch):
            for label, child in zip(node.labels, node.children, strict=True):
                yield from entries(child, path + label)
        elif node and (node.value is None or isinstance(node.value, int)):
            yield path, node.value

    known, found = dict(entries(flatten(given)[1].root, "")), []
    for path in structure.paths:
        starts = (p for p in known if path == p or path.startswith((f"{p}[", f"{p}.")))
        if (start := next(starts, None)) is None:
            where = _argument(path) if option == "in_axes" else f"result{path}"
            raise ArgumentError(f"{_WHO}: {option} has no entry for {where}. Give an int or None.")
        found.append(known[start])
    return found


def _argument(path: str) -> str:
    return f"argument {path[3:]}"


def _to_front(x: Any, axis: int, path: str) -> Array:
    if not (isinstance(x, Box) or is_kernel_array(x)) or not -len(x.shape) <= axis < len(x.shape):
        raise ArgumentError(
            f"{_WHO}: {_argument(path)} is no NumPy or CuPy array with an axis {axis}. To leave "
            "it unmapped, give it None in in_axes."
        )
    return np.moveaxis(x, axis, 0) if axis else x


def _stacked(y: Any, axis: int | None, trace: Trace) -> Array:
    is_mapped = isinstance(y, Box) and y._trace is trace
    if axis is None:
        if is_mapped:
            raise ArgumentError(f"{_WHO}: a result differs between examples, so give it an axis.")
        return y
    whole = y._inner if is_mapped else np.broadcast_to(y, (trace.size or 0, *np.shape(y))).copy()
    return np.moveaxis(whole, 0, axis) if axis else whole
