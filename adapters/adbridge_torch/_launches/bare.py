"""`adbridge.kernel` on tensors: from its caller's arguments to pointers and numbers."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor

from adbridge import ArgumentError, ConversionError, Spec
from adbridge.compiler.host_code import InPlaceKernel, InPlaceLaunch, KernelArg, follows_strides

from .._exchange import NUMPY_DTYPE, lazy_state
from .launch import as_sizes, launch
from .places import distinct
from .pointers import Pointer


def launch_bare(
    kernel: InPlaceKernel, given: Sequence[Any], sizes: tuple[Any, Any, Any], in_host_code: bool
) -> InPlaceLaunch | None:
    """`in_host_code`, a tensor is its address, and the kernel may reach all of its storage. Gives
    the plan, if it ran on just these tensors and with no derivative."""
    is_triton = kernel.source.parsed.source.triton is not None
    named = dict(zip((arg.name for arg in kernel.args), given, strict=True))
    device = next(
        x.device for arg, x in zip(kernel.args, given, strict=True) if arg.width and x is not None
    )
    copies: dict[int, tuple[Tensor, Tensor, int]] = {}
    values, specs = [], {}
    for arg, x in zip(kernel.args, given, strict=True):
        if arg.size_of:
            array, axis = named[arg.size_of[0]], arg.size_of[1]
            values.append(array.shape[axis] if array is not None and axis < array.ndim else 0)
        elif not isinstance(x, Tensor):
            values.append(x)
        elif not arg.width:
            values.append(_scalar(kernel, arg, x, device))
        else:
            if x.layout is not torch.strided or x.is_nested:
                raise ArgumentError(
                    f"{kernel.owner}: '{arg.name}' is sparse or nested. Pass a dense tensor."
                )
            is_raw = is_triton or in_host_code or bool(arg.rank)
            if id(x) in copies or (copy := _stand_in(kernel, arg, x, is_raw, named)) is not x:
                x = copies.setdefault(id(x), (x, copy, copy._version))[1]
            specs[arg.name] = _spec(kernel, arg, x)
            strides = x.stride()[: arg.rank] if arg.rank and not x.is_contiguous() else ()
            values.append(Pointer(x, 0, tuple(n // arg.width for n in strides)))
    plan = launch(kernel, values, as_sizes(*sizes), in_host_code, kernel.types(specs))
    for x, copy, version in copies.values():
        if copy._version != version:
            distinct(x).copy_(distinct(copy))
    return plan if isinstance(plan, InPlaceLaunch) and not (copies or in_host_code) else None


def _stand_in(kernel: InPlaceKernel, arg: KernelArg, x: Tensor, is_raw: bool, named: Any) -> Tensor:
    """A copy, where the kernel cannot have the tensor's own memory."""
    is_byte_float = x.is_floating_point() and x.itemsize == 1 and arg.type == "float32"
    if not (is_raw or x.is_contiguous() or follows_strides(kernel.owner, arg.name, x, named)):
        if not arg.const and _is_aliased(x, named):
            raise ArgumentError(
                f"{kernel.owner}: '{arg.name}' is not contiguous, so the kernel gets a copy, but "
                "another argument may overlap it. Pass contiguous views."
            )
        with _with_versions():
            return x.contiguous()
    if not (is_byte_float or lazy_state(x)):
        return x
    own, dtype = distinct(x), torch.float32 if is_byte_float else x.dtype
    with _with_versions():
        return (
            own.new_empty_strided(own.shape, own.stride(), dtype=dtype).copy_(own).expand(x.shape)
        )


def _with_versions() -> AbstractContextManager[Any]:
    """A copy's version tells whether the kernel wrote to it, and inference tensors have none."""
    stack, was_on = ExitStack(), torch.is_grad_enabled()
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.set_grad_enabled(was_on))
    return stack


def _is_aliased(x: Tensor, named: Any) -> bool:
    """Whether another argument is a view of the same base, and has one of its elements."""
    base = x if x._base is None else x._base
    others = [y for y in named.values() if isinstance(y, Tensor) and y is not x]
    others = [y for y in others if y is base or y._base is base]

    def offsets(y: Tensor) -> Tensor:
        found = torch.tensor(y.storage_offset())
        for size, stride in zip(y.shape, y.stride(), strict=True):
            found = found[..., None] + torch.arange(size) * stride
        return found

    return any(torch.isin(offsets(x), offsets(y)).any() for y in others)


def _spec(kernel: InPlaceKernel, arg: KernelArg, x: Tensor) -> Spec:
    try:
        return (
            Spec((*x.shape, 2), NUMPY_DTYPE[x.dtype.to_real()])
            if x.is_complex()
            else Spec(x.shape, NUMPY_DTYPE[x.dtype])
        )
    except (KeyError, ConversionError):
        raise ArgumentError(f"{kernel.owner}: '{arg.name}' is {x.dtype}. Cast it.") from None


def _scalar(kernel: InPlaceKernel, arg: KernelArg, x: Tensor, device: torch.device) -> Any:
    """A float stays a tensor, and so has a derivative."""
    if x.ndim:
        raise ArgumentError(
            f"{kernel.owner}: '{arg.name}' is a C scalar, but has the shape {tuple(x.shape)}. Pass "
            "a number or a 0-d tensor."
        )
    is_float = x.is_floating_point() and (arg.open or "float" in arg.type)
    return Pointer(x.to(device)) if is_float else x.item()
