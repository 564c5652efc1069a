"""clang, from Zig's wheel, and the system's linker and C++ library, which PyTorch was built for."""

from __future__ import annotations

import re
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from adbridge import CompileError, MissingDependencyError
from adbridge.adapter import require

INCLUDE = Path(__file__).parent / "include"
TORCH = Path(torch.__file__).parent
_LANGUAGE = (
    *("-x", "cuda", "--cuda-host-only", "-nocudainc", "-nocudalib", "-U__CUDA__"),
    *("-Xclang", "-target-sdk-version=12.0"),  # which has clang launch by `cudaLaunchKernel`
    *("-std=c++20", "-O1", "-fPIC", "-fclang-abi-compat=17", "-fno-access-control"),
    *("-fno-strict-aliasing", "-fno-strict-return", "-fno-spell-checking"),
    *("-Wno-everything", "-ferror-limit=0", "-fno-color-diagnostics", "-fno-crash-diagnostics"),
)
_REPLACED = {
    "_ZNK2at10TensorBase16mutable_data_ptrEv": "adbridge_data_ptr",
    "_ZNK2at10TensorBase14const_data_ptrEv": "adbridge_data_ptr",
    "_ZNK2at10TensorBase7storageEv": "adbridge_storage",
    "_ZNK2at10TensorBase7is_cudaEv": "adbridge_tensor_is_cuda",
    "_ZNK3c106Device7is_cudaEv": "adbridge_device_is_cuda",
    "_ZNK2at24DeprecatedTypeProperties7is_cudaEv": "adbridge_type_is_cuda",
}
"""PyTorch's inline functions, and those of include/runtime.cpp that are called instead."""
_WRAPPED = (
    "_ZN2at11TensorMaker11make_tensorEv",
    "_ZNK2at18TensorIteratorBase8data_ptrEl",
    "_ZN2at18TensorIteratorBase8for_eachEN3c1012function_refIFvPPcPKlllEEEl",
    "_ZN2at18TensorIteratorBase15parallel_reduceEN3c1012function_refIFvPPcPKlllEEE",
    "_ZNK2at18TensorIteratorBase15serial_for_eachEN3c1012function_refIFvPPcPKlllEEENS_5RangeE",
)
"""Functions of PyTorch's library, whose calls go through include/runtime.cpp."""
_NOT_INLINED = [
    word for name in _REPLACED for word in ("-mllvm", f"-force-attribute={name}:noinline")
]
WATCHING = (
    *("-Xclang", "-fsanitize=thread"),
    *("-mllvm", "-tsan-instrument-atomics=0", "-mllvm", "-tsan-instrument-func-entry-exit=0"),
)
"""Has the code report each access to memory."""
_OF_CUDA = re.compile(r"-l(cu\w+|nv\w+|nccl|c10_cuda|torch_cuda\w*)")


@cache
def zig() -> Path:
    if sys.platform != "linux":
        raise MissingDependencyError("Extensions can be loaded only on Linux.")
    return Path(require("ziglang", "Loading an extension").__file__).with_name("zig")


def _include_paths() -> list[str]:
    from torch.utils.cpp_extension import include_paths  # slow to import

    return include_paths()


def torch_headers() -> Path:
    """conda keeps them outside the package."""
    return next(x for x in map(Path, _include_paths()) if (x / "ATen").is_dir())


def _clang(*arguments: str | Path, text: str | None = None) -> subprocess.CompletedProcess[str]:
    command = [zig(), "clang", "-resource-dir", zig().with_name("lib"), *arguments]
    return subprocess.run(
        command, input=text, capture_output=True, encoding="utf-8", errors="surrogateescape"
    )


def preprocess(
    source: Path, stand_ins: Path, *options: str | Path
) -> subprocess.CompletedProcess[str]:
    """`stand_ins` is a folder of headers that come before PyTorch's."""
    folders = stand_ins, INCLUDE, *_include_paths()
    has_two = (
        "enable_if_t<std::is_const_v<T>" in (torch_headers() / "ATen/core/TensorBase.h").read_text()
    )
    return _clang(
        *(*_LANGUAGE, "-E", *options, "-DTORCH_API_INCLUDE_EXTENSION_H"),
        *["-DADBRIDGE_TWO_CONST_POINTERS"] * has_two,
        f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}",
        *(f"-isystem{folder}" for folder in (*folders, sysconfig.get_path("include"))),
        source,
    )


def precompile(header: Path, result: Path) -> subprocess.CompletedProcess[str]:
    own = "-Xclang", "-emit-pch", "-Xclang", "-fno-pch-timestamp", "-fpch-instantiate-templates"
    return _clang(*_LANGUAGE, *WATCHING, "-S", *own, header, "-o", result)


def compile_text(
    text: str, prelude: Path, result: Path, *options: str | Path
) -> subprocess.CompletedProcess[str]:
    """A preprocessed source, which follows the precompiled `prelude`."""
    first = "-Xclang", "-fno-validate-pch", "-include-pch", str(prelude)
    return _clang(*_LANGUAGE, *first, *_NOT_INLINED, *options, "-c", "-", "-o", result, text=text)


def link(name: str, objects: Sequence[Path], flags: Sequence[str], result: Path) -> None:
    done = _clang(
        *("--driver-mode=g++", "-shared", *map(str, objects), "-o", str(result)),
        *(flag for flag in flags if not _OF_CUDA.fullmatch(flag)),
        "-Wl,-Bsymbolic-functions",
        *(f"-Wl,--wrap={name}" for name in _WRAPPED),
        *(f"-Wl,--defsym={old}={new}" for old, new in _REPLACED.items()),
        *(f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch", "-ltorch_python"),
    )
    if done.returncode:
        raise CompileError(f"{name}: it cannot be linked:\n{done.stderr}")
