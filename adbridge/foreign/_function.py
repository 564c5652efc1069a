"""A PyTorch or JAX function as an op.

Its one residual is a *ticket*: the number of a kept graph, or 0, and then the random state and
the buffers that the forward began with. A graph is kept while its ticket lives; without one, the
forward is replayed.
"""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any, Protocol

import numpy as np

from .._call import remember
from .._containers import leaves, map_leaves, with_leaves
from .._derivative import Lifted, lift
from .._derive import Engine, Flat, derived_rule, traceable
from .._dispatch import adapter_of
from .._errors import ArgumentError, RuleError
from .._forward import Forward
from .._memory import device_of, keep_until_read, namespace, require
from .._op import KernelOp, Op
from .._primal import Primal
from .._results import Buffers, checked
from .._rule import Kind, Rule
from .._signature import Signature, place_of
from .._spec import Array, Spec, spec_of

_graphs: dict[int, Callable[..., Sequence[Array]]] = {}
_numbers = itertools.count(1)
_NUMBER_BYTES = 8


class Guest(Engine, Protocol):
    """The framework that a function comes from. Its adapter has one."""

    name: str
    state_bytes: int

    def enter(self, array: Array) -> Array:
        """A NumPy or CuPy array as the framework's, shared where it can be."""

    def leave(self, x: Array) -> Array:
        """The reverse. It is writable only if nothing else will use the memory."""

    def infer(self, f: Callable[..., Any], inputs: Sequence[Spec]) -> Any:
        """What `f` would return, with a Spec for each array."""

    def compiled(self, f: Flat) -> Flat: ...

    def recorder(
        self, f: Flat, inexact: Sequence[bool], wanted: Sequence[bool]
    ) -> Callable[..., Any]:
        """A function that gives `f`'s results, and their pullback to the inexact inputs."""

    def batched(
        self, f: Flat, mapped: Sequence[bool], args: Sequence[Array]
    ) -> Sequence[Array] | None:
        """`f` over the leading axis of the `mapped` arguments, if the framework can do that."""

    def random_state(self, device: str) -> Array:
        """With any other state that the function changes, as `state_bytes` bytes on the host."""

    def replaying(self, state: Array | None, device: str) -> AbstractContextManager[None]:
        """Draw the same numbers as after `state`. With no state, drawing any is an error."""

    def copies(self) -> Iterator[str]: ...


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
    guest, function = import_module(f"adbridge_{framework}._guest").host(f, traceable=out is None)
    module = sys._getframe(2).f_globals.get("__name__", "__main__")
    name = f"from_{framework}({getattr(f, '__name__', type(f).__name__)})"
    return ForeignOp(
        guest, function, out, place_of(getattr(f, "forward", f)), (module, name), options
    )


class Tree:
    """Containers without their leaves, as a static value."""

    def __init__(self, tree: Any) -> None:
        self.skeleton = map_leaves(lambda *_: 0, tree)
        self._text = repr(self.skeleton)

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tree) and other._text == self._text


def _by_path(tree: Any) -> list[Any]:
    """In an order that does not depend on a dict's, which JAX changes and `out=` may not match."""
    found = leaves(tree)
    return [found[path] for path in sorted(found)]


class ForeignOp(KernelOp):
    def __init__(
        self,
        guest: Guest,
        function: Callable[..., Any],
        out: Callable[..., Any] | None,
        place: str,
        home: tuple[str, str],
        options: dict[str, Any],
    ) -> None:
        self._guest, self._function, self._declared = guest, function, out
        signature = Signature({}, {}, ("saved",), "args", any_static=True)
        super().__init__(
            Rule(self._flat, signature, place),
            home,
            out=lambda *specs, **static: _by_path(self._results(specs, static)),
            saved=lambda *specs: Spec(_NUMBER_BYTES + guest.state_bytes, np.uint8),
            strides="any",
            **options,
        )
        self.derive = True

    def _flatten(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """A keyword that holds arrays is an input, like the positional arguments."""
        named = {k: v for k, v in keywords.items() if any(map(adapter_of, leaves(v).values()))}
        static = {k: v for k, v in keywords.items() if k not in named}
        tree = tuple(args), named
        return list(leaves(tree).values()), static | {"_tree": Tree(tree)}

    def _nested(
        self, f: Callable[..., Any], arrays: Sequence[Any], static: Mapping[str, Any]
    ) -> Any:
        args, named = with_leaves(static["_tree"].skeleton, arrays)
        return f(*args, **named, **{k: v for k, v in static.items() if k != "_tree"})

    def _flat(self, *arrays: Array, **static: Any) -> list[Array]:
        return _by_path(self._nested(self._function, arrays, static))

    def _results(self, specs: Sequence[Spec], static: Mapping[str, Any]) -> Any:
        if self._declared:
            return self._nested(self._declared, specs, static)
        try:
            return self._guest.infer(
                lambda *arrays: self._nested(self._function, arrays, static), specs
            )
        except Exception as error:
            error.add_note(
                f"Raised while {self.name} inferred its shapes. If they need data, give out=."
            )
            raise

    def _new_call(self, *parts: Any) -> Forward:
        call = ForeignCall(self, *parts)
        call.repeatable = not self._guest.state_bytes  # it may draw from a global generator
        return call

    def _specialise(self, inputs: Sequence[Spec | None], static: Mapping[str, Any]) -> Primal:
        if not isinstance(static["_tree"], Tree):  # a saved program has just the containers
            static = {**static, "_tree": Tree(static["_tree"])}
        call = super()._specialise(inputs, static)
        call.related("tree", lambda: Tree(self._results([x for x in inputs if x], static)))
        return call

    def _run(self, call: Primal, args: Sequence[Array]) -> list[Array]:
        guest = self._guest
        function = call.related("guest", lambda: guest.compiled(traceable(call, guest)))
        return [guest.leave(y) for y in function(*map(guest.enter, args))]

    def _derived_rule(self, call: Primal, kind: Kind) -> Rule:
        guest, first = self._guest, isinstance(call, ForeignCall)

        def run(args: Sequence[Array], ticket: Array | None = None) -> Sequence[Array]:
            count, device = len(call.layout.inexact), device_of(args[0])
            stored = None if ticket is None else ticket if device == "cpu" else ticket.get()
            with guest.replaying(None if stored is None else stored[_NUMBER_BYTES:], device):
                if stored is None or kind == "pushforward":
                    return self._run(lift(call, kind), args)
                assert isinstance(call, ForeignCall)
                pull = _graphs.get(int.from_bytes(stored[:_NUMBER_BYTES].tobytes()))
                pull = pull or call.recorded(args[:count])[1]
                return [guest.leave(g) for g in pull([guest.enter(g) for g in args[count:]])]

        return derived_rule(call, kind, run, guest.name, saved=first)

    def _has_batching_rules(self) -> bool:
        return True

    def _derived_batch(
        self, call: Primal, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> bool:
        guest, mapped = self._guest, [len(x) != 1 for x in inputs]
        if not any(mapped) or (isinstance(call, Lifted) and not call.op._derives()):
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
            ticket[...] = namespace(ticket).asarray(self._ticket(0, device_of(ticket)))
        return True

    def _ticket(self, number: int, device: str) -> Array:
        head = np.frombuffer(number.to_bytes(_NUMBER_BYTES), np.uint8)
        return np.concatenate([head, self._guest.random_state(device)])

    def _more_copies(self) -> Iterator[str]:
        return self._guest.copies()


class ForeignCall(Forward):
    op: ForeignOp

    def pack(self, results: Sequence[Any]) -> Any:
        tree: Tree = self._related["tree"]
        found = dict(zip(sorted(leaves(tree.skeleton)), results, strict=False))
        return map_leaves(lambda _, path: found[path], tree.skeleton)

    def pack_buffers(self, results: Sequence[Any], wanted: Sequence[str]) -> dict[str, Any]:
        return {"out": tuple(results[:-1]), "saved": results[-1]}

    def specs(self, inputs: Sequence[Spec]) -> Sequence[Spec]:
        key = tuple((tuple(map(int, x.shape)), x.dtype) for x in inputs)
        known: dict[Any, Sequence[Spec]] = self.related("specs", dict)
        return known.get(key) or remember(known, key, super().specs(inputs))

    def recorded(self, inputs: Sequence[Array]) -> Any:
        guest, wanted = self.op._guest, self.differentiable[:-1]
        record = self.related(
            "recorder", lambda: guest.recorder(traceable(self, guest), self.layout.inexact, wanted)
        )
        return record(*map(guest.enter, inputs))

    def run(self, inputs: Sequence[Array], buffers: Buffers) -> list[Array]:
        op, specs = self.op, self.specs([spec_of(x) for x in inputs])
        number = next(_numbers) if buffers.lasting else 0
        ticket = namespace(inputs[0]).asarray(op._ticket(number, device_of(inputs[0])))
        if number:
            found, pull = self.recorded(inputs)
            found = [op._guest.leave(y) for y in found]
        else:
            found = op._run(self, inputs)
        if len(found) != len(specs) - 1:
            raise RuleError(
                f"{op.name}: it returned {len(found)} arrays, but out= declares {len(specs) - 1}."
            )
        results: list[Array] = []
        for i, (y, spec) in enumerate(zip([*found, ticket], specs, strict=True)):
            y = checked(y, spec, inputs[0], f"{op.name}: result {i}")
            own = getattr(y.flags, "writeable", False) and y.flags.c_contiguous
            if not (buffers.adopts and own) or any(np.may_share_memory(y, z) for z in results):
                y, values = buffers.new(i, spec, False), y
                y[...] = values
                keep_until_read(values)
            results.append(y)
        if number:
            _graphs[number] = pull
            owner = results[-1] if results[-1].base is None else results[-1].base
            weakref.finalize(owner, _graphs.pop, number)
        return results
