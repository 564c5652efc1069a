"""The function that runs a thread's segments forwards, and then their derivatives backwards."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ..analysis.objects import Objects, accesses
from ..intrinsics.threads import BARRIER, FREE_TO_MARK, OVERRUN, SET_MARK, THREAD_ID
from ..ir import optimiser
from ..ir.nodes import Instruction
from ..ir.types import is_scalar
from ..optimise.sums import is_sum_or_exchange, without_atomic
from ..thread import Thread
from .segments import Segments

_ENTRY, _SEGMENT, _WORD = "adbridge_segments", "adbridge_segment", 4


def keep_primal(segments: Segments) -> None:
    """A higher derivative also gives the tangents of the outputs, from this function's stores."""
    copy = segments.thread.copy()
    if len(copy.instance.steps) == 1:
        _drop_writes_to_arguments(copy)
    copy.function.name = _SEGMENT
    copy.declare_callees()
    segments.primal = str(copy.module)


def schedule_segments(segments: Segments) -> None:
    """The entry is the derivative of a segment, and becomes that of the whole thread."""
    thread, activity = segments.thread, segments.thread.activity
    own = len(activity.is_active) - len(segments.state)
    del activity.is_active[own:]
    _drop_writes_to_arguments(thread)
    # Even threads that never meet must do so now, as each copies a part of all shared memory.
    thread.has_barriers |= bool(thread.shared)
    thread.module = optimiser.linked(thread.module, segments.primal)
    thread.module.add("\n".join(_Schedule(segments, own).function()))
    thread.entry = _ENTRY
    thread.inline([_ENTRY])
    function, objects = thread.function, Objects(thread.function)
    private = objects.private()

    def simplified(x: Instruction) -> list[str] | None:
        is_private = is_sum_or_exchange(x) and set() < objects.touched(x) <= private
        return without_atomic(x, function.fresh()) if is_private else None

    function.rewrite(simplified)


def _drop_writes_to_arguments(thread: Thread) -> None:
    """An earlier segment may still have to read an inout."""
    function, objects = thread.function, Objects(thread.function)
    arguments = {*function.parameter_names[: len(thread.instance.args)]}

    def dropped(x: Instruction) -> list[str] | None:
        reached = {name for a in accesses(x) if a.writes for name in objects(a.pointer)}
        return [] if reached and reached <= arguments else None

    function.rewrite(dropped)


class _Schedule:
    def __init__(self, segments: Segments, own: int) -> None:
        """The thread has `own` parameters in each set, for its arguments and shared variables."""
        self.thread, self.state, self.own = segments.thread, segments.state, own
        loops, self.threads, dynamic = segments.checkpoints
        self.count = 1 + sum(count for *_, count in loops)
        self.bytes = [-(-x.bytes // _WORD) * _WORD for x in self.state]
        first = len(self.thread.instance.args)
        factors = [1 + (at in self.thread.activity.widened) for at in range(first, own)]
        self.shared_bytes = {
            at: dynamic * factor if x.bytes is None else x.bytes
            for at, (x, factor) in enumerate(zip(self.thread.shared, factors, strict=True), first)
        }
        self.barrier = [f"call void @{BARRIER}(i32 1)"] * self.thread.has_barriers

    def function(self) -> Iterator[str]:
        own, numbers = self.own, range(len(self.state))
        primals = [*(f"ptr %p{i}" for i in range(own)), *(f"ptr %state{i}" for i in numbers)]
        shadows = [*(f"ptr %p{own + i}" for i in range(own)), *(f"ptr %shadow{i}" for i in numbers)]
        yield f"define void @{_ENTRY}({', '.join(primals[:own] + shadows[:own])}) {{\nstart:"
        yield from self._allocations()
        yield """br label %forward
            forward:
            %up = phi i64 [ 0, %start ], [ %up.next, %forward.run ]"""
        yield from (*self.barrier, *self._copies("%up", "forward", saves=True), *self.barrier)
        yield f"""call void @{_SEGMENT}({", ".join(primals)})
            %up.next = add nuw nsw i64 %up, 1
            %up.ends = icmp eq i64 %up.next, {self.count}
            br i1 %up.ends, label %check, label %forward
            check:
            %place = load i32, ptr %state1
            %has_ended = icmp eq i32 %place, 0
            br i1 %has_ended, label %turn, label %overrun
            overrun:
            call void @{OVERRUN}()
            br label %turn
            turn:
            br label %backward
            backward:
            %down = phi i64 [ {self.count - 1}, %turn ], [ %down.next, %backward.run ]"""
        yield from (*self.barrier, f"call void @{FREE_TO_MARK}()")
        yield from (*self._copies("%down", "backward", saves=False), *self.barrier)
        yield f"""call void @{self.thread.entry}({", ".join(primals + shadows)})
            %down.next = add nsw i64 %down, -1
            %down.ends = icmp eq i64 %down, 0
            br i1 %down.ends, label %end, label %backward
            end:
            ret void\n}}"""

    def _pieces(self, at: int) -> tuple[int, int, int]:
        """The threads share out the copying of a shared variable. Gives the bytes in a piece, which
        never reaches past the end; the pieces; and the most for one thread."""
        count = self.shared_bytes[at] // (size := math.gcd(self.shared_bytes[at], _WORD))
        return size, count, -(-count // self.threads)

    def _allocations(self) -> Iterator[str]:
        for i, size in enumerate(self.bytes):
            for name in f"%state{i}", f"%shadow{i}":
                yield f"{name} = alloca [{size} x i8], align 16"
                zeros = f"ptr align 16 {name}, i8 0, i64 {size}, i1 false"
                yield f"call void @llvm.memset.p0.i64({zeros})"
            yield from [f"%copies{i} = call ptr @malloc(i64 {size * self.count})"] * (i > 0)
        for at in self.shared_bytes:
            *_, each = self._pieces(at)
            yield f"%parts{at} = call ptr @malloc(i64 {each * _WORD * self.count})"
        yield from (f"%id{i} = call i32 @{THREAD_ID}(i32 {i})" for i in (0, 1, 2, 6, 7))
        yield f"""%plane = mul i32 %id2, %id7
            %row = add i32 %plane, %id1
            %row.start = mul i32 %row, %id6
            %rank = add i32 %row.start, %id0
            call void @{SET_MARK}()"""

    def _copies(self, number: str, block: str, saves: bool) -> Iterator[str]:
        """Between the state and its copy for segment `number`. It ends in the block
        `{block}.run`."""

        def copy(t: str, kind: str, live: str, kept: str) -> str:
            source, target = (live, kept) if saves else (kept, live)
            return f"{t}.value = load {kind}, ptr {source}\nstore {kind} {t}.value, ptr {target}"

        def move(live: str, kept: str, size: int) -> str:
            aligned = f"ptr align {math.gcd(size, _WORD)}"
            places = [f"{aligned} {name}" for name in (live, kept)][:: -1 if saves else 1]
            return f"call void @llvm.memcpy.p0.p0.i64({', '.join(places)}, i64 {size}, i1 false)"

        yield f"store i64 {number}, ptr %state0"
        for i, (x, size) in [*enumerate(zip(self.state, self.bytes, strict=True))][1:]:
            t = f"{number}.{i}"
            yield f"{t} = getelementptr [{size} x i8], ptr %copies{i}, i64 {number}"
            yield (
                copy(t, x.type, f"%state{i}", t)
                if is_scalar(x.type)
                else move(f"%state{i}", t, size)
            )
        for at in filter(self.shared_bytes.get, self.shared_bytes):
            t, (size, count, each) = f"{number}.shared{at}", self._pieces(at)
            yield f"""br label {t}
                {t[1:]}:
                {t}.n = phi i32 [ 0, %{block} ], [ {t}.next, {t}.tail ]
                {t}.skipped = mul i32 {t}.n, {self.threads}
                {t}.piece = add i32 {t}.skipped, %rank
                {t}.is_inside = icmp ult i32 {t}.piece, {count}
                br i1 {t}.is_inside, label {t}.copy, label {t}.tail
                {t[1:]}.copy:
                {t}.live = getelementptr i{8 * size}, ptr %p{at}, i32 {t}.piece
                {t}.kept = getelementptr [{each} x i32], ptr %parts{at}, i64 {number}, i32 {t}.n
                {move(f"{t}.live", f"{t}.kept", size)}
                br label {t}.tail
                {t[1:]}.tail:
                {t}.next = add i32 {t}.n, 1
                {t}.ends = icmp eq i32 {t}.next, {each}
                br i1 {t}.ends, label {t}.done, label {t}
                {t[1:]}.done:"""
            block = f"{t[1:]}.done"
        name = "forward" if saves else "backward"
        yield f"br label %{name}.run\n{name}.run:"
