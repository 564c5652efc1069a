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


def downgrade(ir: str) -> str:
    """LLVM 24's text as LLVM 22 reads it, without the marks that were meant for the last run."""
    ir = re.sub(
        r", (target_mem\d*: \w+|!llvm\.loop !\d+)| dead_on_return(\(\d+\))?", "", portable(ir)
    )
    # Each stage chooses its own CPU and linkage. A mismatch of CPUs would also forbid inlining.
    ir = re.sub(r' "(target-features|target-cpu|tune-cpu)"="[^"]*"', "", ir)
    ir = re.sub(r"^\$.* = comdat .*\n|,? comdat(\([^)]*\))?(?=[ ,]|$)", "", ir, flags=re.M)
    ir = re.sub(r"^(attributes #\d+ = \{) \}", r"\1 nounwind }", ir, flags=re.M)
    return "\n".join(
        _exact_literals(line) if _MAY_HAVE_FLOAT.match(line) else line for line in ir.split("\n")
    )


def portable(ir: str) -> str:
    """Neither LLVM accepts the other's alias scopes. The target is each stage's to choose."""
    ir = re.sub(r"^target (triple|datalayout) = .*\n", "", ir, flags=re.M)
    ir = re.sub(r", !(alias\.scope|noalias) !\d+", "", ir)
    return re.sub(r"^ .*@llvm\.experimental\.noalias\.scope\.decl.*\n", "", ir, flags=re.M)


def without_tape_promises(ir: str) -> str:
    """Enzyme promises that the address of a loop's tape stays the same, though it may grow."""
    return re.sub(r", !(invariant\.group|dereferenceable) !\d+", "", ir)


def _exact_literals(line: str) -> str:
    """The older parser wants a float as the bits of the equal double."""
    scalar = FLOATS["double"]

    def convert(match: re.Match[str]) -> str:
        nonlocal scalar
        scalar, literal = FLOATS.get(match[1], scalar), match[2]
        code = scalar.struct_code
        if literal is None:
            return match[0]
        if literal.startswith("f0x"):
            packed = bytes.fromhex(literal[3:])
        else:
            packed = struct.pack(
                f">{code}", float(f"{literal[0]}nan" if "nan" in literal else literal)
            )
        if scalar.literal_prefix:
            return scalar.literal_prefix + packed.hex().upper()
        return f"0x{struct.pack('>d', *struct.unpack(f'>{code}', packed)).hex().upper()}"

    return _TYPE_OR_LITERAL.sub(convert, line)
