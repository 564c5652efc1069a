"""Rules of every order from another differentiation system: the tape, PyTorch or JAX."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .._base.masks import pick, spread
from .._base.signature import Signature
from .._base.spec import Array
from .._calls.derivative import DerivativeOpCall
from .._calls.results import as_list
from .._calls.rule import Kind, Rule
from .._calls.rule_call import RuleCall
from .._frameworks.engine import Engine, Flat


def traceable(call: RuleCall, engine: Engine) -> Flat:
    """The call as a function of the engine's arrays, which gives all its outputs."""
    if not isinstance(call, DerivativeOpCall):
        kernel = call.source.kernel.function
        return lambda *args: as_list(kernel(*spread(args, call.layout.present), **call.static))
    base = call.inner.base
    function, count = traceable(base, engine), len(base.layout.inexact)
    differentiate = engine.vjp if call.inner.kind == "pullback" else engine.jvp

    def derivative(*args: Array) -> Sequence[Array]:
        floats, of_floats = in_floats(base, function, args[:count])
        seeds = [*args[call.inner.activity.first_seed :]]
        return list(differentiate(lambda *x: floats_of(base, of_floats(*x)), floats, seeds))

    return derivative


def in_floats(call: RuleCall, function: Flat, inputs: Sequence[Array]) -> tuple[list[Array], Flat]:
    """The inputs that have derivatives, and the function of just those."""

    def of_floats(*floats: Array) -> Sequence[Array]:
        given = zip(inputs, spread(floats, call.layout.inexact), strict=True)
        return function(*(x if varying is None else varying for x, varying in given))

    return pick(inputs, call.layout.inexact), of_floats


def floats_of(call: RuleCall, outputs: Sequence[Any]) -> list[Any]:
    return pick(outputs, call.differentiable[: call.layout.outputs])


def derived_rule(
    call: RuleCall,
    kind: Kind,
    run: Callable[..., Sequence[Array | None]],
    source: str,
    saved: bool = False,
) -> Rule:
    """`run(values + seeds)` gives the derivatives; with `saved`, it also gets the residuals, and
    which of the inexact inputs are active."""
    layout = call.layout

    def rule(*args: Any, out: Any, **residuals: Any) -> Sequence[Array | None]:
        inputs = pick(args, layout.present)
        if kind == "pullback":
            seeds = [y.grad for y in floats_of(call, as_list(out))]
        else:
            seeds = [x.tangent for x in pick(inputs, layout.inexact)]
        active = [x.active for x in pick(inputs, layout.inexact)]
        more = (residuals["saved"].value, active) if saved else ()
        found = run([x.value for x in inputs] + seeds, *more)
        if kind == "pushforward":
            return spread(found, layout.differentiable[: layout.outputs])
        return spread(spread(found, layout.inexact), layout.present)

    place = f"derived by {source} from {call.source.kernel.place}"
    signature = Signature({}, {}, ("out", "saved") if saved else ("out",), "args")
    # A kept graph may hold the outputs too, so the caller's framework must guard them.
    return Rule(rule, signature, place, reads=None if saved else frozenset(["args"]))
