"""`grad` and its relatives, called as in JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._base.containers import leaves, map_leaves, with_leaves
from .._base.errors import ArgumentError
from .._base.memory import is_kernel_array, namespace, on_device_of, read_only
from .._base.spec import Array, is_inexact, spec_of
from ._engine import Box, Node, Trace, backward, box, plain, require_live


def grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The gradient of a real, scalar function with respect to the arguments at `argnums`."""
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **keywords: Any) -> Any:
        value, grads = both(*args, **keywords)
        return (grads, value[1]) if has_aux else grads

    return gradient


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `grad`, and gives `(value, gradient)`, or `((value, aux), gradient)`."""
    chosen = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(f, updated=())
    def evaluate(*args: Any, **keywords: Any) -> Any:
        positions = [i % len(args) for i in chosen if -len(args) <= i < len(args)]
        if len(set(positions)) != len(chosen):
            raise ArgumentError(
                f"adbridge.tape.grad: argnums={argnums} must name distinct positional arguments, "
                f"and the call has {len(args)}."
            )

        def partial(*varying: Any) -> Any:
            given = dict(zip(positions, varying, strict=True))
            return f(*(given.get(i, x) for i, x in enumerate(args)), **keywords)

        value, pull, aux = _record(partial, tuple(args[i] for i in positions), has_aux, once=True)
        if not _is_array(value) or value.shape != () or value.dtype.kind in "biuc":
            found = spec_of(value) if _is_array(value) else type(value).__name__
            raise ArgumentError(
                f"adbridge.tape.grad needs a function with one real scalar result, got {found}. "
                "Sum it, use has_aux=True for extras, or use vjp."
            )
        grads = pull(_filled(value, 1))
        return ((value, aux) if has_aux else value), grads[0] if isinstance(argnums, int) else grads

    return evaluate


def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(f(*primals), pull)`, where `pull(cotangent)` gives a gradient for each primal.

    `pull` can be called any number of times. It reads the primals' and the result's memory, so the
    result is read-only, and the primals must stay unchanged.
    """
    value, pull, aux = _record(f, primals, has_aux, once=False)
    value = map_leaves(lambda y, _: read_only(y), value)
    return (value, pull, aux) if has_aux else (value, pull)


def jvp(
    f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`f(*primals)`, and its derivative in the direction of `tangents`."""
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise ArgumentError("adbridge.tape.jvp takes tuples, as in jvp(f, (x,), (dx,)).")
    inputs = _inputs(tuple(primals))
    directions = _like(inputs, tuple(tangents), "tangent")
    with Trace(forward=True) as trace:
        boxes = [box(x, trace, t) for x, t in zip(inputs.values(), directions, strict=True)]
        result, aux = _call(f, with_leaves(tuple(primals), boxes), trace, has_aux)
        outputs, links = _outputs(result, trace)
    found = _finished(links, list(outputs.values()), directions)
    pair = with_leaves(result, outputs.values()), with_leaves(result, found)
    return (*pair, aux) if has_aux else pair


def _record(
    f: Callable[..., Any], primals: tuple[Any, ...], has_aux: bool, once: bool
) -> tuple[Any, Callable[[Any], Any], Any]:
    inputs = list(_inputs(primals).values())
    with Trace(forward=False) as trace:
        source = Node(None, (), len(inputs))
        boxes = [box(x, trace, (source, i)) for i, x in enumerate(inputs)]
        result, aux = _call(f, with_leaves(primals, boxes), trace, has_aux)
        outputs, edges = _outputs(result, trace)

    def pull(cotangent: Any) -> Any:
        given = _like(outputs, cotangent, "cotangent")
        seeds = [(edge, g) for edge, g in zip(edges, given, strict=True) if edge is not None]
        return with_leaves(primals, _finished(backward(seeds, source, once), inputs, given))

    return with_leaves(result, outputs.values()), pull, aux


def _call(f: Callable[..., Any], args: Any, trace: Trace, has_aux: bool) -> tuple[Any, Any]:
    result = f(*args)
    if not has_aux:
        return result, None
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ArgumentError("adbridge.tape: with has_aux=True the function returns (value, aux).")
    return result[0], map_leaves(lambda x, _: _unbox(x, trace)[0], result[1])


def _is_array(x: Any) -> bool:
    return isinstance(x, Box) or is_kernel_array(x)


def _as_array(x: Any, what: str) -> Array:
    if isinstance(x, int | float | complex | np.generic):
        return np.asarray(x)
    if not _is_array(x) or isinstance(x, np.ma.MaskedArray | np.matrix):
        raise ArgumentError(
            f"adbridge.tape: {what} is a {type(x).__name__}. Use plain NumPy or CuPy arrays, "
            "numbers, and tuples, lists and dicts of them."
        )
    return x


def _inputs(primals: tuple[Any, ...]) -> dict[str, Array]:
    inputs = {path: _as_array(x, f"argument {path}") for path, x in leaves(primals).items()}
    for path, x in inputs.items():
        if not is_inexact(x.dtype):
            raise ArgumentError(
                f"adbridge.tape: argument {path} is {spec_of(x)}, which has no derivative. "
                "Make it a float, or close over it."
            )
    return inputs


def _unbox(x: Any, trace: Trace) -> tuple[Any, Any]:
    if not isinstance(x, Box):
        return x, None
    require_live(x._trace)
    return (x._inner, x._link) if x._trace is trace else (x, None)


def _outputs(result: Any, trace: Trace) -> tuple[dict[str, Array], list[Any]]:
    pairs = {path: _unbox(y, trace) for path, y in leaves(result).items()}
    values = {path: _as_array(y, f"result{path}") for path, (y, _) in pairs.items()}
    return values, [link for _, link in pairs.values()]


def _like(values: dict[str, Array], given: Any, role: str) -> list[Array | None]:
    """The derivatives that the caller supplied, checked against their values."""
    found = leaves(given)
    needed = {path for path, x in values.items() if is_inexact(x.dtype)}
    if not needed <= found.keys() <= values.keys():
        raise ArgumentError(
            f"adbridge.tape: the {role} has the parts {list(found)}, but needs {list(values)}."
        )
    checked: list[Array | None] = []
    for path, x in values.items():
        d = found[path] if path in needed else None
        if isinstance(d, int | float | complex) and x.shape == ():
            d = _filled(x, d)
        if d is not None:
            d = _as_array(d, f"the {role}{path}")
            if spec_of(d) != spec_of(x) or namespace(plain(d)) is not namespace(plain(x)):
                raise ArgumentError(
                    f"adbridge.tape: the {role}{path} is {spec_of(d)}, but must be {spec_of(x)}, "
                    "and on the same device, as its value is."
                )
        checked.append(d)
    return checked


def _filled(like: Array, value: complex) -> Array:
    with on_device_of(plain(like)):
        return namespace(plain(like)).full(like.shape, value, like.dtype)


def _finished(
    derivatives: Sequence[Array | None], values: Sequence[Array], given: Sequence[Array | None]
) -> list[Array]:
    """Arrays that the caller may update in place: writable, and sharing memory with no other."""
    taken = {id(_owner(d)) for d in given if is_kernel_array(d)}
    finished = []
    for d, x in zip(derivatives, values, strict=True):
        result = _filled(x, 0) if d is None else _as_array(d, "a derivative")
        if not isinstance(result, Box):
            flags = result.flags
            if id(_owner(result)) in taken or not (
                flags.c_contiguous and getattr(flags, "writeable", True)
            ):
                result = result.copy(order="C")
            taken.add(id(_owner(result)))
        finished.append(result)
    return finished


def _owner(array: Array) -> object:
    return array if array.base is None else array.base
