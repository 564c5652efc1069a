"""`Op`, the object that users call and attach rules to."""

from __future__ import annotations

import inspect
import itertools
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from operator import is_
from typing import Any, TypeVar, overload
from weakref import WeakValueDictionary

from .._base.spec import Array
from .._calls.rule import Kind
from .._calls.rule_call import RuleCall
from .._calls.rule_table import DERIVATIVE_OPS, RuleTable
from .._frameworks.adapter import Adapter, Shortcut
from .._frameworks.dispatch import tracing_adapter
from .._frameworks.engine import Guest
from .binding import bind_arguments
from .definition import Definition
from .implementation import Implementation
from .options import Options

F = TypeVar("F", bound=Callable[..., Any])
_serials = itertools.count()
live_ops: WeakValueDictionary[str, Op] = WeakValueDictionary()
"""By a token, for tracers that can carry a string but not an object."""


class Op:
    """A differentiable function on the arrays of any framework. `adbridge.op` makes one."""

    T: Op
    """Only the result of `adbridge.linear` has it."""

    def __init__(
        self,
        options: Options,
        implementation: Implementation,
        rules: RuleTable,
        parent: Op | None = None,
    ) -> None:
        self.name, self.devices, self.batched = options.name, options.devices, options.batched
        self.zeroed, self.strides, self.samples = options.zeroed, options.strides, options.samples
        self.derive = implementation.derives
        self.__module__, self.__qualname__ = options.module, options.qualname
        self.__name__ = options.qualname.rpartition(".")[2]
        signature = implementation.signature
        if parent is not None:
            signature = replace(signature, buffers=(), rest="seeds", order=None)
        self._definition: Definition = Definition(
            self, implementation, rules, signature, parent._definition if parent else None
        )
        self.__signature__ = signature.as_python(implementation.keyword_defaults())
        document(self, f"An adbridge op, from {implementation.kernel.place}.")
        self._shortcut: Shortcut | None = None
        """That of the latest call that had only arrays. The next is likely to be the same."""
        self._varying: Callable[[Sequence[Any], Mapping[str, Any]], Any] | None = None
        """Likewise, for keywords. Their values may change."""
        self._seen: dict[Any, Any] = {}
        self._token = str(next(_serials))
        live_ops[self._token] = self

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if (tracer := tracing_adapter()) is not None:
            return tracer.trace_call(self._token, args, keywords)
        if not keywords and self._shortcut and (found := self._shortcut(args)) is not None:
            return found
        if keywords and self._varying and (found := self._varying(args, keywords)) is not None:
            return found
        adapter, call, arrays = bind_arguments(self._definition, args, keywords)
        find, vary = getattr(adapter, "shortcut", None), getattr(adapter, "varying_shortcut", None)
        is_as_given = len(args) == len(arrays) and all(map(is_, args, arrays))
        if keywords and vary and is_as_given and not self._definition.parent:
            self._varying = vary(call, arrays, keywords, self._rebound, self._seen)
        if find and (shortcut := find(call, arrays)) and (found := shortcut(arrays)) is not None:
            if is_as_given and not keywords:
                self._shortcut = shortcut
            return found
        return call.pack(adapter.apply(call, arrays))

    def _rebound(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> RuleCall:
        return bind_arguments(self._definition, args, keywords)[1]

    def __repr__(self) -> str:
        return f"<adbridge op {self.name}>"

    def __deepcopy__(self, memo: object) -> Op:
        return self

    def __copy__(self) -> Op:
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        if (parent := self._definition.parent) is not None:
            return getattr, (parent.op, DERIVATIVE_OPS[self._definition.rules.path[-1]])
        if reduced := self._definition.implementation.reduce():
            return reduced
        for name, value in list(getattr(sys.modules.get(self.__module__), "__dict__", {}).items()):
            if value is self:
                return name
        if "<locals>" not in self.__qualname__ and "." in self.__qualname__:
            return self.__qualname__  # an attribute of a class
        raise pickle.PicklingError(
            f"{self.name} cannot be pickled: like a function, an op is stored by reference. "
            f"Give it a name at the top level of module {self.__module__}."
        )

    @overload
    def pullback(self, function: F, /) -> F: ...
    @overload
    def pullback(
        self, /, *, consumes: bool = ..., reads: Iterable[str] | None = ..., override: bool = ...
    ) -> Callable[[F], F]: ...
    def pullback(
        self,
        function: Any = None,
        /,
        *,
        consumes: bool = False,
        reads: Iterable[str] | None = None,
        override: bool = False,
    ) -> Any:
        """Attach the reverse-mode rule, which accumulates into `x.grad` or returns gradients.

        `consumes` gives it a private `out.grad` to overwrite. `reads` names the values that it
        needs, so that the others can be freed. `override` replaces an earlier pullback.
        """
        return self._attach("pullback", function, override, consumes, reads)

    @overload
    def pushforward(self, function: F, /) -> F: ...
    @overload
    def pushforward(
        self, /, *, reads: Iterable[str] | None = ..., override: bool = ...
    ) -> Callable[[F], F]: ...
    def pushforward(
        self, function: Any = None, /, *, reads: Iterable[str] | None = None, override: bool = False
    ) -> Any:
        """Attach the forward-mode rule, which fills `out.tangent` or returns it."""
        return self._attach("pushforward", function, override, reads=reads)

    @overload
    def batching(self, function: F, /) -> F: ...
    @overload
    def batching(self, /, *, override: bool = ...) -> Callable[[F], F]: ...
    def batching(self, function: Any = None, /, *, override: bool = False) -> Any:
        """Attach a forward for a whole batch.

        Every array has one more leading axis; it has size 1 on an input that is not mapped.
        """
        return self._attach("batching", function, override)

    @cached_property
    def vjp_op(self) -> Op:
        """The pullback as an op: `(*inputs, *cotangents)` gives the inputs' gradients."""
        return self._derivative_op("pullback")

    @cached_property
    def jvp_op(self) -> Op:
        """The pushforward as an op: `(*inputs, *tangents)` gives the outputs' tangents."""
        return self._derivative_op("pushforward")

    def _derivative_op(self, kind: Kind) -> Op:
        name, definition = f"{self.name}.{DERIVATIVE_OPS[kind]}", self._definition
        options = replace(options_of(self), name=name, zeroed=True, samples=None)
        return Op(options, definition.implementation, definition.rules.of_derivative(kind), self)

    def _attach(
        self,
        kind: str,
        function: Any,
        override: bool,
        consumes: bool = False,
        reads: Iterable[str] | None = None,
    ) -> Any:
        if function is None:
            return lambda given: self._attach(kind, given, override, consumes, reads)
        self._definition.attach(kind, function, override, consumes, reads)
        return function


def document(op: Op, text: str | None) -> None:
    """`help` shows an instance's docstring, but not its signature."""
    op.__doc__ = f"{op.__name__}{op.__signature__}\n\n{inspect.cleandoc(text or '')}".strip()


def definition_of(op: Op) -> Definition:
    return op._definition


def guest_of(op: Op) -> Guest | None:
    return op._definition.implementation.guest


def options_of(op: Op) -> Options:
    """As they are now: they are public attributes, which a user may have set."""
    shared = op.zeroed, op.strides, op.devices, op.batched, op.samples
    return Options(op.name, op.__module__, op.__qualname__, *shared)


def bind(
    op: Op, args: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[Adapter, RuleCall, Sequence[Array]]:
    """Check a call. The arrays are the inputs that are present, all of one framework."""
    return bind_arguments(op._definition, args, keywords)
