from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from adbridge import ArgumentError, ConversionError, Op, Spec, namespace
from adbridge.adapter import (
    Adapter,
    Array,
    Buffers,
    Call,
    DType,
    Engine,
    Harness,
    Record,
    RuleCall,
    as_dtype,
    device_of,
    mapped,
    on_device_of,
    on_gpu,
    require,
)
from adbridge.tape import Variable, extend

from ._calculus import TapeCalculus
from ._checking import TapeEngine, tape_harness
from ._shortcut import Shortcut, forgetting, varying_shortcut

_ORDINARY = frozenset(map(np.dtype, "?bBhHiIlLefdFD"))


class TapeAdapter(Adapter):
    name = "numpy"
    calculus = TapeCalculus()
    scan = staticmethod(extend.scan)

    def varying_shortcut(
        self,
        call: RuleCall,
        args: Sequence[Array],
        keywords: Mapping[str, Any],
        rebind: Callable[[Sequence[Array], Mapping[str, Any]], Call],
        known: dict[Any, Any],
    ) -> Shortcut | None:
        return varying_shortcut(call, args, keywords, lambda *x: _OnTape(rebind(*x), True), known)

    def owns(self, kind: type) -> bool:
        if kind.__module__.partition(".")[0] == "cupy":
            return kind.__name__ == "ndarray"
        return issubclass(kind, np.ndarray | Variable)

    def describe(self, x: Array) -> tuple[tuple[int, ...], DType, str]:
        if isinstance(x, np.ma.MaskedArray):
            raise ConversionError(
                "its mask would be ignored. Use .filled(), and pass the mask too."
            )
        dtype = x.dtype if x.dtype.isnative else as_dtype(x.dtype)
        return x.shape, dtype, device_of(extend.plain(x))

    def scalar(self, value: complex, dtype: DType, like: Array) -> Array:
        with on_device_of(array := extend.plain(like)):
            return namespace(array).full((), value, dtype)

    def default_float(self) -> DType:
        return np.dtype(np.float64)

    def zeros(self, spec: Spec, like: Array) -> Array:
        with on_device_of(array := extend.plain(like)):
            return namespace(array).zeros(spec.shape, spec.dtype)

    def apply(self, call: Call, args: Sequence[Array]) -> Sequence[Array]:
        is_traced, count = any([extend.is_traced(x) for x in args]), len(call.differentiable)
        if (
            call.chooses_record
            and any(map(extend.is_recorded, args))
            and isinstance(extend.plain(args[0]), np.ndarray)
        ):
            call = call.saving([Spec(x.shape, as_dtype(x.dtype)) for x in args])
        return extend.apply(_OnTape(call, is_traced), args)[:count]

    def lend(self, x: Array) -> Array:
        if extend.is_traced(x):
            raise ConversionError("it is on the tape, and would lose its derivative. Use .value.")
        return _native(extend.plain(x))

    def lend_ordinary(self, x: Array) -> Array | None:
        return x if type(x) is np.ndarray and x.dtype in _ORDINARY else None

    def lend_obstacle(self, x: Array) -> str | None:
        return None if x.dtype.isnative else "its bytes are swapped"

    def adopt(self, array: Array) -> Array:
        return array

    def duplicate(self, x: Array, copy: bool) -> Array:
        return self.lend(x).copy() if copy else self.lend(x)

    def move(self, x: Array, device: Any) -> Array:
        source = device_of(extend.plain(x))
        target = device if isinstance(device, str) else f"cuda:{device.id}"
        return extend.Linear(
            lambda a: _moved(a, target),
            lambda g, _: self.move(g, source),
            lambda a: self.move(a, device),
        )(x)

    def engine(self) -> Engine:
        return TapeEngine()

    def harness(self, device: str) -> Harness | None:
        return tape_harness(device)


def _moved(array: Array, device: str) -> Array:
    platform, _, index = device.partition(":")
    if platform == "cpu":
        return array if device_of(array) == "cpu" else array.get()
    cupy = require("cupy", "Moving an array to a GPU")
    with on_gpu(int(index) if index else cupy.cuda.Device().id):
        return cupy.asarray(array)


adapter = TapeAdapter()


def _native(x: Array) -> Array:
    """An array of the base class, in this machine's byte order."""
    if isinstance(x, np.ndarray | np.generic):
        return np.asarray(x, None if x.dtype.isnative else as_dtype(x.dtype))
    return x


@dataclass(frozen=True, slots=True)
class _OnTape:
    call: Call
    traced: bool

    @property
    def repeatable(self) -> bool:
        return self.call.repeatable

    def batch(self, args: Sequence[Array], are_mapped: Sequence[bool], _: int) -> Sequence[Array]:
        pairs = zip(args, are_mapped, strict=True)
        return adapter.apply(
            mapped(self.call), [x if is_mapped else x[None] for x, is_mapped in pairs]
        )

    def evaluate(self, args: Sequence[Array]) -> Sequence[Array]:
        with on_device_of(args[0]):
            return self.call.run(
                [_native(x) for x in args], Buffers.plain(namespace(args[0]), self.traced)
            )

    def keeps(self, active: Sequence[bool]) -> list[int]:
        return [i for i, is_saved in enumerate(self.call.keeps()[0]) if is_saved]

    def pullback(
        self, args: Sequence[Array], results: Sequence[Array], active: tuple[bool, ...]
    ) -> extend.Pull:
        call, inputs = forgetting(self.call, args, active)
        record = call.record(inputs, results, _shape_token)
        return lambda cotangents: call.pullback(adapter, record, cotangents, active)

    def pushforward(
        self, args: Sequence[Array], results: Sequence[Array], tangents: Sequence[Array | None]
    ) -> Sequence[Array | None]:
        return self.call.pushforward(adapter, Record(args, (True,) * len(args), results), tangents)


def _shape_token(x: Array) -> Array:
    return x[..., None][..., np.empty(0, int)]  # by an index array: a view would keep the memory


def tape_op(op: Op, /, **static: Any) -> Callable[..., Any]:
    """The op as a function of Variables and plain arrays, with its static arguments fixed."""
    if not isinstance(op, Op):
        raise ArgumentError(f"adbridge_cupy.tape_op takes an op, got {op!r}.")
    return functools.partial(op, **static)
