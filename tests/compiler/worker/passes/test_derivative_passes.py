"""The passes before and after Enzyme, from IR to IR."""

import numpy as np
import pytest

from adbridge.compiler._abi.refusals import NoDerivative
from adbridge.compiler._worker.intrinsics.opaque import is_opaque
from adbridge.compiler._worker.ir import cfg
from adbridge.compiler._worker.passes import lowering
from adbridge.compiler._worker.passes.derive import enzyme, products, reverse
from adbridge.compiler._worker.passes.derive.step import Step
from adbridge.compiler._worker.passes.legalise import (
    activity,
    aliasing,
    control,
    halves,
    moves,
    pieces,
)
from ir_threads import after, execute, thread_after


def step_after(body, *passes):
    def begin(thread):
        thread.run(activity.analyse_activity)
        return Step.begin(thread, 0)

    return thread_after(body, enzyme.add_active_zeros, *passes, state=begin, steps=("vjp",))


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


def test_what_has_no_derivative_is_hidden_and_comes_back():
    body = """%one = bitcast i32 1065353216 to float
    store float %one, ptr %y"""
    passes = activity.analyse_activity, activity.hide_inactive
    assert [*map(is_opaque, thread_after(body, *passes).function)] == [True, False, False]
    y = np.float32([0])
    execute(thread_after(body, *passes, enzyme.reveal_opaque), y, y)
    assert y[0] == 1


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
    thread, y = thread_after(body, control.structure_loops), np.int32([0])
    assert [cfg.is_simple(thread.function, loop) for loop in cfg.loops(thread.function)] == [True]
    execute(thread, np.int32([start]), y)
    assert y[0] == total


def test_undefined_values_become_zeros():
    found = after(
        "store <2 x float> <float poison, float 1.0>, ptr %y", control.zero_undefined_values
    )
    assert found == ["store <2 x float> <float zeroinitializer, float 1.0>, ptr %y"]


LOOP = """%n = load i64, ptr %x
br label %loop
loop:
%i = phi i64 [ 0, %start ], [ %next, %loop ]
%at = getelementptr float, ptr %y, i64 %i
%a = load float, ptr %at
store float %a, ptr %y
%next = add i64 %i, {step}
%more = icmp slt i64 %next, %n
br i1 %more, label %loop, label %end
end:
store i64 %next, ptr %x"""


@pytest.mark.parametrize(("step", "hidden"), [(1, True), (32, False)])
def test_an_exit_test_that_enzyme_would_rewrite_is_hidden(step, hidden):
    function = thread_after(LOOP.format(step=step), control.hide_exit_tests).function
    assert is_opaque(function.definitions()["%more"]) == hidden


def test_an_integer_that_leaves_a_loop_is_taped():
    function = thread_after(
        LOOP.format(step=1), control.close_loops, control.tape_loop_results
    ).function
    phi, taped, store, _ = function.blocks["%end"]
    assert is_opaque(taped)
    assert (taped.uses, store.stored.name) == ([phi.name], taped.name)


def test_a_store_in_a_loop_gets_an_address_that_enzyme_cannot_compare():
    function = thread_after(LOOP.format(step=1), aliasing.blur_stores).function
    known = function.definitions()
    (store,) = (x for x in function.blocks["%loop"] if x.stored)
    array, offset = known[store.address].operands
    assert array.name == "%y"
    assert is_opaque(known[offset.name])


def test_products_are_exposed_to_enzyme_and_restored():
    body = """%a = load float, ptr %x
    %b = call float @adbridge_mul_rn_f32(float %a, float %a)
    store float %b, ptr %y"""
    exposed = step_after(body, products.expose_products).function
    assert [x.opcode for x in exposed] == ["load", "fmul", "store", "ret"]
    restored = step_after(body, products.expose_products, products.restore_products).function
    assert restored.callees() == {"adbridge_mul_rn_f32"}


def test_only_stores_that_other_threads_see_are_marked():
    body = "%local = alloca float\nstore float 1.0, ptr %local\nstore float 1.0, ptr %y"
    stores = [x for x in step_after(body, reverse.mark_stores).function if x.stored]
    assert [x.flags for x in stores] == [(), ("volatile",)]


def test_the_reverse_of_a_store_becomes_one_exchange():
    body = """store volatile float 2.0, ptr %x
    %g = load volatile float, ptr %y, align 4
    store volatile float 0.0, ptr %y, align 4"""
    assert after(body, reverse.exchange_marked) == [
        "store float 2.0, ptr %x",
        "%g = atomicrmw xchg ptr %y, float 0.0 monotonic, align 4",
    ]
    with pytest.raises(NoDerivative, match="cannot be made atomic"):
        after("%g = load volatile float, ptr %y", reverse.exchange_marked)
