"""A `cupyx.jit.rawkernel`, as the CUDA C++ that CuPy makes of it.

CuPy has no public way to ask for that without a GPU, so this uses `cupyx.jit._compile`.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, final

from ...._base.errors import ArgumentError, CompileError
from ..._abi.dtypes import DTYPES
from ..._abi.jobs import WARP
from .arguments import ArrayType, Signature
from .function import JitFunction, Translated, line_directive, without_includes

_patching = threading.Lock()


def is_cupy_function(f: Any) -> bool:
    return type(f).__name__ == "_JitRawKernel"


@final
class CupyFunction(JitFunction):
    def __init__(self, kernel: Any) -> None:
        super().__init__(kernel._func, 64 if kernel._mode == "numpy" else 32)
        self._mode = kernel._mode
        if kernel._device:
            raise ArgumentError(f"{self.name} is a device function. Pass a kernel that calls it.")

    def translate(self, owner: str, signature: Signature) -> Translated:
        compiler, kinds = (import_module(f"cupyx.jit.{x}") for x in ("_compile", "_cuda_types"))
        types, given, variables = [], [], (x.variable for x in signature.leaves())
        for name, kind in zip(signature.names, signature.types, strict=True):
            if not isinstance(kind, ArrayType | str):
                raise ArgumentError(f"{owner}: '{name}' must be an array or a number, as for CuPy.")
            types.append(
                kinds.Scalar(kind)
                if isinstance(kind, str)
                else kinds.CArray(
                    kind.dtype, kind.rank, kind.is_contiguous, signature.index == "int32"
                )
            )
            given.append(next(variables))
        failures: list[str] = []
        try:
            with _with_lines(compiler, failures):
                made = compiler.transpile(
                    self.function, ["__device__"], self._mode, types, kinds.void
                )
        except Exception as error:  # of any type, as it also runs the user's constant expressions
            place = failures[0] if failures else Path(self.place).name
            raise CompileError(f"{owner}: {place}: CuPy cannot compile it: {error}") from None
        before = "using namespace adbridge::strings;\nusing namespace adbridge::python::cupy;\n"
        before += "namespace thrust { using adbridge::strings::complex; }\n"
        for name in sorted({"float16", "bfloat16"} & {*re.findall(r"\w+", made.code)}):
            before += f"using {name} = Narrow<{DTYPES[name].cuda}>;\n"
        return Translated(
            before + without_includes(made.code), f"::{made.func_name}({', '.join(given)});"
        )


@contextmanager
def _with_lines(compiler: Any, failures: list[str]) -> Iterator[None]:
    """Each statement's code gets its Python line. The `failures` get those that raise."""
    from unittest import mock  # slow to import

    thread, functions = threading.get_ident(), list[Any]()
    own = '#line 1 "<adbridge>/CuPy"'

    def function(plain: Callable[..., Any], f: Any, *args: Any) -> Any:
        functions.append(f.__code__)
        try:
            return plain(f, *args)
        finally:
            functions.pop()

    def statement(plain: Callable[..., Any], node: Any, *args: Any) -> Any:
        code = functions[-1]
        line = code.co_firstlineno + getattr(node, "lineno", 1) - 1
        try:
            return [line_directive(code.co_filename, line), *plain(node, *args), own]
        except Exception:
            failures.append(f"{Path(code.co_filename).name}:{line}")
            raise

    def patched(name: str, instead: Callable[..., Any]) -> Any:
        plain = getattr(compiler, name)
        return mock.patch.object(
            compiler,
            name,
            lambda *x: instead(plain, *x) if threading.get_ident() == thread else plain(*x),
        )

    with (
        _patching,
        patched("_transpile_func_obj", function),
        patched("_transpile_stmt", statement),
        mock.patch("cupy._core._get_warpsize", return_value=WARP),  # both would ask a device
        mock.patch("cupy._core._full_mask", return_value=2**WARP - 1),
    ):
        yield
