"""A PyTorch or JAX function as an op.

Its one residual is a *ticket*: the number of a kept graph, or 0, and then the random state and
the buffers that the forward began with. Without a graph, the forward is replayed.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, final

import numpy as np

from .._base.errors import ArgumentError, RuleError
from .._base.memory import device_of, keep_until_read, namespace, require
from .._base.signature import Signature, place_of
from .._base.spec import Array, Spec, spec_of
from .._base.static import remember
from .._calls.call import OpOptions
from .._calls.derivative import DerivativeOpCall, derivative_op_call
from .._calls.forward import Forward
from .._calls.results import Buffers, checked
from .._calls.rule import Kind, Rule
from .._calls.rule_call import RuleCall
from .._calls.rule_table import RuleTable
from .._frameworks.dispatch import adapter_named
from .._ops.declaration import Declaration
from .._ops.engine_rules import derived_rule, traceable
from .._ops.implementation import Implementation
from .._ops.op import Op
from . import _graphs
from ._nested import NestedFunction, pack

_NUMBER_BYTES = 8


def from_torch(
    f: Callable[..., Any], *, out: Callable[..., Any] | None = None, **options: Any
) -> Op:
    """An op from a PyTorch function or Module. A Module's op takes its parameters as `params=`."""
    return _make("torch", f, out, options)


def from_jax(f: Callable[..., Any], *, out: Callable[..., Any] | None = None, **options: Any) -> Op:
    """An op from a JAX function."""
    return _make("jax", f, out, options)


def _make(framework: str, f: Any, out: Callable[..., Any] | None, options: dict[str, Any]) -> Op:
    require(framework, f"adbridge.from_{framework}")
    if not callable(f):
        raise ArgumentError(f"adbridge.from_{framework} takes a function, not {f!r}.")
    adapter = adapter_named(framework)
    hosted = adapter and adapter.guest(f, traceable=out is None)
    assert adapter
    assert hosted
    name = f"from_{framework}({getattr(f, '__name__', type(f).__name__)})"
    nested = NestedFunction(adapter, *hosted, out, options.get("name") or name)
    declaration = Declaration(
        sys._getframe(2).f_globals.get("__name__", "__main__"),
        name,
        out=lambda *specs, **static: nested.results(specs, static)[0],
        saved=lambda *specs: Spec(_NUMBER_BYTES + nested.guest.state_bytes, np.uint8),
        strides="any",
        **options,
    )
    place = place_of(getattr(f, "forward", f))
    return declaration.make(ForeignFunction(nested, place, declaration))


@final
class ForeignCall(Forward):
    source: ForeignFunction

    @property
    def repeatable(self) -> bool:  # type: ignore[override]
        """Not if the function may draw from a global generator."""
        return not self.source.guest.state_bytes

    def pack(self, results: Sequence[Any]) -> Any:
        return pack(results, self.static)

    def pack_buffers(self, results: Sequence[Any], wanted: Sequence[str]) -> dict[str, Any]:
        return {"out": tuple(results[:-1]), "saved": results[-1]}

    def specs(self, inputs: Sequence[Spec]) -> Sequence[Spec]:
        key = tuple((tuple(map(int, x.shape)), x.dtype) for x in inputs)
        known: dict[Any, Sequence[Spec]] = self.related("specs", dict)
        return known.get(key) or remember(known, key, super().specs(inputs))

    def recorded(self, inputs: Sequence[Array]) -> Any:
        guest, wanted = self.source.guest, self.differentiable[:-1]
        record = self.related(
            "recorder", lambda: guest.recorder(traceable(self, guest), self.layout.inexact, wanted)
        )
        return record(*map(guest.enter, inputs))

    def runner(self, inputs: Sequence[Spec]) -> None:
        return None

    def run(self, inputs: Sequence[Array], buffers: Buffers) -> list[Array]:
        source, specs = self.source, self.specs([spec_of(x) for x in inputs])
        number = next(_graphs.numbers) if buffers.lasting or buffers.keeper is not None else 0
        ticket = namespace(inputs[0]).asarray(source.ticket(number, device_of(inputs[0])))
        if number:
            found, pull = self.recorded(inputs)
            found = [source.guest.leave(y) for y in found]
        else:
            found = source.evaluate(self, inputs)
        if len(found) != len(specs) - 1:
            raise RuleError(
                f"{self.op.name}: it returned {len(found)} arrays, but out= declares "
                f"{len(specs) - 1}."
            )
        results: list[Array] = []
        for i, (y, spec) in enumerate(zip([*found, ticket], specs, strict=True)):
            y = checked(y, spec, inputs[0], f"{self.op.name}: result {i}")
            own = getattr(y.flags, "writeable", False) and y.flags.c_contiguous
            if not (buffers.adopts and own) or any(np.may_share_memory(y, z) for z in results):
                y, values = buffers.new(i, spec, False), y
                y[...] = values
                keep_until_read(values)
            results.append(y)
        if buffers.keeper is not None:
            _graphs.keep_on_loan(number, pull, inputs, buffers.keeper)
        elif number:
            _graphs.keep(number, pull, results[-1])
        return results


@final
class ForeignFunction(Implementation):
    call_type = ForeignCall
    derives = batches = True

    def __init__(self, nested: NestedFunction, place: str, declaration: Declaration) -> None:
        signature = Signature({}, {}, ("saved",), "args", any_static=True)
        super().__init__(Rule(nested.flat, signature, place), declaration.result_specs, signature)
        self.guest, self._nested = nested.guest, nested

    def flatten(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        return self._nested.flatten_arguments(args, keywords)

    def specialise(
        self,
        op: OpOptions,
        rules: RuleTable,
        inputs: Sequence[Spec | None],
        static: Mapping[str, Any],
    ) -> RuleCall:
        static = self._nested.with_results([x for x in inputs if x], static)
        return super().specialise(op, rules, inputs, static)

    def evaluate(self, call: RuleCall, args: Sequence[Array]) -> list[Array]:
        guest = self.guest
        function = call.related("guest", lambda: guest.compiled(traceable(call, guest)))
        return [guest.leave(y) for y in function(*map(guest.enter, args))]

    def derive_rule(self, call: RuleCall, kind: Kind) -> Rule:
        guest, first = self.guest, isinstance(call, ForeignCall)

        def run(
            args: Sequence[Array], ticket: Array | None = None, active: Sequence[bool] = ()
        ) -> Sequence[Array | None]:
            count, device = len(call.layout.inexact), device_of(args[0])
            stored = None if ticket is None else ticket if device == "cpu" else ticket.get()
            with guest.replaying(None if stored is None else stored[_NUMBER_BYTES:], device):
                if stored is None or kind == "pushforward":
                    return self.evaluate(derivative_op_call(call, kind), args)
                assert isinstance(call, ForeignCall)
                pull = _graphs.find(int.from_bytes(stored[:_NUMBER_BYTES].tobytes()), args[:count])
                pull = pull or call.recorded(args[:count])[1]
                seeds, some = [*map(guest.enter, args[count:])], getattr(guest, "pull_some", None)
                found = some(pull, seeds, active) if some else pull(seeds)
                return [None if g is None else guest.leave(g) for g in found]

        return derived_rule(call, kind, run, guest.name, saved=first)

    def run_batch(self, call: RuleCall, inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
        guest, mapped = self.guest, [len(x) != 1 for x in inputs]
        if not any(mapped) or (isinstance(call, DerivativeOpCall) and not call.rules.may_derive()):
            return False
        args = [
            guest.enter(x if is_mapped else x[0, ...])
            for x, is_mapped in zip(inputs, mapped, strict=True)
        ]
        results = guest.batched(call.related("flat", lambda: traceable(call, guest)), mapped, args)
        if results is None:
            return False
        for buffer, y in zip(outputs, results, strict=False):
            buffer[...] = values = guest.leave(y)
            keep_until_read(values)
        for ticket in outputs[len(results) :]:
            ticket[...] = namespace(ticket).asarray(self.ticket(0, device_of(ticket)))
        return True

    def ticket(self, number: int, device: str) -> Array:
        head = np.frombuffer(number.to_bytes(_NUMBER_BYTES), np.uint8)
        return np.concatenate([head, self.guest.random_state(device)])

    def copies(self, call: RuleCall) -> Iterator[str]:
        return self.guest.copies()
