"""Loads the handlers of include/handlers.h, and what they need: the CUDA driver, and the machine
code in an exported program."""

from __future__ import annotations

import ctypes
import json
import platform
import sys
import tempfile
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from .._abi.jobs import HandlersJob
from .._driver.cache import compiled
from .host import host, load, load_launcher

TARGETS = {"cpu": "adbridge_on_cpu", "cuda": "adbridge_on_gpu"}
"""Exported programs have these names."""
DRIVER = (
    "cuStreamGetCtx cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuModuleLoadData cuModuleGetFunction "
    "cuFuncSetAttribute cuLaunchKernel cuLaunchCooperativeKernel cuMemsetD8Async "
    "cuMemcpyDtoDAsync_v2 cuStreamSynchronize cuGetErrorString"
).split()
"""In the order of its `Driver`."""
_HEAD = 24
"""The bytes of a program's format, its key, and the length of its description."""
_messages = threading.local()


@cache
def _library() -> ctypes.CDLL:
    job = HandlersJob(f"{sys.platform} {platform.machine()}")
    with tempfile.NamedTemporaryFile(prefix="adbridge-") as file:
        Path(file.name).write_bytes(compiled("adbridge's handlers for XLA", job).binary)
        return ctypes.CDLL(file.name)


def use_driver(library: Any) -> None:
    """`library` has the driver's functions, as ctypes gives them; or it is `None`."""
    found = (
        ctypes.cast(getattr(library, name) if library else 0, ctypes.c_void_p) for name in DRIVER
    )
    _library().adbridge_use((ctypes.c_void_p * len(DRIVER))(*found), _load_program)


@cache
def xla_handlers() -> dict[str, tuple[str, int]]:
    """By platform: the name that calls use, and the handler's address."""
    library = None
    with suppress(OSError):  # a program for a GPU can be made where there is none
        library = ctypes.CDLL("libcuda.so.1")
    use_driver(library)
    addresses = (ctypes.cast(_library()[name], ctypes.c_void_p).value for name in TARGETS.values())
    return {key: (TARGETS[key], x or 0) for key, x in zip(TARGETS, addresses, strict=True)}


@ctypes.CFUNCTYPE(
    ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.POINTER(ctypes.c_char_p)
)
def _load_program(start: int, words: int, message: Any) -> int:
    try:
        return _handler_in(ctypes.string_at(start, 8 * words))
    except BaseException as error:  # it cannot pass through XLA
        message[0] = _messages.text = str(error).encode(errors="replace")
        return 0


def _handler_in(program: bytes) -> int:
    end = _HEAD + int.from_bytes(program[_HEAD - 8 : _HEAD], "little")
    about, here = json.loads(program[_HEAD:end]), host()
    lacking = {*about["needs"]} - {here.triple, *here.features.split(","), *here.vector_maths}
    if lacking:
        raise RuntimeError(
            f"{about['owner']} was exported on a machine that has "
            f"{', '.join(sorted(lacking)[:5])}, and this one does not. Export it on one like this."
        )
    middle = end + about["launcher_bytes"]
    handle = load_launcher(program[end:middle]).handle
    return load(program[middle:][: about["kernel_bytes"]], "adbridge_xla", handle=handle)[0]
