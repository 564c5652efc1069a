"""Ops: a kernel, its declaration, and the rules attached to it."""

from __future__ import annotations

import itertools
import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar, overload
from weakref import WeakValueDictionary

from . import registry
from ._binding import bind
from ._call import Call, Native, pick
from ._derivative import lift
from ._derive import TapeEngine, derived_rule, traceable
from ._errors import ArgumentError, DuplicateError, RuleError
from ._forward import Forward, Shapes, declare
from ._primal import Primal
from ._rule import Kind, Rule
from ._signature import Signature
from ._spec import Spec
from ._static import static_key

F = TypeVar("F", bound=Callable[..., Any])
_DEVICES = ("cpu", "cuda")
_serials = itertools.count()
live_ops: WeakValueDictionary[str, Op] = WeakValueDictionary()
"""By `Op._token`, for tracers that can carry a string but not an object."""


class Op(ABC):
    """A differentiable function on the arrays of any framework. `adbridge.op` makes one."""

    name: str
    devices: tuple[str, ...]
    batched: bool | tuple[str, ...]
    zeroed: bool
    strides: str
    _root: KernelOp
    _path: tuple[str, ...]
    """The attributes that lead from `_root` to this op."""
    _signature: Signature

    def __init__(self) -> None:
        self._contiguous = self.strides == "contiguous"
        self._bound: dict[Hashable, Any] = {}
        self._token = str(next(_serials))
        live_ops[self._token] = self

    def _flatten(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """For an op that takes containers: their leaves, and their structure as a static value."""
        return args, keywords

    def _check_kernel(self, call: Primal, arrays: Sequence[Any]) -> None:  # noqa: B027
        """For `check_op`: raise if the kernel itself misbehaves on this call."""

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        # Dynamo would trace into the binding below, and cannot follow its caches.
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            from adbridge_torch._dynamo import call_op

            return call_op(self._token, args, keywords)
        adapter, call, arrays = bind(self, args, keywords)
        return call.pack(adapter.apply(call, arrays))

    def __repr__(self) -> str:
        return f"<adbridge op {self.name}>"

    def __deepcopy__(self, memo: object) -> Op:
        return self

    def __copy__(self) -> Op:
        return self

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
        return DerivativeOp(self, "pullback")

    @cached_property
    def jvp_op(self) -> Op:
        """The pushforward as an op: `(*inputs, *tangents)` gives the outputs' tangents."""
        return DerivativeOp(self, "pushforward")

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
        who = f"the {kind} rule of {self.name}"
        rule = Rule.of(function, who, consumes, reads)
        if kind != "batching" and "out" not in rule.signature.buffers:
            raise RuleError(
                f"{who} ({rule.place}) needs a parameter named `out`, after the inputs."
            )
        self._check_rule(rule, kind, who)
        root, key = self._root, (*self._path, kind)
        if key in root._rules and not override:
            raise DuplicateError(
                f"{self.name} already has a {kind} rule, from {root._rules[key].place}; a second "
                f"is at {rule.place}. To replace it, say @op.{kind}(override=True)."
            )
        root._rules[key] = rule
        root._attached += 1
        return function

    def _check_rule(self, rule: Rule, kind: str, who: str) -> None:
        rule.check_against(self._signature, who)

    def _rule(self, kind: str) -> Rule | None:
        return self._root._rule_at((*self._path, kind))

    def _has_higher_rules(self) -> bool:
        depth = len(self._path)
        return self._root.derive or any(
            k[:depth] == self._path and len(k) > depth + 1 for k in self._root._rules
        )

    def _derives(self) -> bool:
        """A hand-written rule may differ from the true derivative, so none is derived above it."""
        kinds = {"vjp_op": "pullback", "jvp_op": "pushforward"}
        below = ((*self._path[:i], kinds[step]) for i, step in enumerate(self._path))
        return not any(key in self._root._rules for key in below)

    def _has_batching_rules(self) -> bool:
        return any(key[-1] == "batching" for key in self._root._rules)

    def _missing(self, kind: Kind) -> str:
        """Which derivative is missing, and how to add it."""
        root, path = self._root, self._path
        short = root.name.rpartition(".")[2]
        if not path:
            mode = "reverse" if kind == "pullback" else "forward"
            return (
                f"{root.name} has no {kind}, which {mode}-mode differentiation needs. "
                f"Add one with @{short}.{kind}."
            )
        if (path[-1], kind) in (("vjp_op", "pushforward"), ("jvp_op", "pullback")):
            path, kind = (*path[:-1], "vjp_op"), "pullback"  # it serves the mixed modes too
        order = "second derivative" if len(path) == 1 else f"derivative of order {len(path) + 1}"
        return (
            f"{root.name} has no rule for this {order}. "
            f"Add one with @{'.'.join((short, *path, kind))}."
        )

    @abstractmethod
    def _specialise(self, inputs: Sequence[Spec | None], static: Mapping[str, Any]) -> Primal:
        """The call for inputs like these."""


class KernelOp(Op):
    _nondiff: tuple[str, ...] = ()
    """Float inputs that are declared to have no derivative."""

    def __init__(
        self,
        kernel: Rule,
        home: tuple[str, str],
        *,
        out: Callable[..., Any],
        saved: Callable[..., Any] | None = None,
        zeroed: bool = True,
        strides: str = "contiguous",
        devices: Iterable[str] = _DEVICES,
        batched: bool | Iterable[str] = False,
        derive: bool = False,
        name: str | None = None,
        override: bool = False,
        samples: Callable[[], Iterable[Any]] | None = None,
    ) -> None:
        self.__module__, self.__qualname__ = home
        self.__name__ = self.__qualname__.rpartition(".")[2]
        self.name = name or ".".join(home)
        self.zeroed, self.strides, self.samples = zeroed, strides, samples
        self.derive = derive
        self.devices = as_names(devices)
        self.batched = batched if isinstance(batched, bool) else as_names(batched)
        self._kernel = kernel
        self._out = Shapes(out, "out", self.name)
        self._saved = None if saved is None else Shapes(saved, "saved", self.name)
        self._start(self._kernel.signature)
        self._check_options()
        registry._register(self, explicit=name is not None, override=override)

    def _start(self, signature: Signature) -> None:
        self._root, self._path, self._signature = self, (), signature
        self._rules: dict[tuple[str, ...], Rule] = {}
        self._attached = 0
        self._calls: WeakValueDictionary[Hashable, Forward] = WeakValueDictionary()
        super().__init__()

    def _check_options(self) -> None:
        signature = self._signature
        inputs = [*signature.inputs, *filter(None, [signature.rest])]
        if self.strides not in ("contiguous", "any"):
            problem = f"strides= is 'contiguous' or 'any', not {self.strides!r}"
        elif not self.devices or not set(self.devices) <= set(_DEVICES):
            problem = f"devices= takes one or both of {_DEVICES}, not {self.devices}"
        elif not isinstance(self.batched, bool) and not set(self.batched) <= set(inputs):
            problem = f"batched= is True, False, or names among {inputs}; not {self.batched}"
        elif (self._saved is not None) != ("saved" in signature.buffers):
            problem = "saved= and a parameter named `saved` go together; add the other"
        elif self.derive and signature.buffers:
            problem = "derive=True needs a Python forward that returns its results, with no `out`"
        elif not inputs:
            problem = "the kernel needs at least one input, as a positional parameter"
        else:
            return
        raise RuleError(f"{self.name}: {problem}.")

    def _rule_at(self, key: tuple[str, ...]) -> Rule | None:
        return self._rules.get(key)

    def _revision(self) -> int:
        """It changes whenever a rule does."""
        return self._attached

    def _derived_rule(self, call: Primal, kind: Kind) -> Rule:
        """With `derive`, the rule that nobody wrote."""
        derivative = traceable(lift(call, kind), TapeEngine())
        return derived_rule(call, kind, lambda args: derivative(*args), "the tape")

    def _derived_batch(self, call: Primal, inputs: Sequence[Any], outputs: Sequence[Any]) -> bool:
        """Run a batch at once without a batching rule, if this kind of op can."""
        return False

    def _native(self, call: Call, args: Sequence[Spec]) -> Native | None:
        return None

    def _more_copies(self) -> Iterable[str]:
        return ()

    def _new_call(self, *parts: Any) -> Forward:
        return Forward(self, *parts)

    def _specialise(self, inputs: Sequence[Spec | None], static: Mapping[str, Any]) -> Primal:
        key = static_key(self.name, static)
        layout, _ = declare(self, inputs, static)
        names = self._signature.names(len(inputs))
        call = self._calls.setdefault((key, layout), self._new_call(static, layout, names))
        call.rows([x for x in inputs if x is not None])  # a wrong batched= shows at once
        return call

    def __reduce__(self) -> str | tuple[Any, ...]:
        for name, value in list(getattr(sys.modules.get(self.__module__), "__dict__", {}).items()):
            if value is self:
                return name
        if "<locals>" not in self.__qualname__ and "." in self.__qualname__:
            return self.__qualname__  # an attribute of a class
        raise pickle.PicklingError(
            f"{self.name} cannot be pickled: like a function, an op is stored by reference. "
            f"Give it a name at the top level of module {self.__module__}."
        )


class DerivativeOp(Op):
    """`op.vjp_op` or `op.jvp_op`. Its rules are stored with the root's, under its path."""

    def __init__(self, parent: Op, kind: Kind) -> None:
        attribute = "vjp_op" if kind == "pullback" else "jvp_op"
        self.name = f"{parent.name}.{attribute}"
        self.devices, self.batched = parent.devices, parent.batched
        self.zeroed, self.strides = True, parent.strides
        self._parent, self._kind = parent, kind
        self._root, self._path = parent._root, (*parent._path, attribute)
        theirs = parent._signature
        self._signature = Signature(theirs.inputs, theirs.static, (), "seeds", theirs.any_static)
        super().__init__()

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._parent, self._path[-1])

    def _check_rule(self, rule: Rule, kind: str, who: str) -> None:
        rule.check_against(self._signature, who, open_ended=True)

    def _specialise(self, inputs: Sequence[Spec | None], static: Mapping[str, Any]) -> Primal:
        call = self._leading_call(inputs, static)
        base = call.inner.base
        own, given = inputs[: len(base.parameters)], inputs[len(base.parameters) :]
        needed = call.inner.seed_specs(pick(own, base.layout.present))
        if list(given) != needed:
            seeds = "cotangents" if self._kind == "pullback" else "tangents"
            raise ArgumentError(
                f"{self.name}: after the inputs come the {seeds} {needed}, but got {list(given)}."
            )
        return call

    def _leading_call(self, inputs: Sequence[Spec | None], static: Mapping[str, Any]) -> Any:
        """The call whose inputs start `inputs`: how many seeds follow depends on the dtypes."""
        parent = self._parent
        if isinstance(parent, DerivativeOp):
            return lift(parent._leading_call(inputs, static), self._kind)
        if parent._signature.rest:
            raise ArgumentError(
                f"{self.name} cannot be called directly: {parent.name} takes any number of inputs, "
                "so they cannot be told from the seeds. Use your framework's vjp or jvp."
            )
        return lift(parent._specialise(inputs[: len(parent._signature.inputs)], static), self._kind)


def as_names(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def op(
    function: None = None,
    /,
    *,
    out: Callable[..., Any] | None = None,
    saved: Callable[..., Any] | None = None,
    zeroed: bool = True,
    strides: str = "contiguous",
    devices: Iterable[str] = _DEVICES,
    batched: bool | Iterable[str] = False,
    derive: bool = False,
    name: str | None = None,
    override: bool = False,
    samples: Callable[[], Iterable[Any]] | None = None,
) -> Callable[[Callable[..., Any]], Op]:
    """Make a NumPy/CuPy kernel an op of PyTorch, JAX and the tape. See docs/rules.md."""
    if function is not None or out is None:
        raise RuleError(
            "adbridge.op needs the result's shape and dtype, as in @adbridge.op(out=lambda x: x)."
        )

    def make(kernel: Callable[..., Any]) -> Op:
        inner = getattr(kernel, "func", kernel)  # a functools.partial has no name of its own
        module = getattr(inner, "__module__", None) or "__main__"
        qualname = getattr(inner, "__qualname__", type(inner).__name__)
        made = KernelOp(
            Rule.of(kernel, name or qualname),
            (module, qualname),
            out=out,
            saved=saved,
            zeroed=zeroed,
            strides=strides,
            devices=devices,
            batched=batched,
            derive=derive,
            name=name,
            override=override,
            samples=samples,
        )
        made.__doc__ = inner.__doc__
        return made

    return make
