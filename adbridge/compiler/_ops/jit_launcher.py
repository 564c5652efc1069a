"""The bare launcher of a `numba.cuda.jit` or `cupyx.jit.rawkernel` function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._base.errors import ArgumentError
from ..._base.memory import is_kernel_array, layout_obstacle, namespace
from .._languages.python.arguments import as_numbers, flattened
from .._languages.python.function import JitFunction
from .._runtime.launch import Launch
from .._runtime.program import Program, Types
from .kernel import Kernel


class JitLauncher(Kernel):
    def __init__(self, function: JitFunction, checked: bool | None) -> None:
        self._function, self._checked = function, checked
        self._kernels: dict[int, Kernel] = {}

    def __repr__(self) -> str:
        return f"<adbridge kernel {self._function.name}>"

    def __reduce__(self) -> Any:
        raise TypeError(f"{self!r} cannot be pickled. Make it again from the Python function.")

    def __call__(self, /, *args: Any, grid: Any, block: Any, shared: int = 0, **named: Any) -> None:
        """The arguments are those of `function[grid, block](...)`."""
        launch = Launch.of(self._function.name, grid, block, shared)
        kernel, passed = self._specialised(args, named, launch.shared)
        views = {name: x for name, x in passed.items() if _is_view(x)}
        copies = {name: x.copy(order="C") for name, x in views.items()}
        written = self._written(kernel, passed | copies) if views else set()
        self._refuse_overlaps(passed, views, written)
        given = map(as_numbers, (passed | copies).values())
        kernel(*given, grid=launch.grid, block=launch.block, shared=shared)
        for name in written & views.keys():
            views[name][...] = copies[name]

    def _written(self, kernel: Kernel, passed: Mapping[str, Any]) -> set[str]:
        program, types = kernel._instance_for([*map(as_numbers, passed.values())], {})
        if not (summary := program.summary(types)):
            return {*program.roles.outputs}
        return {summary.regions[x.region].name for x in summary.sites if x.use.writes} & {*passed}

    def _refuse_overlaps(
        self, passed: Mapping[str, Any], views: Mapping[str, Any], written: set[str]
    ) -> None:
        """A copy would hide one argument's writes from the other."""
        for name, view in views.items():
            if name in written and not getattr(view.flags, "writeable", True):
                raise ArgumentError(
                    f"{self._function.name}: it writes to '{name}', which is read-only. Copy it."
                )
            for other, x in passed.items():
                is_rival = other != name and type(x) is type(view) and written & {name, other}
                if is_rival and namespace(x).shares_memory(x, view):
                    raise ArgumentError(
                        f"{self._function.name}: '{name}' is not contiguous, so the kernel gets a "
                        f"copy, but '{other}' overlaps it. Pass a copy of the one that is read."
                    )

    def _instance_for(self, args: Sequence[Any], named: Mapping[str, Any]) -> tuple[Program, Types]:
        kernel, passed = self._specialised(args, named, 0)
        return kernel._instance_for([*map(as_numbers, passed.values())], {})

    def _specialised(
        self, args: Sequence[Any], named: Mapping[str, Any], shared: int
    ) -> tuple[Kernel, dict[str, Any]]:
        """The kernel for these types, and its arguments."""
        function = self._function
        try:
            (bound := function.signature.bind(*args, **named)).apply_defaults()
        except TypeError as error:
            names = [*function.signature.parameters]
            raise ArgumentError(f"{function.name} takes {names}: {error}.") from None
        source = function.source(function.name, bound.arguments, None, shared)
        if id(source) not in self._kernels:
            self._kernels[id(source)] = Kernel(source, self._checked)
        passed = dict(pair for item in bound.arguments.items() for pair in flattened(*item))
        return self._kernels[id(source)], passed


def _is_view(x: Any) -> bool:
    """One of NumPy's or CuPy's that cannot be passed as a pointer."""
    return is_kernel_array(x) and not isinstance(x, np.generic) and bool(layout_obstacle(x, True))
