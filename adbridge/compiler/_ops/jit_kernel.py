"""`python_kernel`: an op from a `numba.cuda.jit` or `cupyx.jit.rawkernel` function."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, final

from ..._base.errors import ArgumentError, RuleError
from ..._base.spec import Array, Spec
from ..._ops.declaration import Declaration
from ..._ops.op import Op
from ..._ops.options import as_names
from .._languages.python.arguments import as_numbers, flattened, numbers_in
from .._languages.python.cupy_function import CupyFunction, is_cupy_function
from .._languages.python.function import JitFunction
from .._languages.python.numba_function import NumbaFunction, is_numba_function
from .._runtime.launch import Launch
from .._runtime.program import Program
from .cuda_kernel import Sizes
from .invocation import Invocation, Strides
from .launched import LaunchedKernel, named_roles, op_signature


def python_kernel(
    function: Any,
    *,
    inputs: Iterable[str],
    outputs: Iterable[str],
    out: Callable[..., Any],
    grid: Sizes,
    block: Sizes,
    shared: int | Callable[..., int] = 0,
    values: Mapping[str, Any] | Callable[..., Mapping[str, Any]] | None = None,
    inout: Iterable[str] = (),
    nondiff: Iterable[str] = (),
    checked: bool | None = None,
    **options: Any,
) -> Op:
    """An op from a `numba.cuda.jit` or `cupyx.jit.rawkernel` function, with derived derivatives.
    See docs/python.md.

    `options` are those of `adbridge.op`.
    """
    if not (jit := jit_function(function)):
        raise ArgumentError(
            "python_kernel takes a function with the decorator numba.cuda.jit or "
            f"cupyx.jit.rawkernel, not {function!r}. For NumPy's own functions, use adbridge.op."
        )
    names = [*jit.signature.parameters]
    roles = named_roles(jit.name, names, *map(as_names, (inputs, outputs, inout, nondiff)))
    if options.get("strides", "contiguous") != "contiguous":
        raise RuleError(f"{jit.name}: a view is copied for it, so strides= must be 'contiguous'.")
    module = sys._getframe(1).f_globals.get("__name__", "__main__")
    declaration = Declaration(module, jit.name, out=out, **options)
    sizes = {"grid": grid, "block": block, "shared": shared, "values": values or {}}
    signature = op_signature(jit.name, roles, sizes.values(), out, options.get("saved"))
    # As for Triton, the sizes see all of the kernel's scalars.
    own = op_signature(jit.name, roles, [values], out, options.get("saved")).static
    signature = replace(signature, static={**signature.static, **own})
    given = declaration.result_specs, signature, sizes, checked
    made = JitKernel(declaration.name, jit.place, roles, *given)
    made.function, made.programs = jit, {}
    made.note_functions([*sizes.values(), out, options.get("saved")])
    return declaration.make(made, made.derived_rules)


def jit_function(f: Any) -> JitFunction | None:
    if is_numba_function(f):
        return NumbaFunction(f)
    return CupyFunction(f) if is_cupy_function(f) else None


def _in_numbers(x: Spec) -> Spec:
    dtype, width = numbers_in(x.dtype)
    return Spec((*x.shape, width), dtype) if width > 1 else x


@final
class _JitInvocation(Invocation):
    def as_passed(self, arrays: Sequence[Array | None]) -> Sequence[Array | None]:
        return [None if x is None else as_numbers(x) for x in arrays]


@final
class JitKernel(LaunchedKernel):
    function: JitFunction
    programs: dict[int, Program]
    """By the identity of the source."""

    def flatten(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """Its arrays know their own strides, so no keyword stands for one."""
        return args, keywords

    def new_invocation(
        self, inputs: Sequence[Spec | None], static: Mapping[str, Any], strides: Strides
    ) -> Invocation:
        owner, roles, (arrays, results) = self.owner, self.roles, self.arrays(inputs, static)
        parameters = self.function.signature.parameters
        numbers = {n: p.default for n, p in parameters.items() if p.default is not p.empty}
        numbers |= self.numbers(inputs, static, keeps_none=True)
        self.require(numbers)
        known = {**static, **{name: numbers[name] for name in roles.scalars}}
        launch = Launch.of(
            owner, *(self.size(x, inputs, known) for x in ("grid", "block", "shared"))
        )
        given = {name: (numbers | arrays)[name] for name in parameters}
        source = self.function.source(
            owner, given, {*roles.inputs} - {*roles.outputs}, launch.shared
        )
        if stray := [arg.name for arg in source.args if arg.width and arg.name not in arrays]:
            raise ArgumentError(f"{owner}: '{stray[0]}' is an array. Name it in inputs=.")
        if id(source) not in self.programs:
            dynamic = tuple(x.name for x in source.args if x.name in arrays and not x.width)
            own = roles._replace(dynamic=dynamic)
            self.programs[id(source)] = Program(source, owner, own, self.checked)
        program = self.programs[id(source)]
        passed = {n: x for name in roles.scalars for n, x in flattened(name, numbers[name])}
        arrays = {name: x and _in_numbers(x) for name, x in arrays.items()}
        specs = [*map(arrays.get, roles.inputs)], [*map(_in_numbers, results)]
        passed |= program.sizes(arrays)
        found = _JitInvocation(program, program.types(arrays), launch, *specs, passed)
        found.free = self.free_scalars(inputs, static)
        return found
