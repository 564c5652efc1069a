"""What the compiler tells of its own work: dumps, the pass that failed, and SIMD lanes."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import adbridge
from adbridge.compiler._driver import server
from cuda_ops import X, gradient, op_from, scale
from frameworks import ROOT, assert_close
from small_kernels import kernel


def test_one_variable_dumps_every_stage(tmp_path, monkeypatch):
    gradient(lambda x: scale()(x, s=1))  # the cache must not hide them
    monkeypatch.setenv("ADBRIDGE_DUMP_IR", str(tmp_path))
    assert_close(gradient(lambda x: scale()(x, s=1)), 2 * X)
    (folder,) = tmp_path.glob("k-vjp-cpu-*")
    dumps = {path.stem.partition("-")[2]: path.read_text() for path in sorted(folder.iterdir())}
    assert [*dumps][:: len(dumps) - 1] == ["clang", "generate_host_code"]
    assert "fmul" in dumps["clang"]
    assert "fmul" not in dumps["introduce_primitives"]
    assert "atomicrmw fadd" in dumps["transpose"]
    assert "<8 x double>" in dumps["vectorise"]
    page = (ROOT / "docs/architecture.md").read_text()
    named = set(re.findall(r"`(\w+)`", page.partition("## One kernel")[2].partition("\n## ")[0]))
    assert len(named & dumps.keys()) >= 10  # the page follows a kernel through these very passes


@pytest.mark.parametrize("fault", ["del thread.function.entry[-1]", "__import__('os').abort()"])
def test_an_error_names_the_pass(fault, tmp_path, monkeypatch, request):
    op = scale()
    op(X, s=1)
    copy = shutil.copytree(ROOT / "adbridge/compiler", tmp_path / "adbridge/compiler")
    with open(copy / "_worker/legalise/control.py", "a") as file:
        file.write(f"\ndef drop_hints(thread):\n    {fault}\n")
    monkeypatch.setattr(server, "MAIN", copy / "_worker/main.py")
    server.close_all()
    request.addfinalizer(server.close_all)
    monkeypatch.setenv("ADBRIDGE_CACHE", str(tmp_path / "cache"))
    with pytest.raises(
        adbridge.NoRuleError, match=r"crashed .* in the pass 'drop_hints'"
    ) as raised:
        gradient(lambda x: op(x, s=1))
    Path(re.search(r"attach (\S+\.log)", str(raised.value))[1]).unlink()


@pytest.mark.parametrize(
    ("body", "block", "forward", "pullback"),
    [
        ("y[i] = x[i] * x[i];", 32, "16 threads at a time", "16 threads at a time"),
        ("y[i] = x[i];", 4, "no, as its block is narrower than 8", "no, as its block is narrower"),
        (
            "y[i] = x[i]; __syncthreads();",
            32,
            "no, as its threads synchronise",
            "no, as its threads synchronise",
        ),
        ("y[i] = __builtin_ldexp(x[i], n);", 32, "", "it cannot be compiled. .*ldexp"),
    ],
    ids=["plain", "narrow", "barrier", "no derivative"],
)
@pytest.mark.slow
def test_explain_says_whether_lanes_are_used(body, block, forward, pullback):
    text = adbridge.explain(kernel(body, block=block), np.ones(32))
    assert re.search(
        f"SIMD lanes on the CPU:\n  forward: {forward}.*\n  pullback: {pullback}", text
    )


def test_a_c_function_named_like_a_primitive_keeps_its_own_derivative():
    source = """extern "C" __device__ double sign(double v) { return 3 * v; }
    __global__ void k(const double* x, double* y) { y[threadIdx.x] = sign(x[threadIdx.x]); }"""
    assert_close(gradient(op_from(source)), np.full(8, 3.0))


def test_a_string_that_looks_like_ir_stays_text():
    text = "a, !noalias !3 comdat [ ( @f( +inf"
    op = kernel(f'const char* text = "{text}"; y[i] = text[i];')
    assert bytes(op(np.zeros(len(text))).astype("u1")).decode() == text


@pytest.mark.parametrize(
    ("loop", "storage"),
    [
        ("", "none"),
        ("for (int j = 0; j < n; j++)", "at most 256 bytes for each thread that is running"),
        ("while (a > 0.5)", "it depends on data"),
    ],
)
def test_explain_gives_the_pullbacks_storage(loop, storage):
    text = adbridge.explain(kernel(f"T a = x[i]; {loop} a = sin(a); y[i] = a;"), np.ones(32))
    assert f"the pullback's loop storage: {storage}\n" in text
