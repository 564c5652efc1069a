"""Running clang and Enzyme."""

from __future__ import annotations

import os
import re
from pathlib import Path

from .. import memo
from .cpp import place_of_line
from .downgrade import downgrade, portable, without_tape_promises
from .nvidia import GPU_TRIPLE
from .wheel import ENZYME_ALONE, NO_PASSES, configure_enzyme, enzyme_module, set_pipeline

_QUIET = '#line 1 "<adbridge>"\n#pragma clang diagnostic ignored "-Weverything"\n'
_STAND_INS = ("cstdint", "stdint.h", "tuple", "enzyme/tensor", "enzyme/utils", "version")
"""Left empty. The wheel's preamble includes the others, and libcu++ would find the host's last."""


def clang(source: str, folder: Path, lines: bool = False) -> tuple[str, str]:
    """Compile C++ to IR that is not optimised; with `lines`, to IR that knows its source lines.

    Gives IR that llvmlite can read (empty on failure), and what was printed.
    """
    text, printed = memo.recall((source, lines)), ""
    if not text:
        options = ["-debug-info-kind=line-tables-only"] * lines
        text, printed = _compile(source, None, folder, NO_PASSES, options)
    memo.note((source, lines), text)
    return text, printed


def enzyme(ir: str, folder: Path) -> tuple[str, str]:
    """Carry out the module's `__enzyme_` calls. Gradients are added atomically, as for a GPU."""
    configure_enzyme()
    text, printed = _compile("", ir, folder, ENZYME_ALONE, ["-triple", GPU_TRIPLE])
    return without_tape_promises(text), printed


def _compile(
    source: str, ir: str | None, folder: Path, passes: bytes, options: list[str]
) -> tuple[str, str]:
    set_pipeline(passes)
    (folder / "enzyme").mkdir(exist_ok=True)
    for name in _STAND_INS:
        (folder / name).write_text("")
    (folder / "unit.h").write_text(_QUIET + source, encoding="utf-8")
    arguments = ["-std=c++17", "-no-implicit-float", "-ffp-contract=off", *options]
    arguments += ["-fno-access-control", "-fno-rtti", "-mlong-double-64"]
    arguments += [f"-f{name}-excess-precision=none" for name in ("float16", "bfloat16")]
    arguments += ["-fno-threadsafe-statics", f"-I{folder}", "-include", str(folder / "unit.h")]
    module, output, log = enzyme_module(), folder / "unit.ll", folder / "unit.log"
    language = module.Language.CPP if ir is None else module.Language.LLVM
    filler = "template <class... A> void adbridge_unused(A...) {}\n" if ir is None else portable(ir)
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
    printed = re.sub(r"^In file included from .*\n", "", printed, flags=re.M).replace(
        f"{folder}/", ""
    )
    # When Enzyme cannot differentiate a call, it says so, returns normally, and leaves no body.
    return ("" if re.search(r"\berror:", printed) or not result else downgrade(result)), printed
