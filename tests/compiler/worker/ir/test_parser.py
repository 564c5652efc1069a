"""The parsed form of IR, against LLVM's own reading of the same text."""

import re

import llvmlite.binding as llvm
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from adbridge.compiler._abi.dtypes import FLOATS
from adbridge.compiler._worker.ir import parser, types
from adbridge.compiler._worker.ir.module import Module
from adbridge.compiler._worker.ir.nodes import Value

MODULE = r"""
%"struct.odd, name" = type { float, [2 x <2 x half>], ptr }
@text = private unnamed_addr constant [7 x i8] c"a, (b\22\00", align 1
@tile = internal thread_local global [4 x float] zeroinitializer, align 16

define internal noundef float @"f g"(ptr noalias align 8 %p, i32 noundef %n) #0 {
"first block":
  %local = alloca %"struct.odd, name", i32 %n, align 16
  %at = getelementptr inbounds nuw %"struct.odd, name", ptr %local, i64 0, i32 1, i64 1
  %v = load volatile <2 x half>, ptr %at, align 4, !nontemporal !0
  %w = shufflevector <2 x half> %v, <2 x half> poison, <3 x i32> <i32 1, i32 poison, i32 0>
  %h = extractelement <3 x half> %w, i64 0
  %wide = fpext half %h to float
  %old = atomicrmw volatile fadd ptr %p, float %wide syncscope("device") monotonic, align 4
  %pair = cmpxchg weak ptr %p, i32 0, i32 %n acquire monotonic, align 4
  %seen = load atomic float, ptr getelementptr (i8, ptr @tile, i64 4) unordered, align 4
  %shared = addrspacecast ptr %p to ptr addrspace(3)
  store float 1.0, ptr addrspace(3) %shared, align 4
  %both = call { float, float } @llvm.sincos.f32(float %old)
  %cosine = extractvalue { float, float } %both, 1
  %count = call i32 (ptr, ...) @printf(ptr noundef nonnull align 1 @text, double 1.5) #0
  %id = call i32 asm sideeffect "mov $0, 1; {a, b}", "=r,~{memory}"()
  fence seq_cst
  switch i32 %n, label %end [
    i32 0, label %loop
    i32 -1, label %end
  ], !prof !1
loop:
  %sum = phi nsz float [ 0.0, %"first block" ], [ %next, %loop ]
  %next = fadd contract float %sum, %cosine
  %more = fcmp nnan olt float %next, 0x3FB99999A0000000
  br i1 %more, label %loop, label %end
end:
  %result = select i1 true, float %seen, float -0.0
  ret float %result
}
declare i32 @printf(ptr, ...)
attributes #0 = { nounwind "key"="a b" }
!0 = !{i32 1}
!1 = !{!"branch_weights", i32 1, i32 2, i32 3}
"""


def canonical(text):
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.verify()
        return str(module)


@pytest.fixture
def function():
    return Module(canonical(MODULE)).functions["f g"]


def test_printing_every_field_gives_the_same_module():
    module = Module(canonical(MODULE))
    for function in module.definitions():
        function.rewrite(lambda x: [x.but()])  # a copy is printed from its fields alone
    assert canonical(str(module)) == canonical(MODULE)


def test_fields(function):
    x = function.definitions()
    assert function.parameter_names == ["%p", "%n"]
    assert function.attributes == ["nounwind", '"key"="a b"']
    assert (x["%at"].element, x["%at"].flags) == ('%"struct.odd, name"', ("inbounds", "nuw"))
    assert (x["%v"].type, x["%v"].address, x["%v"].flags) == ("<2 x half>", "%at", ("volatile",))
    assert [x[name].type for name in ("%w", "%h", "%cosine")] == ["<3 x half>", "half", "float"]
    assert (x["%old"].operation, x["%old"].stored) == ("fadd", Value("float", "%wide"))
    assert x["%old"].ordering == 'syncscope("device") monotonic'
    assert x["%seen"].uses == ["@tile"]
    assert (x["%both"].intrinsic, x["%count"].callee) == ("sincos", "printf")
    assert x["%count"].operands[0] == Value("ptr", "@text")
    assert x["%sum"].incoming == [("0.000000e+00", '%"first block"'), ("%next", "%loop")]
    assert (x["%more"].operation, x["%more"].flags) == ("olt", ("nnan",))
    assert function.entry[-1].labels == ("%end", "%loop", "%end")


def test_a_split_block_is_renamed_in_phis(function):
    function.rewrite(lambda x: ["br label %tail", "%tail:", x] if x.name == "%more" else None)
    assert function.definitions()["%sum"].labels == ('%"first block"', "%tail")


def test_renaming_takes_whole_names_only():
    x = parser.instruction("%z = call i32 @f(i32 %a, i32 %a.b, ptr @a)").renamed({"%a": "7"})
    assert str(x) == "%z = call i32 @f(i32 7, i32 %a.b, ptr @a)"


def test_types_of_a_module():
    module = Module(MODULE)
    assert module.scalars_of('[3 x %"struct.odd, name"]') == {"float", "half", "ptr"}
    assert parser.c_string(module.globals["@text"].initialiser).startswith("a, (b")


@pytest.mark.parametrize("kind", FLOATS)
@given(data=st.data())
def test_llvm_reads_a_literal_as_its_number(kind, data):
    size = FLOATS[kind].bytes
    number = float(
        np.frombuffer(data.draw(st.binary(min_size=size, max_size=size)), FLOATS[kind].name)[0]
    )
    assume(number == number)
    printed = canonical(f"@x = global {kind} {types.literal(kind, number)}")
    assert types.number_of(re.search(rf"global {kind} (\S+)", printed)[1]) == number
