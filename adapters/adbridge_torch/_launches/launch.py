"""The one way in for every launch on tensors."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction

from adbridge import ArgumentError, NoRuleError
from adbridge.adapter import flatten, is_inexact
from adbridge.compiler.host_code import InPlaceKernel, InPlaceLaunch

from .._autograd import PLAIN, dispatch_modes, in_torch_func
from .._exchange import callers_stream, device_of
from . import composed, recorded
from .places import has_detached_aliases, is_detached_alias, root_of
from .pointers import Pointer, in_memory, in_roots
from .wiring import Tensors, Wiring

DERIVED = 'Call it through adbridge_torch.launcher(..., backward="derived")'


def carries_tangents() -> bool:
    return forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()


def is_active(x: Tensor) -> bool:
    """Whether a derivative passes through it here."""
    if x.requires_grad and torch.is_grad_enabled():
        return True
    return carries_tangents() and forward_ad.unpack_dual(x).tangent is not None


def as_sizes(grid: Any, block: Any, shared: Any) -> tuple[Any, Any, Any]:
    """Host code may compute them with tensors."""

    def plain(x: Any) -> Any:
        if isinstance(x, tuple | list):
            return tuple(map(plain, x))
        return operator.index(x) if isinstance(x, Tensor) else x

    return plain(grid), plain(block), plain(shared)


def launch(
    kernel: InPlaceKernel,
    values: Sequence[Any],
    sizes: tuple[Any, Any, Any],
    sees_storage: bool,
    types: Any = None,
) -> InPlaceLaunch | Wiring | None:
    """`values` has a Pointer, a number or `None` for each of the kernel's arguments. The other
    parameters are those of `in_memory` and of `InPlaceKernel.plan`. Gives what can serve a launch
    on tensors like these: the plan if it ran with no derivative, and else the node's wiring."""
    by_position = {at: x.tensor for at, x in enumerate(values) if type(x) is Pointer}
    if not (tensors := [*by_position.values()]):
        return None
    device, is_plain, requires_grad = tensors[0].device, True, False
    for x in tensors:
        if x.device != device:
            raise ArgumentError(
                f"{kernel.owner}: its tensors are on {device} and on {x.device}. Move them to one."
            )
        is_plain &= type(x) in PLAIN and not (x.is_neg() or x.is_conj() or x._is_zerotensor())
        requires_grad |= x.requires_grad
    refuse_missing_terms(kernel.owner)
    is_recorded, where = requires_grad and torch.is_grad_enabled(), device_of(tensors[0])
    if not is_plain or where == "meta" or is_transformed():
        where = "cpu" if where == "meta" else where
        plan = kernel.plan(in_roots(values, sees_storage), sizes, where, True, types)
        if is_recorded or carries_tangents():
            _refuse_lost_floats(plan, by_position)
        composed.launch(plan, values)
        return None
    spans, addresses = in_memory(values, sees_storage)
    with nullcontext() if where == "cpu" else callers_stream(device):
        plan = kernel.plan(spans, sizes, where, is_recorded, types)
        starts = _starts(plan, addresses)
        if is_recorded:
            _refuse_lost_floats(plan, by_position)
        if is_recorded and any(x.is_written and is_inexact(x.spec.dtype) for x in plan.windows):
            if depends_on_data := where == "cpu" and plan.bare.is_worth_trying:
                starts = _starts(plan := plan.narrowed(starts), addresses)
            recorded.launch(wiring := Wiring(plan, values, by_position), by_position, starts, where)
            return None if depends_on_data else wiring
        recorded.run_at(plan, [by_position[at] for at in plan.written], starts, where)
        return plan


def _starts(plan: InPlaceLaunch, addresses: Mapping[int, int]) -> list[int]:
    return [addresses[x.members[0]] + x.start for x in plan.windows]


def record_again(wiring: Wiring, tensors: Tensors, starts: Sequence[int]) -> None:
    """On the CPU, where `launch` gave this wiring for tensors like these."""
    if has_detached_aliases():
        _refuse_lost_floats(wiring.plan, tensors)
    recorded.launch(wiring, tensors, starts, "cpu")


def is_transformed() -> bool:
    return bool(in_torch_func() or dispatch_modes() or carries_tangents() or torch._C._is_tracing())


def _refuse_lost_floats(plan: InPlaceLaunch, tensors: Tensors) -> None:
    floats = (x for x in plan.windows if x.is_written and is_inexact(x.spec.dtype))
    for at in (at for x in floats for at in x.members):
        if is_detached_alias(root_of(tensors[at])):
            raise NoRuleError(
                f"{plan.kernel.owner}: it writes to '{plan.kernel.args[at].name}', which is "
                "another tensor's `data` or `detach()`, so that one would lack the derivative. "
                "Pass the tensor itself or a clone, or launch under torch.no_grad()."
            )
    for window in (x for x in plan.windows if x.hides_floats):
        name = plan.kernel.args[window.members[0]].name
        raise NoRuleError(
            f"{plan.kernel.owner}: it keeps floats in '{name}', "
            f"whose memory is {window.spec.dtype} and so has no derivative. Allocate that as "
            "floats, or detach the launch's inputs."
        )


def refuse_missing_terms(owner: str) -> None:
    """A `backward` that autograd records is right only if all that its forward saved has a history.
    A launcher finds that out exactly, and raises later; this is for a Function outside one."""
    node: Any = torch.is_grad_enabled() and torch._C._current_autograd_node()
    if not isinstance(node, BackwardCFunction) or not recorded.keeps_graph():
        return
    function = node._forward_cls  # type: ignore[attr-defined]
    if function.__module__.startswith(("torch.", "adbridge")) or hasattr(function, "is_scoped"):
        return
    is_recomputing = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    if is_recomputing or (
        in_torch_func() and torch._C._functorch.get_dynamic_layer_stack_depth() == 1
    ):
        return
    kept = flatten([*node.saved_tensors, *vars(node).values()])[0]
    if any(isinstance(x, Tensor) and x.is_floating_point() and not x.requires_grad for x in kept):
        raise NoRuleError(
            f"{owner}: it is launched by {function.__name__}.backward with create_graph=True. That "
            f"uses saved tensors with no history, so its derivative may lack terms. {DERIVED}."
        )
