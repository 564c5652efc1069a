"""Barriers and warp operations for all lanes, as calls of include/vectors.h."""

from __future__ import annotations

from collections.abc import Sequence

from ...intrinsics.threads import REQUESTS, UNSHUFFLES
from ...ir.nodes import Instruction, Value
from ...ir.types import size_of
from .helpers import Helpers

_DECLARATIONS = """
declare zeroext i1 @adbridge_collective(ptr, i32, i32, i32)
declare void @adbridge_shuffle_all(ptr)
declare void @adbridge_unshuffle_all(ptr)
declare ptr @adbridge_operand(ptr, i32)
declare void @adbridge_arrive(ptr, i32, i32, i32)
declare i32 @adbridge_own_lanes(ptr)
"""
_NAMED, _VALUE, _SOURCE, _READER = range(4)
"""The places of a shuffle's operands. A ballot's vote goes where the source would."""


class Collectives:
    """Each method gives the name of a helper, whose first parameter is the block."""

    def __init__(self, ir: Helpers) -> None:
        self.ir = ir

    def _define(self, name: str, result: str, parameters: Sequence[str], body: str) -> str:
        self.ir.definitions["collectives"] = _DECLARATIONS
        return self.ir.define(name, result, ", ".join(["ptr %block", *parameters]), True, body)

    def request(self, x: Instruction, is_unanimous: bool) -> str:
        """It takes the mask and the operands, and gives whether the result is there already.
        `is_unanimous` says that all lanes are here, and name the same mask."""
        is_shuffle = len(x.operands) == 4
        places = (_NAMED, _VALUE, _SOURCE, _READER) if is_shuffle else (_NAMED, _SOURCE)
        given = [Value(self.ir.wide(v.type), f"%x{i}") for i, v in enumerate(x.operands)]
        lines = [
            f"""{v.name}.at = call ptr @adbridge_operand(ptr %block, i32 {place})
            {v.name}.defined = freeze {v}
            store {v.type} {v.name}.defined, ptr {v.name}.at, align 64"""
            for v, place in zip(given, places, strict=False)
        ]
        is_wide = is_shuffle and size_of(x.type) == 8
        body = f"""{self.ir.word_of("%lanes", "%mask")}
            %done = call zeroext i1 @adbridge_collective(
                ptr %block, i32 {REQUESTS[x.callee]:d}, i32 %lanes, i32 {is_wide:d})
            %likely = call i1 @llvm.expect.i1(i1 %done, i1 true)
            ret i1 %likely"""
        if is_unanimous and is_shuffle and not is_wide:
            verb = "unshuffle" if x.callee in UNSHUFFLES.values() else "shuffle"
            lines, body = lines[1:], f"call void @adbridge_{verb}_all(ptr %block)\nret i1 true"
        name, parameters = (
            f"lanes.{x.callee}.{is_unanimous}",
            [f"{self.ir.masks} %mask", *map(str, given)],
        )
        return self._define(name, "i1", parameters, "\n".join([*lines, body]))

    def result(self, kind: str, is_uniform: bool) -> str:
        """It takes the mask."""
        result = kind if is_uniform else self.ir.wide(kind)
        body = f"""{self.ir.word_of("%lanes", "%mask")}
            %lead = call i32 @llvm.cttz.i32(i32 %lanes, i1 true)
            %values = call ptr @adbridge_operand(ptr %block, i32 {_VALUE})
            %at = getelementptr {kind}, ptr %values, i32 {"%lead" if is_uniform else 0}
            %found = load {result}, ptr %at, align 4
            ret {result} %found"""
        name = f"lanes.result.{kind}.{is_uniform}"
        return self._define(name, result, [f"{self.ir.masks} %mask"], body)

    def arrive(self) -> str:
        """It takes the lanes that are here, those that are elsewhere, and those that vote."""
        names = "%here", "%ahead", "%voters"
        body = "\n".join(self.ir.word_of(f"{name}.word", name) for name in names)
        body += """
            %votes = call i32 @llvm.ctpop.i32(i32 %voters.word)
            call void @adbridge_arrive(ptr %block, i32 %here.word, i32 %ahead.word, i32 %votes)
            ret void"""
        return self._define("lanes.arrive", "void", [f"{self.ir.masks} {n}" for n in names], body)

    def own(self) -> str:
        """It gives the lanes that this copy of the coroutine goes on with."""
        bits, masks = self.ir.bits, self.ir.masks
        body = f"""%word = call i32 @adbridge_own_lanes(ptr %block)
            %bits = {"bitcast" if bits == "i32" else "trunc"} i32 %word to {bits}
            %mask = bitcast {bits} %bits to {masks}
            ret {masks} %mask"""
        return self._define("lanes.own", masks, [], body)
