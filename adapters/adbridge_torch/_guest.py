"""PyTorch as the source of a function, for `adbridge.from_torch`."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, func
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.dlpack import from_dlpack

from adbridge import Error, NoRuleError, RuleError, Spec, convert
from adbridge.adapter import (
    CAPTURED,
    Array,
    Guest,
    is_bfloat16,
    map_leaves,
    pick,
    read_only,
    spread,
)

from ._autograd import in_torch_func
from ._closure import Closure, other_leaves
from ._exchange import NUMPY_DTYPE, TORCH_DTYPE, device_of, view_of
from ._state import State, generator_kept

Flat = Callable[..., Sequence[Tensor]]
_OLD_STYLE = "setup_context"
"""`torch.func` refuses an `autograd.Function` without this method, and names it."""


def guest_for(f: Any) -> tuple[Guest, Callable[..., Any]]:
    guest = TorchGuest(f)
    return guest, guest.call


class TorchGuest(Guest):
    name = "PyTorch"
    has_state = True

    def __init__(self, f: Any = None) -> None:
        self._f, self._state = f, State(lambda: [self.closure.parts])
        self._own_leaves = 0
        """How many tensors that require a gradient the function has been seen to make itself."""

    @cached_property
    def closure(self) -> Closure:
        """Found at the first call, by when the function's globals exist."""
        return Closure(self._f)

    def captured(self, keywords: Mapping[str, Any]) -> Any:
        return self.closure.trainable(keywords) if torch.is_grad_enabled() else None

    def call(self, /, *args: Any, **keywords: Any) -> Any:
        if (parameters := keywords.pop(CAPTURED, None)) is None:
            return self.closure.function(*args, **keywords)

        def run() -> tuple[Any, list[Tensor]]:
            results = self.closure.call_with(dict(parameters), args, keywords)
            if in_torch_func() or not torch.is_grad_enabled():
                return results, []
            return results, other_leaves(results, (args, keywords, parameters))

        results, leaves = run()
        if len(leaves) > self._own_leaves:  # those that it makes itself are new on each run
            with self._state.trial(), generator_kept(device_of(leaves[0])):
                again = {*map(id, run()[1])}
            if lost := [x for x in leaves if id(x) in again]:
                raise RuleError(
                    f"from_torch({getattr(self._f, '__name__', type(self._f).__name__)}): it uses "
                    f"a tensor of shape {tuple(lost[0].shape)} that requires a gradient, and would "
                    "get none. Pass it as an argument, wrap the Module that has it, or detach it."
                )
            self._own_leaves = len(leaves)
        return results

    def enter(self, array: Array) -> Tensor:
        # PyTorch has no read-only tensors, and a function may write to one under `no_grad`.
        if not isinstance(array, np.ndarray):
            return convert(array, "torch", copy=True)
        if is_bfloat16(array.dtype):
            return self._from_host(array.view(np.int16), True).view(torch.bfloat16)
        return self._from_host(array, array.dtype.kind in "fc")  # autograd guards only floats

    def _from_host(self, array: Array, may_share: bool) -> Tensor:
        flags, is_forward = array.flags, min(array.strides, default=0) >= 0
        shares = may_share and flags.writeable and flags.aligned and is_forward
        return from_dlpack(array if shares else array.copy())

    def leave(self, x: Tensor) -> Array:
        with _as_at_top_level(x.device):
            array = view_of(x)
        # Anything else may be an input, a parameter or a constant of the function.
        return array if x.grad_fn is not None and x._base is None else read_only(array)

    def infer(self, f: Callable[..., Any], inputs: Sequence[Spec]) -> Any:
        def run_on(device: str) -> Any:
            typed = [(tuple(map(int, x.shape)), TORCH_DTYPE[x.dtype]) for x in inputs]
            with self._state.trial() as has_moved:
                with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
                    result = f(*(torch.empty(shape, dtype=t, device=device) for shape, t in typed))
                has_moved()
            return result

        # In a thread of its own, which has no modes: `torch.export` would record these steps.
        with ThreadPoolExecutor(1) as thread:
            in_context = contextvars.copy_context().run
            try:
                result = thread.submit(in_context, run_on, "cpu").result()
            except RuntimeError:  # a Spec has no device, and `f` may hold weights on a GPU
                if not torch.cuda.is_initialized():
                    raise
                result = thread.submit(in_context, run_on, "cuda").result()
        return map_leaves(
            lambda y, _: Spec(y.shape, NUMPY_DTYPE[y.dtype]) if isinstance(y, Tensor) else y, result
        )

    def compiled(self, f: Flat) -> Flat:
        def run(*args: Tensor) -> Sequence[Tensor]:
            # With autograd on, a write to an input raises before it happens.
            inexact = [x.is_floating_point() or x.is_complex() for x in args]
            return self.recorder(f, inexact, [])(*args)[0]

        return run

    def recorder(
        self, f: Flat, inexact: Sequence[bool], wanted: Sequence[bool]
    ) -> Callable[..., Any]:
        """By classic autograd, which takes more functions than `torch.func` does."""

        def record(*args: Tensor) -> Any:
            device = args[0].device
            with torch.inference_mode(False), torch.enable_grad(), _as_at_top_level(device):
                floats = [x.requires_grad_() for x in pick(args, inexact)]
                results = f(*args)

            def pull(cotangents: Sequence[Tensor], active: Sequence[bool] = ()) -> Sequence[Tensor]:
                inputs = pick(floats, active) if active else floats
                pairs = [
                    (y, g)
                    for y, g in zip(pick(results, wanted), cotangents, strict=True)
                    if y.requires_grad
                ]
                if not pairs:
                    return [torch.zeros_like(x) for x in inputs]
                outputs, seeds = zip(*pairs, strict=True)
                with _as_at_top_level(device):
                    return torch.autograd.grad(
                        outputs, inputs, seeds, retain_graph=True, materialize_grads=True
                    )

            return results, pull

        return record

    def pull_some(
        self, pull: Callable[..., Any], cotangents: Sequence[Tensor], active: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        return spread(pull(cotangents, active), active)

    def vjp(self, f: Flat, primals: Sequence[Tensor], seeds: Sequence[Tensor]) -> Sequence[Tensor]:
        with _naming_missing_rules():
            return func.vjp(f, *primals)[1](list(seeds))

    def jvp(self, f: Flat, primals: Sequence[Tensor], seeds: Sequence[Tensor]) -> Sequence[Tensor]:
        dense = tuple(x.contiguous() for x in primals)  # a dual cannot be a broadcast tensor
        device = device_of(dense[0])
        before = None if in_torch_func() else self.state(device, self.state_bytes())
        with _naming_missing_rules():
            try:
                return func.jvp(f, dense, tuple(seeds))[1]
            except RuntimeError as error:
                if before is None or _OLD_STYLE not in str(error):
                    raise
            # Classic forward mode takes an old-style Function, if that has a `jvp`.
            replay = self.replaying(before, device)
            with replay, forward_ad.dual_level(), _as_at_top_level(dense[0].device):
                pairs = map(forward_ad.unpack_dual, f(*map(forward_ad.make_dual, dense, seeds)))
                return [torch.zeros_like(y) if t is None else t for y, t in pairs]

    def batched(
        self, f: Flat, mapped: Sequence[bool], args: Sequence[Tensor]
    ) -> Sequence[Tensor] | None:
        """Not if `f` is random, reads values, moves a buffer or lacks a vmap rule."""
        with self._state.trial() as has_moved, torch.no_grad(), _as_at_top_level(args[0].device):
            axes = tuple(0 if m else None for m in mapped)
            try:
                results = func.vmap(f, axes)(*(x.clone() for x in args))
            except RuntimeError:
                return None
            return None if has_moved() else results

    def state_bytes(self) -> int:
        return self._state.bytes

    def state(self, device: str, size: int) -> Array:
        return self._state.save(device, size)

    def can_replay(self, state: Array) -> bool:
        return self._state.can_restore(state)

    def replaying(self, state: Array, device: str) -> AbstractContextManager[None]:
        return self._state.restored(state, device)

    def copies(self) -> Iterator[str]:
        yield "inputs that are integers, read-only or on a GPU: PyTorch has no read-only tensors"
        yield "gradients, and results that are views or constants: PyTorch may still use them"


@contextmanager
def _naming_missing_rules() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except RuntimeError as error:
        if not any(words in str(error) for words in (_OLD_STYLE, "jvp function", "Nested forward")):
            raise
        raise NoRuleError(
            "PyTorch cannot take this derivative of the function here. If that calls an "
            "autograd.Function, give it a `jvp` and a `setup_context`. Or take first derivatives "
            "in reverse mode."
        ) from error


def _dispatch_keys() -> tuple[Any, Any]:
    return torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()


with ThreadPoolExecutor(1) as _new_thread:
    _DEFAULT_KEYS = _new_thread.submit(_dispatch_keys).result()


@contextmanager
def _as_at_top_level(device: torch.device) -> Iterator[None]:
    """Inside a compiled graph's operator, PyTorch has switched autograd and lazy conjugation off,
    and a function would give wrong values and no gradient."""
    with torch._C._ForceDispatchKeyGuard(*_DEFAULT_KEYS), _callers_stream(device):
        yield


def _callers_stream(device: torch.device) -> AbstractContextManager[Any]:
    if device.type != "cuda":
        return nullcontext()
    import cupy

    pointer = cupy.cuda.get_current_stream().ptr
    stream = (
        torch.cuda.ExternalStream(pointer, device) if pointer else torch.cuda.default_stream(device)
    )
    return torch.cuda.stream(stream)
