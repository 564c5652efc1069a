"""Enzyme loads a value again in the reverse pass where it believes that nothing overwrote it.
These passes take away its reasons for believing that wrongly."""

from __future__ import annotations

from ...analysis.objects import accesses
from ...ir import cfg, parser
from ...ir.nodes import Instruction, Value
from ...thread import Thread


def escape_merged_arrays(thread: Thread) -> None:
    """Enzyme takes a pointer that was chosen or advanced to be apart from an array that has not
    escaped, and would load again what was overwritten through it. So such arrays escape at once."""
    function, objects, opaque = thread.function, thread.objects(), thread.opaque
    written = {o for x in function for a in accesses(x) if a.writes for o in objects(a.pointer)}
    merged = [x for x in function if x.opcode in ("phi", "select", "freeze") and x.type == "ptr"]
    escaping = written & {name for x in merged for name in objects(x.name)}

    def escape(name: str) -> Instruction:
        address = Instruction(function.fresh(), "ptrtoint", "i64", (Value("ptr", name),))
        return parser.instruction(opaque.hide(address, "once"))

    function.rewrite(lambda x: [x, escape(x.name)] if x.name in escaping else None)
    function.entry[:0] = [escape(name) for name in function.parameter_names if name in escaping]


def blur_stores(thread: Thread) -> None:
    """In `y[j] = f(y[j + 1])`, Enzyme's test of address ranges misses that the next iteration
    overwrites what this one read. So a store to an array that is read, and used in a loop, gets an
    offset of 0 that Enzyme cannot see through."""
    function, objects, opaque = thread.function, thread.objects(), thread.opaque
    looping = (x for block in cfg.looping_blocks(function) for x in function.blocks[block])
    at_risk = objects.read() & {name for x in looping for name in objects.touched(x)}

    def blurred(x: Instruction) -> list[str | Instruction] | None:
        if not (x.stored and x.address and objects(x.address) & at_risk) or x.type == "ptr":
            return None
        t = function.fresh()
        zero = opaque.hide(Instruction(f"{t}.zero", "freeze", "i64", (Value("i64", "0"),)))
        return [
            zero,
            f"{t} = getelementptr i8, ptr {x.address}, i64 {t}.zero",
            x.renamed({x.address: t}),
        ]

    function.rewrite(blurred)
