"""Single passes, from IR to IR. The pipeline's runner verifies each result."""

import numpy as np
import pytest

from adbridge.compiler._abi.jobs import LongSum
from adbridge.compiler._abi.refusals import NoDerivative, Refusal
from adbridge.compiler._worker.checks import checked_mode
from adbridge.compiler._worker.cpu.lanes import NotVectorizable, offsets
from adbridge.compiler._worker.optimise import fast_path, lowering, slots, sums, unswitch
from adbridge.compiler._worker.prepare import (
    arithmetic,
    inlining,
    refusals,
    shared_memory,
    undefined,
)
from ir_threads import after, execute, lines, thread_after

PULLBACK = {"parameters": "ptr %x, ptr %y, ptr %dx, ptr %dy", "steps": ("vjp",)}


def test_a_pass_that_breaks_the_module_is_caught_at_once():
    def forget_a_definition(thread):
        del thread.function.entry[0]

    with pytest.raises(RuntimeError, match="undefined value '%a'"):
        after("%a = load float, ptr %x\nstore float %a, ptr %y", forget_a_definition)


def test_nonlinear_operations_become_primitives():
    body = """%a = load float, ptr %x
    %b = fmul float %a, %a
    %c = call float @expf(float %b)
    %d = call float @llvm.maximumnum.f32(float %c, float 1.0)
    %e = call float @sign(float %d)
    %f = fadd float %e, %a"""
    more = "declare float @expf(float)\ndeclare float @sign(float)"
    assert after(body, arithmetic.introduce_primitives, more=more)[1:] == [
        "%b = call float @adbridge_mul_f32(float %a, float %a)",
        "%c = call float @adbridge_exp_f32(float %b)",
        "%d = call float @adbridge_maxnum_f32(float %c, float 1.0)",
        "%e = call float @sign(float %d)",  # the user's own, though a primitive has that name
        "%f = fadd contract float %e, %a",
    ]


@pytest.mark.parametrize(("a", "b", "quotient"), [(7, 2, 3), (7, -1, -7), (-(2**31), -1, -(2**31))])
def test_integer_division_does_not_trap(a, b, quotient):
    body = """%a = load i32, ptr %x
    %b = load i32, ptr %y
    %q = sdiv i32 %a, %b
    store i32 %q, ptr %y"""
    y = np.int32([b])
    execute(thread_after(body, undefined.define_arithmetic_as_on_a_gpu), np.int32([a]), y)
    assert y[0] == quotient


PRODUCT = """%a = load float, ptr %x
%b = load float, ptr %y
%p = call float @adbridge_product_f32(float %a, float %b)
%s = fadd float %p, 1.0
store float %s, ptr %y"""


@pytest.mark.parametrize("fast", [[], [fast_path.add_fast_paths]], ids=["plain", "fast path"])
@pytest.mark.parametrize(("a", "b", "result"), [(2, 3, 7), (0, np.inf, 1), (np.nan, 0, 1)])
def test_a_zero_wins_a_product(fast, a, b, result):
    y = np.float32([b])
    execute(thread_after(PRODUCT, *fast, lowering.lower_primitives), np.float32([a]), y)
    assert y[0] == result


def test_constant_factors_are_folded():
    body = """%a = load float, ptr %x
    %zero = call float @adbridge_product_f32(float %a, float 0.0)
    %twice = call float @adbridge_product_f32(float %a, float 2.0)
    %sum = fadd float %zero, %twice
    store float %sum, ptr %y"""
    assert after(body, fast_path.fold_constant_factors)[1:] == [
        "%twice = call float @adbridge_mul_f32(float %a, float 2.0)",
        "%sum = fadd float 0.0, %twice",
        "store float %sum, ptr %y",
    ]


def test_a_folded_value_may_stand_for_one_in_a_later_block():
    body = """br label %first
    second:
    %b = call float @adbridge_identity_f32(float %a)
    store float %b, ptr %y
    br label %last
    first:
    %given = load float, ptr %y
    %a = call float @adbridge_identity_f32(float %given)
    br label %second
    last:"""
    assert "store float %given, ptr %y" in after(body, fast_path.fold_constant_factors)


def test_the_cpu_has_its_own_form_of_an_intrinsic():
    body = "%i = call i32 @adbridge_id(i32 4)"
    assert after(body, lowering.lower_for_cpu, parameters="ptr %ids") == [
        "%ssa.1 = getelementptr i32, ptr %ids, i32 4",
        "%i = load i32, ptr %ssa.1",
    ]


def test_a_joined_sine_and_cosine_are_split():
    body = """%a = load float, ptr %x
    %both = call { float, float } @llvm.sincos.f32(float %a)
    %cosine = extractvalue { float, float } %both, 1
    store float %cosine, ptr %y"""
    assert thread_after(body, lowering.split_sincos).function.callees() == {"llvm.cos.f32"}


def test_shared_variables_become_parameters():
    more = """@_ZZ1kE4tile = internal thread_local global [5 x float] zeroinitializer
@rest = external thread_local global [0 x double]"""
    body = """%a = call ptr @llvm.threadlocal.address.p0(ptr @rest)
    %b = call ptr @llvm.threadlocal.address.p0(ptr @_ZZ1kE4tile)
    store ptr %a, ptr %b"""
    passes = shared_memory.hide_shared_variables, shared_memory.pass_shared_as_parameters
    thread = thread_after(body, *passes, more=more)
    assert lines(thread) == ["store ptr {}, ptr {}".format(*thread.function.parameter_names[2:])]
    assert [(v.name, v.bytes, v.item_bytes) for v in thread.shared] == [
        ("rest", None, 8),
        ("tile", 20, 4),
    ]
    assert shared_memory.shared_layout(thread.shared) == ([32, 0], 32)


def test_an_array_of_variable_length_goes_on_the_heap():
    found = after(
        "%n = load i64, ptr %x\n%a = alloca [3 x float], i64 %n", inlining.place_local_arrays
    )
    assert found[1:] == ["%ssa.1 = mul i64 %n, 12", "%a = call ptr @malloc(i64 %ssa.1)"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('call void asm "trap;", ""()', "inline PTX"),
        ("call void @_Z6absentf()", "it calls 'absent', which has no body"),
        ("call void %x()", "through a pointer"),
    ],
)
@pytest.mark.parametrize(("steps", "kind"), [((), Refusal), (("jvp",), NoDerivative)])
def test_refusals(body, message, steps, kind):
    with pytest.raises(kind, match=message):
        after(body, refusals.refuse_unsupported, more="declare void @_Z6absentf()", steps=steps)


def test_a_parameters_position_is_its_slot():
    body = "store float 1.0, ptr %dx"
    function = thread_after(body, slots.number_by_slots, **PULLBACK).function
    assert len(function.parameters) == 4 + 2
    assert [x.address for x in function if x.stored] == [function.parameter_names[2]]


SUM = "%old = atomicrmw fadd ptr %dx, float 1.5 monotonic"


def test_only_private_sums_lose_their_atomics():
    body = f"{SUM}\n%own = atomicrmw fadd ptr %y, float 1.0 monotonic"
    found = thread_after(body, sums.drop_private_atomics, **PULLBACK).function
    assert [(x.opcode, x.address) for x in found if x.address] == [
        ("load", "%dx"),
        ("store", "%dx"),
        ("atomicrmw", "%y"),
    ]
    inout = thread_after(SUM, sums.drop_private_atomics, roles="bo", **PULLBACK)
    assert lines(inout) == [SUM]


@pytest.mark.parametrize("check", [sums.check_tags_once, sums.check_tags_in_place])
def test_a_tagged_gradient_is_summed_in_float64(check):
    thread = thread_after(SUM, sums.find_long_sums, check, **PULLBACK)
    assert thread.long_sums == (LongSum(2, is_uniform=True, is_indirect=False, is_in_loop=False),)
    narrow, wide = np.float32([2]), np.float64([2**40])
    execute(thread, narrow, narrow, narrow, narrow)
    execute(thread, narrow, narrow, wide.view("u1")[1:], narrow)  # its address, plus the tag
    assert (narrow[0], wide[0]) == (3.5, 2**40 + 1.5)


def test_checked_accesses_go_where_the_check_sends_them():
    body = "%a = load float, ptr %x\nstore float %a, ptr %y"
    assert [x.granule for x in checked_mode.watched_regions(thread_after(body))] == [0, 4]
    function = thread_after(body, checked_mode.check_accesses).function
    checked = {x.name: x.operands[1].name for x in function if x.callee == "adbridge_check"}
    assert [checked[x.address] for x in function if x.address in checked] == ["%x", "%y"]


@pytest.mark.parametrize("flags", [(1, 1), (1, 0), (0, 0)])
def test_an_unswitched_loop_computes_the_same(flags):
    body = """%f = load i32, ptr %x
    %second = getelementptr i32, ptr %x, i64 1
    %g = load i32, ptr %second
    %a = icmp ne i32 %f, 0
    %b = icmp ne i32 %g, 0
    br label %loop
    loop:
    %i = phi i32 [ 0, %start ], [ %next, %latch ]
    br i1 %a, label %one, label %middle
    one:
    %u = atomicrmw add ptr %y, i32 %i monotonic
    br label %middle
    middle:
    br i1 %b, label %two, label %latch
    two:
    %v = atomicrmw add ptr %y, i32 1000 monotonic
    br label %latch
    latch:
    %next = add i32 %i, 1
    %more = icmp slt i32 %next, 40
    br i1 %more, label %loop, label %end
    end:"""
    thread, y = thread_after(body, unswitch.unswitch_bounds_tests), np.int32([0])
    assert sum(x.opcode == "atomicrmw" for x in thread.function) > 2
    execute(thread, np.int32(flags), y)
    assert y[0] == flags[0] * sum(range(40)) + flags[1] * 40_000


def test_pointers_become_offsets():
    body = """%row = getelementptr [3 x float], ptr %x, i64 1, i64 1
    %chosen = select i1 true, ptr %row, ptr %x
    %a = load float, ptr %chosen
    store float %a, ptr %y"""
    thread, y = thread_after(body, offsets.pointers_to_offsets), np.float32([0])
    where = offsets.addresses(thread.function).values()
    assert [(array, str(offset)) for array, offset in where] == [
        ("%x", "i32 %chosen"),
        ("%y", "i32 0"),
    ]
    execute(thread, np.arange(6, dtype="f"), y)
    assert y[0] == 4


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("%n = load i32, ptr %x\n%a = alloca float, i32 %n", "local array of variable length"),
        ("%p = select i1 true, ptr %x, ptr %y", "chosen between arrays"),
        ("%v = load <2 x float>, ptr %x", "<2 x float>"),
        ("%same = icmp eq ptr %x, %y", "compares pointers"),
    ],
)
def test_what_lanes_decline(body, reason):
    with pytest.raises(NotVectorizable, match=reason):
        after(body, offsets.pointers_to_offsets)
