"""The passes before differentiation, from IR to IR."""

import numpy as np
import pytest

from adbridge.compiler._abi.refusals import NoDerivative
from adbridge.compiler._worker.ir import cfg
from adbridge.compiler._worker.legalise import activity, control, halves, moves, pieces
from adbridge.compiler._worker.optimise import lowering
from ir_threads import after, execute, thread_after


@pytest.mark.parametrize(
    "body",
    [
        "%bits = load i64, ptr %x\nstore i64 %bits, ptr %y",
        "%wide = load double, ptr %x\nstore double %wide, ptr %y",
        "%a = load i64, ptr %x\n%b = call i64 @llvm.fshl.i64(i64 %a, i64 %a, i64 32)\n"
        "%high = shl i64 %b, 32\n%low = lshr i64 %b, 32\n%c = or i64 %high, %low\nstore i64 %c, "
        "ptr %y",
        "%pair = load <2 x float>, ptr %x\nstore <2 x float> %pair, ptr %y",
        "call void @llvm.memcpy.p0.p0.i64(ptr %y, ptr %x, i64 8, i1 false)",
    ],
)
def test_floats_move_as_floats(body):
    passes = moves.move_floats_as_floats, pieces.find_floats_in_integers
    thread, y = thread_after(body, *passes), np.zeros(3, "f")
    assert [x.type for x in thread.function if x.address] == ["float"] * 4
    execute(thread, np.float32([1, 2, 3]), y)
    assert list(y) == [1, 2, 0]


def test_a_long_overlapping_move_becomes_a_loop():
    body = """%to = getelementptr float, ptr %y, i64 1
    call void @llvm.memmove.p0.p0.i64(ptr %to, ptr %y, i64 156, i1 false)"""
    thread, y = thread_after(body, moves.move_floats_as_floats), np.arange(40, dtype="f")
    assert not thread.function.callees()
    execute(thread, y, y)
    assert list(y) == [0, *range(39)]


def test_a_rounded_pointer_keeps_its_array():
    body = """%address = ptrtoint ptr %x to i64
    %rounded = and i64 %address, -16
    %p = inttoptr i64 %rounded to ptr"""
    assert thread_after(body, moves.restore_pointers).objects()("%p") == {"%x"}


def test_a_float_that_passes_through_an_integer_is_refused():
    body = """%a = load float, ptr %x
    %bits = bitcast float %a to i32
    %flipped = xor i32 %bits, 1
    %b = bitcast i32 %flipped to float
    store float %b, ptr %y"""
    with pytest.raises(NoDerivative, match="passes through an integer"):
        after(body, activity.analyse_activity)


def test_halves_are_held_as_floats():
    body = """%at = getelementptr half, ptr %x, i64 1
    %a = load half, ptr %at, align 2
    %b = fadd half %a, 0xH3E00
    store half %b, ptr %y, align 2"""
    passes = activity.analyse_activity, halves.widen_halves, lowering.lower_primitives
    thread, y = thread_after(body, *passes, dtype="float16"), np.float32([0])
    assert thread.activity.widened == {0, 1}
    execute(thread, np.float32([10, 20]), y)
    assert y[0] == 21.5


@pytest.mark.parametrize(("start", "total"), [(0, 33), (1, 32)])
def test_a_loop_with_two_entries_gets_one(start, total):
    body = """%first = load i32, ptr %x
    %skip = icmp ne i32 %first, 0
    br i1 %skip, label %b, label %a
    a:
    %u = atomicrmw add ptr %y, i32 1 monotonic
    br label %b
    b:
    %v = atomicrmw add ptr %y, i32 10 monotonic
    %more = icmp slt i32 %v, 20
    br i1 %more, label %a, label %end
    end:"""
    thread, y = thread_after(body, control.give_loops_one_entry), np.int32([0])
    assert [len(cfg.entries(thread.function, x)) for x in cfg.loops(thread.function)] == [1]
    execute(thread, np.int32([start]), y)
    assert y[0] == total


def test_undefined_values_become_zeros():
    found = after(
        "store <2 x float> <float poison, float 1.0>, ptr %y", control.zero_undefined_values
    )
    assert found == ["store <2 x float> <float zeroinitializer, float 1.0>, ptr %y"]
