"""The containers in JAX's registry, and random keys."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax

from adbridge import ConversionError, convert
from adbridge.adapter import Container, adapter_of


@dataclass(frozen=True)
class KeyData:
    """A random key whose bits are a Spec, or an array that another framework is tracing."""

    data: Any
    implementation: Any


def open_container(x: Any) -> Container | None:
    """No other library has a key's dtype, so a key is a container of its bits."""
    if isinstance(x, jax.Array):
        if not jax.numpy.issubdtype(x.dtype, jax.dtypes.prng_key):
            return None
        x = KeyData(jax.random.key_data(x), jax.random.key_impl(x))
    if isinstance(x, KeyData):
        return Container([""], [x.data], partial(_key, x.implementation), str(x.implementation))
    children, definition = jax.tree_util.tree_flatten_with_path(x, is_leaf=lambda y: y is not x)
    if jax.tree_util.treedef_is_leaf(definition) and children:
        return None
    labels = [_label(step) for (step,), _ in children]
    rebuild = partial(jax.tree_util.tree_unflatten, definition)
    return Container(labels, [child for _, child in children], rebuild, definition)


def _label(step: Any) -> str:
    return f"[{step.key}]" if isinstance(step, jax.tree_util.FlattenedIndexKey) else str(step)


def _key(implementation: Any, children: list[Any]) -> Any:
    (data,) = children
    try:
        if not isinstance(data, jax.Array) and adapter_of(data):
            data = convert(data, "jax", copy=True)
    except ConversionError:
        pass
    if isinstance(data, jax.Array):
        return jax.random.wrap_key_data(data, impl=implementation)
    return KeyData(data, implementation)
