"""From a user's arguments to an adapter, a call and its arrays. All argument checks are here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ._call import remember
from ._dispatch import Adapter, adapter_of
from ._errors import ArgumentError, ConversionError
from ._spec import Array, DType, Spec, is_inexact, is_supported
from ._static import static_key

if TYPE_CHECKING:
    from ._op import Op
    from ._primal import Primal


def bind(
    op: Op, args: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[Adapter, Primal, Sequence[Array]]:
    """Check a call. The arrays are the inputs that are present, all of one framework."""
    signature = op._signature
    args, keywords = op._flatten(args, keywords)
    static = keywords
    if len(args) != len(signature.inputs) or keywords.keys() != signature.static.keys():
        args, static = signature.bind(op.name, args, keywords)
    adapter = adapter_of(args[0]) if args else None
    arrays = args
    if adapter is None or (len(args) > 1 and any([adapter_of(x) is not adapter for x in args])):
        adapter, args = _unify(op, args)
        arrays = [x for x in args if x is not None]
    try:
        described = tuple([None if x is None else adapter.describe(x) for x in args])
    except ConversionError:
        for name, x in zip(signature.names(len(args)), args, strict=True):
            _attempt(op, name, adapter.describe, x)
        raise
    key = described, static_key(op.name, static) if static else ()
    try:
        call = op._bound.get(key)
    except TypeError:  # symbolic sizes do not hash
        return adapter, _specialise(op, described, static), arrays
    return adapter, call or remember(op._bound, key, _specialise(op, described, static)), arrays


def _attempt(op: Op, name: str, action: Any, x: Any) -> Any:
    try:
        return None if x is None else action(x)
    except ConversionError as error:
        raise ArgumentError(f"{op.name}: input '{name}': {error}") from None


def _specialise(op: Op, described: Sequence[Any], static: Mapping[str, Any]) -> Primal:
    devices = {}
    for name, item in zip(op._signature.names(len(described)), described, strict=True):
        if item is None:
            continue
        if not is_supported(item[1]):
            raise ArgumentError(
                f"{op.name}: input '{name}' has dtype {item[1]}. Cast it to a boolean, integer, "
                "float (16 to 64 bits) or complex dtype."
            )
        if item[2] is not None:
            devices[name] = item[2]
    if len(set(devices.values())) > 1:
        places = ", ".join(f"'{name}' on {device}" for name, device in devices.items())
        raise ArgumentError(
            f"{op.name}: the inputs are on different devices: {places}. Move them to one."
        )
    call = op._specialise([item and Spec(item[0], item[1]) for item in described], dict(static))
    for device in set(devices.values()) - {"meta"}:
        call.require(device.partition(":")[0])
    return call


def _unify(op: Op, args: Sequence[Any]) -> tuple[Adapter, list[Any]]:
    """Make numbers, and arrays that a framework takes as its own, arrays of that framework."""
    names = op._signature.names(len(args))
    owners: dict[int, Adapter] = {}
    for i, x in enumerate(args):
        if x is None or isinstance(x, int | float | complex | np.number | np.bool_):
            continue
        if (owner := adapter_of(x)) is None:
            raise ArgumentError(
                f"{op.name}: input '{names[i]}' is a {type(x).__name__}. Pass an array, a number "
                "or None. For a constant, give the op a keyword-only parameter."
            )
        owners[i] = owner
    if all(x is None for x in args):
        raise ArgumentError(f"{op.name}: every input is absent. Pass at least one array.")
    inputs = list(args)
    if not owners:
        first = next(i for i, x in enumerate(args) if x is not None)
        inputs[first] = np.asarray(args[first], _scalar_dtype(args[first], _own_float(args[first])))
        return _unify(op, inputs)
    lead = min(owners, key=lambda i: isinstance(args[i], np.ndarray))
    adapter = owners[lead]
    for i, owner in owners.items():
        if owner is not adapter:
            inputs[i] = _attempt(op, names[i], adapter.admit, args[i])
        if inputs[i] is None:
            raise ArgumentError(
                f"{op.name}: input '{names[lead]}' belongs to {adapter.name}, but '{names[i]}' to "
                f"{owner.name}. Use one framework; adbridge.convert(x, {adapter.name!r}) carries "
                "values across, without their gradient."
            )
    dtypes = [_attempt(op, names[i], adapter.describe, inputs[i])[1] for i in owners]
    real = _widest_real(dtypes)
    for i, x in enumerate(args):
        if x is not None and i not in owners:
            dtype = _scalar_dtype(x, adapter.default_float() if real is None else real)
            inputs[i] = adapter.scalar(
                x.item() if isinstance(x, np.generic) else x, dtype, inputs[lead]
            )
    return adapter, inputs


def _own_float(number: Any) -> DType:
    own = _widest_real([np.asarray(number).dtype])
    return np.dtype(float) if own is None else own


def _widest_real(dtypes: Sequence[DType]) -> DType | None:
    reals = [np.finfo(d).dtype if d.kind == "c" else d for d in dtypes if is_inexact(d)]
    return max(reals, key=lambda dtype: dtype.itemsize, default=None)


def _scalar_dtype(number: Any, real: DType) -> DType:
    if isinstance(number, bool | np.bool_):
        return np.dtype(bool)
    if isinstance(number, complex | np.complexfloating):
        return np.dtype(np.complex128 if real.itemsize == 8 else np.complex64)
    return real
