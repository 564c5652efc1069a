"""A launch in place, as one node of autograd's graph."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from adbridge import RuleError
from adbridge.compiler.host_code import InPlaceLaunch, SavingLaunch

from .._autograd import named
from .gradients import RootGradient, pulled_back, share_out
from .places import on_memory
from .saved import Saved, before_write, may_be_kept_lazily
from .wiring import Tensors, Wiring

keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph


def run_at(plan: InPlaceLaunch, written: list[Tensor], starts: Sequence[int], device: str) -> None:
    """With no derivative. `starts` are its windows' addresses."""
    for x in written:
        before_write(x)
    if torch.autograd.profiler._is_profiler_enabled:
        with torch.profiler.record_function(plan.kernel.owner):
            plan.bare.run_at(starts, device)
    else:
        plan.bare.run_at(starts, device)
    torch._C._increment_version(written)


def launch(wiring: Wiring, tensors: Tensors, starts: Sequence[int], device: str) -> None:
    inputs = wiring.inputs(tensors)
    step = _Step(wiring, inputs[: wiring.roots])
    _apply(wiring.owner)(step, (tensors, starts, device), *inputs)


@lru_cache(1024)
def _apply(name: str) -> Any:
    """`Function.apply` only adds tests for `torch.func`, under which no launch is recorded."""
    return super(torch.autograd.Function, named(_Launch, name)).apply


class _Step:
    """What the backward needs to know of one launch, beside its wiring and its saved tensors."""

    is_spent = False
    saving: SavingLaunch | None = None

    def __init__(self, wiring: Wiring, roots: Sequence[Tensor]) -> None:
        self.wiring = wiring
        self.hands_on: list[bool] = []
        """For each root, whether its old gradient goes straight to another launch."""
        self.spent: list[bool] = []
        """For each root, whether its history was that of a backward pass that has ended."""
        self.saved: dict[int, Saved] = {}
        for root in roots:
            earlier = getattr(root.grad_fn, "step", None)
            self.spent.append(isinstance(earlier, _Step) and earlier.is_spent)
            self.hands_on.append(isinstance(earlier, _Step) and not root._backward_hooks)
            if self.spent[-1]:
                root.detach_()

    def keep(self, tensors: Tensors) -> list[Tensor]:
        """The old contents that the backward reads."""
        kept = []
        for window, argument, dtype, span, is_written in self.wiring.kept:
            own = on_memory(x := tensors[argument], dtype, span)
            if is_written or not may_be_kept_lazily(x):
                own = own.clone()
            else:
                self.saved[window] = Saved(x, dtype, span)
            kept.append(own)
        return kept

    def needs(self, needs_input_grad: tuple[bool, ...]) -> tuple[bool, ...]:
        """A spent root's gradient is wanted too, to see that it is zero."""
        needs = needs_input_grad[2:]
        if True not in self.spent:
            return needs
        return *map(bool.__or__, needs, self.spent), *needs[len(self.spent) :]

    def restored(self, at: int, kept: Tensor) -> Tensor:
        if saved := self.saved.get(at):
            if saved.is_lost:
                raise RuleError(
                    f"{self.wiring.owner}: its backward needs '{self.wiring.name(at)}', which has "
                    "been modified by an inplace operation since. Change a clone instead."
                )
            if saved.copy is not None:
                kept.data = saved.copy
        # A higher derivative keeps it too, and would not know of a later write.
        return kept.clone() if torch.is_grad_enabled() else kept


class _Launch(torch.autograd.Function):
    """Its outputs are the roots, and then the old contents that it keeps. Those have a history in
    this way, which a higher derivative needs."""

    @staticmethod
    def forward(ctx: Any, step: _Step, given: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        (tensors, starts, device), wiring = given, step.wiring
        plan, kept, roots, words = wiring.plan, step.keep(tensors), inputs[: wiring.roots], []
        if device == "cpu":
            step.saving = plan.saving(wiring.activity(step.needs(ctx.needs_input_grad)).are_given)
        if step.saving:
            words = [torch.zeros(step.saving.words, dtype=torch.int32, device="cpu")]
            plan, starts = step.saving.plan, [*starts, words[0].data_ptr()]
        run_at(plan, [tensors[at] for at in wiring.plan.written], starts, device)
        ctx.step, is_active = step, wiring.activity(ctx.needs_input_grad[2:]).windows
        ctx.mark_dirty(*roots)
        if constants := [
            x for x, k in zip(kept, wiring.kept, strict=True) if not is_active[k.window]
        ]:
            ctx.mark_non_differentiable(*constants)
        ctx.save_for_backward(*kept, *words)
        ctx.set_materialize_grads(False)
        return *roots, *kept

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        step: _Step = ctx.step
        if all(x is None for x in given):
            return (None,) * len(ctx.needs_input_grad)
        wiring, saved, roots = step.wiring, ctx.saved_tensors, step.wiring.roots
        kept = {
            k.window: step.restored(k.window, x) for k, x in zip(wiring.kept, saved, strict=False)
        }
        activity = wiring.activity(needs := step.needs(ctx.needs_input_grad))
        of_roots = [RootGradient(wiring, i, given[i]) for i in range(roots)]
        found = pulled_back(wiring, kept, saved[len(kept) :], of_roots, activity, step.saving)
        for at, x in zip(kept, given[roots:], strict=True):
            if x is not None:
                found[at] = found[at] + x if at in found else x
        grads = [
            x.before(found, step.hands_on[i]) if needs[i] else None for i, x in enumerate(of_roots)
        ]
        grads += [None] * (len(needs) - roots)
        for at, flat in found.items():
            if wiring.sources[at][0] >= roots:
                share_out(wiring, at, flat, grads)
        for x in (x for x, is_spent in zip(grads, step.spent, strict=False) if is_spent):
            if x is not None and x.any():
                raise RuleError(
                    f"{wiring.owner}: its result depends on what an earlier launch left in a "
                    "tensor, and a backward pass has freed that launch's graph. Detach the tensor "
                    "between the passes, or give the first retain_graph=True."
                )
        if not keeps_graph():
            step.is_spent, step.saved = True, {}
        return (
            None,
            None,
            *(x if on else None for x, on in zip(grads, ctx.needs_input_grad[2:], strict=True)),
        )
