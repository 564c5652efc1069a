"""A function at a point, through which stacks of seeds pass in either mode."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

from .._base.errors import ArgumentError
from .._base.spec import Array, Spec
from .._frameworks.calculus import Function
from .._frameworks.dispatch import adapter_of

T = TypeVar("T")
MODES = ("forward", "reverse")


class Passes:
    def __init__(self, who: str, f: Function, x: Array) -> None:
        adapter = adapter_of(x)
        if adapter is None or adapter.calculus is None:
            raise ArgumentError(f"{who}: 'x' is a {type(x).__name__}. Pass one array.")
        if not callable(f):
            raise ArgumentError(f"{who}: 'f' is a {type(f).__name__}. Pass an op or a function.")
        if _needs_out(f):
            raise ArgumentError(
                f"{who}: 'f' writes into `out`. Make it an op with @adbridge.op(out=...), and "
                "give it a rule."
            )
        self.who, self.f, self.x, self.adapter = who, f, x, adapter
        self.calculus, self.xp = adapter.calculus, adapter.calculus.namespace(x)
        self.source = self._real(x, "'x'")

    def _real(self, x: Any, what: str) -> Spec:
        spec = self.adapter.spec(x) if hasattr(x, "dtype") else None
        if spec is None or spec.dtype.kind in "biuc":
            raise ArgumentError(
                f"{self.who}: {what} is {spec or f'a {type(x).__name__}'}, but must be one array "
                "of real floats. Cast integers; stack several arrays, or real and imaginary parts."
            )
        return spec

    @cached_property
    def _recorded(self) -> tuple[Array, Function]:
        def checked(x: Array) -> Array:
            self._real(y := self.f(x), "f(x)")
            return y

        return self.calculus.pullbacks(checked, self.x)

    @property
    def value(self) -> Array:
        return self._recorded[0]

    @property
    def target(self) -> Spec:
        return self.adapter.spec(self.value)

    def like_seeds(self, mode: str) -> Array:
        return self.x if mode == "forward" else self.value

    def run(self, mode: str, seeds: Array) -> Array:
        """A stack of seeds, each of any shape with the right size, to a stack of flat results."""
        through = (
            self.calculus.pushforwards(self.f, self.x) if mode == "forward" else self._recorded[1]
        )
        seeds = seeds.reshape((seeds.shape[0], *self.like_seeds(mode).shape))
        found = through(seeds)
        return found.reshape((seeds.shape[0], self.adapter.spec(found).size // seeds.shape[0]))

    def indicators(self, mode: str, colours: Array, chosen: Array) -> Array:
        """A seed for each `chosen` colour: 1 where an element has that colour, else 0."""
        zero = self.xp.zeros_like(self.calculus.stop(self.like_seeds(mode)).reshape(-1)[:1])
        return self.xp.where(colours == chosen[:, None], zero + 1, zero)

    def tried(self, mode: str) -> str:
        """`mode`, once a pass in it has worked."""
        self.run(mode, self.calculus.stop(self.like_seeds(mode))[None])
        return mode

    def first_that_works(self, modes: Sequence[str], attempt: Callable[[str], T]) -> T:
        """The frameworks have no one way of saying that a function lacks a mode."""
        preferred, *others = modes
        if not others:
            return attempt(preferred)
        try:
            seed = self.calculus.stop(self.like_seeds(preferred))[None]
            self.calculus.rehearse(lambda seeds: self.run(preferred, seeds), seed)
            return attempt(preferred)
        except (RuntimeError, TypeError, ValueError) as error:
            try:
                return attempt(others[0])
            except (RuntimeError, TypeError, ValueError):
                raise error from None


def _needs_out(f: Function) -> bool:
    out = inspect.signature(f).parameters.get("out") if inspect.isfunction(f) else None
    return out is not None and out.default is out.empty


def modes_for(who: str, mode: str | None, forward_is_cheaper: bool) -> Sequence[str]:
    if mode not in (None, *MODES):
        raise ArgumentError(f"{who}: mode= is 'forward', 'reverse' or None, not {mode!r}.")
    return [mode] if mode else MODES[:: 1 if forward_is_cheaper else -1]
