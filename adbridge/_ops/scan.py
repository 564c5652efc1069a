"""`scan`: a loop over time, whose backward pass stays within a budget of memory."""

from __future__ import annotations

import operator
from typing import Any

from .._base.errors import ArgumentError
from .._base.structure import Structure
from .._frameworks.adapter import Adapter
from .._frameworks.dispatch import adapter_of, kernel_adapter, tracing_adapter
from .._frameworks.loop import WHO, Leaves, Loop, Step
from .._frameworks.trees import flatten, hidden_arrays

_MEMORY = 256 << 20


class _OtherFramework(BaseException):
    """From NumPy's arrays and numbers alone, only the first step shows whose loop it is."""


def scan(
    step: Step, init: Any, xs: Any = None, length: int | None = None, memory: int | None = None
) -> tuple[Any, Any]:
    """`(final, ys)`, as `jax.lax.scan` gives them, for PyTorch, JAX and tape values.

    `step(carry, x)` returns `(carry, y)`, and may close over parameters. The backward pass keeps at
    most `memory` bytes of steps, 256 MiB by default, and runs the others again.
    """
    if adapter := tracing_adapter():
        return adapter.outside_graph(scan)(step, init, xs, length, memory)
    if not callable(step):
        raise ArgumentError(f"{WHO}: 'step' is a {type(step).__name__}. Pass step(carry, x) first.")
    loop = Loop(step, _leaves, (init, xs), _MEMORY if memory is None else _count("memory", memory))
    loop.length = _length(loop, length)
    adapter = _adapter([*loop.init, *loop.xs])

    def require_same_framework(results: Leaves) -> None:
        if (found := _adapter([*loop.init, *loop.xs, *results])) is not adapter:
            raise _OtherFramework(found)

    loop.on_first_step = require_same_framework
    try:
        final, ys = adapter.scan(loop)
    except _OtherFramework as other:
        adapter = other.args[0]
        final, ys = adapter.scan(loop)
    assert loop.y
    return loop.carry.structure.unflatten(final), loop.y.structure.unflatten(ys)


def _leaves(tree: Any, name: str) -> tuple[Leaves, Structure]:
    leaves, structure = flatten(tree, lambda *_: True)
    if structure.statics and (fault := hidden_arrays(structure)):
        raise ArgumentError(f"{WHO}: {name}{fault}")
    return leaves, structure


def _count(name: str, value: Any) -> int:
    is_whole = hasattr(value, "__index__") or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not is_whole or value < 0:
        raise ArgumentError(f"{WHO}: {name}={value!r}. Give a whole number of 0 or more.")
    return int(value) if isinstance(value, float) else operator.index(value)


def _length(loop: Loop, given: int | None) -> int:
    lengths = {} if given is None else {"length": _count("length", given)}
    others = [*zip(loop.x_structure.paths, loop.xs, strict=True), *loop.x_structure.statics]
    for path, x in others:
        if not getattr(x, "shape", ()):
            raise ArgumentError(
                f"{WHO}: xs{path} has no leading axis to go along. Make one array of all the "
                "steps' values, or close over it."
            )
        lengths[f"xs{path}"] = x.shape[0]
    if len({*lengths.values()}) != 1:
        raise ArgumentError(
            f"{WHO}: the numbers of steps differ: {lengths}. Make them equal."
            if lengths
            else f"{WHO}: give 'xs' or 'length', for the number of steps."
        )
    return lengths.popitem()[1]


def _adapter(leaves: Leaves) -> Adapter:
    """NumPy's arrays go with any framework's."""
    found = {x.name: x for x in map(adapter_of, leaves) if x and x is not kernel_adapter()}
    if len(found) > 1:
        raise ArgumentError(
            f"{WHO}: it has arrays of {' and '.join(found)}. Convert them to one framework."
        )
    return found.popitem()[1] if found else kernel_adapter()
