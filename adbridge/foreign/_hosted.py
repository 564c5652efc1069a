"""A PyTorch or JAX function as an op."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, final

import numpy as np

from .._base.errors import ArgumentError, RuleError
from .._base.masks import Mask
from .._base.memory import device_of, keep_until_read, namespace, require
from .._base.signature import Signature, place_of
from .._base.spec import Array, Spec, is_inexact, spec_of
from .._base.static import remember
from .._calls.call import OpOptions
from .._calls.derivative import DerivativeOpCall, derivative_op_call
from .._calls.forward import Forward
from .._calls.results import Buffers, checked
from .._calls.rule import Kind, Rule
from .._calls.rule_call import RuleCall
from .._calls.rule_table import RuleTable
from .._frameworks.dispatch import adapter_named
from .._frameworks.engine import Guest
from .._ops.declaration import Declaration
from .._ops.engine_rules import derived_rule, floats_of, traceable
from .._ops.implementation import Implementation
from .._ops.op import Op
from . import _graphs
from ._nested import NestedFunction, pack
from ._tickets import Ticket, fingerprints, ticket_bytes
from ._turns import turn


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

    def ticket_spec(*specs: Spec, **static: Any) -> Spec:
        floats = sum(is_inexact(y.dtype) for y in nested.results(specs, static)[0])
        with turn(nested.guest.has_state):
            return Spec(ticket_bytes(floats, nested.guest.state_bytes()), np.uint8)

    declaration = Declaration(
        sys._getframe(2).f_globals.get("__name__", "__main__"),
        name,
        out=lambda *specs, **static: nested.results(specs, static)[0],
        saved=ticket_spec,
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
        return not self.source.guest.has_state

    def carried(self) -> Mask:
        """The ticket, unless a hand-written rule is waiting for the usual arguments."""
        has_ticket = self.source.guest.has_state and not self.rules.has_higher_rules()
        return (*[False] * self.layout.outputs, has_ticket)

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

    def state_now(self, device: str, ticket: int) -> Array:
        """For a ticket of so many bytes."""
        room = ticket - ticket_bytes(sum(self.differentiable), 1) + 1
        return self.source.guest.state(device, room)

    def ticket(self, number: int, results: Sequence[Array], state: Array) -> Array:
        floats = floats_of(self, results) if self.source.guest.has_state else []
        return Ticket(number, fingerprints(floats), state).packed()

    def read(self, ticket: Array) -> Ticket:
        return Ticket.read(ticket, sum(self.differentiable))

    def require_same(
        self, ticket: Ticket, inputs: Sequence[Array], results: Callable[[], Sequence[Array]]
    ) -> None:
        """That a replay, which gives these `results`, is the run that wrote the ticket."""
        if not self.source.guest.has_state:
            return
        if not self.source.guest.can_replay(ticket.state):
            cause = "a parameter or a large buffer that it uses has changed since"
        else:
            with self.source.guest.replaying(ticket.state, device_of(inputs[0])):
                if ticket.matches(floats_of(self, results()), inputs):
                    return
            cause = "it gave other results"
        raise RuleError(
            f"{self.op.name}: this derivative has to run the function again, but {cause}. Take the "
            "derivative before you change anything that the function uses, and draw random numbers "
            "from the framework's global generator. Or pass all such things as arguments."
        )

    def run(self, inputs: Sequence[Array], buffers: Buffers) -> list[Array]:
        source, specs = self.source, self.specs([spec_of(x) for x in inputs])
        number = next(_graphs.numbers) if buffers.lasting or buffers.keeper is not None else 0
        with turn(source.guest.has_state):
            state = self.state_now(device_of(inputs[0]), specs[-1].size)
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
        for i, spec in enumerate(specs):
            if i == len(found):
                found.append(namespace(inputs[0]).asarray(self.ticket(number, results, state)))
            y = checked(found[i], spec, inputs[0], f"{self.op.name}: result {i}")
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
    guest: Guest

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
        guest, (forward, ticket_at) = self.guest, _forward_of(call)
        count = len(forward.layout.inexact)

        def pull_back(
            args: Sequence[Array], ticket: Ticket, active: Sequence[bool]
        ) -> Sequence[Array | None]:
            pulls = [_graphs.find(ticket.number, args[:count])]

            def replay() -> list[Array]:
                results, pulls[0] = forward.recorded(args[:count])
                return [*map(guest.leave, results)] if guest.has_state else []

            if pulls[0] is None:
                forward.require_same(ticket, args[:count], replay) if guest.has_state else replay()
            assert pulls[0] is not None
            with guest.replaying(ticket.state, device_of(args[0])):  # for checkpoints inside
                found = guest.pull_some(pulls[0], [*map(guest.enter, args[count:])], active)
            return [None if g is None else guest.leave(g) for g in found]

        def run(
            args: Sequence[Array], saved: Array | None = None, active: Sequence[bool] = ()
        ) -> Sequence[Array | None]:
            derivative = derivative_op_call(call, kind)
            with turn(guest.has_state):
                if saved is None and ticket_at is None:
                    return self.evaluate(derivative, args)
                ticket = forward.read(saved if ticket_at is None else args[ticket_at])
                if call is forward and kind == "pullback":
                    return pull_back(args, ticket, active)
                inputs = args[:count]
                forward.require_same(ticket, inputs, lambda: self.evaluate(forward, inputs))
                with guest.replaying(ticket.state, device_of(args[0])):
                    return self.evaluate(derivative, args)

        return derived_rule(call, kind, run, guest.name, saved=call is forward)

    def run_batch(self, call: RuleCall, inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
        guest, (forward, ticket_at) = self.guest, _forward_of(call)
        if all(len(x) == 1 for x in inputs) or not call.rules.may_derive():
            return False
        xp, device = namespace(inputs[0]), device_of(inputs[0])
        with turn(guest.has_state):
            if call is forward:
                state = forward.state_now(device, outputs[-1].shape[1])
                results = self._batched(call, inputs)
            elif not guest.has_state:
                results = self._batched(call, inputs)
            else:
                results = None if ticket_at is None else self._replayed(call, inputs)
        if results is None:
            return False
        for buffer, values in zip(outputs, results, strict=False):
            buffer[...] = values
            keep_until_read(values)
        if call is forward:
            rows = zip(*outputs[:-1], strict=True)
            outputs[-1][...] = xp.asarray(np.stack([forward.ticket(0, ys, state) for ys in rows]))
        return True

    def _batched(self, call: RuleCall, inputs: Sequence[Array]) -> list[Array] | None:
        guest, mapped = self.guest, [len(x) != 1 for x in inputs]
        if not any(mapped):
            return [y[None] for y in self.evaluate(call, [x[0, ...] for x in inputs])]
        args = [guest.enter(x if len(x) != 1 else x[0, ...]) for x in inputs]
        results = guest.batched(call.related("flat", lambda: traceable(call, guest)), mapped, args)
        return None if results is None else [*map(guest.leave, results)]

    def _replayed(self, call: RuleCall, inputs: Sequence[Array]) -> list[Array] | None:
        """A batch of derivatives at once, if one state gives all their forwards' results again."""
        forward, count = _forward_of(call)
        assert count is not None
        tickets, device = [*map(forward.read, inputs[count])], device_of(inputs[0])
        state = tickets[0].state
        if not (self.guest.can_replay(state) and all((t.state == state).all() for t in tickets)):
            return None
        with self.guest.replaying(state, device):
            results = self._batched(forward, inputs[:count])
        if results is None:
            return None
        for i, ticket in enumerate(tickets):
            ys, xs = ([x[i % len(x), ...] for x in side] for side in (results, inputs[:count]))
            if not ticket.matches(floats_of(forward, ys), xs):
                return None
        with self.guest.replaying(state, device):
            return self._batched(call, [*inputs[:count], inputs[count][:1], *inputs[count + 1 :]])

    def copies(self, call: RuleCall) -> Iterator[str]:
        return self.guest.copies()


def _forward_of(call: RuleCall) -> tuple[ForeignCall, int | None]:
    """With the ticket's place among the call's arguments, if it is there."""
    ticket_at = None
    while isinstance(call, DerivativeOpCall):
        activity, call = call.inner.activity, call.inner.base
        ticket_at = activity.input_count if any(activity.saved_outputs) else None
    assert isinstance(call, ForeignCall)
    return call, ticket_at
