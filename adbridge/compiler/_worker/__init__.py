"""The compiler's subprocess. It may run under another interpreter, so it imports nothing of
adbridge or NumPy from outside this folder.

    parse   CUDA source ─libclang─> the device code alone, and the kernel's parameters
    build   device code ─clang─> IR ─Enzyme─> IR ─llvmlite─> a host object, or PTX
    runtime include/runtime.h ─clang─> the host object that launches those
    nvrtc   device code ─NVRTC─> a cubin
"""

import json
from pathlib import Path


class Refusal(Exception):
    """The user's source cannot be compiled; the message is for them."""


class NoDerivative(Refusal):
    """The kernel runs, but this derivative of it cannot be derived."""


def header(name: str) -> str:
    text = (Path(__file__).parent / "include" / name).read_text(encoding="utf-8")
    return f'#line 1 "<adbridge>/{name}"\n{text}\n'


def place_of_line(source: str, number: int) -> str:
    """The file and line that the #line directives assign; neither tool's messages honour them."""
    lines = source.split("\n")[:number]
    start = max(i for i, line in enumerate(lines) if line.startswith("#line "))
    _, first, name = lines[start].split(" ", 2)
    return f"{json.loads(name)}:{int(first) + number - start - 2}"
