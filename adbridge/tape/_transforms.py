"""`grad` and its relatives, called as in JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._base.errors import ArgumentError
from .._base.memory import is_kernel_array, namespace, on_device_of, read_only
from .._base.spec import Array, is_inexact, spec_of
from .._base.structure import Structure
from .._frameworks.trees import flatten, hidden_arrays
from ._engine import MAPPED, Box, Node, Trace, backward, box, plain, require_live
from ._snapshots import checksum, may_change
from ._updates import At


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
    result is read-only, and `pull` raises if a primal has changed. On a GPU it keeps copies.
    """
    value, pull, aux = _record(f, primals, has_aux, once=False)
    value, aux = _map(_protected, (value, aux))
    return (value, pull, aux) if has_aux else (value, pull)


def _protected(x: Any) -> Any:
    """CuPy has no read-only arrays."""
    return x.copy() if _is_on_gpu(x) else read_only(x)


def _is_on_gpu(x: Any) -> bool:
    return is_kernel_array(x) and namespace(x) is not np


def jvp(
    f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`f(*primals)`, and its derivative in the direction of `tangents`."""
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise ArgumentError("adbridge.tape.jvp takes tuples, as in jvp(f, (x,), (dx,)).")
    inputs, structure = _inputs(tuple(primals))
    directions = _like(inputs, tuple(tangents), "tangent")
    with Trace(forward=True) as trace:
        boxes = [box(x, trace, t) for x, t in zip(inputs.values(), directions, strict=True)]
        result, aux = _call(f, structure.unflatten(boxes), trace, has_aux)
        outputs, links, results = _outputs(result, trace)
    found = _finished(links, list(outputs.values()), directions)
    pair = results.unflatten(outputs.values()), results.unflatten(found)
    return (*pair, aux) if has_aux else pair


def stop_gradient(x: Any) -> Any:
    """The same array, or tree of arrays, with no derivative of any order."""

    def stopped(x: Any) -> Any:
        if not isinstance(x, Box):
            return x
        return box(stopped(x._inner), x._trace, MAPPED if x._link is MAPPED else None)

    leaves, structure = _leaves(x, "stop_gradient's x")
    return structure.unflatten(map(stopped, leaves.values()))


def at(x: Array) -> At:
    """`x.at`, for a plain array too."""
    return At(x)


def _map(function: Callable[[Array], Array], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return structure.unflatten(map(function, leaves))


def _leaves(tree: Any, what: str) -> tuple[dict[str, Any], Structure]:
    """By their paths. A float is always a leaf, as a static one would have no gradient."""
    inexact = float, complex, np.inexact
    leaves, structure = flatten(tree, lambda x, is_plain: is_plain or isinstance(x, inexact))
    if fault := hidden_arrays(structure):
        raise ArgumentError(f"adbridge.tape: {what}{fault}")
    return dict(zip(structure.paths, leaves, strict=True)), structure


def _record(
    f: Callable[..., Any], primals: tuple[Any, ...], has_aux: bool, once: bool
) -> tuple[Any, Callable[[Any], Any], Any]:
    by_path, structure = _inputs(primals)
    inputs = [x.copy() if _is_on_gpu(x) else x for x in by_path.values()]
    on_host = {path: x for path, v in by_path.items() if isinstance(x := plain(v), np.ndarray)}
    checksums = {path: checksum(x) for path, x in on_host.items() if may_change(x)}
    with Trace(forward=False) as trace:
        source = Node(None, (), len(inputs))
        boxes = [box(x, trace, (source, i)) for i, x in enumerate(inputs)]
        result, aux = _call(f, structure.unflatten(boxes), trace, has_aux)
        outputs, edges, results = _outputs(result, trace)

    def pull(cotangent: Any) -> Any:
        given = _like(outputs, cotangent, "cotangent")
        for path, earlier in checksums.items():
            if checksum(on_host[path]) != earlier:
                raise ArgumentError(
                    f"adbridge.tape: argument {path} was changed in place before the backward "
                    "pass, which needs its old value. Change it afterwards, or pass a copy."
                )
        seeds = [(edge, g) for edge, g in zip(edges, given, strict=True) if edge is not None]
        return structure.unflatten(_finished(backward(seeds, source, once), inputs, given))

    return results.unflatten(outputs.values()), pull, aux


def _call(f: Callable[..., Any], args: Any, trace: Trace, has_aux: bool) -> tuple[Any, Any]:
    result = f(*args)
    if not has_aux:
        return result, None
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ArgumentError("adbridge.tape: with has_aux=True the function returns (value, aux).")
    return result[0], _map(lambda x: _unbox(x, trace)[0], result[1])


def _is_array(x: Any) -> bool:
    return isinstance(x, Box) or is_kernel_array(x)


def _as_array(x: Any, what: str) -> Array:
    if isinstance(x, int | float | complex | np.generic):
        return np.asarray(x)
    if not _is_array(x) or isinstance(x, np.ma.MaskedArray | np.matrix):
        raise ArgumentError(
            f"adbridge.tape: {what} is a {type(x).__name__}. Use plain NumPy or CuPy arrays, "
            "numbers, and trees of them."
        )
    return x


def _inputs(primals: tuple[Any, ...]) -> tuple[dict[str, Array], Structure]:
    leaves, structure = _leaves(primals, "argument ")
    for path, x in structure.statics:
        if any(x is whole for whole in primals):
            _as_array(x, f"argument {path}")
    inputs = {path: _as_array(x, f"argument {path}") for path, x in leaves.items()}
    for path, x in inputs.items():
        if not is_inexact(x.dtype):
            raise ArgumentError(
                f"adbridge.tape: argument {path} is {spec_of(x)}, which has no derivative. "
                "Make it a float, or close over it."
            )
    return inputs, structure


def _unbox(x: Any, trace: Trace) -> tuple[Any, Any]:
    if not isinstance(x, Box):
        return x, None
    require_live(x._trace)
    return (x._inner, x._link) if x._trace is trace else (x, None)


def _outputs(result: Any, trace: Trace) -> tuple[dict[str, Array], list[Any], Structure]:
    leaves, structure = _leaves(result, "result")
    pairs = {path: _unbox(y, trace) for path, y in leaves.items()}
    values = {path: _as_array(y, f"result{path}") for path, (y, _) in pairs.items()}
    return values, [link for _, link in pairs.values()], structure


def _like(values: dict[str, Array], given: Any, role: str) -> list[Array | None]:
    """The derivatives that the caller supplied, checked against their values."""
    found = _leaves(given, f"the {role}")[0]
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
