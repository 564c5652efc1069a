"""The adapter object, and ops as `torch.autograd.Function` classes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adbridge import ArgumentError, ConversionError, Op
from adbridge.adapter import Adapter, Array, DType, Engine, Guest, Harness, read_only

from ._autograd import TorchOps
from ._calculus import TorchCalculus
from ._checking import torch_harness
from ._exchange import NUMPY_DTYPE, TORCH_DTYPE, lazy_state, tensor_on, view_of
from ._host.scope import local
from ._launches.bare import launch_bare
from ._repeated import repetition
from ._scan.loop import scan
from ._shortcut import shortcut, varying_shortcut
from ._trees import open_container


class TorchAdapter(TorchOps, Adapter):
    name = "torch"
    calculus = TorchCalculus()
    traces_bytecode = True

    def owns(self, kind: type) -> bool:
        return issubclass(kind, Tensor)

    def describe(self, x: Tensor) -> tuple[tuple[int, ...], DType, str]:
        if x.layout is not torch.strided or x.is_nested:
            raise ConversionError("it is a sparse or nested tensor. Pass a dense one.")
        try:
            return x.shape, NUMPY_DTYPE[x.dtype], "cpu" if x.is_cpu else str(x.device)
        except KeyError:
            raise ConversionError(
                f"NumPy has no dtype like {x.dtype}. Cast it to another."
            ) from None

    def scalar(self, value: complex, dtype: DType, like: Tensor) -> Tensor:
        return torch.full((), value, dtype=TORCH_DTYPE[dtype], device=like.device)

    def default_float(self) -> DType:
        return NUMPY_DTYPE[torch.get_default_dtype()]

    def lend(self, x: Tensor) -> Array:
        try:
            array = view_of(x)
        except (RuntimeError, TypeError) as error:
            raise ConversionError(
                f"this {type(x).__name__} has no memory of its own ({error}). Convert outside "
                "torch.func and tracing, and gather a DTensor first."
            ) from None
        # A write from outside would not bump the version that autograd checks, and in an
        # expanded tensor it would hit many elements.
        expanded = any(s == 0 and n > 1 for s, n in zip(x.stride(), x.shape, strict=True))
        return read_only(array) if x.requires_grad or expanded else array

    def lend_ordinary(self, x: Tensor) -> Array | None:
        if type(x) is not Tensor or not x.is_cpu or x.requires_grad:
            return None
        try:
            return x.numpy() if x.is_contiguous() and not x._is_zerotensor() else None
        except (RuntimeError, TypeError):
            return None

    def lend_obstacle(self, x: Tensor) -> str | None:
        return lazy_state(x)

    def adopt(self, array: Array) -> Tensor:
        return tensor_on(array)

    def adopt_obstacle(self, array: Array) -> str | None:
        # NumPy's flags say nothing of the stride of an axis of size 1, or of a complex alignment.
        ordinary = isinstance(array, np.ndarray) and array.flags.carray and array.size > 0
        if ordinary and 1 not in array.shape and array.dtype.kind != "c":
            return None
        if any(stride < 0 for stride in array.strides):  # PyTorch would abort the process
            return "PyTorch has no negative strides"
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            return "it is read-only, and PyTorch has no read-only tensors"
        if any(stride % array.itemsize for stride in array.strides) or (
            isinstance(array, np.ndarray) and array.ctypes.data % array.itemsize
        ):
            return "its elements are misaligned"
        return None

    def duplicate(self, x: Tensor, copy: bool) -> Tensor:
        return x.detach().clone() if copy else x.detach()

    def move(self, x: Tensor, device: Any) -> Tensor:
        return x.to(device)

    def result_obstacle(self, args: Sequence[Tensor]) -> str | None:
        return "PyTorch must own a result on the GPU" if args[0].is_cuda else None

    shortcut = staticmethod(shortcut)
    varying_shortcut = staticmethod(varying_shortcut)
    open_container = staticmethod(open_container)
    scan = staticmethod(scan)

    def launch(self, kernel: Any, values: Sequence[Any], sizes: tuple[Any, Any, Any]) -> Any:
        if torch.compiler.is_dynamo_compiling():  # it stays outside the graph
            return torch.compiler.disable(self.launch)(kernel, values, sizes)
        with torch._C.DisableTorchFunction():
            plan = launch_bare(kernel, values, sizes, local.scope is not None)
            return plan and repetition(plan, values)

    def is_tracing(self) -> bool:
        return torch.compiler.is_dynamo_compiling()

    def trace_call(self, token: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        from ._dynamo import call_op  # it imports Dynamo, which takes a second

        return call_op(token, args, keywords)

    def outside_graph(self, f: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compiler.disable(f)

    def engine(self) -> Engine:
        from ._guest import TorchGuest

        return TorchGuest()

    def harness(self, device: str) -> Harness | None:
        return torch_harness(device)

    def guest(self, f: Any, traceable: bool) -> tuple[Guest, Callable[..., Any]]:
        from ._guest import guest_for

        return guest_for(f)


adapter = TorchAdapter()


def function(op: Op, /, **static: Any) -> type[torch.autograd.Function]:
    """The op as a `torch.autograd.Function` subclass, with its static arguments fixed."""
    if not isinstance(op, Op):
        raise ArgumentError(f"adbridge_torch.function takes an op, got {op!r}.")

    def apply(cls: type, *args: Any) -> Any:
        return op(*args, **static)

    name = op.name.rpartition(".")[2]
    return type(name, (torch.autograd.Function,), {"apply": classmethod(apply)})
