"""Rules of every order from another differentiation system: the tape, PyTorch or JAX."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from ._call import pick, spread
from ._derivative import Lifted
from ._results import as_list
from ._rule import Kind, Rule
from ._signature import Signature
from ._spec import Array

if TYPE_CHECKING:
    from ._primal import Primal

Flat = Callable[..., Sequence[Array]]
"""From arrays to a list of arrays."""


class Engine(Protocol):
    """Gradients are in PyTorch's convention."""

    def vjp(self, f: Flat, primals: Sequence[Array], seeds: Sequence[Array]) -> Sequence[Array]: ...
    def jvp(self, f: Flat, primals: Sequence[Array], seeds: Sequence[Array]) -> Sequence[Array]: ...


class TapeEngine:
    def vjp(self, f: Flat, primals: Sequence[Array], seeds: Sequence[Array]) -> Sequence[Array]:
        from .tape import vjp

        return vjp(f, *primals)[1](seeds)

    def jvp(self, f: Flat, primals: Sequence[Array], seeds: Sequence[Array]) -> Sequence[Array]:
        from .tape import jvp

        return jvp(f, primals, seeds)[1]


def traceable(call: Primal, engine: Engine) -> Flat:
    """The call as a function of the engine's arrays, which gives all its outputs."""
    if not isinstance(call, Lifted):
        kernel = call.op._root._kernel.function
        return lambda *args: as_list(kernel(*spread(args, call.layout.present), **call.static))
    base = call.inner.base
    function, count = traceable(base, engine), len(base.layout.inexact)
    differentiate = engine.vjp if call.inner.kind == "pullback" else engine.jvp

    def derivative(*args: Array) -> Sequence[Array]:
        floats, of_floats = in_floats(base, function, args[:count])
        return list(
            differentiate(lambda *x: floats_of(base, of_floats(*x)), floats, [*args[count:]])
        )

    return derivative


def in_floats(call: Primal, function: Flat, inputs: Sequence[Array]) -> tuple[list[Array], Flat]:
    """The inputs that have derivatives, and the function of just those."""

    def of_floats(*floats: Array) -> Sequence[Array]:
        given = zip(inputs, spread(floats, call.layout.inexact), strict=True)
        return function(*(x if varying is None else varying for x, varying in given))

    return pick(inputs, call.layout.inexact), of_floats


def floats_of(call: Primal, outputs: Sequence[Any]) -> list[Any]:
    return pick(outputs, call.differentiable[: call.layout.outputs])


def derived_rule(
    call: Primal, kind: Kind, run: Callable[..., Sequence[Array]], source: str, saved: bool = False
) -> Rule:
    """`run(values + seeds)` gives the derivatives; with `saved`, it also gets the residuals."""
    layout = call.layout

    def rule(*args: Any, out: Any, **residuals: Any) -> Sequence[Array | None]:
        inputs = pick(args, layout.present)
        if kind == "pullback":
            seeds = [y.grad for y in floats_of(call, as_list(out))]
        else:
            seeds = [x.tangent for x in pick(inputs, layout.inexact)]
        found = run([x.value for x in inputs] + seeds, *(x.value for x in residuals.values()))
        if kind == "pushforward":
            return spread(found, layout.differentiable[: layout.outputs])
        return spread(spread(found, layout.inexact), layout.present)

    place = f"derived by {source} from {call.op._root._kernel.place}"
    signature = Signature({}, {}, ("out", "saved") if saved else ("out",), "args")
    # A kept graph may hold the outputs too, so the caller's framework must guard them.
    return Rule(rule, signature, place, reads=None if saved else frozenset(["args"]))
