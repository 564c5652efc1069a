"""Triton's own compiler, for a GPU. It runs in the calling process, has its own cache, and needs no
device."""

from __future__ import annotations

import hashlib
import linecache
import re
import sys
import types
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

from ..._base.memory import require
from ..._base.static import remember, value_key

_SHARED_KB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
_USUAL_SHARED_KB = 99
"""The most that a block may have, by the GPU's capability."""


class Declined(Exception):
    """adbridge's CUDA C++ must run instead. The message is the reason, for `explain`."""


class Compiled(NamedTuple):
    cubin: bytes
    ptx: bytes
    name: str
    threads: int
    shared: int
    scratch: int
    """The bytes of global memory that Triton wants for each program, as for a descriptor."""
    parameters: int
    """With those that Triton adds at the end, the first of which is that memory."""


_answers: dict[Hashable, Compiled | str] = {}
"""Triton's own cache takes milliseconds, and keeps no refusals."""


class TritonFunction(NamedTuple):
    """A `@triton.jit` function, with its types and constants as Triton's compiler takes them."""

    jit: Any
    signature: Mapping[str, Any]
    constants: Mapping[tuple[int, ...], Any]
    paths: tuple[tuple[int, ...] | None, ...]
    """For each number or array that is passed: where it stands, unless its author does not want
    the code to depend on whether it is a multiple of 16."""
    options: Mapping[str, Any]
    obstacle: str = ""

    def compiled(self, multiples: Collection[int], capability: int) -> Compiled:
        """For launches in which these of the passed values are multiples of 16. Where a pipeline's
        stages would not fit in shared memory, it has fewer."""
        if self.obstacle:
            raise Declined(self.obstacle)
        key = (
            self.jit,
            value_key(tuple(self.constants.items())),
            repr((self.signature, self.paths, self.options)),
        )
        if not (found := _answers.get(whole := (key, *multiples, capability))):
            try:
                found = self._compiled(multiples, capability)
            except Declined as refusal:
                found = str(refusal)
            remember(_answers, whole, found)
        if isinstance(found, str):
            raise Declined(found)
        return found

    def _compiled(self, multiples: Collection[int], capability: int) -> Compiled:
        triton = require("triton", "A Triton kernel")
        hints = {path: [["tt.divisibility", 16]] for at in multiples if (path := self.paths[at])}
        source = triton.compiler.ASTSource(
            self.jit, dict(self.signature), dict(self.constants), hints
        )
        target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
        most = _SHARED_KB.get(capability, _USUAL_SHARED_KB) << 10
        for stages in range(max(self.options.get("num_stages", 3), 1), 0, -1):
            try:
                made = triton.compile(source, target, {**self.options, "num_stages": stages})
            except (triton.TritonError, RuntimeError) as error:
                last = str(error).strip().rpartition("\n")[2]
                raise Declined(f"Triton cannot compile it for sm_{capability}: {last}") from error
            if (found := made.metadata).shared <= most:
                ptx = made.asm["ptx"]
                listed = re.findall(r"\.entry [^(]*\(([^)]*)\)", ptx)[0]
                sizes = 32 * found.num_warps, found.shared, found.global_scratch_size
                return Compiled(
                    made.asm["cubin"], ptx.encode(), found.name, *sizes, listed.count(".param")
                )
        raise Declined(
            f"Triton's code needs {found.shared:,} bytes of shared memory, and the GPU has {most:,}"
        )


def function_in(text: str, name: str) -> Any:
    """Of a module that adbridge printed. Triton reads a function's source from its file, so
    `linecache` is told of one."""
    key = f"adbridge_derivative_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    if key not in sys.modules:
        path, module = f"<{key}>.py", types.ModuleType(key)
        linecache.cache[path] = len(text), None, text.splitlines(True), path
        exec(compile(text, path, "exec"), vars(module))
        sys.modules[key] = module
    return getattr(sys.modules[key], name)
