"""A compiled kernel whose author gives the launch's sizes and the C scalars."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..._base.errors import ArgumentError, RuleError
from ..._base.signature import REQUIRED, Signature, SpecFunction
from ..._base.spec import Spec
from ..._calls.layout import ResultSpecs
from .._runtime.program import Roles
from .compiled_kernel import CompiledKernel
from .views import refuse_strides_of_views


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


def named_roles(
    entry: str,
    names: list[str],
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
    inout: tuple[str, ...],
    nondiff: tuple[str, ...],
) -> Roles:
    """For a Python function, whose parameters have these `names` and no types."""
    both = [name for name in inputs if name in outputs]
    for option, given, allowed in [
        ("inputs", inputs, names),
        ("outputs", outputs, names),
        ("nondiff", nondiff, [*inputs, *outputs]),
    ]:
        if not set(given) <= set(allowed) or len(set(given)) < len(given):
            raise RuleError(f"{entry}: {option}= names {list(given)}; choose from {allowed}.")
    if sorted(inout) != sorted(both) or not outputs:
        raise RuleError(
            f"{entry}: an op needs an output, and inout= must name just the arrays that "
            f"are in both inputs= and outputs=, which are {both}."
        )
    scalars = tuple(name for name in names if name not in inputs + outputs)
    return Roles(inputs, outputs, scalars, (), nondiff)


class LaunchedKernel(CompiledKernel):
    """`sizes` are the options such as grid and values: constants, or functions like `out=`."""

    def __init__(
        self,
        owner: str,
        place: str,
        roles: Roles,
        result_specs: ResultSpecs,
        signature: Signature,
        sizes: Mapping[str, Any],
        checked: bool | None,
    ) -> None:
        super().__init__(owner, place, result_specs, signature, checked)
        self.roles, self.nondiff, self._unseen = roles, roles.nondiff, set[str]()
        self._sizes = {
            option: SpecFunction(given, option, owner) if callable(given) else given
            for option, given in sizes.items()
        }

    def note_functions(self, options: Iterable[Any]) -> None:
        """Those among the options may take keywords."""
        functions = (SpecFunction(x, "a", self.owner) for x in options if callable(x))
        count = len(self.roles.inputs)
        self._unseen = {*self.roles.scalars}
        for function in functions:
            self._unseen = {n for n in self._unseen if not function.takes(n, count)}

    def free_scalars(self, inputs: Sequence[Spec | None], static: Mapping[str, Any]) -> set[str]:
        """Those that no option's function takes or gives."""
        is_function = isinstance(self._sizes["values"], SpecFunction)
        return self._unseen.difference(self.size("values", inputs, static) if is_function else ())

    def flatten(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        if keywords:
            inputs = self.roles.inputs
            arrays = dict(zip(inputs, args, strict=False)) | {
                n: keywords[n] for n in inputs if n in keywords
            }
            static = {name: keywords[name] for name in self.signature.static if name in keywords}
            refuse_strides_of_views(self.owner, arrays, static)
        return args, keywords

    def size(self, option: str, inputs: Sequence[Spec | None], static: Mapping[str, Any]) -> Any:
        given = self._sizes[option]
        return given(inputs, static) if isinstance(given, SpecFunction) else given

    def arrays(
        self, inputs: Sequence[Spec | None], static: Mapping[str, Any]
    ) -> tuple[dict[str, Spec | None], list[Spec]]:
        """All of them by name, and the results in order."""
        roles, owner = self.roles, self.owner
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
        return arrays, results

    def numbers(
        self, inputs: Sequence[Spec | None], static: Mapping[str, Any], keeps_none: bool = False
    ) -> dict[str, Any]:
        """The C scalars that `values=` and the call give. A keyword that is `None` is not given;
        nor is such a value, unless it `keeps_none`."""
        scalars, owner, supplied = (
            self.roles.scalars,
            self.owner,
            self.size("values", inputs, static),
        )
        known = {*scalars, *map(_struct_of, scalars)}
        if not isinstance(supplied, Mapping) or not supplied.keys() <= known:
            raise RuleError(
                f"{owner}: values= must give a dict with keys among {list(scalars)}, "
                f"not {supplied!r}."
            )
        keywords = [(name, static[name]) for name in static if name in known]
        if isinstance(self._sizes["values"], SpecFunction):
            found = self._by_field([*supplied.items(), *keywords])
        else:  # constants are defaults
            found = self._by_field(supplied.items()) | self._by_field(keywords)
        return {k: None for k, value in supplied.items() if value is None and keeps_none} | found

    def _by_field(self, given: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        scalars, owner, found = self.roles.scalars, self.owner, dict[str, Any]()
        for name, value in given:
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
        return found

    def keyword_defaults(self) -> Mapping[str, Any]:
        constants = self._sizes["values"]
        return constants if isinstance(constants, Mapping) else {}

    def require(self, numbers: Mapping[str, Any]) -> None:
        if missing := [name for name in self.roles.scalars if name not in numbers]:
            raise ArgumentError(
                f"{self.owner}: the C scalar '{missing[0]}' is missing. Pass it as a keyword, or "
                "supply it in values=."
            )
