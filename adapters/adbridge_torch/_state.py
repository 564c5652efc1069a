"""What a wrapped function reads beside its arguments: the generator, and its Modules' state.

A derivative may run the forward again. It then starts from the state that the call began with, and
puts the present one back afterwards. So buffers, such as BatchNorm's statistics, move only once.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook

from adbridge.adapter import Array

_RANDOM_BYTES = torch.get_rng_state().numel()
_DIGEST_BYTES = 8
_is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
_MOST_BYTES = 1 << 20
"""A larger buffer is saved only once it has been seen to move. Until then it is treated as a
parameter is: a change to it is noticed, but cannot be undone."""


class _Slot(NamedTuple):
    """A buffer's place among the saved bytes: a flag that it still has this form, then itself."""

    owner: Module
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return 1 + int(np.prod(self.shape)) * self.dtype.itemsize


def _buffers(module: Module) -> Iterator[tuple[_Slot, Tensor]]:
    for name, x in module.named_buffers(recurse=False, remove_duplicate=False):
        if x.layout == torch.strided and not torch.nn.parameter.is_lazy(x) and x.numel():
            yield _Slot(module, name, tuple(x.shape), x.dtype), x


def _version(x: Tensor) -> tuple[int, int]:
    return id(x), 0 if torch.nn.parameter.is_lazy(x) or x.is_inference() else x._version


class State:
    """As bytes: the generator, a digest of what is not saved, the training flags, and the slots.

    Slots are only ever added, so a call that was compiled earlier has the first few.
    """

    def __init__(self, roots: Callable[[], Sequence[Module]]) -> None:
        self._roots = roots
        self._slots: dict[_Slot, None] = {}

    @cached_property
    def _modules(self) -> dict[Module, None]:
        return dict.fromkeys(m for root in self._roots() for m in root.modules())

    def _buffers(self) -> dict[_Slot, Tensor]:
        return dict(pair for module in self._modules for pair in _buffers(module))

    @property
    def _header_bytes(self) -> int:
        return _RANDOM_BYTES + _DIGEST_BYTES + len(self._modules)

    @property
    def bytes(self) -> int:
        self._slots |= {slot: None for slot in self._buffers() if slot.bytes <= 1 + _MOST_BYTES}
        return self._header_bytes + sum(slot.bytes for slot in self._slots)

    def _places(self, size: int) -> dict[_Slot, int]:
        places, start = {}, self._header_bytes
        for slot in self._slots:
            if start + slot.bytes > size:
                break
            places[slot], start = start, start + slot.bytes
        return places

    def _digest(self, buffers: dict[_Slot, Tensor], places: dict[_Slot, int]) -> Array:
        saved = {slot[:2] for slot in places}
        tensors: list[Tensor] = [x for m in self._modules for x in m.parameters(recurse=False)]
        tensors += [x for slot, x in buffers.items() if slot[:2] not in saved]
        return np.array([hash((*map(_version, tensors),))], np.int64).view(np.uint8)

    def save(self, device: str, size: int) -> Array:
        saved, buffers, places = np.zeros(size, np.uint8), self._buffers(), self._places(size)
        random = random_state(device).numpy()
        saved[: random.size] = random
        flags = [module.training for module in self._modules]
        saved[_RANDOM_BYTES : self._header_bytes] = [*self._digest(buffers, places), *flags]
        for slot, start in places.items():
            if (x := buffers.get(slot)) is not None:
                values = x.detach().contiguous().view(-1).view(torch.uint8).numpy(force=True)
                saved[start], saved[start + 1 : start + slot.bytes] = 1, values
        return saved

    def can_restore(self, saved: Array) -> bool:
        digest = self._digest(self._buffers(), self._places(len(saved)))
        return np.array_equal(saved[_RANDOM_BYTES:][:_DIGEST_BYTES], digest)

    @contextmanager
    def restored(self, saved: Array, device: str) -> Iterator[None]:
        flags = saved[_RANDOM_BYTES + _DIGEST_BYTES :]
        flipped = [m for m, flag in zip(self._modules, flags, strict=False) if m.training != flag]
        buffers, copies = self._buffers(), {}
        with torch.inference_mode(False):
            for slot, start in self._places(len(saved)).items():
                if (x := getattr(slot.owner, slot.name, None)) is not None and saved[start]:
                    part = torch.tensor(saved[start + 1 : start + slot.bytes], device=x.device)
                    copies[slot] = part.view(slot.dtype).view(slot.shape)
                elif slot in buffers:
                    copies.setdefault(slot, buffers[slot].detach().clone())
        with self._standing_in(copies), generator_kept(device):
            set_random_state(torch.tensor(saved[: random_state(device).numel()]), device)
            try:
                for module in flipped:
                    module.training = not module.training
                yield
            finally:
                for module in flipped:
                    module.training = not module.training

    @contextmanager
    def trial(self) -> Iterator[Callable[[], bool]]:
        """The function runs on copies of all buffers. It gives a test of whether any has moved, and
        those that have are saved from then on."""
        with torch.inference_mode(False):
            copies = {slot: x.detach().clone() for slot, x in self._buffers().items()}
        with self._standing_in(copies) as pairs:

            def has_moved() -> bool:
                moved = [
                    slot
                    for slot, (x, copy) in pairs.items()
                    if getattr(slot.owner, slot.name) is not copy
                    or copy._version
                    or not (x.is_meta or torch.equal(x, copy))  # BatchNorm leaves the version
                ]
                self._slots |= {slot: None for slot in moved if slot.owner in self._modules}
                return bool(moved)

            yield has_moved

    @contextmanager
    def _standing_in(
        self, copies: dict[_Slot, Tensor]
    ) -> Iterator[dict[_Slot, tuple[Tensor, Tensor]]]:
        """A Module that was not known gets copies too, as this thread calls it."""
        pairs: dict[_Slot, tuple[Tensor, Tensor]] = {}
        thread, seen = threading.get_ident(), set(self._modules)

        def stand_in(slot: _Slot, copy: Tensor) -> None:
            pairs[slot] = getattr(slot.owner, slot.name), copy
            setattr(slot.owner, slot.name, copy)

        def on_call(module: Module, _: object) -> None:
            if threading.get_ident() == thread and module not in seen:
                seen.add(module)
                # Outside `torch.func`, whose tensors must not be left in a Module.
                with torch._C._DisableFuncTorch(), torch._C._DisableTorchDispatch():
                    for slot, x in [*_buffers(module)]:
                        if type(x) is Tensor and not (x.requires_grad or _is_transformed(x)):
                            stand_in(slot, x.clone())

        try:
            for slot, copy in copies.items():
                stand_in(slot, copy)
            with register_module_forward_pre_hook(on_call):
                yield pairs
        finally:
            for slot, (x, _) in reversed(pairs.items()):
                setattr(slot.owner, slot.name, x)


def random_state(device: str) -> Tensor:
    return torch.get_rng_state() if device == "cpu" else torch.cuda.get_rng_state(device)


def set_random_state(state: Tensor, device: str) -> None:
    if device == "cpu":
        torch.set_rng_state(state)
    else:
        torch.cuda.set_rng_state(state, device)


@contextmanager
def generator_kept(device: str) -> Iterator[None]:
    before = random_state(device)
    try:
        yield
    finally:
        set_random_state(before, device)
