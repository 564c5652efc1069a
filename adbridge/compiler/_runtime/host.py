"""Loading compiled code into this process. It stays loaded, as XLA may hold on to it."""

from __future__ import annotations

import ctypes
import enum
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ..._base.errors import Error
from ..._base.memory import require
from .._abi.jobs import Code, Host, Instance, LauncherJob
from .._driver.cache import compiled

_LIBMVEC = "libmvec.so.1"
_LIBRARIES = ["libm.so.6", "libpthread.so.0", "libgcc_s.so.1"] * (sys.platform == "linux")
"""The last is for float16. On macOS, all is in the one library that every process has."""
_UNARY = "acos acosh asin asinh atan atanh cbrt cos cosh erf erfc exp exp10 exp2 expm1 log log10 "
_UNARY += "log1p log2 sin sinh tan tanh"
_PYTHON_API = "PyLong_AsVoidPtr PyEval_SaveThread PyEval_RestoreThread PyBool_FromLong "
_PYTHON_API += "PyObject_CallNoArgs PyCFunction_NewEx PyErr_CheckSignals"
_TEAM = "GOMP_parallel omp_get_thread_num omp_get_num_threads omp_get_max_threads"
_IS_FORKED = 0x40
"""Linux's PF_FORKNOEXEC, among a process's flags."""
_loading, _loading_ahead = threading.Lock(), threading.Lock()
_loaded: dict[tuple[bytes, int, tuple[str, ...]], list[int]] = {}


class Outcome(enum.IntEnum):
    """This and `Report` are as in include/outcome.h."""

    DONE = 0
    OUTGROWN = 1
    STOPPED = 2
    EXHAUSTED = 3


class Report(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64) for name in "alarm first last claims has_nan meet meeting".split()
    )


def _llvm() -> Any:
    return require("llvmlite.binding", "Running a kernel on the CPU")


@cache
def host() -> Host:
    """What code for this processor may use."""
    features = _llvm().get_host_cpu_features()
    vector_maths = _vector_maths() if features.get("avx2") else []
    return Host(
        _llvm().get_process_triple(),
        _llvm().get_host_cpu_name(),
        features.flatten(),
        tuple(vector_maths),
    )


def _vector_maths() -> list[str]:
    """glibc's AVX2 mathematics. How much of it there is depends on the release."""
    try:
        library = ctypes.CDLL(_LIBMVEC)
    except OSError:
        return []
    names = [*(f"v_{n}" for n in _UNARY.split()), "vv_atan2", "vv_hypot", "vv_pow"]
    symbols = [symbol for name in names for symbol in (f"_ZGVdN4{name}", f"_ZGVdN8{name}f")]
    return [symbol for symbol in symbols if hasattr(library, symbol)]


def load(code: bytes, *functions: str, handle: int = 0) -> list[int]:
    """Gives their addresses. A kernel calls its launcher's `handle`."""
    llvm = _llvm()
    with _loading:
        if (key := (code, handle, functions)) not in _loaded:
            llvm.add_symbol("adbridge_handle", handle)
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            for library in _LIBRARIES + [_LIBMVEC] * bool(host().vector_maths):
                llvm.load_library_permanently(library)
            machine = llvm.Target.from_default_triple().create_target_machine(jit=True)
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _loaded[key] = [engine.get_function_address(name) for name in functions]
            engine.detach()  # so it is not freed, even at exit, when helper threads are still in it
        return _loaded[key]


@cache
def storage_limit() -> int:
    """The most that a launch's threads may allocate: half of the machine's or the container's
    memory. Linux grants more than it has, and then ends the process that uses it."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_bytes()))
    return total // 2


def launcher_code() -> bytes:
    return compiled("adbridge's launcher", LauncherJob(host())).binary


class LauncherEntries(NamedTuple):
    """Their addresses. Each is named `adbridge_` and so on."""

    python_launcher: int
    forked: int
    handle: int
    inspect_by: int
    use_team: int


@cache
def load_launcher(code: bytes) -> LauncherEntries:
    """Ours, or that of the release which exported a program."""
    for name in _PYTHON_API.split():
        address = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value
        _llvm().add_symbol(name, address)
    entries = LauncherEntries(
        *load(code, *(f"adbridge_{name}" for name in LauncherEntries._fields))
    )
    os.register_at_fork(after_in_child=ctypes.CFUNCTYPE(None)(entries.forked))
    return entries


@cache
def launcher_entries() -> LauncherEntries:
    """Loads what all kernels share."""
    entries = load_launcher(launcher_code())
    with suppress(OSError, AttributeError):
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(entries.use_team)(_openmp_team())
    return entries


def _openmp_team() -> ctypes.Array[ctypes.c_void_p]:
    """The `Team` of include/pool.h, if the process has loaded GNU's OpenMP, as PyTorch does. In a
    forked child, that would wait for ever for its parent's threads."""
    if int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _IS_FORKED:
        raise OSError
    library = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    functions = (ctypes.cast(getattr(library, name), ctypes.c_void_p) for name in _TEAM.split())
    return (ctypes.c_void_p * 4)(*functions)


@cache
def launcher() -> Callable[[Callable[[], None]], Callable[..., None]]:
    """It makes the function of include/python.h, from one to call if a launch fails."""
    return ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(launcher_entries().python_launcher)


@contextmanager
def loading_launcher() -> Iterator[None]:
    """With an empty cache, it compiles on another core while the first kernel does. Of
    several nested uses, only the outermost waits for it."""

    def load() -> None:
        with suppress(Error):  # the launch asks again, and raises in the caller's thread
            launcher()

    with ExitStack() as stack:
        if not launcher.cache_info().currsize and _loading_ahead.acquire(blocking=False):
            stack.callback(_loading_ahead.release)
            (thread := threading.Thread(target=load)).start()
            stack.callback(thread.join)
        yield


class HostKernel(NamedTuple):
    """The addresses of a loaded kernel's two entries, which include/cpu_driver.h defines."""

    run: int
    xla_handler: int


def load_kernel(code: Code) -> HostKernel:
    launcher()  # which `loading_launcher` asks about
    return HostKernel(
        *load(code.binary, "adbridge_run", "adbridge_xla", handle=launcher_entries().handle)
    )


def out_of_memory(owner: str, instance: Instance) -> MemoryError:
    cure = ", or shorter loops: a pullback stores the values of every iteration" * bool(
        instance.steps
    )
    return MemoryError(f"{owner}: the launch ran out of memory. Use smaller arrays{cure}.")
