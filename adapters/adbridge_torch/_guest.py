"""PyTorch as the source of a function, for `adbridge.from_torch`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, func
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.dlpack import from_dlpack

from adbridge import Error, NoRuleError, RuleError, Spec, convert
from adbridge.adapter import Array, Guest, is_bfloat16, map_leaves, pick, read_only, spread

from ._autograd import in_torch_func
from ._buffers import Buffers
from ._exchange import NUMPY_DTYPE, TORCH_DTYPE, view_of

Flat = Callable[..., Sequence[Tensor]]
_random = threading.RLock()
_OLD_STYLE = "setup_context"
"""`torch.func` refuses an `autograd.Function` without this method, and names it."""
_RANDOM_BYTES = torch.get_rng_state().numel()


def guest_for(f: Any) -> tuple[Guest, Callable[..., Any]]:
    if not isinstance(f, torch.nn.Module):
        owner = getattr(f, "__self__", None)
        return TorchGuest(owner if isinstance(owner, torch.nn.Module) else None), f
    known = {name for name, _ in (*f.named_parameters(remove_duplicate=False), *f.named_buffers())}

    def call(*args: Any, params: Any = None, **options: Any) -> Any:
        if unknown := sorted(set(params or ()) - known):  # PyTorch would ignore them
            raise RuleError(
                f"{type(f).__name__} has no parameters {unknown}; it has {sorted(known)}."
            )
        return func.functional_call(f, dict(params or {}), args, options)

    return TorchGuest(f), call


class TorchGuest(Guest):
    name = "PyTorch"

    def __init__(self, module: torch.nn.Module | None = None) -> None:
        self._buffers = Buffers(module)

    @property
    def state_bytes(self) -> int:  # type: ignore[override]
        return _RANDOM_BYTES + self._buffers.bytes

    def enter(self, array: Array) -> Tensor:
        if not isinstance(array, np.ndarray):
            return convert(array, "torch")
        if is_bfloat16(array.dtype):
            return self.enter_shared(array.view(np.int16)).view(torch.bfloat16)
        # Autograd stops a function from writing to a float input; others get a copy to be safe.
        return self.enter_shared(array) if array.dtype.kind in "fc" else torch.tensor(array.copy())

    def enter_shared(self, array: Array) -> Tensor:
        shareable = array.flags.aligned and min(array.strides, default=0) >= 0
        return from_dlpack(array if shareable else array.copy())

    def leave(self, x: Tensor) -> Array:
        with _as_at_top_level(x.device):
            array = view_of(x)
        # Anything else may be an input, a parameter or a constant of the function.
        return array if x.grad_fn is not None and x._base is None else read_only(array)

    def infer(self, f: Callable[..., Any], inputs: Sequence[Spec]) -> Any:
        def run_on(device: str) -> Any:
            typed = [(tuple(map(int, x.shape)), TORCH_DTYPE[x.dtype]) for x in inputs]
            with self._buffers.kept(), FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
                return f(*(torch.empty(shape, dtype=t, device=device) for shape, t in typed))

        # In a thread of its own, which has no modes: `torch.export` would record these steps.
        with ThreadPoolExecutor(1) as thread:
            try:
                result = thread.submit(run_on, "cpu").result()
            except RuntimeError:  # a Spec has no device, and `f` may hold weights on a GPU
                if not torch.cuda.is_initialized():
                    raise
                result = thread.submit(run_on, "cuda").result()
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
        device = "cpu" if dense[0].is_cpu else str(dense[0].device)
        before = None if in_torch_func() else self.random_state(device)
        with _naming_missing_rules():
            try:
                return func.jvp(f, dense, tuple(seeds))[1]
            except RuntimeError as error:
                if before is None or _OLD_STYLE not in str(error):
                    raise
            # Classic forward mode takes an old-style Function, if that has a `jvp`.
            self._rewind(before, device)
            with forward_ad.dual_level(), _as_at_top_level(dense[0].device):
                pairs = map(forward_ad.unpack_dual, f(*map(forward_ad.make_dual, dense, seeds)))
                return [torch.zeros_like(y) if t is None else t for y, t in pairs]

    def batched(
        self, f: Flat, mapped: Sequence[bool], args: Sequence[Tensor]
    ) -> Sequence[Tensor] | None:
        """Not if `f` is random, reads values, moves a buffer or lacks a vmap rule."""
        with self._buffers.kept(), torch.no_grad(), _as_at_top_level(args[0].device):
            before, axes = self._buffers.packed(), tuple(0 if m else None for m in mapped)
            try:
                results = func.vmap(f, axes)(*(x.clone() for x in args))
            except RuntimeError:
                return None
            return results if np.array_equal(self._buffers.packed(), before) else None

    def random_state(self, device: str) -> Array:
        return np.concatenate([self._random_state(device), self._buffers.packed()])

    def _rewind(self, state: Array, device: str) -> None:
        """To what `random_state` gave."""
        self._restore(state[:_RANDOM_BYTES], device)
        self._buffers.unpack(state[_RANDOM_BYTES:])

    def _random_state(self, device: str) -> Array:
        state = torch.get_rng_state() if device == "cpu" else torch.cuda.get_rng_state(device)
        return np.pad(state.numpy(), (0, _RANDOM_BYTES - state.numel()))

    def _restore(self, state: Array, device: str) -> None:
        if device == "cpu":
            torch.set_rng_state(torch.tensor(state))
        else:
            torch.cuda.set_rng_state(
                torch.tensor(state[: torch.cuda.get_rng_state(device).numel()]), device
            )

    @contextmanager
    def replaying(self, state: Array | None, device: str) -> Iterator[None]:
        with _random, self._buffers.kept():
            before = self._random_state(device)
            try:
                if state is not None:
                    self._rewind(state, device)
                yield
                if state is None and (self._random_state(device) != before).any():
                    raise NoRuleError(
                        "A PyTorch function that draws random numbers has only first derivatives "
                        "here. Pass the noise in as an input."
                    )
            finally:
                self._restore(before, device)

    def copies(self) -> Iterator[str]:
        yield "integer inputs: PyTorch has no read-only tensors"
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
