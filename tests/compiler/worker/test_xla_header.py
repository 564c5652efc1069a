"""Our headers declare parts of XLA's C interface and of CUDA's by hand. Here they meet the real."""

import os
import re
import subprocess

import jax
from cuda.pathfinder import find_nvidia_header_directory

from adbridge.compiler._runtime.handlers import DRIVER
from adbridge.compiler._worker.toolchain.cpp import INCLUDE

FIELDS = {
    ("Header", "XLA_FFI_CallFrame"): {"size": "struct_size", "extensions": "extension_start"},
    ("Version", "XLA_FFI_Api_Version"): {"major": "major_version", "minor": "minor_version"},
    ("Metadata", "XLA_FFI_Metadata"): {"version": "api_version", "traits": "traits"},
    ("Extension", "XLA_FFI_Metadata_Extension"): {
        "kind": "extension_base.type",
        "next": "extension_base.next",
        "metadata": "metadata",
    },
    ("Failure", "XLA_FFI_Error_Create_Args"): {"message": "message", "code": "errc"},
    ("Api", "XLA_FFI_Api"): {
        "version": "api_version",
        "new_error": "XLA_FFI_Error_Create",
        "get_stream": "XLA_FFI_Stream_Get",
    },
    ("StreamQuestion", "XLA_FFI_Stream_Get_Args"): {"context": "ctx", "stream": "stream"},
    ("Buffer", "XLA_FFI_Buffer"): {"dtype": "dtype", "data": "data"},
    ("Buffers", "XLA_FFI_Args"): {"count": "size", "kinds": "types", "items": "args"},
    ("Buffers", "XLA_FFI_Rets"): {"count": "size", "kinds": "types", "items": "rets"},
    ("Array", "XLA_FFI_Array"): {"dtype": "dtype", "count": "size", "data": "data"},
    ("Attributes", "XLA_FFI_Attrs"): {"count": "size", "kinds": "types", "items": "attrs"},
    ("Frame", "XLA_FFI_CallFrame"): {
        "api": "api",
        "stage": "stage",
        "arguments": "args",
        "results": "rets",
        "attributes": "attrs",
    },
}
CLAIMS = [
    *(
        claim
        for (ours, theirs), fields in FIELDS.items()
        for a, b in fields.items()
        for claim in (
            f"offsetof(xla::{ours}, {a}) == offsetof({theirs}, {b})",
            f"sizeof(((xla::{ours}*)0)->{a}) == sizeof((({theirs}*)0)->{b})",
        )
    ),
    "sizeof(xla::Version) >= XLA_FFI_Api_Version_STRUCT_SIZE",
    "sizeof(xla::Failure) >= XLA_FFI_Error_Create_Args_STRUCT_SIZE",
    "sizeof(xla::StreamQuestion) >= XLA_FFI_Stream_Get_Args_STRUCT_SIZE",
    "xla::INVALID_ARGUMENT == XLA_FFI_Error_Code_INVALID_ARGUMENT",
    "xla::ASKS_FOR_METADATA == XLA_FFI_Extension_Metadata",
    "xla::RESOURCE_EXHAUSTED == XLA_FFI_Error_Code_RESOURCE_EXHAUSTED",
    "xla::MAJOR == XLA_FFI_API_MAJOR && xla::MINOR <= XLA_FFI_API_MINOR",
]


def compile_against_jaxlib(declarations):
    return errors(
        f'#include "xla/ffi/api/c_api.h"\n{declarations}\n', CLAIMS, jax.ffi.include_dir()
    )


def errors(source, claims, folder):
    source += "".join(f'static_assert({claim}, "{claim}");\n' for claim in claims)
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-fsyntax-only", "-xc++", "-"]
    command += ["-I", folder]
    return subprocess.run(command, input=source, capture_output=True, text=True).stderr


def test_layouts_and_constants_match():
    declarations = "".join((INCLUDE / "xla.h").read_text().partition("}  // namespace xla")[:2])
    assert "error" not in compile_against_jaxlib(declarations)
    shifted = declarations.replace("int stage;", "long stage, more;")
    assert "offsetof(xla::Frame, arguments)" in compile_against_jaxlib(shifted)


ALIKE = """
#include <type_traits>
#include <cuda.h>
template <class A, class B> constexpr bool alike = sizeof(A) == sizeof(B) && std::is_pointer_v<A> == std::is_pointer_v<B>;
template <class R, class S, class... A, class... B>
constexpr bool passes_alike(R (*)(A...), S (*)(B...)) { return (alike<R, S> && ... && alike<A, B>); }
"""  # noqa: E501


def test_the_drivers_functions_are_declared_as_nvidia_does():
    text = (INCLUDE / "handlers.h").read_text()
    declared = re.search(r"struct Driver \{.*?BYTES = \d+;", text, re.S)[0]
    assert re.findall(r"\(\*(\w+)\)", declared) == DRIVER
    claims = [f"passes_alike(decltype(Driver::{name})(), {name})" for name in DRIVER]
    claims.append(
        "MAX_DYNAMIC_SHARED_SIZE_BYTES == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"
    )
    folder = find_nvidia_header_directory("cudart")
    assert "error" not in errors(ALIKE + declared, claims, folder)
    wrong = declared.replace("unsigned char value", "size_t value")
    assert "cuMemsetD8Async" in errors(ALIKE + wrong, claims, folder)
