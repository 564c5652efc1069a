"""The differences between the LLVM in Enzyme's wheel and llvmlite's. They are mended as text,
since neither can parse the other's."""

from __future__ import annotations

import re
import struct

from ..._abi.dtypes import FLOATS

_TYPE_OR_LITERAL = re.compile(
    rf'"[^"]*"|(?<![\w.%@$-])({"|".join(FLOATS)})\b'
    r"|(?<=[ (\[<])(f0x[0-9A-F]+|[-+]inf|[-+][qs]?nan(?:\(\w+\))?|-?\d+\.\d*(?:[eE][-+]?\d+)?)"
)
_MAY_HAVE_FLOAT = re.compile(r"[^!].*[ (\[<](f0x|[-+]inf|[-+][qs]?nan|-?\d+\.)")


def _without(ir: str, *patterns: str) -> str:
    """Remove what matches, but not from inside the user's string constants."""
    pattern = "|".join([r'(\] c"[^"]*")', *patterns])
    return re.sub(pattern, lambda found: found[1] or "", ir, flags=re.M)


def downgrade(ir: str) -> str:
    """LLVM 24's text as LLVM 22 reads it, without the marks that were meant for the last run."""
    ir = _without(
        portable(ir),
        r", (?:target_mem\d*: \w+|!llvm\.loop !\d+)",
        r" dead_on_return(?:\(\d+\))?",
        # Each stage chooses its own CPU and linkage. A mismatch of CPUs would also forbid inlining.
        r' "(?:target-features|target-cpu|tune-cpu)"="[^"]*"',
        r"^\$.* = comdat .*\n",
        r",? comdat(?:\([^)]*\))?(?=[ ,]|$)",
    )
    ir = re.sub(r"^(attributes #\d+ = \{) \}", r"\1 nounwind }", ir, flags=re.M)
    return "\n".join(
        _exact_literals(line) if _MAY_HAVE_FLOAT.match(line) else line for line in ir.split("\n")
    )


def portable(ir: str) -> str:
    """Neither LLVM accepts the other's alias scopes. The target is each stage's to choose."""
    return _without(
        ir,
        r"^target (?:triple|datalayout) = .*\n",
        r", !(?:alias\.scope|noalias) !\d+",
        r"^ .*@llvm\.experimental\.noalias\.scope\.decl.*\n",
    )


def without_tape_promises(ir: str) -> str:
    """Enzyme promises that the address of a loop's tape stays the same, though it may grow."""
    return _without(ir, r", !(?:invariant\.group|dereferenceable) !\d+")


def _exact_literals(line: str) -> str:
    """The older parser wants a float as the bits of the equal double."""
    scalar = FLOATS["double"]

    def convert(match: re.Match[str]) -> str:
        nonlocal scalar
        scalar, literal = FLOATS.get(match[1], scalar), match[2]
        if literal is None:
            return match[0]
        if literal.startswith("f0x"):
            packed = bytes.fromhex(literal[3:])
        else:
            packed = scalar.pack(float(f"{literal[0]}nan" if "nan" in literal else literal))
        if scalar.literal_prefix:
            return scalar.literal_prefix + packed.hex().upper()
        return f"0x{struct.pack('>d', scalar.unpack(packed)).hex().upper()}"

    return _TYPE_OR_LITERAL.sub(convert, line)
