"""A `numba.cuda.jit` function, as the LLVM IR that Numba makes of it.

Numba's public functions go on to PTX, and need a GPU for a device function. So this uses private
names, and Numba's versions are bounded.
"""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any, final

from ...._base.errors import ArgumentError, CompileError, MissingDependencyError
from ...._base.spec import DType
from ..._abi.dtypes import DTYPES
from ..._abi.jobs import NUMBA_ENTRY
from .arguments import ArrayType, Leaf, Signature, Type
from .function import JitFunction, Translated, line_directive, without_includes
from .numba_ir import as_one_module, is_numbas

_CAPABILITY = 8, 0
_PLACE = re.compile(r'(?:File "|During: .* at )(.*?)(?:", line | \()(\d+)')
_SHIM = re.compile(r'extern "C" __device__ int\s+(\w+_nbst)\(.*?\}', re.S)
"""Numba computes with 16-bit floats through these, and keeps all of a process's in one source."""


def is_numba_function(f: Any) -> bool:
    return type(f).__name__ in ("CUDADispatcher", "FakeCUDAKernel")


@final
class NumbaFunction(JitFunction):
    def __init__(self, dispatcher: Any) -> None:
        super().__init__(dispatcher.py_func, 64)
        if type(dispatcher).__name__ == "FakeCUDAKernel":
            raise ArgumentError(
                f"{self.name}: it was defined with NUMBA_ENABLE_CUDASIM set, and Numba's simulator "
                "has no derivatives. Unset that before Numba is imported."
            )
        if not import_module("numba.cuda").__file__.count("numba_cuda"):  # type: ignore[union-attr]
            raise MissingDependencyError(
                f"{self.name} needs the package numba-cuda, in place of the CUDA target that comes "
                'with Numba. In adbridge\'s source folder, run: pip install ".[numba]"'
            )
        self._options, self._dispatcher = dispatcher.targetoptions, dispatcher
        if self._options.get("device"):
            raise ArgumentError(f"{self.name} is a device function. Pass a kernel that calls it.")

    def number_dtypes(self) -> Mapping[str, str]:
        declared = vars(self._dispatcher).get("adbridge_signatures") or (
            [*self._dispatcher.overloads] * (not self._dispatcher._can_compile)
        )
        columns = zip(self.signature.parameters, zip(*declared, strict=True), strict=False)
        names = ((name, {*map(str, kinds)}) for name, kinds in columns)
        return {
            name: min(kinds) for name, kinds in names if len(kinds) == 1 and min(kinds) in DTYPES
        }

    def translate(self, owner: str, signature: Signature) -> Translated:
        compiler, types = import_module("numba.cuda.compiler"), import_module("numba.cuda.types")

        def element(dtype: DType) -> Any:
            from_dtype = import_module("numba.cuda.np.numpy_support").from_dtype
            return from_dtype(dtype) if dtype.names else typed(dtype.name)

        def typed(kind: Type) -> Any:
            if isinstance(kind, ArrayType):
                return types.Array(element(kind.dtype), kind.rank, "AC"[kind.is_contiguous])
            if isinstance(kind, tuple):
                return types.BaseTuple.from_types([*map(typed, kind)], type(kind))
            return types.none if kind is None else getattr(types, kind.replace("bool", "boolean"))

        given = tuple(map(typed, signature.types))
        options = {"cc": _CAPABILITY, "lineinfo": True, "fastmath": self._options.get("fastmath")}
        try:
            with _without_a_device():
                made = compiler.compile_cuda(self.function, types.void, given, **options)
        except Exception as error:  # of any type, as it also runs the user's overloads
            place = Path(next(_places(error), self.place)).name
            cause = f"{type(error).__name__}: {error}"
            raise CompileError(f"{owner}: {place}: Numba cannot compile it:\n{cause}") from None
        module = as_one_module(made.library.llvm_strs, made.fndesc.llvm_func_name)
        files = dict.fromkeys([*self._options.get("link", ()), *made.library._linking_files])
        before = sorted({_linked(owner, x, module) for x in files})
        leaves = iter(signature.leaves())
        passed = [
            ("void**", "&result"),
            *(x for kind in signature.types for x in _passed(kind, leaves)),
        ]
        kinds, values = (", ".join(column) for column in zip(*passed, strict=True))
        before.append(f'extern "C" int {NUMBA_ENTRY}({kinds});')
        return Translated("\n".join(before), f"void* result; {NUMBA_ENTRY}({values});", module)


def _places(error: Exception) -> Iterator[str]:
    """In the user's files, from the innermost. Some errors name none, but the object that was
    typing an instruction knows its own."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    known: Iterator[Any] = (
        getattr(frame.f_locals.get("self"), "loc", None) for frame in reversed(frames)
    )
    for file, line in [
        *_PLACE.findall(str(error)),
        *((x.filename, x.line) for x in known if hasattr(x, "filename")),
    ]:
        if int(line) > 0 and not is_numbas(Path(file)):
            yield f"{file}:{line}"


def _passed(kind: Type, leaves: Iterator[Leaf]) -> Iterator[tuple[str, str]]:
    """Each C type and value, in Numba's calling convention."""
    if kind is None:
        yield "void*", "nullptr"
    elif isinstance(kind, tuple):
        yield from (x for part in kind for x in _passed(part, leaves))
    elif isinstance(kind, str):
        name = next(leaves).variable
        own = {"bool": "char", "float16": "short", "bfloat16": "short"}.get(kind, DTYPES[kind].cuda)
        yield own, f"__builtin_bit_cast({own}, {name})"
    else:
        name, size, axes = next(leaves).variable, kind.dtype.itemsize, range(kind.rank)
        yield from [("void*", "nullptr")] * 2  # its owner, and the array that it is a view of
        yield from (
            ("long", f"{name}.size()"),
            ("long", str(size)),
            ("void*", f"{name}.adbridge_data"),
        )
        yield from (("long", f"{name}.size({axis})") for axis in axes)
        yield from (("long", f"{size} * {name}.stride({axis})") for axis in axes)


def _linked(owner: str, file: Any, module: str) -> str:
    """The CUDA C++ of an item of `link=`."""
    name = str(getattr(file, "name", file))
    if type(file).__name__ != "CUSource" and not name.endswith(".cu"):
        raise CompileError(
            f"{owner}: it links {name}, which is compiled already. Link its .cu source instead."
        )
    content = file.data if hasattr(file, "data") else Path(file).read_bytes()
    text = content if isinstance(content, str) else content.decode("utf-8-sig", "replace")
    if shims := sorted(x[0] for x in _SHIM.finditer(text) if f'"{x[1]}"' in module):
        text = re.sub(r"operator([^\w\s(]+)\((\*\w+), (\*\w+)\)", r"\2 \1 \3", "\n".join(shims))
        return re.sub(r"operator([^\w\s(]+)", r"\1", text)
    return "" if _SHIM.search(text) else f"{line_directive(name, 1)}\n{without_includes(text)}"


@contextmanager
def _without_a_device() -> Iterator[None]:
    """A device function is compiled for the current GPU, and with no lines unless it asks."""
    from unittest import mock  # slow to import

    dispatcher = import_module("numba.cuda.dispatcher")
    plain, device = dispatcher.compile_cuda, SimpleNamespace(compute_capability=_CAPABILITY)
    changes: dict[str, Any] = {
        "get_current_device": lambda: device,
        "compile_cuda": lambda *args, **options: plain(*args, **options | {"lineinfo": True}),
    }
    with (
        import_module("numba.cuda.core.compiler_lock").global_compiler_lock,
        mock.patch.multiple(dispatcher, **changes),
    ):
        yield
