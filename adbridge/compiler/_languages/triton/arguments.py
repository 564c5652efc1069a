"""A Triton launch's arguments, split as Triton splits them: into constants, which it compiles in,
and the numbers and arrays that it passes. A tuple or a descriptor counts as its parts."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...._base.errors import ArgumentError
from ..._abi.ttir import BYTE_FLOATS, TYPES

_DTYPES = {name: dtype for dtype, name in TYPES.items()} | {"i1": "bool"}


class Split:
    def __init__(self, owner: str, jit: Any, arguments: Mapping[str, Any]) -> None:
        self._owner = owner
        self.constants: dict[tuple[int, ...], Any] = {}
        """By their paths, which start with the parameter's position."""
        self.kinds: dict[str, str] = {}
        """The dtype of each part that is passed, after a * for an array."""
        self.passed: dict[str, Any] = {}
        self.paths: dict[str, tuple[int, ...]] = {}
        """Of the parts whose code may depend on whether they are multiples of 16."""
        self._has_descriptors = False
        self.signature = {
            p.name: self._constant((at,), arguments[p.name], p.name)
            if p.is_constexpr
            else self._part((at,), arguments[p.name], p.name, p)
            for at, p in enumerate(jit.params)
        }

    @property
    def obstacle(self) -> str:
        """Why a launch cannot pass these parts to Triton's own code."""
        if any(kind[1:] in BYTE_FLOATS for kind in self.kinds.values()):
            return "it has 8-bit floats"
        return "it is given a tensor descriptor" * self._has_descriptors

    def _constant(self, path: tuple[int, ...], x: Any, name: str) -> str:
        if _dtype_of(x):
            raise ArgumentError(f"{self._owner}: '{name}' is a tl.constexpr. Pass no array for it.")
        self.constants[path] = _plain(x)
        return "constexpr"

    def _pass(self, name: str, x: Any, dtype: str, star: str = "") -> str:
        self.kinds[name], self.passed[name] = star + dtype, x
        return star + TYPES[dtype]

    def _part(self, path: tuple[int, ...], x: Any, name: str, parameter: Any) -> Any:
        """Gives its type. As in Triton's own launches, `None` and the integer 1 are constants."""
        x, kind = x.item() if isinstance(x, np.generic) else x, type(x).__name__
        annotated = _DTYPES.get(parameter.annotation_type)
        is_one = type(x) is int and x == 1 and not (parameter.do_not_specialize or annotated)
        if x is None or is_one or kind in ("constexpr", "JITFunction", "dtype"):
            return self._constant(path, x, name)
        if not (parameter.do_not_specialize or parameter.do_not_specialize_on_alignment):
            self.paths[name] = path
        if isinstance(x, numbers.Real):
            return self._pass(name, x, annotated or _number_type(x))
        if isinstance(x, tuple):
            parts = [self._part((*path, i), y, f"{name}[{i}]", parameter) for i, y in enumerate(x)]
            return type(x)(*parts) if hasattr(x, "_fields") else tuple(parts)
        if kind == "TensorDescriptor":
            return self._descriptor(x, name)
        if (dtype := _dtype_of(x)) in TYPES:
            return self._pass(name, _reinterpreted(x, dtype), dtype, "*")
        shown = f"{dtype}{[*x.shape]}" if dtype else repr(x)
        raise ArgumentError(
            f"{self._owner}: '{name}' cannot be {shown}. Pass a number, None, a tuple "
            "or an array of real numbers; anything else must be a tl.constexpr."
        )

    def _descriptor(self, x: Any, name: str) -> str:
        """Triton passes the shape and the strides twice."""
        self._has_descriptors = True
        element = self._pass(name, x.base, _dtype_of(x.base), "*")[1:]
        flags = [x.padding == "nan", *[False] * hasattr(x, "round_f32_to_tf32")]
        groups = [("int64", [*x.shape, *x.strides]), ("bool", flags)]
        groups += [("int32", x.shape), ("int64", x.strides)]
        for i, (dtype, number) in enumerate((t, n) for t, group in groups for n in group):
            self._pass(f"{name}[{i}]", number, dtype)
        return f"tensordesc<{element}{[*x.block_shape]}>"


def _dtype_of(x: Any) -> str:
    """By NumPy's name; empty unless it is an array of any library's, or a Spec."""
    if not (hasattr(x, "dtype") and hasattr(x, "shape")) or isinstance(x, np.generic):
        return ""
    name = str(x.dtype).removeprefix("torch.")
    return _DTYPES.get(name, "bool" if name == "int1" else name)


def _reinterpreted(x: Any, dtype: str) -> Any:
    """What `triton.reinterpret` wraps is one of PyTorch's tensors."""
    if type(x).__name__ != "TensorWrapper":
        return x
    wanted = getattr(sys.modules["torch"], dtype)
    return x.base if x.base.dtype == wanted else x.base.view(wanted)


def _plain(x: Any) -> Any:
    if type(x).__name__ == "constexpr":
        return _plain(x.value)
    return tuple(x) if isinstance(x, list) else x.item() if isinstance(x, np.generic) else x


def _number_type(x: Any) -> str:
    if isinstance(x, bool) or not isinstance(x, int):
        return "bool" if isinstance(x, bool) else "float32"
    return "int32" if -(2**31) <= x < 2**31 else "int64" if x < 2**63 else "uint64"
