"""The implementation of an op whose forward is compiled: how a call becomes a launch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, final

import numpy as np

from ..._base.errors import ArgumentError, CompileError, Error, MissingDependencyError, RuleError
from ..._base.masks import spread
from ..._base.signature import REQUIRED, Signature, SpecFunction
from ..._base.spec import Array, Spec, spec_of
from ..._base.static import remember, static_key
from ..._calls.activity import Activity
from ..._calls.call import Native, OpOptions
from ..._calls.layout import ResultSpecs
from ..._calls.results import as_list
from ..._calls.rule import KINDS, Rule
from ..._calls.rule_call import RuleCall
from ..._calls.rule_table import RuleTable
from ..._frameworks.convert import convert
from ..._ops.implementation import Implementation
from .._runtime.affine import ENDLESS
from .._runtime.checks import check_accesses
from .._runtime.cpu_plan import Choice
from .._runtime.launch import Launch
from .._runtime.program import Program, Roles
from .enzyme_rules import MODES, enzyme_rules
from .invocation import FORWARD, PULLBACK, Invocation
from .native import forward_of, launch_of


def _struct_of(name: str) -> str:
    """The parameter that a field such as "box.size[0]" belongs to."""
    return name.partition(".")[0].partition("[")[0]


def op_signature(entry: str, roles: Roles, sizes: Iterable[Any], out: Any, saved: Any) -> Signature:
    """Its keywords are the C scalars, and all that the options' functions ask for."""
    static: dict[str, Any] = dict.fromkeys([*roles.scalars, *map(_struct_of, roles.scalars)])
    for function in filter(callable, [*sizes, out, saved]):
        static |= SpecFunction(function, "a", entry).static(len(roles.inputs))
    buffers = ("out", "saved") if saved else ("out",)
    return Signature(dict.fromkeys(roles.inputs, REQUIRED), static, buffers)


@final
class CompiledKernel(Implementation):
    """`sizes` are the options grid, block, shared and values."""

    def __init__(
        self,
        program: Program,
        result_specs: ResultSpecs,
        signature: Signature,
        sizes: Mapping[str, Any],
        checked: bool,
    ) -> None:
        source = program.source
        super().__init__(Rule(self._forward, signature, source.place), result_specs, signature)
        self.program, self.nondiff, self._checked = program, program.roles.nondiff, checked
        self._sizes = {
            option: SpecFunction(given, option, source.entry) if callable(given) else given
            for option, given in sizes.items()
        }
        self._invocations: dict[Any, Invocation] = {}
        place = f"derived by Enzyme from {source.place}"
        self.enzyme_rules = enzyme_rules(self.invocation, signature, place, checked)

    def specialise(
        self,
        op: OpOptions,
        rules: RuleTable,
        inputs: Sequence[Spec | None],
        static: Mapping[str, Any],
    ) -> RuleCall:
        if _are_concrete(inputs):
            self.invocation(inputs, static)  # so that a bad call is refused before JAX compiles it
        return super().specialise(op, rules, inputs, static)

    def _invocation_of(self, call: RuleCall, inputs: Sequence[Any]) -> Invocation:
        return self.invocation(spread(inputs, call.layout.present), call.static)

    def native(
        self, call: RuleCall, activity: Activity | None, args: Sequence[Spec]
    ) -> Native | None:
        """The forward and Enzyme's derivatives. The buffers are `args`, then the results."""
        if self._checked or not (launch := launch_of(call, activity, len(args))):
            return None
        forward = forward_of(call)
        invocation = self._invocation_of(forward, args[: len(forward.input_names)])
        return invocation.descriptor(*launch, activity is not None or call.op.zeroed)

    def _forward(self, *inputs: Array, out: Any, saved: Any = (), **static: Any) -> None:
        invocation, outputs = self.invocation(inputs, static), as_list(out) + as_list(saved)
        if self._checked:
            self._check(invocation, inputs, outputs)
        invocation.run(FORWARD, inputs, outputs)

    def _check(self, invocation: Invocation, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        values = invocation.in_kernel_order(inputs, outputs)
        check_accesses(self.program, invocation.types, values, invocation.launch)

    def check_kernel(self, call: RuleCall, arrays: Sequence[Array]) -> None:
        if call.rules.path:
            return
        given = [np.require(x, requirements="C") for x in convert([*arrays], "numpy")]
        invocation = self._invocation_of(call, given)
        outputs = [np.zeros(y.shape, y.dtype) for y in invocation.outputs]
        with suppress(CompileError, MissingDependencyError):  # it may run only on a GPU
            self._check(invocation, spread(given, call.layout.present), outputs)

    def describe(self, call: RuleCall, inputs: Sequence[Spec]) -> Iterator[str]:
        if call.rules.path or not _are_concrete(inputs):
            return
        invocation = self._invocation_of(call, inputs)
        modes = {"forward": FORWARD} | {k: MODES[k,] for k in KINDS if call.rules.is_default(k)}
        yield "SIMD lanes on the CPU:"
        for role, mode in modes.items():
            try:
                yield f"  {role}: {_lanes(invocation.cpu_choice(mode))}"
            except Error as error:
                yield f"  {role}: it cannot be compiled. {str(error).splitlines()[0]}"
        with suppress(Error):
            if "pullback" in modes:
                yield f"the pullback's loop storage: {_storage(invocation.cpu_choice(PULLBACK))}"

    def copies(self, call: RuleCall) -> Iterator[str]:
        if call.rules.is_default("pullback"):
            yield "out.grad: where the derived pullback overwrites it"

    def invocation(self, inputs: Sequence[Any], static: Mapping[str, Any]) -> Invocation:
        """The inputs may be arrays, duals or Specs."""
        shapes = tuple([None if x is None else (x.shape, x.dtype) for x in inputs])
        key = shapes, static_key(self.program.owner, static)
        if found := self._invocations.get(key):
            return found
        specs = [None if x is None else spec_of(x) for x in inputs]
        return remember(self._invocations, key, self._new_invocation(specs, static))

    def _new_invocation(
        self, inputs: Sequence[Spec | None], static: Mapping[str, Any]
    ) -> Invocation:
        program, roles, owner = self.program, self.program.roles, self.program.owner
        sizes = {
            k: f(inputs, static) if isinstance(f, SpecFunction) else f
            for k, f in self._sizes.items()
        }
        numbers = self._numbers(sizes.pop("values"), static)
        _, results = self.result_specs(inputs, static)
        if len(results) != len(roles.outputs):
            raise RuleError(
                f"{owner}: out= declares {len(results)} results, but the kernel writes "
                f"{list(roles.outputs)}. Declare each, or name the real outputs in outputs=."
            )
        arrays = dict(zip(roles.inputs, inputs, strict=True))
        for name, result in zip(roles.outputs, results, strict=True):
            if arrays.setdefault(name, result) != result:
                raise ArgumentError(
                    f"{owner}: inout '{name}' is {arrays[name]}, but out= declares {result}."
                )
        for name in roles.dynamic:
            if arrays[name] is None:
                raise ArgumentError(f"{owner}: '{name}' is a C scalar, and cannot be absent.")
        types = program.types(arrays)
        numbers |= program.sizes(arrays)
        return Invocation(program, types, Launch.of(owner, **sizes), inputs, results, numbers)

    def _numbers(self, supplied: Any, static: Mapping[str, Any]) -> dict[str, Any]:
        """The C scalars, from `values=` and from the call."""
        scalars, owner = self.program.roles.scalars, self.program.owner
        known = {*scalars, *map(_struct_of, scalars)}
        if not isinstance(supplied, Mapping) or not supplied.keys() <= known:
            raise RuleError(
                f"{owner}: values= must give a dict with keys among {list(scalars)}, "
                f"not {supplied!r}."
            )
        found: dict[str, Any] = {}
        for name, value in [*supplied.items(), *((k, static[k]) for k in static if k in known)]:
            if value is None:
                continue
            fields = [name] if name in scalars else [f for f in scalars if _struct_of(f) == name]
            parts = (value,) if name in scalars else value
            if not isinstance(parts, tuple | list) or len(parts) != len(fields):
                raise ArgumentError(f"{owner}: '{name}' takes a tuple for {fields}.")
            for field, part in zip(fields, parts, strict=True):
                if found.setdefault(field, part) is not part and found[field] != part:
                    raise ArgumentError(
                        f"{owner}: '{field}' is given as both {found[field]!r} and {part!r}. "
                        "Leave one out."
                    )
        if missing := [name for name in scalars if name not in found]:
            raise ArgumentError(
                f"{owner}: the C scalar '{missing[0]}' is missing. Pass it as a keyword, or "
                "supply it in values=."
            )
        return found


def _lanes(choice: Choice) -> str:
    reason = choice.why_not_lanes
    return f"no, as {reason}" if reason else f"{choice.code.lanes} threads at a time"


def _storage(choice: Choice) -> str:
    most, checkpoints = choice.most_stored, choice.form.checkpoints
    if not most:
        return "none"
    size = f"at most {most:,} bytes for each thread that is running"
    lengths = " and ".join(str(passes) for _, passes, _ in checkpoints.loops) if checkpoints else ""
    return ("it depends on data" if most >= ENDLESS else size) + (
        lengths and f", with a checkpoint every {lengths} passes"
    )


def _are_concrete(inputs: Sequence[Spec | None]) -> bool:
    """Not so while a framework traces with symbolic sizes."""
    return all(isinstance(size, int) for x in inputs if x for size in x.shape)
