"""A launch in place, as one node of autograd's graph.

The node's inputs and outputs are the *roots* of the tensors that it writes. PyTorch's own handling
of views would copy a root's whole gradient for each launch. Here a launch hands that gradient on to
the one before it, which then changes only its own windows in it.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from adbridge import ArgumentError, RuleError
from adbridge.adapter import Record, is_inexact
from adbridge.compiler.host_code import InPlaceLaunch, SavingLaunch

from .._autograd import named, torch_ops
from .._exchange import TORCH_DTYPE
from .places import Place, gather, hull, on_memory, owners, part, root_of, spread
from .pointers import elements_of
from .saved import Saved, before_write, may_be_kept_lazily

keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
_HANDED_ON = "adbridge_handed_on"


def run(
    plan: InPlaceLaunch,
    values: Sequence[Any],
    addresses: Mapping[int, int],
    device: str,
    words: Sequence[Tensor] = (),
) -> None:
    """With no derivative. The `words` are for a `SavingLaunch`."""
    written = [values[at].tensor for x in plan.windows if x.is_written for at in x.members]
    starts = [addresses[x.members[0]] + x.start for x in plan.windows]
    run_at(plan, written, starts + [x.data_ptr() for x in words], device)


def run_at(plan: InPlaceLaunch, written: list[Tensor], starts: Sequence[int], device: str) -> None:
    """`starts` are its windows' addresses."""
    for x in written:
        before_write(x)
    if torch.autograd.profiler._is_profiler_enabled:
        with torch.profiler.record_function(plan.kernel.owner):
            plan.bare.run_at(starts, device)
    else:
        plan.bare.run_at(starts, device)
    torch._C._increment_version(written)


def launch(
    plan: InPlaceLaunch, values: Sequence[Any], addresses: Mapping[int, int], device: str
) -> None:
    if device == "cpu":
        plan = plan.narrowed([addresses[x.members[0]] + x.start for x in plan.windows])
    step = _Step(plan)
    tensors = step.connect(values)
    named(_Launch, plan.kernel.owner).apply(step, (values, addresses, device), *tensors)


class _Step:
    """All that the backward needs to know, but for the tensors."""

    def __init__(self, plan: InPlaceLaunch) -> None:
        self.plan, self.owner = plan, plan.kernel.owner
        self.spans: list[range] = []
        self.places: list[Place] = []
        """Of the node's inputs. The roots that it writes come first."""
        self.roots = 0
        self.sources: list[list[int]] = []
        """For each window, the inputs that own its old contents."""
        self.hands_on: list[bool] = []
        """For each root, whether its old gradient goes straight to another launch."""
        self.spent: list[bool] = []
        """For each root, whether its history was that of a backward pass that has ended."""
        self.saved: dict[int, Saved] = {}
        self.saving: SavingLaunch | None = None

    def name(self, window: int) -> str:
        return self.plan.kernel.args[self.plan.windows[window].members[0]].name

    def connect(self, values: Sequence[Any]) -> list[Tensor]:
        """Gives the node's inputs."""
        windows, roots = self.plan.windows, dict[int, Tensor]()
        firsts = [values[x.members[0]] for x in windows]
        self.spans = [*map(elements_of, windows, firsts)]
        for at in (at for at, x in enumerate(windows) if x.is_written):
            root = self._written_root(at, [values[i].tensor for i in windows[at].members])
            if is_inexact(windows[at].spec.dtype):
                roots[id(root)] = root
        inputs, self.roots = [*roots.values()], len(roots)
        for first, span in zip(firsts, self.spans, strict=True):
            if id(root := root_of(first.tensor)) in roots:
                self.sources.append([[*roots].index(id(root))])
                continue
            active = [x for x in owners(first.tensor, span) if x.requires_grad]
            self.sources.append([*range(len(inputs), len(inputs) + len(active))])
            inputs += active
        self.places = [*map(Place.of, inputs)]
        for at, sources in enumerate(self.sources):
            if not all(self.places[i].is_injective for i in sources):
                raise ArgumentError(
                    f"{self.owner}: '{self.name(at)}' overlaps itself. Pass a copy."
                )
        for root in roots.values():
            earlier = getattr(root.grad_fn, "step", None)
            self.spent.append(isinstance(earlier, _Step) and earlier.is_spent)
            self.hands_on.append(isinstance(earlier, _Step) and not root._backward_hooks)
            if self.spent[-1]:
                root.detach_()
        return inputs

    is_spent = False

    def _written_root(self, window: int, tensors: Sequence[Tensor]) -> Tensor:
        root, *others = map(root_of, tensors)
        if root.requires_grad and (root.is_leaf or root._is_view()):
            raise ArgumentError(
                f"{self.owner}: it writes to '{self.name(window)}', which is a leaf that requires "
                "a gradient, or a view of one. Pass a clone, or launch under torch.no_grad()."
            )
        if any(x is not root for x in others) and any(x.is_floating_point() for x in tensors):
            raise ArgumentError(
                f"{self.owner}: it writes to memory that '{self.name(window)}' shares with another "
                "argument, but autograd does not know them to be views of one tensor. Pass views "
                "that are not detached, or a clone."
            )
        return root

    def keep(self, values: Sequence[Any]) -> dict[int, Tensor]:
        """The old contents that the backward reads, by window."""
        kept = {}
        for at, (window, span) in enumerate(zip(self.plan.windows, self.spans, strict=True)):
            if window.is_read or not window.is_written:
                x, dtype = values[window.members[0]].tensor, TORCH_DTYPE[window.spec.dtype]
                kept[at] = on_memory(x, dtype, span)
                if window.is_written or not may_be_kept_lazily(x):
                    kept[at] = kept[at].clone()
                else:
                    self.saved[at] = Saved(x, dtype, span)
        return kept

    def activity(
        self, kept: Container[int], needs_input_grad: Sequence[bool]
    ) -> tuple[list[bool], list[bool], tuple[bool, ...]]:
        """The inputs that need a gradient, and the windows that do; and the windows whose old
        contents the pullback is given."""
        needs = [*needs_input_grad[2:]]
        needs[: self.roots] = map(bool.__or__, needs, self.spent)
        is_active = [any(needs[i] for i in sources) for sources in self.sources]
        return needs, is_active, tuple(at in kept or on for at, on in enumerate(is_active))

    def restored(self, at: int, kept: Tensor) -> Tensor:
        if saved := self.saved.get(at):
            if saved.is_lost:
                raise RuleError(
                    f"{self.owner}: its backward needs '{self.name(at)}', which has been modified "
                    "by an inplace operation since. Change a clone instead."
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
        values, addresses, device = given
        kept, roots = step.keep(values), inputs[: step.roots]
        if device == "cpu":
            step.saving = step.plan.saving(step.activity(kept, ctx.needs_input_grad)[2])
        words = [torch.zeros(x.words, dtype=torch.int32, device="cpu") for x in [step.saving] if x]
        run((step.saving or step).plan, values, addresses, device, words)
        ctx.step, ctx.kept, needs = step, [*kept], ctx.needs_input_grad[2:]
        ctx.mark_dirty(*roots)
        ctx.mark_non_differentiable(
            *(x for at, x in kept.items() if not any(needs[i] for i in step.sources[at]))
        )
        ctx.save_for_backward(*kept.values(), *words)
        ctx.set_materialize_grads(False)
        return *roots, *kept.values()

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        step: _Step = ctx.step
        if all(x is None for x in given):
            return (None,) * len(ctx.needs_input_grad)
        saved = ctx.saved_tensors
        kept = {at: step.restored(at, x) for at, x in zip(ctx.kept, saved, strict=False)}
        needs, is_active, are_given = step.activity(kept, ctx.needs_input_grad)
        of_roots = [_RootGradient(step, i, given[i]) for i in range(step.roots)]
        found = _pulled_back(step, kept, saved[len(kept) :], of_roots, is_active, are_given)
        for at, x in zip(ctx.kept, given[step.roots :], strict=True):
            if x is not None:
                found[at] = found[at] + x if at in found else x
        grads = [of_roots[i].before(found) if needs[i] else None for i in range(step.roots)]
        grads += [None] * (len(needs) - step.roots)
        for at, flat in found.items():
            if step.sources[at][0] >= step.roots:
                _share_out(step, at, flat, grads)
        for x in (x for x, is_spent in zip(grads, step.spent, strict=False) if is_spent):
            if x is not None and x.any():
                raise RuleError(
                    f"{step.owner}: its result depends on what an earlier launch left in a tensor, "
                    "and a backward pass has freed that launch's graph. Detach the tensor between "
                    "the passes, or give the first retain_graph=True."
                )
        if not keeps_graph():
            step.is_spent, step.saved = True, {}
        return (
            None,
            None,
            *(x if on else None for x, on in zip(grads, ctx.needs_input_grad[2:], strict=True)),
        )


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


class _RootGradient:
    """The gradient of a root after the launch, which becomes that before it."""

    def __init__(self, step: _Step, number: int, grad: Tensor | None) -> None:
        self._step, self._number, self._grad, self._place = step, number, grad, step.places[number]
        self._windows = [at for at, x in enumerate(step.sources) if x == [number]]
        self._span = hull(self._place.span, *(step.spans[at] for at in self._windows))
        self._is_own = False
        if grad is not None:
            was_handed_on = vars(grad).pop(_HANDED_ON, False) and not torch.is_grad_enabled()
            self._is_own = was_handed_on and grad._use_count() <= _sole_holders()  # type: ignore[attr-defined]
            self._flat = spread(grad, self._place, self._span)

    def after(self, at: int) -> Tensor | None:
        return None if self._grad is None else part(self._flat, self._span, self._step.spans[at])

    def before(self, found: Mapping[int, Tensor]) -> Tensor | None:
        """`found` has the gradients of the windows' old contents."""
        step, spans = self._step, self._step.spans
        own = [at for at in self._windows if at in found]
        if not own:
            return self._grad
        if len(self._windows) == 1 and spans[own[0]] == self._span:
            return gather(found[own[0]], self._span, self._place)
        if self._grad is None:
            flat = found[own[0]].new_zeros(len(self._span))
        else:
            flat = self._flat if self._is_own else self._flat.clone()
        for at in sorted(own, key=lambda at: not step.plan.windows[at].is_written):
            window = part(flat, self._span, spans[at])
            (window.copy_ if step.plan.windows[at].is_written else window.add_)(found[at].view(-1))
        grad = gather(flat, self._span, self._place)
        if step.hands_on[self._number]:
            setattr(grad, _HANDED_ON, True)
        return grad


def _pulled_back(
    step: _Step,
    kept: Mapping[int, Tensor],
    words: Sequence[Tensor],
    of_roots: Sequence[_RootGradient],
    is_active: Sequence[bool],
    are_given: tuple[bool, ...],
) -> dict[int, Tensor]:
    """The gradient of each window's old contents, where one is wanted."""
    windows = step.plan.windows
    call, written = step.plan.as_call(are_given)
    cotangents = [
        of_roots[step.sources[at][0]].after(at) if at is not None and step.sources[at] else None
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
    if step.saving:
        call, cotangents = step.saving.call, [*cotangents, None]
    grads = call.pullback(torch_ops, record, cotangents, tuple(is_active[at] for at in given))
    return {at: x.view(-1) for at, x in zip(given, grads, strict=True) if x is not None}


def _share_out(step: _Step, at: int, flat: Tensor, grads: list[Tensor | None]) -> None:
    """A window's gradient goes to the view that was passed, and the rest to that view's base."""
    span, (first, *others) = step.spans[at], step.sources[at]
    grads[first] = gather(flat, span, place := step.places[first])
    for base in others:
        whole = hull(place.span, span)
        rest = torch.nn.functional.pad(flat, (span.start - whole.start, whole.stop - span.stop))
        place.within(rest, whole.start).zero_()
        grads[base] = gather(rest, whole, step.places[base])
