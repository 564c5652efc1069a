"""All that depends on the toolchain's versions: the pins, the call into Enzyme's wheel, and the
differences between its LLVM and llvmlite's."""

from __future__ import annotations

import ctypes
import importlib.metadata
import importlib.util
import os
import re
import struct
from functools import cache
from pathlib import Path
from typing import Any

PYTHON = "3.11"
"""Enzyme's wheel loads under no other."""
PINS = {
    "enzyme-ad": "0.0.16",  # clang and Enzyme, LLVM 24; `compile_to_llvm` is no documented API
    "libclang": "18.1.1",
    "llvmlite": "0.50.0",  # LLVM 22
    "nvidia-cuda-nvcc-cu12": "12.9.86",  # libdevice
    "pyelftools": "0.33",
}
OLDEST_GPU, NEWEST_TARGET = 70, 90
"""PTX for the newest target runs on later GPUs too."""
GPU_TRIPLE = "nvptx64-nvidia-cuda"
_GPU_RECORD = "_ZZN4llvm19getTheNVPTXTarget64EvE16TheNVPTXTarget64"
PTX_FEATURES = "+ptx78"
_QUIET = '#pragma clang diagnostic ignored "-Weverything"\n'
_STAND_INS = ("cstdint", "stdint.h", "tuple", "enzyme/tensor", "enzyme/utils")


def installed(package: str, path: str) -> Path:
    try:
        found = importlib.metadata.distribution(package)
    except importlib.metadata.PackageNotFoundError:
        found = None
    if found is None or found.version != PINS[package]:
        raise ModuleNotFoundError(name=f"{package}=={PINS[package]}")
    return Path(str(found.locate_file(path)))


def libdevice() -> bytes:
    path = "nvidia/cuda_nvcc/nvvm/libdevice/libdevice.10.bc"
    return installed("nvidia-cuda-nvcc-cu12", path).read_bytes()


@cache
def _enzyme() -> Any:
    """Loaded by path, as importing its package would import JAX."""
    path = installed("enzyme-ad", "enzyme_ad/jax/enzyme_call.so")
    spec = importlib.util.spec_from_file_location("enzyme_call", path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def _admit_gpu_target() -> None:
    """Enzyme adds gradients up atomically only in a module for a GPU, and the wheel refuses any
    target whose record does not say "has a JIT", though it runs none. So set that flag.

    The other way to get atomics, an OpenMP region, crashes Enzyme on loops of unknown length.
    """
    from elftools.elf.elffile import ELFFile

    path = _enzyme().__file__
    with open(path, "rb") as file:
        elf = ELFFile(file)
        names, symbols = (elf.get_section_by_name(n).data() for n in (".strtab", ".symtab"))

    def offset(name: str) -> int:
        """pyelftools' own search would build a million objects."""
        key, at = (
            struct.pack(
                "<I", names.index(f"{name}\0".encode(), names.find(f"\0{name}\0".encode()) + 1)
            ),
            -1,
        )
        while (at := symbols.index(key, at + 1)) % 24:
            pass
        return int.from_bytes(symbols[at + 8 : at + 16], "little")

    entry = ctypes.cast(ctypes.CDLL(path).PyInit_enzyme_call, ctypes.c_void_p).value or 0
    record = entry - offset("PyInit_enzyme_call") + offset(_GPU_RECORD)
    # llvm::Target starts with five pointers, of which the third is its name; then comes the flag.
    assert ctypes.c_char_p.from_address(record + 16).value == b"nvptx64"
    ctypes.c_bool.from_address(record + 40).value = True


def clang(source: str, folder: Path, ir: str | None = None, gpu: bool = False) -> tuple[str, str]:
    """Compile C++, link `ir` in, and run the optimiser, with Enzyme in it.

    Gives IR that llvmlite can read (empty on failure), and what was printed.
    """
    (folder / "enzyme").mkdir(exist_ok=True)
    for name in _STAND_INS:  # the wheel's preamble includes these, and we use none of it
        (folder / name).write_text("")
    (folder / "unit.h").write_text(_QUIET + source, encoding="utf-8")
    # No vectors and no unrolling yet: Enzyme does best without, and the target is not known.
    arguments = ["-std=c++17", "-no-implicit-float", "-fno-unroll-loops", "-ffp-contract=off"]
    arguments += ["-fno-access-control", "-fno-rtti"]
    arguments += ["-fno-threadsafe-statics", f"-I{folder}", "-include", str(folder / "unit.h")]
    if gpu:
        _admit_gpu_target()
        arguments += ["-triple", GPU_TRIPLE]
    module, output, log = _enzyme(), folder / "unit.ll", folder / "unit.log"
    language = module.Language.CPP if ir is None else module.Language.LLVM
    filler = (
        "template <class... A> void adbridge_unused(A...) {}\n" if ir is None else _portable(ir)
    )
    saved = os.dup(2)
    with log.open("wb") as stream:
        os.dup2(stream.fileno(), 2)
    try:
        module.compile_to_llvm(
            str(output), filler, "adbridge_unused", [], [], arguments, language, False, ""
        )
        result = output.read_text(encoding="utf-8")
    except ValueError as error:
        os.write(2, f"\n{error}".encode())
        result = ""
    finally:
        os.dup2(saved, 2)
        os.close(saved)
    printed = log.read_text(encoding="utf-8", errors="replace")
    # When Enzyme cannot differentiate a call, it says so, returns normally, and leaves no body.
    return ("" if re.search(r"\berror\b", printed) else downgrade(result)), printed


_FORMATS = {"half": "e", "float": "f", "double": "d"}
_TYPE_OR_LITERAL = re.compile(
    r'"[^"]*"|(?<![\w.%@$-])(half|float|double)\b'
    r"|(?<=[ (\[<])(f0x[0-9A-F]+|[-+]inf|[-+][qs]?nan(?:\(\w+\))?|-?\d+\.\d*(?:[eE][-+]?\d+)?)"
)


def downgrade(ir: str) -> str:
    """LLVM 24's text as LLVM 22 reads it, without the marks that were meant for the last run."""
    ir = re.sub(r", (target_mem\d*: \w+|!llvm\.loop !\d+)", "", _portable(ir))
    return "\n".join(map(_exact_literals, ir.split("\n")))


def _portable(ir: str) -> str:
    """Neither LLVM accepts the other's alias scopes. The target is each stage's to choose."""
    ir = re.sub(r"^target (triple|datalayout) = .*\n", "", ir, flags=re.M)
    ir = re.sub(r", !(alias\.scope|noalias) !\d+", "", ir)
    return re.sub(r"^ .*@llvm\.experimental\.noalias\.scope\.decl.*\n", "", ir, flags=re.M)


def _exact_literals(line: str) -> str:
    """The older parser wants a float as the bits of the equal double."""
    code = "d"

    def convert(match: re.Match[str]) -> str:
        nonlocal code
        code, literal = _FORMATS.get(match[1], code), match[2]
        if literal is None:
            return match[0]
        if literal.startswith("f0x"):
            packed = bytes.fromhex(literal[3:])
        else:
            packed = struct.pack(
                f">{code}", float(f"{literal[0]}nan" if "nan" in literal else literal)
            )
        if code == "e":
            return f"0xH{packed.hex().upper()}"
        return f"0x{struct.pack('>d', *struct.unpack(f'>{code}', packed)).hex().upper()}"

    return _TYPE_OR_LITERAL.sub(convert, line)
