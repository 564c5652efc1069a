"""The tape, as the Jacobian tools use it. It takes seeds one by one, which needs least memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from adbridge import namespace, tape
from adbridge.adapter import Array, Calculus, on_device_of
from adbridge.tape.extend import changing_operands, constant, is_traced, plain

Function = Callable[[Array], Array]


class TapeCalculus(Calculus):
    def namespace(self, like: Array) -> Any:
        return namespace(tape.Variable(plain(like)))

    def constant(self, values: Array, like: Array) -> Array:
        with on_device_of(plain(like)):
            return namespace(plain(like)).array(values)

    def pushforwards(self, f: Function, x: Array) -> Function:
        stack = self.namespace(x).stack
        return lambda tangents: stack([tape.jvp(f, (x,), (t,))[1] for t in tangents])

    def pullbacks(self, f: Function, x: Array) -> tuple[Array, Function]:
        value, pull = tape.vjp(f, x)
        return value, lambda cotangents: self.namespace(x).stack([pull(g)[0] for g in cotangents])

    def rehearse(self, f: Function, x: Array) -> None:
        """Nothing is compiled later."""

    def stop(self, x: Array) -> Array:
        return constant(x)

    def varies(self, x: Array) -> bool:
        return is_traced(x)

    def with_operands(self, change: Function, f: Function, x: Array) -> Array:
        def changed(x: Array) -> Array:
            with changing_operands(change):
                return f(x)

        return tape.vjp(changed, x)[0]  # so that `x` is traced, and no operation passes by unseen

    def solve(self, a: Array, b: Array) -> Array:
        xp = self.namespace(a)
        try:
            return xp.linalg.solve(a, b[..., None])[..., 0]
        except np.linalg.LinAlgError:  # NumPy gives up on the whole stack; CuPy goes on
            singular = np.linalg.slogdet(a).sign == 0
        found = self.solve(
            xp.where(singular[:, None, None], np.eye(a.shape[-1], dtype=a.dtype), a), b
        )
        return xp.where(singular[:, None], np.nan, found)

    def sparse(self, pattern: Any, like: Array) -> Function:
        if namespace(plain(like)) is np:
            from scipy.sparse import csr_array as make
        else:
            from cupyx.scipy.sparse import csr_matrix as make
        indices, starts = (self.constant(part, like) for part in (pattern.indices, pattern.indptr))
        return lambda values: make((values, indices.copy(), starts.copy()), pattern.shape)
