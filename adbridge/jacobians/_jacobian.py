"""Dense Jacobians, and sparse ones in a pass for each colour."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from .._base.errors import ArgumentError, ConversionError
from .._base.memory import namespace, require
from .._base.spec import Array, Spec, epsilon
from .._frameworks.calculus import Function
from .._frameworks.convert import convert
from .._ops.python_kernel import op
from ._passes import Passes, modes_for
from ._patterns import BlockDiagonal, SparsityError, as_pattern, colour_columns, fewest_colours

_CHUNK = 1 << 23
"""Seeds pass in stacks of about this many elements, which bounds the memory of intermediates."""


def jacobian(f: Function, x: Array, *, mode: str | None = None, sparsity: Any = None) -> Array:
    """The Jacobian of `f` at `x`, of shape `f(x).shape + x.shape`, in the framework of `x`.

    With `sparsity`, it is `prepare_jacobian(...)(x)`.
    """
    if sparsity is not None:
        return prepare_jacobian(f, x, sparsity=sparsity, mode=mode)(x)
    passes = Passes("adbridge.jacobian", f, x)
    _require_room(passes)
    modes = modes_for(passes.who, mode, passes.source.size < passes.target.size)
    return passes.first_that_works(modes, lambda chosen: _dense(passes, chosen))


def _require_room(passes: Passes) -> None:
    needed = passes.source.size * passes.target.size * passes.source.dtype.itemsize
    platform, _, index = (passes.adapter.describe(passes.x)[2] or "cpu").partition(":")
    room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if platform == "cuda":
        room = (
            require("cupy", "A Jacobian on a GPU")
            .cuda.Device(int(index.partition(",")[0]))
            .mem_info[1]
        )
    if 2 * needed > room:  # its parts, and then the whole
        raise ArgumentError(
            f"{passes.who}: a dense {passes.target.size} x {passes.source.size} Jacobian takes "
            f"{needed / 2**30:.0f} GiB, twice over, and the device has {room / 2**30:.0f}. "
            "Give its pattern with sparsity=."
        )


def _stacks(passes: Passes, mode: str, colours: Array, count: int, size: int) -> Iterator[Array]:
    """The results of `count` passes, in stacks. `size` is that of the larger side."""
    step = max(1, _CHUNK // size)
    for start in range(0, count, step):
        chosen = passes.calculus.constant(
            np.arange(start, min(start + step, count), dtype=np.int32), passes.x
        )
        yield passes.run(mode, passes.indicators(mode, colours, chosen))


def _unit_passes(passes: Passes, mode: str) -> Iterator[Array]:
    sizes = passes.source.size, passes.target.size
    count = sizes[mode == "reverse"]
    own = passes.calculus.constant(np.arange(count, dtype=np.int32), passes.x)
    return _stacks(passes, mode, own, count, max(sizes))


def _dense(passes: Passes, mode: str) -> Array:
    shape = passes.target.shape + passes.source.shape
    if 0 in shape:
        return passes.calculus.constant(np.zeros(shape, passes.source.dtype), passes.x)
    flat = passes.xp.concatenate(list(_unit_passes(passes, mode)))
    return (flat.T if mode == "forward" else flat).reshape(shape)


def _nearby(passes: Passes, seed: int) -> Passes:
    """The same function at a random point close by, where chance zeros are no longer zero."""
    x = passes.calculus.stop(passes.x)
    noise = np.random.default_rng(seed).uniform(-0.01, 0.01, passes.source.shape)
    shift = passes.calculus.constant(noise.astype(passes.source.dtype), x)
    return Passes(passes.who, passes.f, x + shift * (abs(x) + 1))


def _on_host(passes: Passes, array: Array) -> Array:
    try:
        return convert(passes.calculus.stop(array), "numpy").astype(np.float64)
    except ConversionError:
        raise ArgumentError(
            f"{passes.who}: a pattern is detected on real values. Call prepare_jacobian outside "
            "jit and other transforms; its result can be called inside them."
        ) from None


def _detect(passes: Passes, mode: str | None) -> Any:
    sparse = require("scipy.sparse", "A sparse Jacobian")

    def nonzeros(at: Passes, chosen: str) -> Any:
        stacks = (abs(_on_host(at, stack)) > 0 for stack in _unit_passes(at, chosen))
        found = sparse.vstack([sparse.csr_array(stack) for stack in stacks])
        return found.T if chosen == "forward" else found

    points = passes, _nearby(passes, 1), _nearby(passes, 2)
    modes = modes_for(passes.who, mode, passes.source.size < passes.target.size)
    return passes.first_that_works(modes, lambda chosen: sum(nonzeros(at, chosen) for at in points))


class _Colouring:
    """A pattern's non-zeros from one pass for each colour, in one mode."""

    def __init__(self, passes: Passes, pattern: Any, mode: str) -> None:
        self.mode, self._pattern = mode, pattern
        seeded, read = pattern.tocoo().coords[:: -1 if mode == "forward" else 1]
        colours = colour_columns(pattern if mode == "forward" else pattern.T.tocsr())
        self.count = int(colours.max(initial=0)) + 1
        self._colours, *self._places = (
            passes.calculus.constant(part.astype(np.int32), passes.x)
            for part in (colours, colours[seeded], read)
        )
        dtype = passes.adapter.spec(passes.like_seeds(mode)).dtype
        seed = np.random.default_rng(0).uniform(-1, 1, len(colours)).astype(dtype)
        weights = np.zeros((self.count, pattern.shape[mode == "reverse"]), dtype)
        weights[colours[seeded], read] = seed[seeded]
        self._seed, self._weights = (passes.calculus.constant(x, passes.x) for x in (seed, weights))

    def values(self, passes: Passes, check: bool, waits: bool = False) -> Array:
        """With `check`, one more pass, with a random seed, must agree with them. On a GPU, JAX
        raises that only where the values are used, unless this `waits`."""
        xp, stop = passes.xp, passes.calculus.stop
        stacks = _stacks(passes, self.mode, self._colours, self.count, max(self._pattern.shape))
        found = xp.concatenate(list(stacks))
        values = found[tuple(self._places)]
        if not check:
            return values
        true, found = stop(passes.run(self.mode, self._seed[None]))[0], stop(found)
        error, scale = abs(true - (found * self._weights).sum(0)), abs(found).sum(0)
        eps = max(epsilon(passes.source.dtype), epsilon(passes.target.dtype))
        line = "row" if self.mode == "forward" else "column"
        if waits:
            with suppress(ArgumentError):  # under `jit` there is nothing to wait for
                on_host = (_on_host(passes, x) for x in (error, scale))
                _zero_if_small(*on_host, eps=eps, line=line)
                return values
        return values + _zero_if_small(error, scale, eps=eps, line=line)


@op(out=lambda error, _: Spec((), error.dtype), name="adbridge.prepare_jacobian")
def _zero_if_small(error: Array, scale: Array, out: Array, *, eps: float, line: str) -> None:
    """An op, so that it raises under every transform."""
    xp = namespace(error)
    largest = xp.where(xp.isfinite(scale), scale, 0).max() if scale.size else 0
    if (wrong := xp.flatnonzero(error > eps**0.6 * scale + 10 * eps * largest)).size:
        raise SparsityError(
            f"adbridge.prepare_jacobian: {line} {int(wrong[0])} of the Jacobian has a non-zero "
            f"that 'sparsity' leaves out ({wrong.size} {line}s do). Widen it. 'detect' sees only "
            "what is non-zero near its own x, so add up the patterns that it finds at several."
        )


class PreparedJacobian:
    """Call it with a new `x`. `mode` and `passes` say what that costs; `pattern` is SciPy CSR."""

    def __init__(self, f: Function, x: Array, sparsity: Any, mode: str | None) -> None:
        passes = Passes("adbridge.prepare_jacobian", f, x)
        self._f, self._spec, self._adapter = f, passes.source, passes.adapter
        self._colouring: _Colouring | None = None
        self.pattern = None
        if sparsity is None:
            _require_room(passes)
            modes = modes_for(passes.who, mode, passes.source.size < passes.target.size)
            self.mode = passes.first_that_works(modes, passes.tried)
            self.passes = (passes.source if self.mode == "forward" else passes.target).size
            return
        if isinstance(sparsity, str) and sparsity == "detect":
            sparsity = _detect(passes, mode)
        self.pattern = pattern = as_pattern(passes.who, sparsity, passes.source, passes.target)
        modes = modes_for(
            passes.who, mode, fewest_colours(pattern) <= fewest_colours(pattern.T.tocsr())
        )
        self.mode = passes.first_that_works(modes, passes.tried)
        self._colouring = colouring = _Colouring(passes, pattern, self.mode)
        self.passes = colouring.count
        for at in passes, _nearby(passes, 0):
            colouring.values(at, check=True, waits=True)
        self._assemble: Function
        if isinstance(sparsity, BlockDiagonal):
            self._assemble = lambda values: values.reshape((-1, *sparsity.shape))
        else:
            self._assemble = passes.calculus.sparse(pattern, x)

    def __call__(self, x: Array, *, check: bool = True) -> Any:
        """One more pass tests the pattern at this `x`, unless `check=False`."""
        passes = Passes("a prepared Jacobian", self._f, x)
        if passes.adapter is not self._adapter or passes.source != self._spec:
            raise ArgumentError(
                f"{passes.who}: 'x' is {passes.adapter.name} {passes.source}, but it was prepared "
                f"for {self._adapter.name} {self._spec}. Prepare it again."
            )
        if self._colouring is None:
            return _dense(passes, self.mode)
        return self._assemble(self._colouring.values(passes, check))


def prepare_jacobian(
    f: Function, x: Array, *, sparsity: Any = None, mode: str | None = None
) -> PreparedJacobian:
    """Choose the mode, and colour and check the pattern, once for all arrays like `x`."""
    return PreparedJacobian(f, x, sparsity, mode)
