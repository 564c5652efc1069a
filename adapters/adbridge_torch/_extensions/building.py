"""From an extension's sources to a shared library, through the cache.

A file in the cache is named by a hash of all that it is made from, and appears whole or not at all.
A lock only spares other processes the same work.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock

from adbridge import CompileError, MissingDependencyError
from adbridge.compiler.host_code import cache_folder

from .._host.flags import Flags
from . import libraries, toolchain
from .host_text import DEVICE, HOST, MARKER, host_text

_BEGINNING = "adbridge_source_begins"
_HEADERS = "cuda cuda_runtime cuda_runtime_api cuda_fp16 cuda_bf16 cooperative_groups".split()
"""Others get a stand-in when they are first missed."""
_OF_PYTORCH = "ATen/cuda", "ATen/cudnn", "ATen/native/cuda", "c10/cuda"
_MOST_ERROR_LINES = 40


class Recipe(NamedTuple):
    name: str
    sources: tuple[str, ...]
    cpp: Flags
    cuda: Flags
    link_flags: tuple[str, ...]


class Built(NamedTuple):
    library: str
    files: Mapping[str, str]
    """The user's sources and headers, with their hashes."""
    is_opaque: bool
    """Some of its host code may use memory unwatched: in a library, or on a thread of its own."""


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:32]


def file_digest(path: str) -> str:
    """Empty if it is gone."""
    with suppress(OSError):
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    return ""


@cache
def _version(*patterns: str) -> str:
    """Of these files of ours."""
    files = sorted(x for pattern in patterns for x in Path(__file__).parent.glob(pattern))
    return digest(*(file_digest(str(x)) for x in files))


def folder() -> Path:
    """One for each precompiled prelude."""
    system = torch.__version__, torch.version.git_version, sysconfig.get_config_var("SOABI")
    name = digest(*system, _version("toolchain.py", "include/prelude.h"))
    (found := cache_folder().absolute() / "extensions" / name).mkdir(parents=True, exist_ok=True)
    return found


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """What is written to the draft becomes the file, unless something raises."""
    draft = path.with_name(f"{os.urandom(8).hex()}.{path.name}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with drafting(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="surrogateescape")
    return path


def _made_once(path: Path, make: Callable[[Path], object]) -> Path:
    """Beside it stands its checksum, so that a damaged file is made again."""
    stamp = path.with_name(f"{path.name}.sha256")
    with FileLock(path.with_name(f"{path.name}.lock")):
        if not (stamp.exists() and stamp.read_bytes() == file_digest(str(path)).encode()):
            with drafting(path) as draft:
                make(draft)
            write(stamp, file_digest(str(path)))
    return path


def build(recipe: Recipe, verbose: bool) -> Built:
    """It needs no compiler if it has been built, and none of its files has changed."""
    record = folder() / f"{digest(recipe, _version('*.py', 'include/*'))}.json"
    with FileLock(record.with_suffix(".lock")):
        with suppress(OSError, ValueError, TypeError):
            built, checksum = Built(*(stored := json.loads(record.read_bytes()))[:-1]), stored[-1]
            if all(
                file_digest(x) == y for x, y in {**built.files, built.library: checksum}.items()
            ):
                return built
        built = _Builder(recipe, verbose).build()
        write(record, json.dumps([*built, file_digest(built.library)]))
        return built


class _Builder:
    def __init__(self, recipe: Recipe, verbose: bool) -> None:
        self._recipe, self._folder, self._start = recipe, folder(), time.monotonic()
        self._shows = verbose or bool(sys.stderr and sys.stderr.isatty())
        self._files: dict[str, str] = {}
        self._has_threads = False

    def _show(self, step: str) -> None:
        if self._shows:
            seconds = time.monotonic() - self._start
            print(
                f"adbridge: {self._recipe.name}: {step} ({seconds:.0f} s)",
                file=sys.stderr,
                flush=True,
            )

    def build(self) -> Built:
        recipe = self._recipe
        _made_once(self._folder / "stand-ins.txt", self._write_stand_ins)
        self._prelude = _made_once(self._folder / "prelude.pch", self._precompile)
        jobs = int(os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0)))
        with ThreadPoolExecutor(jobs) as pool:
            own = self._folder / f"runtime-{_version('include/*')}.o"
            runtime = pool.submit(_made_once, own, self._compile_runtime)
            objects = [*pool.map(self._object, recipe.sources), runtime.result()]
        self._show("linking")
        name = f"{recipe.name}-{digest(recipe, objects, sorted(self._files.items()))}.so"
        library = _made_once(
            self._folder / name,
            lambda draft: toolchain.link(recipe.name, objects, recipe.link_flags, draft),
        )
        self._show("built")
        links = any(not flag.startswith(("-L", "-Wl", "-lcu", "-lm")) for flag in recipe.link_flags)
        return Built(str(library), self._files, links or self._has_threads)

    def _stand_in(self, header: str) -> None:
        write(self._folder / "include" / header, "#include <cuda_host.h>\n")

    def _write_stand_ins(self, listing: Path) -> None:
        root = toolchain.torch_headers()
        headers = [str(x.relative_to(root)) for at in _OF_PYTORCH for x in (root / at).rglob("*.*")]
        for header in (headers := headers + [f"{name}.h" for name in _HEADERS]):
            self._stand_in(header)
        listing.write_text("\n".join(headers))

    def _precompile(self, result: Path) -> None:
        """From preprocessed text, so that it has no macros to expand a second time."""
        self._show("precompiling PyTorch's headers, once for all extensions")
        done = toolchain.preprocess(toolchain.INCLUDE / "prelude.h", self._folder / "include")
        if "file not found" in done.stderr or not shutil.which("ld"):
            raise MissingDependencyError(
                "Loading an extension needs a linker, and the headers of Python and of the C++ "
                f"library. On Debian or Ubuntu, run: apt install g++ python3-dev\n{done.stderr}"
            )
        header = write(self._folder / "prelude.h", self._checked(done).stdout)
        self._checked(toolchain.precompile(header, result))

    def _compile_runtime(self, result: Path) -> None:
        text = self._preprocessed(toolchain.INCLUDE / "runtime.cpp", Flags({}, [], 0))
        self._checked(toolchain.compile_text(text, self._prelude, result))

    def _checked(self, done: Any) -> Any:
        if done.returncode:
            lines = [
                x
                for x in done.stderr.partition("\nzig: error")[0].splitlines()
                if not x.startswith("In file included from")
            ]
            raise CompileError(
                "\n".join(
                    [f"{self._recipe.name}: it does not compile:", *lines[:_MOST_ERROR_LINES]]
                )
            )
        return done

    def _preprocessed(self, source: Path, flags: Flags) -> str:
        """What follows the prelude."""
        defines = {"TORCH_EXTENSION_NAME": self._recipe.name, **flags.defines}
        lines = [
            "#include <prelude.h>",
            _BEGINNING,
            *["#include <nvcc.h>"] * (source.suffix == ".cu"),
        ]
        lines += [f"#define {name} {value}" for name, value in defines.items()] + [
            "#include <cassert>\n"
        ]
        first = write(self._folder / f"{digest(lines)}.h", "\n".join(lines))
        options = "-include", str(first), *(f"-I{x}" for x in flags.include_dirs)
        tried = set()
        while (done := toolchain.preprocess(source, self._folder / "include", *options)).returncode:
            if (header := libraries.missing_header(done.stderr)) in tried or not header:
                break
            tried.add(header)
            self._stand_in(header)
        text: str = self._checked(done).stdout.partition(_BEGINNING)[2]
        return re.sub(r'^(# \d+ "(?:\\.|[^"\\])*") [12]', r"\1", text, flags=re.M)

    def _object(self, source: str) -> Path:
        self._show(f"compiling {Path(source).name}")
        flags = self._recipe.cuda if source.endswith(".cu") else self._recipe.cpp
        text = self._preprocessed(Path(source), flags)
        names = {_unescaped(x) for x, kind in MARKER.findall(text) if "3" not in kind}
        own = (x for x in {source, *names} if Path(x).parent != self._folder)
        self._files |= {x: found for x in own if (found := file_digest(x))}
        self._has_threads |= bool(
            re.search(r"\bstd::(j?thread|async)\b|\bpthread_create\b", _users_part(text))
        )
        text = host_text(text, source)

        def compile_to(result: Path) -> None:
            # clang puts this file where the GPU's code would be, so a kernel knows its source.
            label = write(self._folder / f"{digest(source)}.txt", f"{source}\0")
            options = (
                *toolchain.WATCHING,
                f"-D{HOST}=",
                f"-D{DEVICE}=",
                "-Xclang",
                "-fcuda-include-gpubinary",
                "-Xclang",
                label,
            )
            declared: list[str] = []
            while (
                done := toolchain.compile_text(
                    "\n".join([*declared, text]), self._prelude, result, *options
                )
            ).returncode:
                if not (
                    new := [
                        x for x in libraries.declarations(done.stderr, text) if x not in declared
                    ]
                ):
                    break
                declared += new
            self._checked(done)

        return _made_once(self._folder / f"{digest(source, text)}.o", compile_to)


def _unescaped(name: str) -> str:
    """A file's name, from a line marker."""
    return os.fsdecode(os.fsencode(name).decode("unicode_escape").encode("latin-1"))


def _users_part(text: str) -> str:
    pieces = MARKER.split(text)
    return "".join(
        code for kind, code in zip(pieces[2::3], pieces[3::3], strict=True) if "3" not in kind
    )
