"""All that depends on the toolchain's versions: the pins, the call into Enzyme's wheel, and the
differences between its LLVM and llvmlite's."""

from __future__ import annotations

import ctypes
import importlib.metadata
import importlib.util
import mmap
import os
import re
import struct
from functools import cache
from pathlib import Path
from typing import Any

from . import place_of_line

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
_PARSE_OPTIONS = (
    "_ZN4llvm2cl23ParseCommandLineOptionsEiPKPKcNS_9StringRefEPNS_11raw_ostreamEPNS_3vfs10File"
    "SystemES2_"
)
_BUILT_IN_PIPELINE, _NO_PASSES, _ENZYME_ALONE = b"default<O3>", b"verify,adce", b"default<O0>"
"""They must have one length."""
PTX_FEATURES = "+ptx78"
_QUIET = '#line 1 "<adbridge>"\n#pragma clang diagnostic ignored "-Weverything"\n'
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
def _image() -> mmap.mmap:
    with open(_enzyme().__file__, "rb") as file:
        return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)


@cache
def _tables() -> tuple[Any, Any]:
    """Where the symbols' names and the symbols are in the wheel's file."""
    from elftools.elf.elffile import ELFFile

    with open(_enzyme().__file__, "rb") as file:
        sections = {section.name: section.header for section in ELFFile(file).iter_sections()}
    return sections[".strtab"], sections[".symtab"]


def _offset(name: str) -> int:
    """Of a symbol, exported or not. pyelftools' own search would build a million objects."""
    image, (names, symbols) = _image(), _tables()
    index = image.find(f"\0{name}\0".encode(), names["sh_offset"]) + 1 - names["sh_offset"]
    at = image.find(struct.pack("<I", index), symbols["sh_offset"])
    while (at - symbols["sh_offset"]) % symbols["sh_entsize"]:
        at = image.find(struct.pack("<I", index), at + 1)
        assert at > 0, name
    return int.from_bytes(image[at + 8 : at + 16], "little")


@cache
def _base() -> int:
    """Where the wheel is loaded."""
    found = (ctypes.c_void_p * 4)()  # a Dl_info, whose second field is this
    ctypes.CDLL(None).dladdr(ctypes.CDLL(_enzyme().__file__).PyInit_enzyme_call, found)
    return found[1] or 0


@cache
def _pipeline() -> int:
    """The address of the text that names the wheel's passes, made writable.

    As built, it always optimises before Enzyme, which would undo all that `legalise` did.
    """
    address = _base() + _image().find(_BUILT_IN_PIPELINE, 0)
    assert ctypes.string_at(address, len(_BUILT_IN_PIPELINE)) == _BUILT_IN_PIPELINE
    page, protection = address - address % mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE
    failed = ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), 2 * mmap.PAGESIZE, protection)
    assert not failed
    return address


@cache
def configure_enzyme() -> None:
    """Settings that right gradients depend on, and that the wheel has no argument for."""
    parse, record = (_base() + _offset(name) for name in (_PARSE_OPTIONS, _GPU_RECORD))
    options = [
        b"adbridge",
        b"-enzyme-fast-math=0",  # or a derivative assumes that nothing is NaN or infinite
        b"-enzyme-inactive-dynamic=0",  # or a loop of nothing but barriers is reversed as one pass
        b"-enzyme-preopt=0",  # or it simplifies the legalised control flow again
        b"-enable-scalar-pre=0",  # for speed: it cannot recompute what is copied into branches
        b"-enzyme-postopt=0",  # or it does that before a second derivative
    ]
    signature = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_int, *[ctypes.c_void_p] * 6)
    signature(parse)(len(options), (ctypes.c_char_p * len(options))(*options), *[None] * 5)
    # Enzyme adds gradients up atomically only in a module for a GPU. (An OpenMP region does it too,
    # but crashes on a loop of unknown length.) The wheel refuses a target that has no JIT, though
    # it runs none. llvm::Target starts with five pointers, the third to its name, then that flag.
    assert ctypes.c_char_p.from_address(record + 16).value == b"nvptx64"
    ctypes.c_bool.from_address(record + 40).value = True


def clang(source: str, folder: Path, lines: bool = False) -> tuple[str, str]:
    """Compile C++ to IR that is not optimised; with `lines`, to IR that knows its source lines.

    Gives IR that llvmlite can read (empty on failure), and what was printed.
    """
    return _compile(source, None, folder, _NO_PASSES, ["-debug-info-kind=line-tables-only"] * lines)


def enzyme(ir: str, folder: Path) -> tuple[str, str]:
    """Carry out the module's `__enzyme_` calls. Gradients are added atomically, as for a GPU."""
    configure_enzyme()
    text, printed = _compile("", ir, folder, _ENZYME_ALONE, ["-triple", GPU_TRIPLE])
    # It promises that the address of a loop's storage stays the same, though the storage may grow.
    return re.sub(r", !(invariant\.group|dereferenceable) !\d+", "", text), printed


def enzyme_refusal(printed: str) -> str:
    """Its reasons, without the IR that it prints around them."""
    found = re.findall(
        r"(?:[Cc]annot (?:handle|deduce)|No \w+ (?:pass|mode)|Illegal)[\w ]*", printed
    )
    reasons = "; ".join(dict.fromkeys(map(str.strip, found)))
    return f"Enzyme declines it{reasons and f' ({reasons[:200]})'}"


def _compile(
    source: str, ir: str | None, folder: Path, passes: bytes, options: list[str]
) -> tuple[str, str]:
    ctypes.memmove(_pipeline(), passes, len(_BUILT_IN_PIPELINE))
    (folder / "enzyme").mkdir(exist_ok=True)
    for name in _STAND_INS:  # the wheel's preamble includes these, and we use none of it
        (folder / name).write_text("")
    (folder / "unit.h").write_text(_QUIET + source, encoding="utf-8")
    arguments = ["-std=c++17", "-no-implicit-float", "-ffp-contract=off", *options]
    arguments += ["-fno-access-control", "-fno-rtti"]
    arguments += ["-fno-threadsafe-statics", f"-I{folder}", "-include", str(folder / "unit.h")]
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
    printed = re.sub(
        rf"{re.escape(str(folder))}/unit\.h:(\d+)",
        lambda found: place_of_line(_QUIET + source, int(found[1])),
        log.read_text(encoding="utf-8", errors="replace").partition("Source:\n")[0],
    )
    # When Enzyme cannot differentiate a call, it says so, returns normally, and leaves no body.
    return ("" if re.search(r"\berror:", printed) or not result else downgrade(result)), printed


_FORMATS = {"half": "e", "float": "f", "double": "d"}
_TYPE_OR_LITERAL = re.compile(
    r'"[^"]*"|(?<![\w.%@$-])(half|float|double)\b'
    r"|(?<=[ (\[<])(f0x[0-9A-F]+|[-+]inf|[-+][qs]?nan(?:\(\w+\))?|-?\d+\.\d*(?:[eE][-+]?\d+)?)"
)
_MAY_HAVE_FLOAT = re.compile(r"[^!].*[ (\[<](f0x|[-+]inf|[-+][qs]?nan|-?\d+\.)")


def downgrade(ir: str) -> str:
    """LLVM 24's text as LLVM 22 reads it, without the marks that were meant for the last run."""
    ir = re.sub(
        r", (target_mem\d*: \w+|!llvm\.loop !\d+)| dead_on_return(\(\d+\))?", "", _portable(ir)
    )
    return "\n".join(
        _exact_literals(line) if _MAY_HAVE_FLOAT.match(line) else line for line in ir.split("\n")
    )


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
