"""Barriers and warp operations for all lanes, as calls of include/vectors.h."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...intrinsics.threads import (
    ACTIVEMASK,
    BARRIER,
    FOR_THE_GRID,
    JOIN,
    PAUSE,
    REQUESTS,
    SHUFFLES,
    SYNCWARP,
    UNSHUFFLES,
)
from ...ir.nodes import Instruction, Value
from ...ir.types import size_of
from . import shuffles
from .values import ALL, Values

_DECLARATIONS = """
declare zeroext i1 @adbridge_collective(ptr, i32, i32, i32)
declare ptr @adbridge_operand(ptr, i32)
declare void @adbridge_arrive(ptr, i32, i32, i32)
declare i32 @adbridge_own_lanes(ptr)
"""
_NAMED, _VALUE, _SOURCE, _READER = range(4)
"""The places of a shuffle's operands. A ballot's vote goes where the source would."""


class Collectives:
    def __init__(self, values: Values, label_of: Callable[[str | None], str]) -> None:
        """`label_of` gives that of a block's general copy."""
        self._values, self.ir, self._label_of = values, values.ir, label_of

    def write(self, block: str, x: Instruction) -> str | None:
        """Gives its value, as that is held."""
        values, masks, emit = self._values, self.ir.masks, self._values.emit
        if x.callee == BARRIER:
            votes = values.use(x.operands[0], True)
            voters = (
                values.active(Value(masks, emit(f"icmp uge {votes}, splat (i32 {least})")))
                for least in (1, FOR_THE_GRID)
            )
            self._pause(block, *voters)
            return None
        is_full, kind = values.mask == ALL, values.held_as(x.name, x.type)
        if is_full and x.callee in SHUFFLES.values():
            return shuffles.shuffle(values, x)
        if is_full and x.callee in UNSHUFFLES.values():
            return shuffles.unshuffle(values, x)
        is_unanimous = is_full and not values.diverges(x.operands[0])
        if (is_full and x.callee == SYNCWARP) or (is_unanimous and x.callee in (JOIN, ACTIVEMASK)):
            return values.splat(Value("i32", "-1")) if kind != x.type else "-1"
        operands = (x.operands[0], Value("i32", "1")) if x.callee == JOIN else x.operands
        given = ", ".join([f"{masks} {values.mask}", *(str(values.use(v, True)) for v in operands)])
        done = emit(f"call i1 @{self._request(x)}(ptr %block, {given})")
        if not is_full:
            t = self.ir.fresh()[1:]
            values.set("mask", masks, values.mask)
            values.lines += [f"  br i1 {done}, label %{t}.met, label %{t}.wait", f"{t}.wait:"]
            self._pause(block, "zeroinitializer", "zeroinitializer")
            values.set("mask", masks, values.mask)
            values.lines += [f"  br label %{t}.met", f"{t}.met:"]
            values.mask = values.get("mask", masks)
        if not x.name:
            return None
        helper = self._result(x.type, kind == x.type)
        return emit(f"call {kind} @{helper}(ptr %block, {masks} {values.mask})")

    def _pause(self, block: str, voters: str, for_the_grid: str) -> None:
        """Meanwhile the coroutine may be copied. Each copy keeps some of the lanes."""
        values, masks, emit = self._values, self.ir.masks, self._values.emit
        others = () if values.mask == ALL else sorted(values.flow.waiting[block])
        waiting, ahead = {b: values.get(f"mask {b}", masks) for b in others}, "zeroinitializer"
        for mask in waiting.values():
            ahead = emit(f"or {masks} {mask}, {ahead}")
        given = ", ".join(f"{masks} {mask}" for mask in (values.mask, ahead, voters, for_the_grid))
        values.lines.append(f"  call void @{self._arrive()}(ptr %block, {given})")
        values.lines.append(f"  call void @{PAUSE}()")
        if values.mask == ALL:
            return
        own = emit(f"call {masks} @{self._own()}(ptr %block)")
        if not waiting:
            values.mask = own
            return
        for other, mask in waiting.items():
            values.set(f"mask {other}", masks, emit(f"and {masks} {mask}, {own}"))
        values.mask, t = emit(f"and {masks} {values.mask}, {own}"), self.ir.fresh()
        some, skip = emit(self.ir.some(values.mask)), self._label_of(values.flow.next(block, []))
        values.lines += [f"  br i1 {some}, label {t}, {skip}", f"{t[1:]}:"]

    # Each of these gives the name of a helper, whose first parameter is the block.

    def _define(self, name: str, result: str, parameters: Sequence[str], body: str) -> str:
        self.ir.definitions["collectives"] = _DECLARATIONS
        return self.ir.define(name, result, ", ".join(["ptr %block", *parameters]), True, body)

    def _request(self, x: Instruction) -> str:
        """It takes the mask and the operands, and gives whether the result is there already."""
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
        name, parameters = f"lanes.{x.callee}", [f"{self.ir.masks} %mask", *map(str, given)]
        return self._define(name, "i1", parameters, "\n".join([*lines, body]))

    def _result(self, kind: str, is_uniform: bool) -> str:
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

    def _arrive(self) -> str:
        """It takes the lanes that are here, those that are elsewhere, those that vote, and those
        that vote for the grid."""
        names = "%here", "%ahead", "%voters", "%grid"
        body = "\n".join(self.ir.word_of(f"{name}.word", name) for name in names)
        body += f"""
            %count = call i32 @llvm.ctpop.i32(i32 %voters.word)
            %is.near = icmp eq i32 %grid.word, 0
            %votes = select i1 %is.near, i32 %count, i32 {FOR_THE_GRID}
            call void @adbridge_arrive(ptr %block, i32 %here.word, i32 %ahead.word, i32 %votes)
            ret void"""
        return self._define("lanes.arrive", "void", [f"{self.ir.masks} {n}" for n in names], body)

    def _own(self) -> str:
        """It gives the lanes that this copy of the coroutine goes on with."""
        bits, masks = self.ir.bits, self.ir.masks
        body = f"""%word = call i32 @adbridge_own_lanes(ptr %block)
            %bits = {"bitcast" if bits == "i32" else "trunc"} i32 %word to {bits}
            %mask = bitcast {bits} %bits to {masks}
            ret {masks} %mask"""
        return self._define("lanes.own", masks, [], body)
