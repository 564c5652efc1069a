"""The host code that all CPU kernels share, and the handlers for calls that carry their code."""

from __future__ import annotations

from ..._abi.dtypes import FLOAT_CODES, FLOAT_DTYPES, INDEX_CODES
from ..._abi.jobs import TIMED_RUNS, Code, HandlersJob, LauncherJob
from ..stages import Stages
from ..toolchain.clang import shared_library
from ..toolchain.cpp import header, macros
from .backend import compile_headers, link
from .lanes.memory import PAGE_BITS, PAGE_MARKS

_HEADERS = "outcome system pool interrupts meeting launcher python xla xla_launch".split()
_ENTRIES = "python_launcher", "forked", "handle", "inspect_by", "use_team"


def compile_launcher(job: LauncherJob, stages: Stages) -> Code:
    stages.begin("clang")
    floats = (f"X({code}, {FLOAT_DTYPES[name].builtins[0]})" for name, code in FLOAT_CODES.items())
    settings = macros(PAGE_BITS=PAGE_BITS, PAGE_MARKS=PAGE_MARKS)
    codes = (f"{name.upper()} = {code}" for name, code in (FLOAT_CODES | INDEX_CODES).items())
    settings += macros(DTYPE_CODES=", ".join(codes))
    settings += f"#define ADBRIDGE_FLOATS(X) {' '.join(floats)}\n"
    text = compile_headers(
        settings + "".join(header(f"{name}.h") for name in _HEADERS), job.host.triple
    )
    return Code(link([text], [f"adbridge_{name}" for name in _ENTRIES], job.host, stages))


def compile_handlers(job: HandlersJob, stages: Stages) -> Code:
    stages.begin("clang")
    text = macros(TIMED_RUNS=TIMED_RUNS) + "".join(map(header, ["system.h", "xla.h", "handlers.h"]))
    return Code(shared_library(text))
