"""An NVIDIA Warp kernel as an op. Its adjoint launch is a pullback in the passed-in style."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from .._base.errors import ArgumentError, RuleError
from .._base.masks import spread
from .._base.memory import address_of, device_of, namespace, require
from .._base.signature import REQUIRED, Signature, SpecFunction, place_of
from .._base.spec import Array, Spec, is_inexact, spec_of
from .._base.static import remember, static_key
from .._calls.results import as_list
from .._calls.rule import Rule
from .._ops.declaration import Declaration
from .._ops.op import Op, definition_of
from .._ops.python_kernel import PythonKernel
from ._adjoint_check import find_mismatch


def from_warp(
    kernel: Any,
    *,
    out: Callable[..., Any],
    dim: Any,
    outputs: int = 1,
    check: bool = True,
    **options: Any,
) -> Op:
    """An op from a Warp kernel, whose last `outputs` arrays are its results.

    Its other parameters are keyword arguments. `dim` is a constant, or a function like `out=`.
    With `check`, the first backward of each signature raises if the adjoint is clearly wrong.
    """
    launcher = _Launcher(kernel, dim, outputs, check)
    signature = Signature(
        dict.fromkeys(launcher.inputs, REQUIRED),
        dict.fromkeys(launcher.numbers, REQUIRED),
        ("out",),
    )
    module, place = sys._getframe(1).f_globals.get("__name__", "__main__"), place_of(kernel.func)
    declaration = Declaration(module, kernel.key, out=out, **options)
    made = declaration.make(PythonKernel(Rule(launcher.forward, signature, place), declaration))
    # Without an adjoint, Warp's launch would leave the gradients zero.
    if (kernel.module.options | kernel.options).get("enable_backward", True):
        adjoint = Rule(launcher.adjoint, signature, place, consumes=True)
        definition_of(made).rules.attach("pullback", adjoint)
    return made


def _is_capturing(x: Array) -> bool:
    """A CUDA graph cannot hold the check, which reads values on the host."""
    return device_of(x) != "cpu" and namespace(x).cuda.get_current_stream().is_capturing()


class _Launcher:
    def __init__(self, kernel: Any, dim: Any, outputs: int, check: bool) -> None:
        self.wp = wp = require("warp", "adbridge.from_warp")
        if not isinstance(kernel, wp.Kernel):
            raise ArgumentError(f"adbridge.from_warp takes a @wp.kernel, not {kernel!r}.")
        self.kernel, self.check = kernel, check
        self._checked: dict[Hashable, bool] = {}
        self.types = {arg.label: arg.type for arg in kernel.adj.args}
        arrays = [name for name, kind in self.types.items() if hasattr(kind, "ndim")]
        if not 0 < outputs < len(arrays):
            raise RuleError(
                f"{kernel.key}: outputs={outputs} must leave inputs and outputs among {arrays}."
            )
        self.inputs, self.outputs = arrays[:-outputs], arrays[-outputs:]
        self.numbers = [name for name in self.types if name not in arrays]
        self.dim = SpecFunction(dim, "dim", kernel.key) if callable(dim) else lambda *_: dim

    def forward(self, *inputs: Array, out: Any, **static: Any) -> None:
        self._launch([*inputs, *as_list(out)], None, static)

    def adjoint(self, *inputs: Any, out: Any, **static: Any) -> None:
        duals = [*inputs, *as_list(out)]
        grads = [x.grad if is_inexact(x.dtype) else None for x in duals]
        values = [x.value for x in duals]
        self._launch(values, grads, static)
        for i, x in enumerate(inputs):
            if self.check and x.active and not _is_capturing(values[0]):
                key = i, *map(spec_of, values), static_key(self.kernel.key, static)
                if key not in self._checked:
                    self._check(i, values[: len(inputs)], values[len(inputs) :], static)
                    remember(self._checked, key, True)

    def _check(
        self, i: int, inputs: list[Array], outputs: list[Array], static: Mapping[str, Any]
    ) -> None:
        xp = namespace(inputs[0])

        def run(x: Array) -> list[Array]:
            arrays = [*inputs[:i], x, *inputs[i + 1 :], *map(xp.zeros_like, outputs)]
            self._launch(arrays, None, static)
            return arrays

        def results(x: Array) -> list[Array]:
            return [y for y in run(x)[len(inputs) :] if is_inexact(y.dtype)]

        def gradient(x: Array, cotangents: Sequence[Array]) -> Array:
            arrays, floats = run(x), [is_inexact(y.dtype) for y in outputs]
            grads = [xp.zeros_like(y) if is_inexact(y.dtype) else None for y in inputs]
            self._launch(arrays, [*grads, *spread(cotangents, floats)], static)
            return grads[i]

        if found := find_mismatch(inputs[i], results, gradient):
            raise RuleError(
                f"{self.kernel.key}: Warp's adjoint for '{self.inputs[i]}' is wrong. It gives a "
                f"slope of {found.by_adjoint:.4g}, and finite differences give "
                f"{found.by_differences:.4g}. Warp does not replay a loop of run-time length, so "
                "the cause is most often a variable that such a loop overwrites, or that is used "
                "after it. Move the loop into a @wp.func, give it a constant length, or attach "
                "your own pullback with override=True. check=False turns this test off."
            )

    def _launch(
        self,
        arrays: Sequence[Array],
        grads: Sequence[Array | None] | None,
        static: Mapping[str, Any],
    ) -> None:
        names = self.inputs + self.outputs
        if len(arrays) != len(names):
            raise RuleError(
                f"{self.kernel.key}: out= must declare {self.outputs}. Or set outputs=."
            )
        device = self.wp.get_device(device_of(arrays[0]))

        def arguments(given: Sequence[Array | None], numbers: Mapping[str, Any]) -> list[Any]:
            lent = {
                n: x if x is None else self._lend(n, x, device)
                for n, x in zip(names, given, strict=True)
            }
            return [(lent | dict(numbers))[name] for name in self.types]

        options: dict[str, Any] = {"device": device, "record_tape": False}
        if device.is_cuda:
            pointer = namespace(arrays[0]).cuda.get_current_stream().ptr
            options["stream"] = self.wp.Stream(device, cuda_stream=pointer)
        if grads is not None:
            options |= {"adjoint": True, "adj_inputs": arguments(grads, static)}
        dim = self.dim([spec_of(x) for x in arrays[: len(self.inputs)]], static)
        self.wp.launch(self.kernel, dim, arguments(arrays, static), **options)

    def _lend(self, name: str, x: Array, device: Any) -> Any:
        kind = self.types[name]
        element = tuple(getattr(kind.dtype, "_shape_", ()))
        scalar = np.dtype(
            self.wp.dtype_to_numpy(getattr(kind.dtype, "_wp_scalar_type_", kind.dtype))
        )
        if (
            x.dtype != scalar
            or x.ndim != kind.ndim + len(element)
            or x.shape[kind.ndim :] != element
        ):
            raise ArgumentError(
                f"{self.kernel.key}: '{name}' is {Spec(x.shape, x.dtype)}. Pass {scalar} with "
                f"{kind.ndim} axes" + (f", and then {element}." if element else ".")
            )
        return self.wp.array(
            ptr=address_of(x), dtype=kind.dtype, shape=x.shape[: kind.ndim], device=device
        )
