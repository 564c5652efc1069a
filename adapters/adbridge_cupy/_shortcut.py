"""A quick way for a compiled kernel on NumPy arrays, whose scalars keep changing."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from adbridge import Spec, namespace
from adbridge.adapter import (
    Array,
    Buffers,
    Call,
    Mask,
    RuleCall,
    as_dtype,
    on_device_of,
    remember,
    shared_zeros,
    spec_of,
    spread,
)
from adbridge.tape import extend

Shortcut = Callable[[Sequence[Any], Mapping[str, Any]], Any]
Usual = Callable[[Sequence[Any], Mapping[str, Any]], extend.Primitive]
"""Gives the tape's usual primitive for these arguments."""
_BUFFERS = Buffers.plain(np)


def varying_shortcut(
    call: RuleCall,
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    usual: Usual,
    known: dict[Any, Any],
) -> Shortcut | None:
    """From the second call with arrays like these. It gives `None` where it does not fit."""
    if not (likeness := _likeness(args)):
        return None
    is_traced, revision = any(map(extend.is_traced, args)), call.rules.revision()
    if (key := (np, revision, is_traced, *keywords, *likeness)) not in known:
        remember(known, key, True)
        return None
    inputs = [Spec(*x) for x in likeness]
    if not (known[key] and (run := _Run(call, inputs)).vary) or (
        is_traced and call.saving(inputs) is not call
    ):
        known[key] = False
        return None
    names = {*keywords}

    def shortcut(args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        fits = keywords.keys() == names and _likeness(args) == likeness
        if not (fits and call.rules.revision() == revision):
            return None
        if all([type(x) is np.ndarray for x in args]):
            found = run(args, keywords)
        elif is_traced and run.vary and run.vary(keywords):
            found = extend.apply(_WithKeywords(call, run, keywords, usual), args)
        else:
            return None
        return found and call.pack(found)

    return shortcut


def forgetting(call: Call, args: Sequence[Any], active: Mask) -> tuple[Call, Sequence[Any]]:
    """With zeros that take no memory, in place of the inputs that no derivative reads."""

    def stand_in(x: Any, spec: Spec) -> Array:
        if (xp := namespace(array := extend.plain(x))) is np:
            return shared_zeros(spec)
        with on_device_of(array):
            return xp.broadcast_to(xp.zeros((), spec.dtype), spec.shape)

    if not call.chooses_record:
        return call, args
    specs = [Spec(x.shape, as_dtype(x.dtype)) for x in args]
    call, unread = call.forgetting(specs, active)
    triples = zip(args, specs, unread, strict=True)
    return call, [stand_in(x, spec) if is_unread else x for x, spec, is_unread in triples]


def _likeness(args: Sequence[Any]) -> list[Any] | None:
    """`None` unless machine code can take their values as they are."""
    for given in args:
        x = extend.plain(given)
        if type(x) is not np.ndarray or not (x.flags.c_contiguous and x.flags.aligned):
            return None
        if not x.dtype.isnative or x.shape != given.shape:  # as under vmap
            return None
    return None if extend.is_changing_operands() else [(x.shape, x.dtype) for x in args]


class _Run:
    def __init__(self, call: Call, inputs: Sequence[Spec]) -> None:
        self.vary, self.specs = call.varying(inputs), call.specs(inputs)
        self.pullbacks: dict[Any, _Run] = {}

    def __call__(
        self, args: Sequence[Array], keywords: Mapping[str, Any]
    ) -> Sequence[Array] | None:
        if not (launch := self.vary and self.vary(keywords)):
            return None
        results = [_BUFFERS.new(at, spec, False) for at, spec in enumerate(self.specs)]
        return results if launch(*[x.ctypes.data for x in (*args, *results)]) else None


class _WithKeywords:
    """A primitive of the tape. For all but a plain value and gradient, it takes the usual way."""

    def __init__(
        self, call: RuleCall, run: _Run, keywords: Mapping[str, Any], usual: Usual
    ) -> None:
        self._call, self._run, self._keywords, self._usual = call, run, keywords, usual

    def evaluate(self, args: Sequence[Array]) -> Sequence[Array]:
        return self._run(args, self._keywords) or self._usual(args, self._keywords).evaluate(args)

    def pushforward(self, args: Sequence[Array], *given: Any) -> Any:
        return self._usual(args, self._keywords).pushforward(args, *given)

    def pullback(
        self, args: Sequence[Array], results: Sequence[Array], active: tuple[bool, ...]
    ) -> extend.Pull:
        call, keywords, revision = self._call, self._keywords, self._call.rules.revision()
        if any(call.keeps()[1]) or not all([type(x) is np.ndarray for x in args]):
            return self._usual(args, keywords).pullback(args, results, active)
        unread, (forgetful, args) = [None] * len(results), forgetting(call, args, active)

        def pull(cotangents: Sequence[Array | None]) -> Sequence[Array | None]:
            given = [*args, *[g for g in cotangents if g is not None]]
            likeness = all([type(x) is np.ndarray for x in given]) and _likeness(given)
            if likeness and call.rules.revision() == revision:
                seeded = tuple([g is not None for g in cotangents])
                derivative = call.derivative("pullback", *call.keeps(), seeded, active)
                if (key := (derivative, *likeness)) not in self._run.pullbacks:
                    self._run.pullbacks[key] = _Run(derivative, [*map(spec_of, given)])
                if found := self._run.pullbacks[key](given, keywords):
                    return spread(found, derivative.activity.wanted)
            forgetful.require_record()
            return self._usual(args, keywords).pullback(args, unread, active)(cotangents)

        return pull
