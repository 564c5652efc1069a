"""Each installed framework, on each device that it has, behind one face."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from .._convert import convert
from .._derive import Engine, Flat, TapeEngine
from .._spec import Array


@dataclass(frozen=True)
class Place:
    library: str
    device: str
    engine: Engine
    transforms: dict[str, Callable[[Flat], Flat]] = field(default_factory=dict)
    """Ways to run a function that must not change what it computes."""
    vmap: Callable[[Flat], Flat] | None = None
    context: Callable[[], AbstractContextManager[Any]] = nullcontext

    def __str__(self) -> str:
        return f"{'the tape' if self.vmap is None else self.library} on {self.device}"

    def put(self, arrays: Sequence[Array]) -> list[Array]:
        moved = convert(list(arrays), "cupy") if self.device == "cuda" else list(arrays)
        return convert(moved, self.library, copy=True)


def has_gpu() -> bool:
    try:
        import cupy

        return bool(cupy.cuda.runtime.getDeviceCount())
    except (ImportError, RuntimeError):
        return False


def places(devices: Sequence[str]) -> Iterator[Place]:
    """On each device, the tape comes first."""
    for device in devices:
        if device == "cuda" and not has_gpu():
            continue
        yield Place("numpy" if device == "cpu" else "cupy", device, TapeEngine())
        if find_spec("torch"):
            import torch

            from adbridge_torch._guest import TorchGuest

            if device == "cpu" or torch.cuda.is_available():
                yield Place(
                    "torch", device, TorchGuest(), {"torch.compile": _compiled}, torch.func.vmap
                )
        if find_spec("jax"):
            import jax

            from adbridge_jax._guest import JaxGuest

            if device == "cpu" or jax.default_backend() == "gpu":
                yield Place(
                    "jax",
                    device,
                    JaxGuest(True),
                    {"jax.jit": jax.jit},
                    jax.vmap,
                    lambda: jax.enable_x64(True),
                )


def _compiled(f: Flat) -> Flat:
    """Through `make_fx`, which traces as the compiler does; Dynamo cannot follow the flattening."""
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    def run(*args: Array) -> Sequence[Array]:
        graph = make_fx(f, tracing_mode="fake", _allow_non_fake_inputs=True)(*args)
        with torch._dynamo.config.patch(
            recompile_limit=1 << 30, accumulated_recompile_limit=1 << 30
        ):
            return torch.compile(graph, backend="aot_eager", fullgraph=True)(*args)

    return run
