"""The rules of a kernel op, as launches of what the compiler derived."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, product
from typing import Any

import numpy as np

from ..._base.errors import RuleError
from ..._base.masks import spread
from ..._base.memory import for_kernel, namespace
from ..._base.signature import Signature
from ..._base.spec import Array, epsilon, is_inexact
from ..._calls.results import as_list
from ..._calls.rule import KINDS, Rule
from ..._calls.rule_table import RuleKey
from .._abi.dtypes import FLOAT_DTYPES
from .invocation import Invocation
from .modes import INPUTS, OUTPUTS, PUSHFORWARD, Group, mode_of

HIGHEST_ORDER = 6
"""Each order doubles a launch's arrays, and may triple its code."""
_KEYS = dict.fromkeys(key for n in range(HIGHEST_ORDER) for key in product(KINDS, repeat=n + 1))


class DerivedRules(Mapping[RuleKey, Rule]):
    """Each is made when it is first asked for."""

    def __init__(
        self,
        invoke: Callable[[Sequence[Any], Mapping[str, Any]], Invocation],
        forward: Signature,
        place: str,
        checked: bool,
    ) -> None:
        """`invoke` gives the invocation for the forward's inputs and static values."""
        self._invoke, self._place, self._checked = invoke, place, checked
        self._signature = Signature(forward.inputs, forward.static, ("out",), "seeds")
        self._rules: dict[RuleKey, Rule] = {}

    def __iter__(self) -> Iterator[RuleKey]:
        return iter(_KEYS)

    def __len__(self) -> int:
        return len(_KEYS)

    def __contains__(self, key: object) -> bool:
        return key in _KEYS

    def __getitem__(self, key: RuleKey) -> Rule:
        if key not in _KEYS:
            raise KeyError(key)
        return self._rules.get(key) or self._rules.setdefault(key, self._rule(key))

    def _rule(self, key: RuleKey) -> Rule:
        inputs = self._signature.inputs
        count, is_checked = len(inputs), self._checked and key == ("pullback",)

        def function(*duals: Any, out: Any, **static: Any) -> None:
            run = _Run(self._invoke(duals[:count], static), duals[:count])
            run.launch(key, duals[count:], as_list(out))
            if is_checked:
                run.check_pullback(as_list(out))

        return Rule(function, self._signature, self._place, reads=frozenset([*inputs, "seeds"]))


def _values(duals: Sequence[Any]) -> list[Array | None]:
    return [None if x is None else x.value for x in duals]


def _grads(duals: Sequence[Any]) -> list[Array | None]:
    return [x.grad if x is not None and x.active else None for x in duals]


def _tangents(duals: Sequence[Any]) -> list[Array | None]:
    return [x.tangent if x is not None and x.active else None for x in duals]


class _Run:
    def __init__(self, invocation: Invocation, inputs: Sequence[Any]) -> None:
        self.invocation, self.inputs, self.values = invocation, inputs, _values(inputs)

    def _by_input(self, duals: Sequence[Any]) -> list[Any]:
        """A derivative op has a dual only for each float. This puts `None` in the gaps."""
        return spread(duals, [x is not None and is_inexact(x.dtype) for x in self.inputs])

    def _by_output(self, duals: Sequence[Any]) -> list[Any]:
        floats = [at for at, y in enumerate(self.invocation.outputs) if is_inexact(y.dtype)]
        found = dict(zip(floats, duals, strict=False))  # the residuals come last, and have none
        return [found.get(at) for at in range(len(self.invocation.outputs))]

    def _grouped(self, groups: Sequence[Group], duals: Sequence[Any]) -> list[Sequence[Any]]:
        sides, rest = [side for _, side in groups], iter(duals)
        inputs = sum(x is not None and is_inexact(x.dtype) for x in self.inputs)
        outputs = (len(duals) - inputs * sides.count(INPUTS)) // max(sides.count(OUTPUTS), 1)
        return [
            self._by_input([*islice(rest, inputs)])
            if side == INPUTS
            else self._by_output([*islice(rest, outputs)])
            for side in sides
        ]

    def launch(self, key: RuleKey, further: Sequence[Any], out: Sequence[Any]) -> None:
        """As that rule. `further` are the duals after the forward's inputs."""
        given, results = [self.inputs], [out]
        if path := key[:-1]:
            given += self._grouped(mode_of(path).given[1:], further)
            results = self._grouped(mode_of(path).results, out)
        if key[-1] == "pullback":
            derivatives = [*map(_grads, results + given)]
        else:
            derivatives = [*map(_tangents, given + results)]
        mode = self.invocation.mode(key)
        self.invocation.run(mode, self.values, *map(_values, given[1:]), *derivatives)

    def check_pullback(self, outputs: Sequence[Any]) -> None:
        """Tests that ⟨J v, w⟩ = ⟨v, Jᵀ w⟩, for the cotangent w and a random direction v."""
        invocation, rng = self.invocation, np.random.default_rng(0)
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
