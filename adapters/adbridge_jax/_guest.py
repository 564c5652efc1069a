"""JAX as the source of a function, for `adbridge.from_jax`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from adbridge import Spec, convert
from adbridge.adapter import Adapter, Array, Guest, map_leaves, pick, spread

Flat = Callable[..., Sequence[Array]]


def _conjugated(arrays: Sequence[Array]) -> list[Array]:
    return [x.conj() for x in arrays]


@jax.jit
def _pull(pull: Any, cotangents: list[Array]) -> list[Array]:
    return _conjugated(pull(_conjugated(cotangents)))


class JaxGuest(Guest):
    name = "JAX"
    has_state = False  # its random keys are inputs

    def __init__(self, adapter: Adapter, traceable: bool) -> None:
        self._adapter, self._traceable = adapter, traceable

    def enter(self, array: Array) -> Array:
        return convert(array, "jax")

    def leave(self, x: Array) -> Array:
        return self._adapter.lend(x)

    def infer(self, f: Callable[..., Any], inputs: Sequence[Spec]) -> Any:
        for x in inputs:
            self._adapter.adopt(np.empty(0, x.dtype))  # refuses what JAX would narrow
        found = jax.eval_shape(
            f, *(jax.ShapeDtypeStruct(tuple(map(int, x.shape)), x.dtype) for x in inputs)
        )
        return map_leaves(lambda y, _: Spec(y.shape, y.dtype), found)

    def compiled(self, f: Any) -> Any:
        return jax.jit(f) if self._traceable else f

    def recorder(
        self, f: Flat, inexact: Sequence[bool], wanted: Sequence[bool]
    ) -> Callable[..., Any]:
        @self.compiled
        def linearised(*args: Array) -> Any:
            def of_floats(*floats: Array) -> Any:
                given = zip(args, spread(floats, inexact), strict=True)
                results = f(*(x if varying is None else varying for x, varying in given))
                return pick(results, wanted), results

            return jax.vjp(of_floats, *pick(args, inexact), has_aux=True)[1:]

        def record(*args: Array) -> Any:
            pull, results = linearised(*args)
            return results, lambda cotangents: _pull(pull, cotangents)

        return record

    def vjp(self, f: Flat, primals: Sequence[Array], seeds: Sequence[Array]) -> Sequence[Array]:
        return _conjugated(jax.vjp(f, *primals)[1](_conjugated(seeds)))

    def jvp(self, f: Flat, primals: Sequence[Array], seeds: Sequence[Array]) -> Sequence[Array]:
        return jax.jvp(f, primals, seeds)[1]

    def batched(
        self, f: Flat, mapped: Sequence[bool], args: Sequence[Array]
    ) -> Sequence[Array] | None:
        if not self._traceable:
            return None
        return jax.vmap(jax.jit(f), tuple(0 if m else None for m in mapped))(*args)

    def copies(self) -> Iterator[str]:
        yield "inputs that are not dense or not aligned to 64 bytes: JAX cannot share them"
        yield "results and gradients: JAX's arrays are immutable"
