"""The gradients of a recorded launch's inputs, from those of its windows.

A launch hands a root's gradient on to the one before it, which then changes only its own windows.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from adbridge.adapter import Record
from adbridge.compiler.host_code import SavingLaunch

from .._autograd import torch_ops
from .places import gather, hull, part, spread
from .wiring import Activity, Wiring

_HANDED_ON = "adbridge_handed_on"


@cache
def _sole_holders() -> int:
    """The use count of a gradient that only the engine has. It depends on PyTorch's version."""
    counts: list[int] = []

    class Probe(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx: Any, grad: Any) -> Any:
            counts.append(grad._use_count())
            return grad.clone()

    with torch.enable_grad():
        x = torch.zeros(1, device="cpu", requires_grad=True)
        torch.autograd.grad(Probe.apply(Probe.apply(x)), x)
    return counts[-1]


class RootGradient:
    """The gradient of a root after the launch, which becomes that before it."""

    def __init__(self, wiring: Wiring, number: int, grad: Tensor | None) -> None:
        self._wiring, self._grad, self._place = wiring, grad, wiring.places[number]
        self._windows = [at for at, x in enumerate(wiring.sources) if x == [number]]
        self._span = hull(self._place.span, *(wiring.spans[at] for at in self._windows))
        self._is_own = False
        if grad is not None:
            was_handed_on = vars(grad).pop(_HANDED_ON, False) and not torch.is_grad_enabled()
            self._is_own = was_handed_on and grad._use_count() <= _sole_holders()  # type: ignore[attr-defined]
            self._flat = spread(grad, self._place, self._span)

    def after(self, at: int) -> Tensor | None:
        return None if self._grad is None else part(self._flat, self._span, self._wiring.spans[at])

    def before(self, found: Mapping[int, Tensor], hands_on: bool) -> Tensor | None:
        """`found` has the gradients of the windows' old contents. The result goes straight to
        another launch if it `hands_on`."""
        wiring, spans = self._wiring, self._wiring.spans
        own = [at for at in self._windows if at in found]
        if not own:
            return self._grad
        if len(self._windows) == 1 and spans[own[0]] == self._span:
            return gather(found[own[0]], self._span, self._place)
        if self._grad is None:
            flat = found[own[0]].new_zeros(len(self._span))
        else:
            flat = self._flat if self._is_own else self._flat.clone()
        for at in sorted(own, key=lambda at: not wiring.plan.windows[at].is_written):
            window = part(flat, self._span, spans[at])
            (window.copy_ if wiring.plan.windows[at].is_written else window.add_)(
                found[at].view(-1)
            )
        grad = gather(flat, self._span, self._place)
        if hands_on:
            setattr(grad, _HANDED_ON, True)
        return grad


def pulled_back(
    wiring: Wiring,
    kept: Mapping[int, Tensor],
    words: Sequence[Tensor],
    of_roots: Sequence[RootGradient],
    activity: Activity,
    saving: SavingLaunch | None,
) -> dict[int, Tensor]:
    """The gradient of each window's old contents, where one is wanted."""
    windows, (is_active, are_given) = wiring.plan.windows, activity
    call, written = wiring.plan.as_call(are_given)
    cotangents = [
        of_roots[wiring.sources[at][0]].after(at) if at is not None and wiring.sources[at] else None
        for at in written
    ]
    like = next((x for x in cotangents if x is not None), None)
    if like is None:
        return {}
    given = [at for at, on in enumerate(are_given) if on]
    old = [
        kept[at].view(windows[at].spec.shape)
        if at in kept
        else torch_ops.zeros(windows[at].spec, like)
        for at in given
    ]
    record = Record(old, (True,) * len(old), [*[None] * len(written), *words])
    if saving:
        call, cotangents = saving.call, [*cotangents, None]
    grads = call.pullback(torch_ops, record, cotangents, tuple(is_active[at] for at in given))
    return {at: x.view(-1) for at, x in zip(given, grads, strict=True) if x is not None}


def share_out(wiring: Wiring, at: int, flat: Tensor, grads: list[Tensor | None]) -> None:
    """A window's gradient goes to the view that was passed, and the rest to that view's base."""
    span, (first, *others) = wiring.spans[at], wiring.sources[at]
    grads[first] = gather(flat, span, place := wiring.places[first])
    for base in others:
        whole = hull(place.span, span)
        rest = torch.nn.functional.pad(flat, (span.start - whole.start, whole.stop - span.stop))
        place.within(rest, whole.start).zero_()
        grads[base] = gather(rest, whole, wiring.places[base])
