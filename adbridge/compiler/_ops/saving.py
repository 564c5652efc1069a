"""What a compiled kernel's call saves: not the inputs that its derivatives ignore; and, as one
more result, what its long loops found."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol, cast, final

from ..._base.errors import MissingDependencyError
from ..._base.masks import Mask
from ..._base.spec import Spec
from ..._base.static import remember
from ..._calls.activity import Activity
from ..._calls.call import Call, CustomCall, Target
from ..._calls.derivative import Derivative
from ..._calls.forward import Forward
from ..._calls.rule_call import RuleCall
from .custom_calls import custom_call
from .invocation import Invocation
from .modes import FORWARD, SKIPPING
from .native import launch_of
from .updating import UpdatingCall, can_update


class _Compiled(Protocol):
    def invocation_of(self, call: RuleCall, inputs: Sequence[Spec]) -> Invocation: ...


def are_concrete(inputs: Sequence[Spec | None]) -> bool:
    """Not so while a framework traces with symbolic sizes."""
    return all(isinstance(size, int) for x in inputs if x for size in x.shape)


class CompiledCall(Forward):
    chooses_record = True

    def invocation(self, inputs: Sequence[Spec]) -> Invocation:
        return cast(_Compiled, self.source).invocation_of(self, inputs)

    def forgetting(self, inputs: Sequence[Spec], active: Mask) -> tuple[Call, Mask]:
        is_plain = self.op.strides == "contiguous" and not self.rules.revision()
        if not (is_plain and are_concrete(inputs)):
            return super().forgetting(inputs, active)
        known: dict[Any, Mask] = self.related("unread", dict)
        unread = known.get(key := (*inputs, *active)) or remember(
            known, key, self.invocation(inputs).unread_inputs(active)
        )
        return self.forgetful() if any(unread) else self, unread

    def in_place(self, inputs: Sequence[Spec], platform: str) -> Call:
        if not are_concrete(inputs):
            return self
        known: dict[Any, Call] = self.related("updating", dict)
        found = self.invocation(inputs)
        return known.get(key := (found, platform)) or remember(
            known, key, UpdatingCall(self, found) if can_update(found, platform) else self
        )

    def saving(self, inputs: Sequence[Spec]) -> Call:
        """A batch of rows, a view or a rule in Python would need the words in another form."""
        is_plain = self.op.strides == "contiguous" and not (
            self.op.batched or self.rules.revision()
        )
        if not (
            is_plain and are_concrete(inputs) and (found := self.invocation(inputs).with_saving)
        ):
            return self
        known: dict[Invocation, Call] = self.related("saving", dict)
        return known.get(found) or remember(known, found, SavingCall(self, found))


@final
class SavingCall(Forward):
    """It serves only the shapes that it was made for."""

    chooses_record = True

    def __init__(self, base: CompiledCall, own: Invocation) -> None:
        layout = replace(base.layout, differentiable=(*base.differentiable, False))
        super().__init__(base.op, base.static, layout, base.parameters, base.rules, base.source)
        self.own, self._base = own, base

    def forgetting(self, inputs: Sequence[Spec], active: Mask) -> tuple[Call, Mask]:
        unread = self._base.forgetting(inputs, active)[1]
        return self.forgetful() if any(unread) else self, unread

    def specs(self, inputs: Sequence[Spec]) -> Sequence[Spec]:
        return [*self._base.specs(inputs), self.own.outputs[-1]]

    def keeps(self, pushforward: bool = False) -> tuple[Mask, Mask]:
        inputs, results = super().keeps(pushforward)
        return inputs, (*results[:-1], True)

    def custom_call(self, inputs: Sequence[Spec], target: Target) -> CustomCall | None:
        if target.platform != "cpu":  # where no pullback reads the words
            return self._base.custom_call(inputs, target)
        return custom_call(self.own, FORWARD, self.own.all_positions(FORWARD), True, target)

    def varying(self, inputs: Sequence[Spec]) -> None:
        return None

    def new_derivative(self, activity: Activity) -> Derivative:
        is_skipping = activity.kind == "pullback" and activity.saved_outputs[-1]
        return (_Skipping if is_skipping else Derivative)(self, activity)


@final
class _Skipping(Derivative):
    base: SavingCall

    def custom_call(self, inputs: Sequence[Spec], target: Target) -> CustomCall | None:
        if target.platform == "cpu" and (
            launch := launch_of(self.base, self.activity, len(inputs))
        ):
            (given, seeds, results), own = launch[1], self.base.own
            words = *[None] * (len(own.outputs) - 1), self.activity.first_seed - 1
            with suppress(MissingDependencyError):  # a cache that was warmed for other sizes
                return custom_call(own, SKIPPING, (given, seeds, words, results), True, target)
        return super().custom_call(inputs, target)

    def varying(self, inputs: Sequence[Spec]) -> None:
        return None
