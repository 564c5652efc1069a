"""What the functions of Numba and of CuPy have in common."""

from __future__ import annotations

import inspect
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...._base.errors import ArgumentError, CompileError
from ..._abi.jobs import SHARED_BYTES, DeviceSource, ParsedKernel
from ..._driver.source import Source
from .arguments import Signature, flattened, is_array, signature_of

_ENTRY = "adbridge_python"


class Translated(NamedTuple):
    before: str
    call: str
    """C++ to stand before the kernel, and in it."""
    numba: str = ""
    """As `DeviceSource` has it."""


def line_directive(file: str, line: int) -> str:
    return f"#line {line} {json.dumps(Path(file).name, ensure_ascii=False)}"


def without_includes(text: str) -> str:
    """Our headers stand in for the library's and NVIDIA's."""
    return re.sub(r"^[ \t]*#[ \t]*include\b.*", "", text, flags=re.M)


class JitFunction(ABC):
    """`widths` are the bits that its library gives Python's numbers."""

    def __init__(self, function: Callable[..., Any], widths: int) -> None:
        self.function, self.name, self._widths = function, function.__name__, widths
        self.signature, code = inspect.signature(function), function.__code__
        self.place = f"{code.co_filename}:{code.co_firstlineno}"
        self._translated: dict[Signature, Translated | CompileError] = {}
        self._sources: dict[Any, Source] = {}
        for p in self.signature.parameters.values():
            if p.kind not in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD):
                raise ArgumentError(
                    f"{self.name}: a kernel cannot take '{p}'. List its parameters."
                )

    def number_dtypes(self) -> Mapping[str, str]:
        """Those that its decorator has declared."""
        return {}

    @abstractmethod
    def translate(self, owner: str, signature: Signature) -> Translated:
        """Raises `CompileError` with the Python line."""

    def source(
        self,
        owner: str,
        given: Mapping[str, Any],
        read_only: Collection[str] | None,
        shared: int,
    ) -> Source:
        """For these arguments, of which an op knows which are `read_only`. A 0-d array is a number
        if the function takes it for one; so a number can have a derivative."""
        signature = signature_of(owner, given, self._widths, declared := self.number_dtypes())
        if isinstance(found := self._tried(owner, signature), CompileError):
            parts = (pair for item in given.items() for pair in flattened(*item))
            numbers = {name for name, x in parts if is_array(x) and not len(x.shape)}
            numbers &= numbers if read_only is None else {*read_only}
            signature = signature_of(owner, given, self._widths, declared, numbers)
            if isinstance(other := self._tried(owner, signature), CompileError):
                raise CompileError(*other.args)
            found = other
        shared *= SHARED_BYTES in found.numba
        if (key := (signature, frozenset(read_only or ()), shared)) not in self._sources:
            lines = [
                f"enum {{ {SHARED_BYTES} = {shared} }};",
                found.before,
                '#line 1 "<adbridge>/the call of the function"',
                f"__global__ void {_ENTRY}({signature.parameters()}) {{ {found.call} }}",
            ]
            count = len(signature.leaves())
            device = DeviceSource("\n".join(lines), _ENTRY, (), count, (), numba=found.numba)
            parsed = ParsedKernel(device, signature.args(read_only or ()), (), 0)
            self._sources[key] = Source(owner, self.place, parsed)
        return self._sources[key]

    def _tried(self, owner: str, signature: Signature) -> Translated | CompileError:
        if signature not in self._translated:
            try:
                self._translated[signature] = self.translate(owner, signature)
            except CompileError as error:
                self._translated[signature] = error
        return self._translated[signature]
