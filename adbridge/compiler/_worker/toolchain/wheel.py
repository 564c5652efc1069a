"""Enzyme's wheel, which has clang too: loading it, and the settings written into its memory."""

from __future__ import annotations

import ctypes
import importlib.metadata
import importlib.util
import mmap
import struct
from functools import cache
from pathlib import Path
from typing import Any

from ..._abi.pins import PINS

_GPU_RECORD = "_ZZN4llvm19getTheNVPTXTarget64EvE16TheNVPTXTarget64"
_PARSE_OPTIONS = (
    "_ZN4llvm2cl23ParseCommandLineOptionsEiPKPKcNS_9StringRefEPNS_11raw_ostreamEPNS_3vfs10File"
    "SystemES2_"
)
_BUILT_IN_PIPELINE, NO_PASSES, ENZYME_ALONE = b"default<O3>", b"verify,adce", b"default<O0>"
"""They must have one length."""


def installed(package: str, path: str) -> Path:
    try:
        found = importlib.metadata.distribution(package)
    except importlib.metadata.PackageNotFoundError:
        found = None
    if found is None or found.version != PINS[package]:
        raise ModuleNotFoundError(name=f"{package}=={PINS[package]}")
    return Path(str(found.locate_file(path)))


@cache
def enzyme_module() -> Any:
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
    with open(enzyme_module().__file__, "rb") as file:
        return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)


@cache
def _tables() -> tuple[Any, Any]:
    """Where the symbols' names and the symbols are in the wheel's file."""
    from elftools.elf.elffile import ELFFile

    with open(enzyme_module().__file__, "rb") as file:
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
    ctypes.CDLL(None).dladdr(ctypes.CDLL(enzyme_module().__file__).PyInit_enzyme_call, found)
    return found[1] or 0


@cache
def _pipeline() -> int:
    """The address of the text that names the wheel's passes, made writable.

    As built, it always optimises before Enzyme, which would undo the legalising.
    """
    address = _base() + _image().find(_BUILT_IN_PIPELINE, 0)
    assert ctypes.string_at(address, len(_BUILT_IN_PIPELINE)) == _BUILT_IN_PIPELINE
    page, protection = address - address % mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE
    failed = ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), 2 * mmap.PAGESIZE, protection)
    assert not failed
    return address


def set_pipeline(passes: bytes) -> None:
    ctypes.memmove(_pipeline(), passes, len(_BUILT_IN_PIPELINE))


@cache
def enzyme_symbols() -> tuple[int, int]:
    """The addresses of LLVM's parser of options, and of its record of the GPU target."""
    return _base() + _offset(_PARSE_OPTIONS), _base() + _offset(_GPU_RECORD)


@cache
def configure_enzyme() -> None:
    """Settings that right gradients depend on, and that the wheel has no argument for."""
    parse, record = enzyme_symbols()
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
