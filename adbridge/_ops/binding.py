"""From a user's arguments to an adapter, a call and its arrays. All argument checks are here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._base.errors import ArgumentError, ConversionError
from .._base.spec import Array, DType, Spec, is_inexact, is_supported
from .._base.static import remember, static_key
from .._calls.rule_call import RuleCall
from .._frameworks.adapter import Adapter
from .._frameworks.dispatch import adapter_of
from .definition import Definition


def bind_arguments(
    definition: Definition, args: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[Adapter, RuleCall, Sequence[Array]]:
    """Check a call. The arrays are the inputs that are present, all of one framework."""
    signature, owner = definition.signature, definition.op.name
    if definition.parent is None:
        args, keywords = definition.implementation.flatten(args, keywords)
    static = keywords
    if len(args) != len(signature.inputs) or keywords.keys() != signature.static.keys():
        args, static = signature.bind(owner, args, keywords)
    adapter = adapter_of(args[0]) if args else None
    arrays = args
    if adapter is None or (len(args) > 1 and any([adapter_of(x) is not adapter for x in args])):
        adapter, args = _unify(definition, args)
        arrays = [x for x in args if x is not None]
    try:
        described = tuple([None if x is None else adapter.describe(x) for x in args])
    except ConversionError:
        for name, x in zip(signature.names(len(args)), args, strict=True):
            _attempt(owner, name, adapter.describe, x)
        raise
    key = described, static_key(owner, static) if static else ()
    try:
        call = definition.bound.get(key)
    except TypeError:  # symbolic sizes do not hash
        return adapter, _specialise(definition, described, static), arrays
    return (
        adapter,
        call or remember(definition.bound, key, _specialise(definition, described, static)),
        arrays,
    )


def _attempt(owner: str, name: str, action: Any, x: Any) -> Any:
    try:
        return None if x is None else action(x)
    except ConversionError as error:
        raise ArgumentError(f"{owner}: input '{name}': {error}") from None


def _specialise(
    definition: Definition, described: Sequence[Any], static: Mapping[str, Any]
) -> RuleCall:
    owner, devices = definition.op.name, {}
    for name, item in zip(definition.signature.names(len(described)), described, strict=True):
        if item is None:
            continue
        if not is_supported(item[1]):
            raise ArgumentError(
                f"{owner}: input '{name}' has dtype {item[1]}. Cast it to a boolean, integer, "
                "float (16 to 64 bits) or complex dtype."
            )
        if item[2] is not None:
            devices[name] = item[2]
    if len(set(devices.values())) > 1:
        places = ", ".join(f"'{name}' on {device}" for name, device in devices.items())
        raise ArgumentError(
            f"{owner}: the inputs are on different devices: {places}. Move them to one."
        )
    call = definition.specialise(
        [item and Spec(item[0], item[1]) for item in described], dict(static)
    )
    for device in set(devices.values()) - {"meta"}:
        call.require(device.partition(":")[0])
    return call


def _unify(definition: Definition, args: Sequence[Any]) -> tuple[Adapter, list[Any]]:
    """Make numbers, and arrays that a framework takes as its own, arrays of that framework."""
    owner, names = definition.op.name, definition.signature.names(len(args))
    adapters: dict[int, Adapter] = {}
    for i, x in enumerate(args):
        if x is None or isinstance(x, int | float | complex | np.number | np.bool_):
            continue
        if (found := adapter_of(x)) is None:
            raise ArgumentError(
                f"{owner}: input '{names[i]}' is a {type(x).__name__}. Pass an array, a number "
                "or None. For a constant, give the op a keyword-only parameter."
            )
        adapters[i] = found
    if all(x is None for x in args):
        raise ArgumentError(f"{owner}: every input is absent. Pass at least one array.")
    inputs = list(args)
    if not adapters:
        first = next(i for i, x in enumerate(args) if x is not None)
        usual = _scalar_dtype(args[first], _own_float(args[first]))
        inputs[first] = np.asarray(args[first], _declared(definition, first, args, {}, usual))
        return _unify(definition, inputs)
    lead = min(adapters, key=lambda i: isinstance(args[i], np.ndarray))
    adapter = adapters[lead]
    for i, other in adapters.items():
        if other is not adapter:
            inputs[i] = _attempt(owner, names[i], adapter.admit, args[i])
        if inputs[i] is None:
            raise ArgumentError(
                f"{owner}: input '{names[lead]}' belongs to {adapter.name}, but '{names[i]}' to "
                f"{other.name}. Use one framework; adbridge.convert(x, {adapter.name!r}) carries "
                "values across, without their gradient."
            )
    specs = {i: Spec(*_attempt(owner, names[i], adapter.describe, inputs[i])[:2]) for i in adapters}
    real = _widest_real([x.dtype for x in specs.values()])
    for i, x in enumerate(args):
        if x is not None and i not in adapters:
            usual = _scalar_dtype(x, adapter.default_float() if real is None else real)
            dtype = _declared(definition, i, args, specs, usual)
            inputs[i] = adapter.scalar(
                x.item() if isinstance(x, np.generic) else x, dtype, inputs[lead]
            )
    return adapter, inputs


def _declared(
    definition: Definition, index: int, args: Sequence[Any], specs: Mapping[int, Spec], usual: DType
) -> DType:
    arrays = [*map(specs.get, range(len(args)))]
    dtype = definition.implementation.number_dtype(index, args[index], arrays)
    return usual if dtype is None else dtype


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
