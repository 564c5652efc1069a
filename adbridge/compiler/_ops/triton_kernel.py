"""`triton_kernel`: an op from a `@triton.jit` function."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, final

from ..._base.errors import RuleError
from ..._base.signature import SpecFunction
from ..._base.spec import Spec
from ..._base.static import static_key
from ..._ops.declaration import Declaration
from ..._ops.op import Op
from ..._ops.options import as_names
from .._languages.triton.arguments import Split
from .._languages.triton.function import Completed, Function
from .._languages.triton.tensors import require_idle_pre_hook
from .._runtime.launch import Launch
from .._runtime.program import Program
from .cuda_kernel import Sizes
from .invocation import Invocation, Strides
from .launched import LaunchedKernel, named_roles, op_signature
from .triton_programs import TritonSources
from .tuned import TunedInvocation


def triton_kernel(
    function: Any,
    *,
    inputs: Iterable[str],
    outputs: Iterable[str],
    out: Callable[..., Any],
    grid: Sizes,
    values: Mapping[str, Any] | Callable[..., Mapping[str, Any]] | None = None,
    num_warps: int | Callable[..., int] | None = None,
    config: Any = None,
    inout: Iterable[str] = (),
    nondiff: Iterable[str] = (),
    checked: bool | None = None,
    **options: Any,
) -> Op:
    """An op from a `@triton.jit` function, with derived derivatives. See docs/triton.md.

    `options` are those of `adbridge.op`.
    """
    jit = Function(function, config)
    roles = named_roles(
        jit.name, [*jit.signature.parameters], *map(as_names, (inputs, outputs, inout, nondiff))
    )
    if options.get("strides", "contiguous") != "contiguous":
        raise RuleError(f"{jit.name}: a kernel gets pointers, so strides= must be 'contiguous'.")
    module = sys._getframe(1).f_globals.get("__name__", "__main__")
    declaration = Declaration(module, jit.name, out=out, **options)
    sizes = {"grid": grid, "num_warps": num_warps, "values": values or {}}
    signature = op_signature(jit.name, roles, sizes.values(), out, options.get("saved"))
    # The grid sees all of the kernel's scalars, wherever they come from.
    own = op_signature(jit.name, roles, [values], out, options.get("saved")).static
    signature = replace(signature, static={**signature.static, **own})
    given = declaration.result_specs, signature, sizes, checked
    made = TritonKernel(declaration.name, jit.place, roles, *given)
    made.function, made.sources = jit, TritonSources(declaration.name, jit)
    made.programs, made.winners = {}, {}
    if not jit.looks_at_arguments:
        made.note_functions([*sizes.values(), out, options.get("saved")])
    return declaration.make(made, made.derived_rules)


@final
class TritonKernel(LaunchedKernel):
    function: Function
    sources: TritonSources
    programs: dict[int, Program]
    """By the identity of the source."""
    winners: dict[Hashable, Any]
    """As in `TunedInvocation`."""

    def new_invocation(
        self, inputs: Sequence[Spec | None], static: Mapping[str, Any], strides: Strides
    ) -> Invocation:
        found, completed = self._configured(inputs, static, None)
        if isinstance(found, TunedInvocation):
            dtypes = (x and x.dtype for x in inputs)
            found.configs, found.key = (
                completed.rivals,
                (static_key(self.owner, {"key": completed.key}), *dtypes),
            )
            found.winners, found.rival = self.winners, partial(self._rival, found, static)
        return found

    def _rival(
        self, first: Invocation, static: Mapping[str, Any], config: Any
    ) -> Invocation | None:
        """A grid that ignores the configuration may have been written for the first one."""
        found, grid = self._configured(first.inputs, static, config)[0], self._sizes["grid"]
        count = len(self.roles.inputs)
        if isinstance(grid, SpecFunction) and any(
            grid.takes(name, count) for name in config.kwargs
        ):
            return found
        one, other = (x.program.source.parsed.source.triton for x in (first, found))
        return found if one and other and one.division_of_work == other.division_of_work else None

    def _configured(
        self, inputs: Sequence[Spec | None], static: Mapping[str, Any], config: Any
    ) -> tuple[Invocation, Completed]:
        owner, roles, (arrays, results) = self.owner, self.roles, self.arrays(inputs, static)
        given = self.numbers(inputs, static, keeps_none=True) | arrays
        arguments, config, *_ = completed = self.function.completed(owner, given, config)
        require_idle_pre_hook(owner, config, arguments, roles.inputs)
        known = {**static, **{name: arguments[name] for name in roles.scalars}}
        options = completed.options({"num_warps": self.size("num_warps", inputs, known)})
        split = Split(owner, self.function.jit, arguments)
        source, threads, written = self.sources.find(split, options)
        if wrong := sorted(written - set(roles.outputs)):
            raise RuleError(
                f"{owner}: the kernel writes to the input '{wrong[0]}'. Name it in outputs= and "
                "inout= too."
            )
        if id(source) not in self.programs:
            self.programs[id(source)] = Program(source, owner, roles, self.checked)
        program = self.programs[id(source)]
        launch = Launch.of(owner, self.size("grid", inputs, known), threads, 0)
        numbers = {arg.name: split.passed[arg.name] for arg in source.args if not arg.width}
        kind = TunedInvocation if len(completed.rivals) > 1 else Invocation
        found = kind(program, program.types(arrays), launch, inputs, results, numbers)
        found.free = self.free_scalars(inputs, static)
        return found, completed
