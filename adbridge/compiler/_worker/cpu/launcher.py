"""A `LauncherJob`: the host code that all CPU kernels share."""

from __future__ import annotations

from ..._abi.dtypes import FLOAT_CODES, FLOAT_DTYPES, INDEX_CODES
from ..._abi.jobs import Code, LauncherJob
from ..stages import Stages
from ..toolchain.cpp import header, macros
from .backend import compile_headers, link
from .lanes.memory import PAGE_BITS, PAGE_MARKS

_HEADERS = "outcome.h system.h pool.h interrupts.h meeting.h launcher.h python.h xla.h".split()
_ENTRIES = "python_launcher", "forked", "handle", "inspect_by", "use_team"


def compile_launcher(job: LauncherJob, stages: Stages) -> Code:
    stages.begin("clang")
    floats = (f"X({code}, {FLOAT_DTYPES[name].builtins[0]})" for name, code in FLOAT_CODES.items())
    settings = macros(PAGE_BITS=PAGE_BITS, PAGE_MARKS=PAGE_MARKS)
    codes = (f"{name.upper()} = {code}" for name, code in (FLOAT_CODES | INDEX_CODES).items())
    settings += macros(DTYPE_CODES=", ".join(codes))
    settings += f"#define ADBRIDGE_FLOATS(X) {' '.join(floats)}\n"
    text = compile_headers(settings + "".join(map(header, _HEADERS)), job.host.triple)
    return Code(link([text], [f"adbridge_{name}" for name in _ENTRIES], job.host, stages))
