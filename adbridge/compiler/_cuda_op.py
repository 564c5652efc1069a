"""A `__global__` function as an op: which parameter is what, and how a call becomes a launch."""

from __future__ import annotations

import dataclasses
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from .._base.errors import ArgumentError, CompileError, MissingDependencyError, RuleError
from .._base.masks import spread
from .._base.signature import REQUIRED, Signature, SpecFunction
from .._base.spec import Array, Spec, spec_of
from .._base.static import remember, static_key
from .._calls.activity import Activity
from .._calls.call import Native, OpOptions
from .._calls.rule import Rule
from .._calls.rule_call import RuleCall
from .._calls.rule_table import RuleTable
from .._frameworks.convert import convert
from .._ops.declaration import Declaration
from .._ops.implementation import Implementation
from .._ops.op import Op
from .._ops.options import as_names
from . import _native
from ._checks import check_accesses
from ._derived import derived_rules
from ._launch import Launch
from ._plan import Plan
from ._program import Program
from ._source import Folder, Source

Sizes = int | Sequence[int] | Callable[..., int | Sequence[int]]


def cuda_kernel(
    source: str | os.PathLike[str],
    entry: str,
    *,
    out: Callable[..., Any],
    grid: Sizes,
    block: Sizes,
    shared: int | Callable[..., int] = 0,
    values: Mapping[str, Any] | Callable[..., Mapping[str, Any]] | None = None,
    outputs: Iterable[str] | None = None,
    inout: Iterable[str] = (),
    nondiff: Iterable[str] = (),
    dynamic: Iterable[str] = (),
    defines: Mapping[str, Any] | None = None,
    template: Mapping[str, Any] | Sequence[Any] | str | None = None,
    include_dirs: Iterable[Folder] | Folder = (),
    rules: Mapping[str, Sequence[str]] | None = None,
    checked: bool = False,
    **options: Any,
) -> Op:
    """An op from a `__global__` function, with derivatives from Enzyme. See docs/cuda.md.

    `options` are those of `adbridge.op`.
    """
    parsed = Source(source, entry, defines, template, include_dirs, rules)
    roles = Roles.of(
        parsed,
        None if outputs is None else as_names(outputs),
        as_names(inout),
        as_names(nondiff),
        as_names(dynamic),
    )
    sizes = {"grid": grid, "block": block, "shared": shared, "values": values or {}}
    module = sys._getframe(1).f_globals.get("__name__", "__main__")
    declaration = Declaration(module, entry, out=out, **options)
    made = CompiledKernel(parsed, roles, sizes, checked, declaration, out=out, **options)
    return declaration.make(made, made.derived)


@dataclasses.dataclass(frozen=True)
class Roles:
    """The leaves' names by role. An `inout` is both an input and an output."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    scalars: tuple[str, ...]
    dynamic: tuple[str, ...]
    nondiff: tuple[str, ...]

    @classmethod
    def of(
        cls,
        source: Source,
        outputs: tuple[str, ...] | None,
        inout: tuple[str, ...],
        nondiff: tuple[str, ...],
        dynamic: tuple[str, ...],
    ) -> Roles:
        names = [leaf.name for leaf in source.leaves]
        pointers = [leaf.name for leaf in source.leaves if leaf.width]
        writable = [leaf.name for leaf in source.leaves if leaf.width and not leaf.const]
        numbers = [name for name in names if name not in pointers]
        for option, given, allowed in [
            ("outputs", outputs or (), writable),
            ("inout", inout, writable),
            ("nondiff", nondiff, [*pointers, *dynamic]),
            ("dynamic", dynamic, numbers),
        ]:
            if unknown := [name for name in given if name not in allowed]:
                raise RuleError(
                    f"{source.entry}: {option}= names {unknown}; choose from {allowed}."
                )
        written = [n for n in writable if outputs is None or n in outputs or n in inout]
        read = [
            n for n in names if n in inout or n in dynamic or (n in pointers and n not in written)
        ]
        if not read or not written:
            raise RuleError(
                f"{source.entry}: an op needs an input and an output among {pointers}. `const T*` "
                "are inputs and `T*` outputs, unless outputs= or inout= names them."
            )
        if outputs and set(outputs) == set(written):
            written = list(outputs)  # the results come in the order asked for
        return cls(
            tuple(read),
            tuple(written),
            tuple(n for n in numbers if n not in dynamic),
            dynamic,
            nondiff,
        )


class CompiledKernel(Implementation):
    def __init__(
        self,
        source: Source,
        roles: Roles,
        sizes: Mapping[str, Any],
        checked: bool,
        declaration: Declaration,
        **options: Any,
    ) -> None:
        if options.get("strides", "contiguous") != "contiguous":
            raise RuleError(
                f"{source.entry}: a kernel gets pointers, so strides= must be 'contiguous'."
            )
        self._roles, self._checked, self.nondiff = roles, checked, roles.nondiff
        self._sizes = {
            option: SpecFunction(given, option, source.entry) if callable(given) else given
            for option, given in sizes.items()
        }
        static: dict[str, Any] = dict.fromkeys([*roles.scalars, *map(_struct_of, roles.scalars)])
        for function in (*sizes.values(), options["out"], options.get("saved")):
            if callable(function):
                static |= SpecFunction(function, "a", source.entry).static(len(roles.inputs))
        buffers = ("out", "saved") if options.get("saved") else ("out",)
        signature = Signature(dict.fromkeys(roles.inputs, REQUIRED), static, buffers)
        forward = Rule(self._forward, signature, source.place)
        self._plans: dict[Any, Plan] = {}
        super().__init__(forward, declaration.result_specs, signature)
        self.name = declaration.name
        inout = set(roles.inputs) & set(roles.outputs)
        self._program = Program(
            source, self.name, roles.outputs, roles.dynamic, roles.nondiff, inout
        )
        self.derived = derived_rules(
            self._plan_for, signature, f"derived by Enzyme from {source.place}", checked
        )

    def specialise(
        self,
        op: OpOptions,
        rules: RuleTable,
        inputs: Sequence[Spec | None],
        static: Mapping[str, Any],
    ) -> RuleCall:
        if all(isinstance(n, int) for x in inputs if x for n in x.shape):
            self._plan_for(inputs, static)  # so that a bad call is refused before JAX compiles it
        return super().specialise(op, rules, inputs, static)

    def native(
        self, call: RuleCall, activity: Activity | None, args: Sequence[Spec]
    ) -> Native | None:
        if self._checked or call.rules.path:
            return None
        if activity is None:
            plan = self._plan_for(spread(args, call.layout.present), call.static)
            return _native.forward(plan, call, args)
        if all(activity.saved_inputs) and call.rules.is_default(activity.kind):
            inputs = spread(args[: activity.input_count], call.layout.present)
            return _native.derivative(self._plan_for(inputs, call.static), call, activity, args)
        return None

    def _forward(self, *inputs: Array, out: Any, saved: Any = (), **static: Any) -> None:
        plan = self._plan_for(inputs, static)
        outputs = [
            y for group in (out, saved) for y in (group if isinstance(group, tuple) else [group])
        ]
        values = plan.slots(inputs, outputs)
        if self._checked:
            check_accesses(self._program, plan.types, values, plan.launch)
        self._program.run(plan.types, (), values, plan.launch)

    def check_kernel(self, call: RuleCall, arrays: Sequence[Any]) -> None:
        if call.rules.path:
            return
        given = [np.require(x, requirements="C") for x in convert([*arrays], "numpy")]
        plan = self._plan_for(inputs := spread(given, call.layout.present), call.static)
        values = plan.slots(inputs, [np.zeros(y.shape, y.dtype) for y in plan.results])
        with suppress(CompileError, MissingDependencyError):  # it may run only on a GPU
            check_accesses(self._program, plan.types, values, plan.launch)

    def _plan_for(self, inputs: Sequence[Any], static: Mapping[str, Any]) -> Plan:
        key = (
            tuple([None if x is None else (x.shape, x.dtype) for x in inputs]),
            static_key(self.name, static),
        )
        plan = self._plans.get(key)
        return plan or remember(
            self._plans,
            key,
            self._plan([None if x is None else spec_of(x) for x in inputs], static),
        )

    def _plan(self, inputs: Sequence[Spec | None], static: Mapping[str, Any]) -> Plan:
        roles, program = self._roles, self._program
        sizes = {
            k: f(inputs, static) if isinstance(f, SpecFunction) else f
            for k, f in self._sizes.items()
        }
        numbers = self._numbers(sizes.pop("values"), static)
        layout, results = self.result_specs(inputs, static)
        if len(results) != len(roles.outputs):
            raise RuleError(
                f"{self.name}: out= declares {len(results)} results, but the kernel writes "
                f"{list(roles.outputs)}. Declare each, or name the real outputs in outputs=."
            )
        arrays = dict(zip(roles.inputs, inputs, strict=True))
        for name, result in zip(roles.outputs, results, strict=True):
            if arrays.setdefault(name, result) != result:
                raise ArgumentError(
                    f"{self.name}: inout '{name}' is {arrays[name]}, but out= declares {result}."
                )
        for name in roles.dynamic:
            if arrays[name] is None:
                raise ArgumentError(f"{self.name}: '{name}' is a C scalar, and cannot be absent.")
        types = program.types(arrays)
        return Plan(
            program,
            types,
            Launch.of(self.name, **sizes),
            roles.inputs,
            roles.outputs,
            results,
            layout.outputs,
            numbers,
        )

    def _numbers(self, supplied: Any, static: Mapping[str, Any]) -> dict[str, Any]:
        """The C scalars, from `values=` and from the call."""
        scalars = self._roles.scalars
        known = {*scalars, *map(_struct_of, scalars)}
        if not isinstance(supplied, Mapping) or not supplied.keys() <= known:
            raise RuleError(
                f"{self.name}: values= must give a dict with keys among {list(scalars)}, "
                f"not {supplied!r}."
            )
        found: dict[str, Any] = {}
        for name, value in [*supplied.items(), *((k, static[k]) for k in static if k in known)]:
            if value is None:
                continue
            fields = [name] if name in scalars else [f for f in scalars if _struct_of(f) == name]
            parts = (value,) if name in scalars else value
            if not isinstance(parts, tuple | list) or len(parts) != len(fields):
                raise ArgumentError(f"{self.name}: '{name}' takes a tuple for {fields}.")
            for field, part in zip(fields, parts, strict=True):
                if found.setdefault(field, part) is not part and found[field] != part:
                    raise ArgumentError(
                        f"{self.name}: '{field}' is given as both {found[field]!r} and {part!r}. "
                        "Leave one out."
                    )
        if missing := [name for name in scalars if name not in found]:
            raise ArgumentError(
                f"{self.name}: the C scalar '{missing[0]}' is missing. Pass it as a keyword, or "
                "supply it in values=."
            )
        return found


def _struct_of(name: str) -> str:
    return re.split(r"[.\[]", name)[0]
