"""The adapter object, and ops as `jax.custom_vjp` functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adbridge import ArgumentError, ConversionError, Op, convert
from adbridge.adapter import Adapter, Array, DType, Engine, Guest, Harness, is_bfloat16, require

from ._calculus import JaxCalculus
from ._guest import JaxGuest
from ._primitive import JaxOps
from ._scan import scan
from ._trees import open_container

_ALIGNMENT, _GPU_ALIGNMENT = 64, 16


def _is_dense(array: Array) -> bool:
    """Whether the elements fill one block of memory, in some order of the axes."""
    if array.flags.c_contiguous:
        return True
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    return bool(array.transpose(order).flags.c_contiguous)


class JaxAdapter(JaxOps, Adapter):
    name = "jax"
    calculus = JaxCalculus()
    immutable = True

    def owns(self, kind: type) -> bool:
        # Neither tracers nor concrete arrays are subclasses of jax.Array in every release.
        return issubclass(kind, jax.core.Tracer | jax.Array) or hasattr(kind, "addressable_shards")

    def describe(self, x: Array) -> tuple[tuple[int, ...], DType, str | None]:
        if not isinstance(x.dtype, np.dtype):
            raise ConversionError(f"NumPy has no dtype like {x.dtype}. Pass jax.random.key_data.")
        if isinstance(x, jax.core.Tracer) or not x.committed:
            return x.shape, x.dtype, None
        devices = x.devices()
        platform = "cpu" if next(iter(devices)).platform == "cpu" else "cuda"
        return x.shape, x.dtype, f"{platform}:{','.join(sorted(str(d.id) for d in devices))}"

    def scalar(self, value: complex, dtype: DType, like: Array) -> Array:
        return jnp.asarray(value, jax.dtypes.canonicalize_dtype(dtype))

    def default_float(self) -> DType:
        return np.dtype(jax.dtypes.canonicalize_dtype(float))

    def admit(self, x: Array) -> Array | None:
        # A copy: the owner could change a NumPy array before the backward pass reads it.
        if not isinstance(x, np.ndarray):
            return None
        if _host_device() is None:
            return convert(x, "jax", copy=True)
        # Beside a GPU, it stays uncommitted and follows the other arguments, as in JAX's own ops.
        _refuse_narrowing(x)
        return jax.device_put(convert(x, "numpy", copy=True))

    def lend(self, x: Array) -> Array:
        _refuse_tracer(x)
        if len(x.devices()) > 1 or x.device.platform == "cpu":
            return np.asarray(x)
        return require("cupy", "A JAX array on a GPU").from_dlpack(x)

    def lend_ordinary(self, x: Array) -> Array | None:
        try:  # only an array on one CPU device, of one of NumPy's own dtypes, has a buffer
            return np.asarray(memoryview(x))
        except (BufferError, TypeError, RuntimeError):
            return None

    def lend_obstacle(self, x: Array) -> str | None:
        _refuse_tracer(x)
        return "it is spread over several devices" if len(x.devices()) > 1 else None

    def adopt(self, array: Array) -> Array:
        _refuse_narrowing(array)
        if not isinstance(array, np.ndarray):
            return jax.dlpack.from_dlpack(array)
        if array.flags.c_contiguous:
            # DLPack would refuse bfloat16 and read-only memory.
            return jax.device_put(array, _host_device(), may_alias=True)
        return jax.dlpack.from_dlpack(array)

    def adopt_obstacle(self, array: Array) -> str | None:
        if not _is_dense(array):
            return "JAX has no gaps, repeats or negative strides"
        if not isinstance(array, np.ndarray):
            misaligned = array.size and array.data.ptr % _GPU_ALIGNMENT
            return f"JAX needs GPU memory aligned to {_GPU_ALIGNMENT} bytes" if misaligned else None
        if array.size and array.ctypes.data % _ALIGNMENT:
            return f"JAX needs memory aligned to {_ALIGNMENT} bytes"
        if not array.flags.c_contiguous and (is_bfloat16(array.dtype) or not array.flags.writeable):
            return "JAX shares read-only and bfloat16 arrays only in C order"
        return None

    def duplicate(self, x: Array, copy: bool) -> Array:
        _refuse_tracer(x)
        return jnp.array(x, copy=True) if copy else x

    def move(self, x: Array, device: Any) -> Array:
        if isinstance(device, str):
            platform, _, index = device.partition(":")
            try:
                device = jax.devices(platform)[int(index or 0)]
            except (RuntimeError, IndexError):
                raise ConversionError(
                    f"JAX has no device {device!r}; it has {jax.devices()}."
                ) from None
        # Without `src`, the gradient would stay on the new device.
        return jax.device_put(x, device, src=_sharding_of(x))

    def result_obstacle(self, args: Sequence[Array]) -> str | None:
        return "XLA has its own buffer for every result"

    open_container = staticmethod(open_container)
    scan = staticmethod(scan)

    def engine(self) -> Engine:
        return JaxGuest(self, traceable=True)

    def harness(self, device: str) -> Harness | None:
        if device != "cpu" and jax.default_backend() != "gpu":
            return None
        return Harness(
            "jax", {"jax.jit": jax.jit}, vmap=jax.vmap, context=lambda: jax.enable_x64(True)
        )

    def guest(self, f: Any, traceable: bool) -> tuple[Guest, Callable[..., Any]]:
        return JaxGuest(self, traceable), f


def _sharding_of(x: Array) -> Any:
    """Where the values under grad, jvp and vmap lie. Under jit there are none yet."""
    while isinstance(x, jax.core.Tracer):
        x = getattr(x, "primal", getattr(x, "val", None))
    return getattr(x, "sharding", None)


def _host_device() -> Any:
    """`None` leaves the array uncommitted, as JAX's own constructors do."""
    return None if jax.default_backend() == "cpu" else jax.devices("cpu")[0]


def _refuse_narrowing(array: Array) -> None:
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise ConversionError(
            f"JAX would narrow {array.dtype} to 32 bits. Cast it yourself, or call "
            "jax.config.update('jax_enable_x64', True)."
        )


def _refuse_tracer(x: Array) -> None:
    if isinstance(x, jax.core.Tracer):
        raise ConversionError(
            "JAX is tracing it, so it has no values. Convert outside jit, grad and vmap, or put "
            "the work in an adbridge.op."
        )


adapter = JaxAdapter()


def custom_vjp(op: Op, /, **static: Any) -> jax.custom_vjp[Any]:
    """The op as a `jax.custom_vjp`, with its static arguments fixed. It has no forward mode."""
    if not isinstance(op, Op):
        raise ArgumentError(f"adbridge_jax.custom_vjp takes an op, got {op!r}.")

    def primal(*args: Any) -> Any:
        return op(*args, **static)

    function = jax.custom_vjp(primal)
    function.defvjp(lambda *args: jax.vjp(primal, *args), lambda pull, cotangent: pull(cotangent))
    return function
