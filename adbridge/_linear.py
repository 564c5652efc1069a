"""Linear maps, whose derivatives of every order are the map and its adjoint."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ._call import Mask, Record, Tracer, mask_of, spread
from ._errors import ArgumentError, RuleError
from ._forward import Forward, declare
from ._op import KernelOp, Op
from ._primal import Primal
from ._rule import Kind, Rule
from ._spec import Array, Spec


def linear(forward: Op, adjoint: Op) -> LinearOp:
    """An op from two that are linear in their first input, and adjoint to each other.

    Both take the same other inputs and static arguments. For complex arrays, `adjoint` is the
    conjugate transpose. The result has derivatives of every order in its first input, and `.T`.
    """
    if not (isinstance(forward, KernelOp) and isinstance(adjoint, KernelOp)):
        raise ArgumentError(
            f"adbridge.linear takes two ops, got {forward!r} and {adjoint!r}. "
            "Decorate both kernels with @adbridge.op(out=...)."
        )
    counts = [len(given._signature.inputs) for given in (forward, adjoint)]
    if counts[0] != counts[1]:
        raise ArgumentError(
            f"adbridge.linear: {forward.name} takes {counts[0]} inputs and {adjoint.name} "
            f"{counts[1]}. After the first, they must take the same ones."
        )
    there, back = LinearOp(forward, adjoint), LinearOp(adjoint, forward)
    there.T, back.T = back, there
    return there


class LinearOp(KernelOp):
    T: LinearOp

    def __init__(self, forward: KernelOp, adjoint: KernelOp) -> None:
        self._pair = forward, adjoint
        for name in "name devices batched zeroed strides derive samples __doc__".split():
            setattr(self, name, getattr(forward, name))
        self._kernel, self._out, self._saved = forward._kernel, forward._out, forward._saved
        # Either map may need a static value, such as a size, that the other can do without.
        static = {**adjoint._signature.static, **forward._signature.static}
        self._start(dataclasses.replace(forward._signature, static=static))

    def __reduce__(self) -> tuple[Any, ...]:
        return linear, self._pair

    def _rule_at(self, key: tuple[str, ...]) -> Rule | None:
        return self._rules.get(key) or self._pair[0]._rule_at(key)

    def _revision(self) -> int:
        return super()._revision() + self._pair[0]._revision()

    def _has_batching_rules(self) -> bool:
        return super()._has_batching_rules() or self._pair[0]._has_batching_rules()

    def _missing(self, kind: Kind) -> str:
        return f"{super()._missing(kind)} adbridge.linear covers only the first input."

    def _new_call(self, *parts: Any) -> Forward:
        return LinearCall(self, *parts)

    def _specialise(self, inputs: Sequence[Spec | None], static: Mapping[str, Any]) -> Primal:
        layout, results = declare(self, inputs, static)
        back = declare(self.T, [results[0], *inputs[1:]], static)[1]
        if layout.out_is_tuple or back[:1] != [inputs[0]]:
            raise RuleError(
                f"adbridge.linear: {self.name} maps {inputs[0]} to {results}, but {self.T.name} "
                f"maps that to {back}. Each needs one result, shaped like the other's first input."
            )
        return super()._specialise(inputs, static)


class LinearCall(Forward):
    op: LinearOp

    def places(self) -> dict[str, str]:
        pullback, pushforward = self.op.T._kernel.place, self.op._kernel.place
        return super().places() | {"pullback": pullback, "pushforward": pushforward}

    def keeps(self, pushforward: bool = False) -> tuple[Mask, Mask]:
        if self.find_rule("pullback") or self.find_rule("pushforward"):
            return (True,) * len(self.input_names), super().keeps(pushforward)[1]
        return (False, *(True for _ in self.input_names[1:])), (False,) * len(self.differentiable)

    def pullback(
        self, tracer: Tracer, record: Record, cotangents: Sequence[Array | None], active: Mask
    ) -> list[Array | None]:
        grads = super().pullback(tracer, record, cotangents, (False, *active[1:]))
        if active[0] and cotangents[0] is not None:
            args = [cotangents[0], *record.inputs[1:]]
            specs = spread([tracer.spec(x) for x in args], self.layout.present)
            grads[0] = tracer.apply(KernelOp._specialise(self.op.T, specs, self.static), args)[0]
        return grads

    def pushforward(
        self, tracer: Tracer, record: Record, tangents: Sequence[Array | None]
    ) -> list[Array | None]:
        if any(mask_of(tangents[1:])) or tangents[0] is None:
            return super().pushforward(tracer, record, tangents)
        results = tracer.apply(self, [tangents[0], *record.inputs[1:]])
        return [results[0], *[None] * (len(results) - 1)]
