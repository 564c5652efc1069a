"""The tape as an engine, and as a place for `check_op`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from adbridge import namespace, tape
from adbridge.adapter import Array, Engine, Harness

Flat = Callable[..., Sequence[Array]]


class TapeEngine(Engine):
    def vjp(self, f: Flat, primals: Sequence[Array], seeds: Sequence[Array]) -> Sequence[Array]:
        return tape.vjp(f, *primals)[1](seeds)

    def jvp(self, f: Flat, primals: Sequence[Array], seeds: Sequence[Array]) -> Sequence[Array]:
        return tape.jvp(f, primals, seeds)[1]


def tape_harness(device: str) -> Harness | None:
    if device == "cpu":
        return Harness("numpy", strided=_strided)
    return Harness("cupy", strided=_strided) if _has_gpu() else None


def _has_gpu() -> bool:
    try:
        import cupy

        return bool(cupy.cuda.runtime.getDeviceCount())
    except (ImportError, RuntimeError):
        return False


def _strided(x: Array) -> Array:
    """With gaps, and with the axes' order in memory reversed."""
    result = namespace(x).zeros((*x.shape[::-1], 2), x.dtype)[..., 0].T
    result[...] = x
    return result
