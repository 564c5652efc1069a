"""What host code's calls of PyTorch's functions mean inside a scope."""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from adbridge import NoRuleError
from adbridge.adapter import flatten

from .._autograd import in_torch_func
from .._launches.launch import is_active
from .._launches.places import note_alias
from .._launches.saved import give_notice
from .batches import FACTORIES, batch_marker, batched
from .readings import Reading
from .scope import Scope, is_users, local, on_cpu, replace

_TO_NUMBERS = frozenset("item tolist numpy __float__ __complex__ __array__ __dlpack__".split())
_WRITES = frozenset(
    f"__{n}__"
    for n in "setitem iadd isub imul itruediv idiv ipow ifloordiv imod iand ior ixor".split()
)
_PASSING_ON = "__torch_function__", "handle_torch_function"
_redispatch = getattr(torch.overrides, "redispatch_function", None)


class _EitherType(str):
    """The CPU's type, for code that tests for "cuda"."""

    def __eq__(self, other: object) -> bool:
        return other in ("cpu", "cuda")

    def __ne__(self, other: object) -> bool:
        return other != "cuda"

    __hash__ = str.__hash__


class _Device:
    """For `x.device.type` and `str(x.device)` alone. Any other use needs a real device, which
    cannot be subclassed."""

    type = _EitherType("cpu")

    def __str__(self) -> str:
        return "cuda:0"


class HostMode(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        scope, name, kwargs = local.scope, getattr(func, "__name__", ""), kwargs or {}
        if scope is None:
            return func(*args, **kwargs)
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        if (handler := _HANDLERS.get(name)) and (
            found := handler(scope, func, args, kwargs)
        ) is not _AS_USUAL:
            return found
        if name in _WRITES or (name[-1:] == "_" and name[-2:] != "__") or "out" in kwargs:
            give_notice(kwargs.get("out", args[0] if args else None))
        if scope.device.type != "cuda":
            if name in ("to", "device", "type"):
                args = [_here(scope, x) for x in args]
            if "device" in kwargs or "pin_memory" in kwargs:
                kwargs = {k: x for k, x in kwargs.items() if k != "pin_memory"}
                kwargs |= {
                    k: scope.device if type(x) is int else _here(scope, x)
                    for k, x in kwargs.items()
                    if k == "device"
                }
        if _redispatch and _is_custom_op(func):
            with self:  # it may be written in Python
                return _redispatch(func, types, args, kwargs)
        if name in FACTORIES and in_torch_func() and "out" not in kwargs and is_users(_caller()):
            return batched(func(*args, **kwargs), batch_marker(scope.arguments))
        return func(*args, **kwargs)


def host_mode() -> AbstractContextManager[Any]:
    stack = torch.overrides._get_current_function_mode_stack()
    return nullcontext() if any(isinstance(x, HostMode) for x in stack) else HostMode()


def _is_custom_op(func: Any) -> bool:
    is_op = isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return is_op and not str(func).startswith(("aten.", "prim", "adbridge.", "profiler."))


def _here(scope: Scope, x: Any) -> Any:
    if isinstance(x, str) and x.startswith("torch.cuda."):
        return x.replace("cuda.", "")
    if isinstance(x, str) and x.partition(":")[0] == "cuda":
        return scope.device.type
    return scope.device if isinstance(x, torch.device) and x.type == "cuda" else x


def _caller() -> FrameType | None:
    """Of the function that a handler was asked about."""
    frame: FrameType | None = sys._getframe(2)
    while frame and (
        frame.f_code.co_name in _PASSING_ON or frame.f_globals.get("__name__") == "torch._tensor"
    ):
        frame = frame.f_back
    return frame


@lru_cache(1024)
def _reads_type_next(code: CodeType, offset: int) -> bool:
    """Of the device that the instruction at this offset gives: by `.type`, or by `str`."""
    instructions = [*dis.get_instructions(code)]
    if (following := next((x for x in instructions if x.offset > offset), None)) is None:
        return False
    if following.opname not in ("PRECALL", "CALL"):
        return (following.opname, following.argval) == ("LOAD_ATTR", "type")
    called = (x for x in instructions if x.argval == "str" and x.opname.startswith("LOAD_"))
    return following.arg == 1 and _start(following) in map(_start, called)


def _start(x: dis.Instruction) -> tuple[int | None, int | None] | None:
    """In the source. A call starts where its function does."""
    return x.positions and (x.positions.lineno, x.positions.col_offset)


_AS_USUAL = object()


def _is_cuda(scope: Scope, func: Any, args: Any, kwargs: Any) -> Any:
    return True if scope.device.type != "cuda" and is_users(_caller()) else _AS_USUAL


def _device(scope: Scope, func: Any, args: Any, kwargs: Any) -> Any:
    if scope.device.type == "cuda":
        return _AS_USUAL
    if func is torch.device:
        kind = args[0] if args else kwargs.get("type", kwargs.get("device"))
        return scope.device if type(kind) is int or _here(scope, kind) is not kind else _AS_USUAL
    return _Device() if _tests_type(_caller()) else _AS_USUAL


def _tests_type(frame: FrameType | None) -> bool:
    return bool(frame and is_users(frame) and _reads_type_next(frame.f_code, frame.f_lasti))


def patch_fakes(module: Any, undo: ExitStack) -> None:
    """A fake tensor's `device` is written in Python, and no mode sees it."""
    original = module.FakeTensor.device.fget

    def device(x: Tensor) -> Any:
        return _Device() if on_cpu() and _tests_type(sys._getframe(1)) else original(x)

    replace(module.FakeTensor, "device", property(device), undo)


def _moved(scope: Scope, func: Any, args: Any, kwargs: Any) -> Any:
    """For `cuda` and `pin_memory`."""
    return _AS_USUAL if scope.device.type == "cuda" else args[0]


def _to(scope: Scope, func: Any, args: Any, kwargs: Any) -> Any:
    is_index = scope.device.type != "cuda" and len(args) > 1 and type(args[1]) is int
    return func(args[0], scope.device, *args[2:], **kwargs) if is_index else _AS_USUAL


def _record_stream(scope: Scope, func: Any, args: Any, kwargs: Any) -> Any:
    return _AS_USUAL if scope.device.type == "cuda" else None


def _data_ptr(scope: Scope, func: Any, args: Any, kwargs: Any) -> Any:
    frame = _caller()
    return scope.addresses.take(args[0]) if is_users(frame) else _AS_USUAL


def _detached(scope: Scope, func: Any, args: Any, kwargs: Any) -> Any:
    """In a Function's forward nothing has a history, so `detach` there does not mean "constant"."""
    if not is_users(_caller()):
        return _AS_USUAL
    if scope.in_derived_forward:
        return args[0] if func.__name__ == "detach_" else args[0].view_as(args[0])
    scope.escapes += is_active(x := args[0])
    if func.__name__ != "detach_" and not (x.requires_grad and x.is_leaf):  # as an optimiser has
        return note_alias(func(x), x)
    return _AS_USUAL


def _copied(scope: Scope, func: Any, args: Any, kwargs: Any) -> Any:
    """Likewise for `torch.tensor` and `new_tensor`, which also take tensors in lists."""
    data = flatten(kwargs.get("data", args[-1] if args else None))[0]
    if any(isinstance(x, Tensor) and is_active(x) for x in data) and is_users(frame := _caller()):
        scope.escapes += 1
        if scope.in_derived_forward and frame:
            raise NoRuleError(
                f"{frame.f_code.co_filename}:{frame.f_lineno}: `{func.__name__}` copies a tensor "
                "without its derivative. Use clone or stack."
            )
    return _AS_USUAL


def patch_inference_mode(module: Any, undo: ExitStack) -> None:
    """Likewise. No mode sees this one."""
    original = module.inference_mode.__enter__

    def enter(context: Any) -> None:
        if local.scope and context.mode and torch.is_grad_enabled():
            local.scope.escapes += 1
            if local.scope.in_derived_forward:
                context._inference_mode_context = nullcontext()
                return
        original(context)

    replace(module.inference_mode, "__enter__", enter, undo)


def _grad_mode(scope: Scope, func: Any, args: Any, kwargs: Any) -> Any:
    """Likewise for `no_grad`."""
    frame = _caller()
    while frame and frame.f_globals.get("__name__") in (
        "torch.autograd.grad_mode",
        "torch.utils._contextlib",
    ):
        is_decorator, frame = frame.f_code.co_name == "decorate_context", frame.f_back
        if is_decorator:
            break
    if args[0] or not torch.is_grad_enabled() or not frame:
        return _AS_USUAL
    if frame.f_globals.get("__name__", "").startswith("adbridge_torch._launches"):
        return _AS_USUAL
    scope.escapes += 1
    return None if scope.in_derived_forward else _AS_USUAL


def _to_numbers(scope: Scope, func: Any, args: Any, kwargs: Any) -> Any:
    x, frame = args[0], _caller()
    in_extension = frame and frame.f_globals.get("__name__") == "adbridge_torch._extensions.calls"
    if (x.is_floating_point() or x.is_complex()) and frame and (is_users(frame) or in_extension):
        scope.escapes += 1
        if is_active(x):
            place = f"{frame.f_code.co_filename}:{frame.f_lineno}: " * (not in_extension)
            refusal = (
                f"{place}host code takes a number from a tensor of shape {tuple(x.shape)} by "
                f"`{func.__name__}`, and its derivative would be lost. Compute with the tensor, "
                "or detach it outside any Function whose backward is derived."
            )
            if func.__name__ == "item" and x.is_floating_point() and not in_extension:
                return Reading(func(x), refusal)
            raise NoRuleError(refusal)
    return _AS_USUAL


_HANDLERS: dict[str, Callable[[Scope, Any, Any, Any], Any]] = {
    "is_cuda": _is_cuda,
    "device": _device,
    "to": _to,
    "record_stream": _record_stream,
    "data_ptr": _data_ptr,
    "_set_grad_enabled": _grad_mode,
    **dict.fromkeys(["cuda", "pin_memory"], _moved),
    **dict.fromkeys(["detach", "detach_", "data"], _detached),
    **dict.fromkeys(["tensor", "new_tensor"], _copied),
    **dict.fromkeys(_TO_NUMBERS, _to_numbers),
}
