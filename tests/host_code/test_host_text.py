"""What is read of an extension's flags, and what the host's compiler sees of its sources."""

import ast
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

import adbridge
from adbridge_torch._extensions.host_text import host_text, string_literal
from adbridge_torch._host.flags import Flags

KERNEL = "__attribute__((global))"


def seen(text):
    found = host_text(f'# 1 "a.cu"\n{text}', "a.cu").partition("\n")[2]
    assert found.count("\n") == text.count("\n")
    return "".join(found.split())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{KERNEL} void k(int n) {{\n f('}}', \"}}\");\n}}", f"{KERNEL} void k(int n) {{}}"),
        ("template <class A, int B> adbridge_device A f(A a) { return g(a); } int x;", "int x;"),
        (
            "struct S { adbridge_device S(int a) : b{a}, c(a) { g(); } int b; };",
            "struct S { adbridge_device S(int a); int b; };",
        ),
        ("adbridge_host adbridge_device int f() { return 1; }", None),
        ('auto s = R"x(kCUDA " exit(1))x"; auto t = "kCUDA";', None),
        ("y.to(torch::kCUDA).cuda();", "y.to(c10::adbridge_cuda()).to(adbridge::device());"),
        (
            "void exit(int); a.exit(1); if (b) exit(1);",
            "void exit(int); a.exit(1); if (b) adbridge_exit(1);",
        ),
        ("at::zeros({f(1)}, o).sum();", "adbridge::made(at::zeros({f(1)}, o)).sum();"),
        ("[[nodiscard]] adbridge_device constexpr int f() { return 1; }", None),
        (
            "g([=] adbridge_device(int i) { h(); });",
            "g([=] adbridge_device(int i) { __builtin_trap(); });",
        ),
        ("#pragma unroll\nint x;", "int x;"),
    ],
)
def test_device_code_goes_and_every_line_keeps_its_number(text, expected):
    assert seen(text) == "".join((expected or text).split())


def test_two_sources_may_name_a_variable_alike():
    assert seen("adbridge_device float table[3];").startswith("staticfloattable[3];")


@given(st.text())
def test_any_text_stays_text(text):
    assert ast.literal_eval(f"b{string_literal(text)}") == text.encode()


def test_nvccs_usual_flags():
    flags = "-O3 -DA -D B=2 --define-macro=C=x=y -UA -I /a -isystem /b -Xcompiler -fPIC,-DD"
    found = Flags.of([flags, "-gencode", "arch=compute_86,code=sm_86", "-arch=sm_75", "-std=c++17"])
    assert found == ({"B": "2", "C": "x=y", "D": "1"}, ["/a", "/b"], 75)
    with pytest.raises(adbridge.ArgumentError, match=r"-include a\.h"):
        Flags.of(["-include", "a.h"])


@given(st.text(st.characters(codec="utf-8")))
def test_a_quoted_definition_is_kept_whole(value):
    assert Flags.of([shlex.quote(f"-DA={value}")]).defines == {"A": value}
