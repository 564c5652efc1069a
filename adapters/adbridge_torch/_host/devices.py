"""`torch.cuda` for host code on the CPU. Work there is done when its call returns, so streams,
guards and synchronisation do nothing."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from adbridge import RuleError

from .scope import overlay

CAPABILITY = 8, 0
SHARED_BYTES = 163 << 10
"""These two are as on an A100, which Triton's front end compiles for too."""


def constant(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


class Idle:
    """A stream, an event or a guard."""

    cuda_stream = ptr = device_index = 0
    device = torch.device("cpu")
    synchronize = wait = wait_event = wait_stream = use = constant(None)
    query = constant(True)

    def __init__(self, *_: Any, **__: Any) -> None:
        self._time = time.perf_counter()

    def __enter__(self) -> Idle:
        return self

    def __exit__(self, *_: object) -> None:
        return None

    def record(self, *_: Any) -> Idle:
        self._time = time.perf_counter()
        return self

    def record_event(self, event: Idle | None = None) -> Idle:
        return (event or Idle()).record()

    def elapsed_time(self, later: Idle) -> float:
        return 1000 * (later._time - self._time)


def properties(*_: Any, **__: Any) -> SimpleNamespace:
    return SimpleNamespace(
        name="CPU",
        major=CAPABILITY[0],
        minor=CAPABILITY[1],
        multi_processor_count=os.cpu_count(),
        total_memory=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        warp_size=32,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=1 << 16,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=SHARED_BYTES,
        shared_memory_per_multiprocessor=SHARED_BYTES,
    )


class _Generators:
    def __getitem__(self, device: Any) -> Any:
        raise RuleError(
            "Host code asks for torch.cuda.default_generators, but the CPU's generator has no seed "
            "and offset of Philox. Draw a seed with torch.randint."
        )


_TENSORS = [
    f"{kind}Tensor" for kind in "Float Double Half BFloat16 Long Int Short Char Byte Bool".split()
]
_IDLE = (
    "device device_of _DeviceGuard stream Stream ExternalStream Event current_stream default_stream"
)
_NOTHING = "init set_device set_stream synchronize empty_cache reset_peak_memory_stats"
_ZERO = "current_device memory_allocated max_memory_allocated memory_reserved max_memory_reserved"
patch_cuda = overlay(
    {
        **dict.fromkeys(_IDLE.split(), Idle),
        **dict.fromkeys(_NOTHING.split(), constant(None)),
        **dict.fromkeys(_ZERO.split(), constant(0)),
        **dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported"], constant(True)),
        **dict.fromkeys(["manual_seed", "manual_seed_all"], torch.default_generator.manual_seed),
        **{name: getattr(torch, name) for name in _TENSORS},
        "is_current_stream_capturing": constant(False),
        "default_generators": _Generators(),
        "device_count": constant(1),
        "get_device_name": constant("CPU"),
        "get_device_capability": constant(CAPABILITY),
        "get_device_properties": properties,
        "nvtx": SimpleNamespace(
            range=Idle, **dict.fromkeys(["range_push", "range_pop", "mark"], constant(None))
        ),
    }
)
# These two serve the code that `torch.compile` writes.
patch_guards = overlay({"_empty_strided_cuda": lambda *a: torch.empty_strided(*a[:2], dtype=a[2])})
patch_bindings = overlay({"_cuda_getCurrentRawStream": constant(0)})
