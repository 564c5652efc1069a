"""`@adbridge.op(derive=True)`: rules of every order, by running the forward again on the tape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .._call import pick, spread
from .._derivative import Lifted
from .._primal import Primal
from .._results import as_list
from .._rule import Kind, Rule
from .._signature import Signature
from .._spec import Array
from ._transforms import jvp, vjp


def derived_rule(call: Primal, kind: Kind) -> Rule:
    layout = call.layout

    def rule(*args: Any, out: Any) -> Sequence[Array | None]:
        inputs = pick(args, layout.present)
        if kind == "pullback":
            seeds = [y.grad for y in pick(as_list(out), layout.differentiable)]
        else:
            seeds = [x.tangent for x in pick(inputs, layout.inexact)]
        found = _derivative(call, kind)(*(x.value for x in inputs), *seeds)
        if kind == "pushforward":
            return spread(found, layout.differentiable)
        return spread(spread(found, layout.inexact), layout.present)

    place = f"derived by the tape from {call.op._root._kernel.place}"
    return Rule(rule, Signature({}, {}, ("out",), "args"), place, reads=frozenset(["args"]))


def _traceable(call: Primal) -> Callable[..., Sequence[Array]]:
    """The call as a function from its arrays to its differentiable results."""
    if isinstance(call, Lifted):
        return _derivative(call.inner.base, call.inner.kind)
    kernel = call.op._root._kernel

    def forward(*args: Array) -> Sequence[Array]:
        results = kernel.function(*spread(args, call.layout.present), **call.static)
        return pick(as_list(results), call.layout.differentiable)

    return forward


def _derivative(call: Primal, kind: Kind) -> Callable[..., Sequence[Array]]:
    function, inexact = _traceable(call), call.layout.inexact

    def derivative(*args: Array) -> Sequence[Array]:
        inputs, seeds = args[: len(inexact)], list(args[len(inexact) :])

        def of_floats(*floats: Array) -> list[Array]:
            given = zip(inputs, spread(floats, inexact), strict=True)
            return list(function(*(x if varying is None else varying for x, varying in given)))

        if kind == "pushforward":
            return jvp(of_floats, pick(inputs, inexact), seeds)[1]
        return vjp(of_floats, *pick(inputs, inexact))[1](seeds)

    return derivative
