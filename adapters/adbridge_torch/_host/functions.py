"""The `autograd.Function`s of host code: with their own backward, or with their forward derived."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import wraps
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from adbridge import NoRuleError
from adbridge.adapter import flatten

from .._autograd import in_torch_func
from .._launches.launch import carries_tangents, is_active
from .mode import host_mode
from .scope import Scope, local, replace
from .unsound import floats_in, tied, token_of

Enter = Callable[[Scope], AbstractContextManager[Any]]
"""Enters a new scope like this one."""
_apply: Any = vars(torch.autograd.Function)["apply"].__func__
_original = FunctionType(_apply.__code__, _apply.__globals__, "apply", None, _apply.__closure__)
_CUSTOM_OPS, _CHECKPOINTS = "torch._library", "torch.utils.checkpoint"


class _Trampoline:
    """Its method has a cell for `__class__`, as PyTorch's has."""

    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        __class__  # type: ignore[name-defined]  # noqa: B018
        return _adbridge_apply(cls, args, kwargs)  # type: ignore[name-defined]  # noqa: F821


def patch_functions(enter: Enter) -> Callable[[Any, ExitStack], None]:
    def apply(function: Any, args: Any, kwargs: Any) -> Any:
        scope, module = local.scope, function.__module__
        is_pytorchs = module.startswith("torch.") and not module.startswith(
            (_CUSTOM_OPS, _CHECKPOINTS)
        )
        if (
            not scope
            or is_pytorchs
            or module.startswith("adbridge")
            or "is_scoped" in vars(function)
        ):
            return _original(function, *args, **kwargs)
        scope.functions += module != _CHECKPOINTS
        if scope.derives and module != _CHECKPOINTS:
            return _derived(scope, function, args, kwargs)
        return _with_own_backward(scope, enter, function, args, kwargs)

    def patch(module: Any, undo: ExitStack) -> None:
        """Code binds `f = MyFunction.apply` as it is imported, so that function must change."""
        vars(module)["_adbridge_apply"] = apply
        undo.callback(setattr, _apply, "__code__", _apply.__code__)
        _apply.__code__ = _Trampoline.apply.__code__
        guard = torch._C._AutoDispatchBelowAutograd

        def below_autograd() -> Any:
            """`torch.library` has it in the forward of every custom op."""
            is_derived = local.scope and local.scope.in_derived_forward
            caller = sys._getframe(1).f_globals["__name__"]
            return nullcontext() if is_derived and caller.startswith(_CUSTOM_OPS) else guard()

        replace(torch._C, "_AutoDispatchBelowAutograd", below_autograd, undo)

    return patch


def _has_setup(function: Any) -> bool:
    return bool(function.setup_context is not torch.autograd.Function.setup_context)


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


@contextmanager
def derived_forward(scope: Scope) -> Iterator[None]:
    scope.in_derived_forward += 1
    try:
        yield
    finally:
        scope.in_derived_forward -= 1


def require_derivative(name: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    """After a derived forward."""
    floats = floats_in(outputs)
    if floats and any(map(is_active, floats_in(inputs))) and not any(map(is_active, floats)):
        raise NoRuleError(
            f"{name}: its forward computes where autograd cannot follow, so no backward can be "
            'derived from it. Use backward="own".'
        )


def _derived(scope: Scope, function: Any, args: Any, kwargs: Any) -> Any:
    ctx: Any = FunctionCtx()
    ctx.needs_input_grad = tuple(isinstance(x, Tensor) and is_active(x) for x in args)
    with derived_forward(scope):
        if _has_setup(function):
            results = function.forward(*args, **kwargs)
            bound = inspect.signature(function.forward).bind(*args, **kwargs)
            bound.apply_defaults()
            function.setup_context(ctx, bound.args, results)
        else:
            results = function.forward(ctx, *args, **kwargs)
    fixed = {*map(id, getattr(ctx, "non_differentiable", ()))}
    require_derivative(
        function.__name__, args, [y for y in _as_tuple(results) if id(y) not in fixed]
    )
    found = tuple(y.detach() if id(y) in fixed else y for y in _as_tuple(results))
    return found if isinstance(results, tuple) else found[0]


@dataclass
class _Applied:
    """One application of a Function with its own backward."""

    scope: Scope
    """Its settings alone."""
    enter: Enter
    token: Tensor | None
    is_sound: bool = True
    """Whether all that its backward can see has a history."""
    are_contiguous: Sequence[bool] = ()
    """For each result. Many a backward takes its cotangent to be so too, and is wrong for one that
    comes from a sum or a transposition."""

    def laid_out(self, cotangents: Sequence[Any]) -> Sequence[Any]:
        if self.scope.keeps_strides:
            return cotangents
        pairs = zip(cotangents, self.are_contiguous, strict=True)
        return [x.contiguous() if on and _is_dense(x) else x for x, on in pairs]


def _is_dense(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout is torch.strided and not x.is_nested


def _with_own_backward(scope: Scope, enter: Enter, function: Any, args: Any, kwargs: Any) -> Any:
    if "adbridge_scoped" not in vars(function):
        function.adbridge_scoped = _scoped(function)
    is_wanted = function.__module__ != _CHECKPOINTS and any(map(is_active, floats_in(args)))
    token = token_of(function.__name__, args) if is_wanted else None
    applied = _Applied(scope.settings(), enter, token)
    outer, scope.pending = scope.pending, applied
    depth, scope.in_derived_forward = scope.in_derived_forward, 0
    inputs = [x for x in floats_in(args) if not x.is_inference()]
    before = scope.escapes, [x._version for x in inputs]
    try:
        results = _original(function.adbridge_scoped, *args, **kwargs)
    finally:
        scope.pending, scope.in_derived_forward = outer, depth
    applied.is_sound &= before == (scope.escapes, [x._version for x in inputs])
    return results


def _note(ctx: Any, inputs: Sequence[Any], results: Any) -> None:
    assert local.scope
    fixed = {*map(id, getattr(ctx, "non_differentiable", None) or ())}
    with_history = {*map(id, (*inputs, *_as_tuple(results)))} - fixed
    kept = floats_in(flatten([*(ctx.to_save or ()), *vars(ctx).values()])[0])
    ctx.adbridge_applied = local.scope.pending
    ctx.adbridge_applied.is_sound &= with_history.issuperset(map(id, kept))
    ctx.adbridge_applied.are_contiguous = [
        _is_dense(y) and y.is_contiguous() for y in _as_tuple(results)
    ]


def _scoped(function: Any) -> Any:
    """The same Function, whose derivatives run in a scope like its forward's."""

    def forward(ctx: Any, /, *args: Any, **kwargs: Any) -> Any:
        _note(ctx, args, results := function.forward(ctx, *args, **kwargs))
        return results

    def forward_alone(*args: Any, **kwargs: Any) -> Any:
        """`torch.func` comes here through the mode, which has taken itself off."""
        scope = local.scope
        assert scope
        outer, scope.arguments = scope.arguments, args
        try:
            with host_mode():
                return function.forward(*args, **kwargs)
        finally:
            scope.arguments = outer

    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        function.setup_context(ctx, inputs, output)
        _note(ctx, inputs, output)

    def rule(name: str) -> Callable[..., Any]:
        def run(ctx: Any, *seeds: Any) -> Any:
            applied: _Applied = ctx.adbridge_applied
            given = seeds if name == "jvp" else applied.laid_out(seeds)
            is_watched = applied.token is not None and (
                torch.is_grad_enabled() or carries_tangents()
            )
            is_idle = is_watched and not applied.is_sound
            with (
                torch.no_grad() if is_idle else nullcontext(),
                applied.enter(applied.scope) as scope,
            ):
                scope.arguments = (*seeds, *ctx.saved_tensors) if in_torch_func() else ()
                results = getattr(function, name)(ctx, *given)
            if not is_watched or (applied.is_sound and not scope.escapes):
                return results
            found = tied(function.__name__, _as_tuple(results), [applied.token, *seeds])
            return tuple(found) if isinstance(results, tuple) else found[0]

        return run

    methods: dict[str, Any] = {"forward": forward}
    if _has_setup(function):
        methods = {
            "forward": wraps(function.forward)(forward_alone),
            "setup_context": setup_context,
        }
    for name in "backward", "vjp", "jvp":
        if getattr(function, name) is not getattr(torch.autograd.Function, name):
            methods[name] = rule(name)
    members = {name: staticmethod(method) for name, method in methods.items()}
    return type(
        function.__name__,
        (function,),
        {**members, "is_scoped": True, "__module__": function.__module__},
    )
