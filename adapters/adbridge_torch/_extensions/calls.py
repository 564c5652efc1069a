"""A loaded extension, as include/runtime.cpp sees Python: it calls the public methods."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from adbridge import ArgumentError, CompileError, NoRuleError, RuleError
from adbridge.adapter import remember
from adbridge.compiler.host_code import InPlaceKernel, KernelArg, read_instance

from .._host.addresses import Addresses, Taken
from .._host.batches import batch_marker, batched
from .._host.entering import device_for, entered
from .._host.functions import derived_forward, require_derivative
from .._host.scope import Scope, local
from .._host.unsound import tied, token_of
from .._launches.launch import carries_tangents, is_active, is_transformed, launch
from .._launches.places import reach
from .._launches.pointers import Pointer
from .._launches.saved import give_notice, has_kept_inputs
from . import memory
from .building import Built, Recipe, file_digest
from .kernels import ExtensionKernel, Repeat, dtype_for
from .memory import Allocation, Region

_OLDEST_GPU = 70
_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality
_without_modes = torch._C.DisableTorchFunction


class _Call:
    def __init__(self, arguments: Sequence[Any], device: torch.device) -> None:
        self.arguments, self.device, self.addresses = arguments, device, Addresses()
        self.watched: dict[int, Taken] = {}
        """By position among those taken."""
        self.has_launched = False
        self.kept: list[Any] = []


class _Local(threading.local):
    call: _Call | None = None


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for x in values:
        if isinstance(x, Tensor):
            yield x
        elif isinstance(x, tuple | list | dict):
            yield from _tensors_in(x.values() if isinstance(x, dict) else x)


def _is_derived_without_autograd() -> bool:
    is_derived = local.scope and local.scope.in_derived_forward
    return bool(is_derived and torch._C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD))


class Extension:
    def __init__(self, recipe: Recipe, built: Built, checked: bool | None) -> None:
        self._recipe, self._built, self.checked, self._local = recipe, built, checked, _Local()
        self._names: dict[int, tuple[str, str]] = {}
        """Each kernel's file and signature, by the address of its stub."""
        self._kernels: dict[tuple[int, str, bool | None], ExtensionKernel] = {}
        self._repeats: dict[tuple[bytes, bool | None], Repeat] = {}
        """By the keys of include/taken.h."""
        self._allocations: dict[int, Allocation] = {}
        self._symbols: dict[str, dict[str, tuple[Allocation, bool]]] = {}
        try:
            attach = ctypes.PyDLL(built.library, os.RTLD_NOW).adbridge_attach
        except OSError as error:
            raise CompileError(
                f"{recipe.name}: it cannot be loaded. Is a source missing? {error}"
            ) from None
        attach.argtypes, attach.restype = [ctypes.py_object], ctypes.py_object
        self._watch, self._begin, self._end, symbols, self.register_operators = attach(self)
        for file, name, address, size, is_array in symbols():
            self._allocations[address] = Allocation(size, address)
            self._symbols.setdefault(file, {})[name] = self._allocations[address], is_array

    def entry(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """One of its functions, as Python is to call it."""

        @wraps(function)
        def call(*args: Any, **keywords: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():  # it stays outside the graph
                return torch.compiler.disable(call)(*args, **keywords)
            return self.run(lambda: function(*args, **keywords), (*args, *keywords.values()))

        return call

    def run(self, function: Callable[[], Any], arguments: Sequence[Any]) -> Any:
        if self._local.call:
            return function()
        tensors = [*_tensors_in(arguments)]
        call = _Call(tensors, device_for(tensors))
        # pybind11 makes a number of such a tensor, where the function takes one.
        may_lose = not local.scope and any(x.numel() == 1 and is_active(x) for x in tensors)
        self._local.call = call
        try:
            self._begin(-1 if call.device.index is None else call.device.index, has_kept_inputs())
            if may_lose:
                with entered(Scope(call.device, checked=self.checked)):
                    results = function()
            else:
                results = function()
        finally:
            self._local.call = None
            is_blind = self._built.is_opaque and not call.has_launched
            address, watched = self._end(is_blind)
        if address or is_blind:
            own = (Taken._make((*x, True)) for x in watched)
            self._refuse_raw_use([*call.watched.values(), *own], address)
        return results

    def _current(self, what: str) -> _Call:
        if not (call := self._local.call):
            raise RuleError(
                f"{self._recipe.name}: {what} is reached outside the module's functions, its "
                "classes' methods and its operators. Call it from one of those."
            )
        return call

    # Host code's own use of memory

    def _watch_new(self, call: _Call, first: int = 0) -> None:
        """The tensors that have a derivative by now, or that have no values."""
        for at, x in enumerate(call.addresses.taken[first:], first):
            if at not in call.watched and (is_active(x.tensor) or not x.has_values):
                call.watched[at] = x
                self._watch(x.low, x.high)

    def _refuse_raw_use(self, watched: Sequence[Taken], address: int) -> None:
        """With no `address`, code that reports nothing may have used any of them."""
        used = [x for x in watched if not address or x.low <= address < x.high]
        start = f"{self._recipe.name}: its host code reads or writes"
        if not used and address:
            raise RuleError(f"{start} memory from cudaMalloc. Use cudaMemcpy, or a kernel.")
        for x in used:
            which = (
                f"a {x.tensor.dtype} tensor of shape {tuple(x.tensor.shape)} through a raw pointer"
            )
            if not x.has_values:
                raise RuntimeError(
                    f"{start} {which}, but under vmap or tracing that has no values."
                )
            raise NoRuleError(
                f"{start} {which}, so its derivative would be lost. Compute in a kernel or with "
                "ATen, or detach the tensor."
            )

    def address_of(self, x: Tensor) -> int:
        with _without_modes():
            if not (call := self._local.call):
                return x.data_ptr()
            count, address = len(call.addresses.taken), call.addresses.take(x)
            if len(call.addresses.taken) > count and (
                x.requires_grad or not call.addresses.taken[-1].has_values or carries_tangents()
            ):
                self._watch_new(call, count)
            return address

    def will_write(self, x: Tensor) -> None:
        """An ATen op is about to."""
        with _without_modes():
            give_notice(x)

    def has_written(self) -> None:
        if (call := self._local.call) and call.addresses.taken:
            with _without_modes():
                self._watch_new(call)

    def made(self, x: Tensor) -> Tensor:
        with _without_modes():
            return batched(x, batch_marker(self._local.call.arguments if self._local.call else ()))

    def take_number(self, x: Tensor) -> None:
        if local.scope:
            local.scope.escapes += 1
        if is_active(x):
            raise NoRuleError(
                f"{self._recipe.name}: its host code takes a number from a tensor by item(), so "
                "its derivative would be lost. Pass the tensor to the kernel, or detach it."
            )

    def keeps_history(self) -> bool:
        """It is asked at `detach` and `NoGradGuard`, which mean nothing in a Function's forward."""
        return bool(local.scope and local.scope.in_derived_forward)

    def refuse(self, name: str) -> None:
        raise CompileError(
            f"{self._recipe.name}: it calls {name}, which adbridge can neither run nor "
            "differentiate. Use ATen's op for that, or a kernel."
        )

    def capability(self) -> int:
        call = self._local.call
        if call and call.device.type == "cuda":
            major, minor = torch.cuda.get_device_capability(call.device)
            return 10 * major + minor
        return max(self._recipe.cuda.capability, _OLDEST_GPU)

    # Launches

    def _checks(self) -> bool | None:
        scope = local.scope
        return self.checked if not scope or scope.checked is None else scope.checked

    def _kernel(self, stub: int, call: _Call) -> ExtensionKernel:
        key = stub, call.device.type, self._checks()
        if key not in self._kernels:
            (file, signature), flags = self._names[stub], self._recipe.cuda
            for path in (x for x, digest in self._built.files.items() if file_digest(x) != digest):
                raise CompileError(
                    f"{self._recipe.name}: {path} has changed since it was loaded. Load it again."
                )
            defines: dict[str, Any] = {**flags.defines}
            if key[1] != "cuda" and self.capability() != _OLDEST_GPU:
                defines["__CUDA_ARCH__"] = 10 * self.capability()
            source = read_instance(Path(file), signature, defines, flags.include_dirs)
            self._kernels[key] = ExtensionKernel(
                InPlaceKernel(source, key[2]), self._symbols.get(file, {})
            )
        return self._kernels[key]

    def fields(self, stub: int, file: bytes, signature: str) -> list[tuple[int, int, int, bool]]:
        self._names[stub] = os.fsdecode(file), signature
        return self._kernel(stub, self._current("a launch")).fields

    def repeat(self, key: bytes, packed: bytes, tensors: Sequence[Tensor]) -> bool:
        """Whether it has run this launch as it ran one before."""
        found = self._repeats.get((key, self._checks()))
        if not found or is_transformed() or _is_derived_without_autograd():
            return False
        self._current("a launch").has_launched = True
        with _without_modes():
            found.run(packed, tensors)
        return True

    def launch(self, stub: int, packed: bytes, key: bytes) -> None:
        call = self._current("a launch")
        found, call.has_launched = self._kernel(stub, call), True
        with _without_modes():
            if _is_derived_without_autograd():
                raise NoRuleError(
                    f"{found.kernel.owner}: a Function's forward launches it with autograd off, "
                    'so no backward can be derived. Remove that guard, or use backward="own".'
                )
            values, sizes = found.arguments(packed, self._pointer, call.device)
            done = launch(found.kernel, values, sizes, True)
            if key and done and (repeat := found.repeat(done)):
                remember(self._repeats, (key, self._checks()), repeat)
            if torch.is_grad_enabled() or carries_tangents():
                self._watch_new(call)

    def _region(self, address: int, size: int) -> Region:
        call = self._current("CUDA's memory")
        if pointer := call.addresses.find(address):
            return Region(address, size, pointer)
        for x in sorted(self._allocations.values(), key=lambda x: -x.address):
            if x.address <= address < x.address + max(x.size, 1):
                return Region(address, size, None, x)
        if not (pointer := local.scope.addresses.find(address) if local.scope else None):
            for tensor in call.arguments:  # as after `x.storage().data_ptr()`
                call.addresses.take(tensor)
        return Region(address, size, pointer or call.addresses.find(address))

    def _pointer(self, address: int, kernel: InPlaceKernel, arg: KernelArg) -> Pointer:
        call = self._local.call
        assert call
        if pointer := call.addresses.find(address):
            return pointer
        _, _, pointer, allocation = self._region(address, 0)
        if allocation:
            dtype = (
                next(iter(allocation.tensors()), torch.uint8)
                if arg.type == "void"
                else dtype_for(arg)
            )
            return Pointer(allocation.as_dtype(dtype, call.device), address - allocation.address)
        if not pointer:
            raise ArgumentError(
                f"{kernel.owner}: '{arg.name}' points to no tensor and to nothing from cudaMalloc. "
                "Take it from data_ptr() in the same call, or make it null."
            )
        return pointer

    # The CUDA runtime's memory

    def allocate(self, size: int) -> int:
        self._current("cudaMalloc")
        made = Allocation(size)
        self._allocations[made.address] = made
        self._watch(made.address, made.address + size)
        return made.address

    def release(self, address: int) -> None:
        if (freed := self._allocations.pop(address, None)) and self._local.call:
            self._local.call.kept.append(freed)  # its address is still watched

    def copy(self, to: int, source: int, size: int) -> None:
        call = self._current("cudaMemcpy")
        with _without_modes():
            if size:
                call.has_launched = True
                memory.copy(self._region(to, size), self._region(source, size), call.device)
                self._watch_new(call)

    def fill(self, to: int, byte: int, size: int) -> None:
        with _without_modes():
            if size:
                memory.fill(self._region(to, size), byte, self._current("cudaMemset").device)

    def from_blob(self, address: int, made: Tensor) -> Tensor:
        """`made` is PyTorch's own result. It lasts for the call, as it may free the memory."""
        if not ((call := self._local.call) and made.numel()):
            return made
        with _without_modes():
            region = self._region(address, reach(made.shape, made.stride()) * made.itemsize)
            if not (region.pointer or region.allocation):
                return made
            call.kept.append(made)
            flat = region.elements("from_blob", made.dtype, call.device)
            return (
                flat.view(made.dtype).as_strided(made.shape, made.stride())
                if flat.dtype is not made.dtype
                else flat.as_strided(made.shape, made.stride())
            )

    # torch::autograd::Function

    def derives(self) -> bool:
        """It is asked once for each Function that is applied."""
        if not (scope := local.scope):
            return False
        scope.functions += 1
        return scope.derives

    def keeps_strides(self) -> bool:
        return bool(local.scope and local.scope.keeps_strides)

    def run_derived(self, name: str, inputs: Sequence[Any], forward: Callable[[], Any]) -> None:
        assert local.scope
        with derived_forward(local.scope):
            require_derivative(name, inputs, self.run(forward, inputs))

    def token(self, name: str, inputs: Sequence[Any]) -> Tensor | None:
        with _without_modes(), torch.enable_grad():
            return token_of(name, inputs)

    def run_backward(
        self, name: str, token: Tensor | None, grads: Sequence[Any], backward: Callable[[], Any]
    ) -> Any:
        if token is None or not torch.is_grad_enabled():
            return self.run(backward, grads)
        with torch.no_grad():
            results = self.run(backward, grads)
        return tied(name, results, [token, *grads])
