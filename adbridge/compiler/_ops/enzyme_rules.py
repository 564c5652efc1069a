"""The rules of a kernel op, as launches of what Enzyme derived."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..._base.errors import RuleError
from ..._base.masks import spread
from ..._base.memory import for_kernel, namespace
from ..._base.signature import Signature
from ..._base.spec import Array, epsilon, is_inexact
from ..._calls.results import as_list
from ..._calls.rule import Rule
from ..._calls.rule_table import RuleKey
from .._abi.dtypes import FLOAT_DTYPES
from .invocation import HESSIAN, PULLBACK, PUSHFORWARD, SECOND_PUSHFORWARD, Invocation, Mode

MODES: dict[RuleKey, Mode] = {
    ("pullback",): PULLBACK,
    ("pushforward",): PUSHFORWARD,
    ("pullback", "pullback"): HESSIAN,
    ("pushforward", "pushforward"): SECOND_PUSHFORWARD,
}


def enzyme_rules(
    invoke: Callable[[Sequence[Any], Mapping[str, Any]], Invocation],
    forward: Signature,
    place: str,
    checked: bool,
) -> dict[RuleKey, Rule]:
    """`invoke` gives the invocation for the forward's inputs and static values."""
    count = len(forward.inputs)

    def rule(method: Callable[..., None]) -> Rule:
        def function(*duals: Any, out: Any, **static: Any) -> None:
            run = _Run(invoke(duals[:count], static), duals[:count])
            method(run, duals[count:], as_list(out))

        signature = Signature(forward.inputs, forward.static, ("out",), "seeds")
        return Rule(function, signature, place, reads=frozenset([*forward.inputs, "seeds"]))

    pullback = _Run.checked_pullback if checked else _Run.pullback
    methods = pullback, _Run.pushforward, _Run.hessian, _Run.second_pushforward
    return dict(zip(MODES, map(rule, methods), strict=True))


def _values(duals: Sequence[Any]) -> list[Array | None]:
    return [None if x is None else x.value for x in duals]


def _grads(duals: Sequence[Any]) -> list[Array | None]:
    return [x.grad if x is not None and x.active else None for x in duals]


def _tangents(duals: Sequence[Any]) -> list[Array | None]:
    return [x.tangent if x is not None and x.active else None for x in duals]


class _Run:
    """Each method is a rule. It gets the duals after the forward's inputs, and those in `out`."""

    def __init__(self, invocation: Invocation, inputs: Sequence[Any]) -> None:
        self.invocation, self.inputs, self.values = invocation, inputs, _values(inputs)

    def _by_input(self, duals: Sequence[Any]) -> list[Any]:
        """A derivative op has a dual only for each float. This puts `None` in the gaps."""
        return spread(duals, [x is not None and is_inexact(x.dtype) for x in self.inputs])

    def _by_output(self, duals: Sequence[Any]) -> list[Any]:
        floats = [at for at, y in enumerate(self.invocation.outputs) if is_inexact(y.dtype)]
        found = dict(zip(floats, duals, strict=False))  # the residuals come last, and have none
        return [found.get(at) for at in range(len(self.invocation.outputs))]

    def pullback(self, _: Any, outputs: Sequence[Any]) -> None:
        self.invocation.run(PULLBACK, self.values, _grads(outputs), _grads(self.inputs))

    def pushforward(self, _: Any, outputs: Sequence[Any]) -> None:
        self.invocation.run(PUSHFORWARD, self.values, _tangents(self.inputs), _tangents(outputs))

    def hessian(self, cotangents: Sequence[Any], gradients: Sequence[Any]) -> None:
        """`vjp_op.pullback`: by symmetry, the pullback's own derivative in the direction given."""
        seeds, direction = self._by_output(cotangents), _grads(self._by_input(gradients))
        given = self.values, _values(seeds), direction
        self.invocation.run(HESSIAN, *given, _grads(self.inputs), _grads(seeds))

    def second_pushforward(self, tangents: Sequence[Any], outputs: Sequence[Any]) -> None:
        """`jvp_op.pushforward`."""
        first = self._by_input(tangents)
        given = self.values, _values(first), _tangents(self.inputs), _tangents(first)
        self.invocation.run(SECOND_PUSHFORWARD, *given, _tangents(self._by_output(outputs)))

    def checked_pullback(self, _: Any, outputs: Sequence[Any]) -> None:
        """Tests that ⟨J v, w⟩ = ⟨v, Jᵀ w⟩, for the cotangent w and a random direction v."""
        invocation, rng = self.invocation, np.random.default_rng(0)
        self.pullback(_, outputs)
        if any(len(parts) < 3 for parts in invocation.program.source.parsed.source.rules):
            return  # forward mode does not follow that rule, so the two may differ on purpose
        xp = namespace(next(x for x in self.inputs if x is not None))

        def random(x: Any) -> Array:
            parts = rng.uniform(0.5, 1.5, (2, *x.shape)) * rng.choice([-1, 1], (2, *x.shape))
            return xp.asarray(
                parts[0] + 1j * parts[1] if x.dtype.kind == "c" else parts[0], x.dtype
            )

        def real(arrays: Sequence[Array | None]) -> list[Array | None]:
            passed = invocation.as_passed([None if x is None else for_kernel(x) for x in arrays])
            return [None if x is None else x.astype(float) for x in passed]

        direction = [
            random(x) if has_derivative and x.active else None
            for x, has_derivative in zip(self.inputs, invocation.active_inputs(), strict=True)
        ]
        cotangents = real(_grads(outputs))
        tangents = [xp.zeros(y.shape, y.dtype) if y.active else None for y in outputs]
        invocation.run(PUSHFORWARD, self.values, direction, tangents)
        grads = _grads(self.inputs)
        floats = FLOAT_DTYPES.keys() & invocation.types.args
        eps = max(map(epsilon, floats), default=0)
        with np.errstate(all="ignore"):
            pushed, pulled = (
                [a * b for a, b in zip(*side, strict=True) if a is not None and b is not None]
                for side in ((cotangents, real(tangents)), (real(grads), real(direction)))
            )
            size = sum(float(abs(terms).sum()) for terms in pushed + pulled)
            noise = 100 * eps * sum(float(abs(g).sum()) for g in cotangents if g is not None)
            left, right = (sum(float(terms.sum()) for terms in side) for side in (pushed, pulled))
        if abs(left - right) > eps**0.6 * size + noise:  # never true of a NaN
            raise RuleError(
                f"{invocation.program.owner}: its derived pullback and pushforward disagree: "
                f"along one direction they give {right:.8g} and {left:.8g}. Check the functions in "
                "rules=. If there are none, report this kernel, and write an @op.pullback "
                "meanwhile."
            )
