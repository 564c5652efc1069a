"""Lending tensors' memory to NumPy and CuPy, and running a call on it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from adbridge import ConversionError, Spec
from adbridge.adapter import Array, Buffers, Call, DType, bfloat16, is_bfloat16, on_gpu, require

_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 "
    "float16 float32 float64 complex64 complex128"
).split()


class _Dtypes(dict[Any, Any]):
    """It gains bfloat16 on the first miss, since loading ml_dtypes after PyTorch takes a second."""

    def __missing__(self, key: Any) -> Any:
        NUMPY_DTYPE[torch.bfloat16], TORCH_DTYPE[bfloat16()] = bfloat16(), torch.bfloat16
        if key not in self:
            raise KeyError(key)
        return self[key]


NUMPY_DTYPE: dict[torch.dtype, DType] = _Dtypes({getattr(torch, n): np.dtype(n) for n in _NAMES})
TORCH_DTYPE: dict[DType, torch.dtype] = _Dtypes({b: a for a, b in NUMPY_DTYPE.items()})


def device_of(x: Tensor) -> str:
    return "cpu" if x.is_cpu else str(x.device)


def lazy_state(x: Tensor) -> str | None:
    """Why the tensor's memory does not hold its values."""
    if x.is_conj():
        return "PyTorch has conjugated it lazily"
    if x.is_neg():
        return "PyTorch has negated it lazily"
    if x._is_zerotensor():
        return "it is one of PyTorch's zero tensors, which have no memory"
    return None


def view_of(x: Tensor) -> Array:
    """The values as a NumPy or CuPy array: the same memory, unless `lazy_state` says otherwise."""
    if lazy_state(x):
        x = torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x.detach())
    if x.dtype is torch.bfloat16:  # NumPy has no such DLPack type
        return view_of(x.detach().view(torch.int16)).view(bfloat16())
    if x.is_cpu:
        return x.numpy(force=True)
    if not x.is_cuda:
        raise ConversionError(f"it is on {x.device}. Move it to the CPU or a CUDA device.")
    with torch.cuda.device(x.device):
        return require("cupy", "A CUDA tensor").from_dlpack(x.detach())


def tensor_on(array: Array) -> Tensor:
    if is_bfloat16(array.dtype):
        return tensor_on(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else from_dlpack(array)


def callers_stream(device: torch.device) -> AbstractContextManager[None]:
    if device.type != "cuda":
        return nullcontext()
    return on_gpu(device.index, torch.cuda.current_stream(device).cuda_stream)


def _capturable_temporaries() -> AbstractContextManager[None]:
    """While a CUDA graph is captured, CuPy's temporaries come from PyTorch, which reserves them
    for the graph. CuPy's own pool would give the recorded addresses to other arrays."""
    if not torch.cuda.is_current_stream_capturing():
        return nullcontext()
    cuda = require("cupy", "A CUDA tensor").cuda

    def allocate(size: int) -> object:
        owner = torch.empty(size, dtype=torch.uint8, device="cuda")
        memory = cuda.UnownedMemory(owner.data_ptr(), size, owner, owner.device.index)
        return cuda.MemoryPointer(memory, 0)

    return cuda.using_allocator(allocate)


def execute(
    call: Call, tensors: Sequence[Tensor], keep_graph: bool = False, into: Sequence[Tensor] = ()
) -> list[Tensor]:
    """Run the kernel, outside autograd. The tensors that it `updates` must be contiguous; and so
    must any that the results are to go `into`."""
    owned = {result: tensors[at] for at, result in call.updates} | dict(enumerate(into))

    def allocate(index: int, spec: Spec) -> Array:
        if index not in owned:
            dtype = TORCH_DTYPE[spec.dtype]
            owned[index] = torch.empty(spec.shape, dtype=dtype, device=tensors[0].device)
        return view_of(owned[index])

    if tensors[0].is_cpu:
        results = call.run([*map(view_of, tensors)], Buffers(allocate, True, keep_graph))
    else:
        # No adoption: PyTorch orders the reuse of GPU memory only for what it allocated.
        with callers_stream(tensors[0].device), _capturable_temporaries():
            results = call.run([*map(view_of, tensors)], Buffers(allocate))
    if not owned:
        return [*map(tensor_on, results)]
    return [owned[i] if i in owned else tensor_on(y) for i, y in enumerate(results)]
