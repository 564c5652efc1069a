"""`load_extension` and `load_inline`, which take the arguments of `torch.utils.cpp_extension`'s."""

from __future__ import annotations

import importlib.util
import os
import re
import shlex
import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from types import BuiltinFunctionType, ModuleType
from typing import Any

from adbridge import ArgumentError, CompileError

from .._host.flags import Flags
from .._host.scope import local
from . import building
from .building import Recipe
from .calls import Extension
from .host_text import string_literal
from .operators import register_operators, registered

File = str | os.PathLike[str]
_SUFFIXES = ".cu", ".cpp", ".cc", ".cxx", ".c"
_loaded: dict[str, tuple[Extension, Any]] = {}
"""By the library's path. A process can load each only once."""
_imports = Counter[str]()
_loading = threading.RLock()


def load_extension(
    name: str,
    sources: File | Iterable[File],
    extra_cflags: Sequence[str] | None = None,
    extra_cuda_cflags: Sequence[str] | None = None,
    extra_sycl_cflags: Sequence[str] | None = None,
    extra_ldflags: Sequence[str] | None = None,
    extra_include_paths: Sequence[File] | None = None,
    build_directory: File | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    is_standalone: bool = False,
    keep_intermediates: bool = True,
    *,
    checked: bool | None = None,
) -> Any:
    """A PyTorch extension, whose kernels run on its inputs' device and have every derivative.

    It needs no CUDA toolkit. Unless it `is_python_module`, this gives its library's path, and its
    operators are in `torch.ops`. See docs/extensions.md.
    """
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)):
        raise ArgumentError(f"load_extension: the name {name!r} must be an identifier.")
    if is_standalone or with_sycl or checked not in (None, True, False):
        raise ArgumentError(
            f"{name}: is_standalone= and with_sycl= are not supported, and checked= is None, True "
            "or False."
        )
    paths = [os.path.abspath(x) for x in _listed(sources)]
    for path in (x for x in paths or [""] if not (x.endswith(_SUFFIXES) and os.path.isfile(x))):
        raise ArgumentError(
            f"{name}: the source {path!r} is no file that ends in one of {_SUFFIXES}."
        )
    folders = [os.path.abspath(x) for x in _listed(extra_include_paths)]
    cpp, cuda = (Flags.of(_listed(flags)) for flags in (extra_cflags, extra_cuda_cflags))
    cpp.include_dirs[:0] = cuda.include_dirs[:0] = folders
    link_flags = tuple(word for flag in _listed(extra_ldflags) for word in shlex.split(flag))
    recipe = Recipe(name, tuple(dict.fromkeys(paths)), cpp, cuda, link_flags)
    built = building.build(recipe, verbose)
    with _loading:
        if built.library not in _loaded:
            before, extension = registered(), Extension(recipe, built, checked)
            register_operators(extension, name, before)
            _loaded[built.library] = extension, None
        extension, module = _loaded[built.library]
        extension.checked = local.scope.checked if checked is None and local.scope else checked
        if is_python_module and module is None:
            _loaded[built.library] = (
                extension,
                (module := _imported(name, built.library, extension)),
            )
    return module if is_python_module else built.library


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | os.PathLike) else [*(given or ())]


def _imported(name: str, library: str, extension: Extension) -> ModuleType:
    # For a name that it has seen, pybind11 would give the earlier module.
    unique = f"version{_imports[name]}.{name}" if _imports[name] else name
    spec = importlib.util.spec_from_file_location(unique, library)
    _imports[name] += 1
    assert spec
    assert spec.loader
    try:
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    except ImportError as error:
        cure = (
            "Restart Python, or bind that class with py::module_local()."
            if "already registered" in str(error)
            else "It needs PYBIND11_MODULE(TORCH_EXTENSION_NAME, m); or if it has only "
            "TORCH_LIBRARY, pass is_python_module=False."
        )
        raise CompileError(f"{name}: it cannot be imported: {error}. {cure}") from None
    _wrap_members(module, extension)
    return module


def _wrap_members(owner: Any, extension: Extension) -> None:
    """Of a module or of a class that pybind11 has made."""
    for name, x in [*vars(owner).items()]:
        kind = type(x).__name__
        if name.startswith("__") and name not in (
            "__call__",
            "__init__",
            "__getitem__",
            "__setitem__",
        ):
            continue
        if isinstance(x, BuiltinFunctionType) or kind == "instancemethod":
            if not name.startswith("_pybind11"):
                setattr(owner, name, extension.entry(getattr(owner, name)))
        elif isinstance(x, staticmethod):
            setattr(owner, name, staticmethod(extension.entry(x.__func__)))
        elif kind == "pybind11_type" or (
            isinstance(x, ModuleType) and x.__name__.startswith(f"{owner.__name__}.")
        ):
            _wrap_members(x, extension)


def load_inline(
    name: str,
    cpp_sources: str | Sequence[str],
    cuda_sources: str | Sequence[str] | None = None,
    sycl_sources: str | Sequence[str] | None = None,
    functions: str | Sequence[str] | Mapping[str, str] | None = None,
    extra_cflags: Sequence[str] | None = None,
    extra_cuda_cflags: Sequence[str] | None = None,
    extra_sycl_cflags: Sequence[str] | None = None,
    extra_ldflags: Sequence[str] | None = None,
    extra_include_paths: Sequence[File] | None = None,
    build_directory: File | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    with_pytorch_error_handling: bool = True,
    keep_intermediates: bool = True,
    use_pch: bool = False,
    no_implicit_headers: bool = False,
    *,
    checked: bool | None = None,
) -> Any:
    """`load_extension` for sources in strings. It binds the `functions`, which may have docstrings.

    An error's line counts from the start of `main.cpp` or of `cuda.cu`, which are those strings.
    """
    cpp, cuda = _listed(cpp_sources), _listed(cuda_sources)
    if not all(isinstance(text, str) for text in cpp + cuda):
        raise ArgumentError(
            f"{name}: load_inline takes source text. For files, use load_extension."
        )
    if functions is not None:
        named = functions if isinstance(functions, Mapping) else {x: x for x in _listed(functions)}
        cpp += [
            "PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {",
            *(_binding(name, *x) for x in named.items()),
            "}",
        ]
    texts = {"main.cpp": "\n".join(cpp), "cuda.cu": "\n".join(cuda)}
    folder = building.folder() / building.digest(texts)
    if cuda and not no_implicit_headers:  # so that device code has PyTorch's types
        texts["cuda.cu"] = "#include <torch/types.h>\n#line 1\n" + texts["cuda.cu"]
    sources = [building.write(folder / file, text) for file, text in texts.items() if text]
    flags = extra_cflags, extra_cuda_cflags, extra_sycl_cflags, extra_ldflags, extra_include_paths
    options = verbose, with_cuda, with_sycl or bool(sycl_sources), is_python_module
    return load_extension(name, sources, *flags, build_directory, *options, checked=checked)


def _binding(owner: str, function: str, doc: str) -> str:
    if not (isinstance(function, str) and re.fullmatch(r"[A-Za-z_][\w:]*", function, re.ASCII)):
        raise ArgumentError(f"{owner}: functions= has {function!r}, which is no C++ name.")
    return f'm.def("{function}", torch::wrap_pybind_function({function}), {string_literal(doc)});'
