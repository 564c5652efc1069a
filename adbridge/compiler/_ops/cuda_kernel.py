"""`cuda_kernel`: which of a `__global__` function's parameters is what."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, final

from ..._base.errors import RuleError
from ..._base.spec import Spec
from ..._ops.declaration import Declaration
from ..._ops.op import Op
from ..._ops.options import as_names
from .._driver.source import Folder, Source, read_source
from .._runtime.launch import Launch
from .._runtime.program import Program, Roles
from .invocation import Invocation, Strides
from .launched import LaunchedKernel, op_signature
from .options import as_checked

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
    checked: bool | None = None,
    **options: Any,
) -> Op:
    """An op from a `__global__` function, with derived derivatives. See docs/cuda.md.

    `options` are those of `adbridge.op`.
    """
    parsed = read_source(source, entry, defines, template, include_dirs, rules)
    roles = roles_of(
        parsed,
        None if outputs is None else as_names(outputs),
        as_names(inout),
        as_names(nondiff),
        as_names(dynamic),
    )
    sizes = {"grid": grid, "block": block, "shared": shared, "values": values or {}}
    module = sys._getframe(1).f_globals.get("__name__", "__main__")
    if options.get("strides", "contiguous") != "contiguous":
        raise RuleError(f"{entry}: a kernel gets pointers, so strides= must be 'contiguous'.")
    declaration = Declaration(module, entry, out=out, **options)
    signature = op_signature(entry, roles, sizes.values(), out, options.get("saved"))
    program = Program(parsed, declaration.name, roles, as_checked(entry, checked))
    given = declaration.result_specs, signature, sizes, checked
    made = CudaKernel(program.owner, parsed.place, roles, *given)
    made.program = program
    made.note_functions([*sizes.values(), out, options.get("saved")])
    return declaration.make(made, made.derived_rules)


@final
class CudaKernel(LaunchedKernel):
    program: Program

    def new_invocation(
        self, inputs: Sequence[Spec | None], static: Mapping[str, Any], strides: Strides
    ) -> Invocation:
        sizes = [self.size(option, inputs, static) for option in ("grid", "block", "shared")]
        numbers, (arrays, results) = self.numbers(inputs, static), self.arrays(inputs, static)
        types = self.program.types(arrays)
        if missing := {*self.roles.scalars} - numbers.keys():
            numbers |= dict.fromkeys(missing & self.program.unread_variables(types), 0)
        self.require(numbers)
        numbers |= self.program.sizes(arrays)
        launch = Launch.of(self.owner, *sizes)
        found = Invocation(self.program, types, launch, inputs, results, numbers)
        found.free = self.free_scalars(inputs, static)
        return found


def roles_of(
    source: Source,
    outputs: tuple[str, ...] | None,
    inout: tuple[str, ...],
    nondiff: tuple[str, ...],
    dynamic: tuple[str, ...],
) -> Roles:
    names = [arg.name for arg in source.args if not arg.size_of]
    pointers = [arg.name for arg in source.args if arg.width]
    writable = [arg.name for arg in source.args if arg.width and not arg.const]
    numbers = [name for name in names if name not in pointers]
    for option, given, allowed in [
        ("outputs", outputs or (), writable),
        ("inout", inout, writable),
        ("nondiff", nondiff, [*pointers, *dynamic]),
        ("dynamic", dynamic, numbers),
    ]:
        if unknown := [name for name in given if name not in allowed]:
            raise RuleError(f"{source.entry}: {option}= names {unknown}; choose from {allowed}.")
    accessors = [arg.name for arg in source.args if arg.rank]
    named = (*(outputs or ()), *inout)
    written = [n for n in writable if n in named or (outputs is None and n not in accessors)]
    read = [n for n in names if n in inout or n in dynamic or (n in pointers and n not in written)]
    if not read or not written:
        raise RuleError(
            f"{source.entry}: an op needs an input and an output among {pointers}. `const T*` "
            "and accessors are inputs and `T*` outputs, unless outputs= or inout= names them."
        )
    if outputs and set(outputs) == set(written):
        written = list(outputs)  # the results come in the order asked for
    return Roles(
        tuple(read),
        tuple(written),
        tuple(n for n in numbers if n not in dynamic),
        dynamic,
        nondiff,
    )
