"""The CPU beside NVRTC's own PTX, on edge values and seeded random ones."""

import itertools

import numpy as np
import pytest
from cupy.cuda import nvrtc

import adbridge
from nvidia import run_as_nvidias

COUNT = 96
INTEGERS = ["signed char", "short", "int", "long long"]
INTEGERS += [f"unsigned {name.removeprefix('signed ')}" for name in INTEGERS]
WAYS = "rn", "rz", "ru", "rd"
_SIZES = [0, 0.25, 0.5, 1, 1.5, 2, 2.5, 3, 100, 127.5, 128, 255.5, 256, 300, 32768, 65504, 65520]
_SIZES += [2**31, 2**32, 1e15, 2.0**63, 2.0**64, 3e38, 1e300, 1e-7, 1e-40, 1e-310, np.inf]
EDGES = [*_SIZES, *(-float(x) for x in _SIZES), np.nan]
BITS = [0, 1, 2, 7, 8, 31, 32, 33, 63, 64, 127, 128, 255, 0x7FFF, 0x8000, 0xFFFFFF, 0x1000002]
BITS += [2**31 - 1, 2**31, 2**32 - 1, 2**63 - 1, -(2**63), -1, -2, -128, 0x80808080, 0x7F7F7F7F]

SOURCE = """#include <cuda_fp16.h>
#include <cuda_bf16.h>
extern "C" __global__ void k(const double* floats, const long long* words, {result}* y) {{
  const int t = blockIdx.x;
  const double a = floats[3 * t], b = floats[3 * t + 1], c = floats[3 * t + 2];
  const float f = a, g = b, h = c;
  const __half p = f, q = g, r = h;
  const __nv_bfloat16 u = f, v = g;
  const long long l = words[3 * t], m = words[3 * t + 1];
  const int i = l, j = m, n = words[3 * t + 2];
  const unsigned x = i, z = j, w = n;
{rows}
}}"""


def operands():
    """Each edge comes first once. The other places have edges and random values by turns."""
    rng = np.random.default_rng(24)
    floats = rng.normal(size=(COUNT, 3)) * 10.0 ** rng.integers(-2, 3, (COUNT, 3))
    words = rng.integers(-(2**63), 2**63, (COUNT, 3))
    for table, edges in (floats, EDGES), (words, BITS):
        table[::2, 1:] = rng.choice(edges, table[::2, 1:].shape)
        table[: len(edges), 0] = edges
    return floats, words


def compare(rows, result="long long", tolerance=0):
    """A row is an expression, or statements that set `o`. A tolerance is for what is inexact."""
    lines = (
        f"  {{ {row if ';' in row else f'const auto o = {row};'} y[{i * COUNT} + t] = o; }}"
        for i, row in enumerate(rows)
    )
    source, given = SOURCE.format(result=result, rows="\n".join(lines)), operands()
    ours, theirs = np.zeros((2, len(rows), COUNT), np.int64 if "long" in result else float)
    adbridge.kernel(source, "k")(*given, ours, grid=COUNT, block=1)
    run_as_nvidias(source, *given, theirs, threads=COUNT)
    same = ours == theirs
    if result == "double":
        same = np.isclose(ours, theirs, tolerance, tolerance * 1e-3, equal_nan=True)
        same &= (np.signbit(ours) == np.signbit(theirs)) | (theirs != 0) | (ours != 0)
    wrong = dict(np.argwhere(~same).tolist())
    assert not wrong, "\n".join(
        f"{rows[i]} is {ours[i, t]}, not {theirs[i, t]}, for "
        f"{given[0][t].tolist()} and {[*map(hex, given[1][t])]}"
        for i, t in wrong.items()
    )


def test_casts_to_integers():
    rows = [f"({kind}){value}" for kind in INTEGERS for value in "afpu"]
    sources = {"double": "a", "float": "f", "half": "p", "bfloat16": "u"}
    for (name, value), way in itertools.product(sources.items(), WAYS):
        targets = ["int", "uint", "ll", "ull", *["short", "ushort"] * (value in "pu")]
        rows += [f"__{name}2{to}_{way}({value})" for to in targets]
    compare([*rows, "lrintf(f)", "llrint(a)", "lroundf(f)", "llround(a)", "ilogb(a)", "ilogbf(f)"])


def test_casts_to_floats():
    rows = ["float(l)", "float((unsigned long long)l)", "float(p)", "float(u)", "float(__half(a))"]
    for way in WAYS:
        rows += [f"__double2float_{way}(a)", f"__ll2double_{way}(l)", f"__ull2double_{way}(l)"]
        rows += [f"__{source}2float_{way}(l)" for source in ("int", "uint", "ll", "ull")]
        for name in "half", "bfloat16":
            rows += [f"float(__{x}2{name}_{way}(l))" for x in ("short", "int", "uint", "ll")]
            rows.append(f"float(__float2{name}_{way}(f))")
    compare(rows, "double")


def test_shifts_and_integer_intrinsics():
    rows = [
        f"{a} {op} ({by} & 127)"
        for a in ("i", "x", "l", "(size_t)l")
        for op in ("<<", ">>")
        for by in "j"
    ]
    rows += ["x << z", "i >> j", "(1u << (z & 63)) - 1", "__fns(x, z & 31, n % 5)"]
    rows += [f"__{name}(l)" for name in "popc popcll clz clzll ffs ffsll brev brevll".split()]
    pairs = "mul24 umul24 mulhi umulhi mul64hi umul64hi rhadd uhadd urhadd"
    rows += [f"__{name}(l, m)" for name in pairs.split()] + ["__hadd(i, j)", "ullmin(l, m)"]
    triples = "sad usad byte_perm funnelshift_l funnelshift_r funnelshift_lc funnelshift_rc"
    rows += [f"__{name}(x, z, w)" for name in triples.split()]
    rows += [
        f"__{name}({x})" for name in ("dp4a", "dp2a_lo", "dp2a_hi") for x in ("i, j, n", "x, z, w")
    ]
    compare(rows)


def test_packed_integer_intrinsics():
    names = "add sub haddu addss addus subss subus cmpeq cmpne seteq setne".split()
    signed = "absdiff avg max min sad cmpge cmpgt cmple cmplt setge setgt setle setlt".split()
    names += [name + sign for name in signed for sign in "su"]
    rows = [f"__v{name}{n}(x, z)" for name in names for n in (2, 4)]
    compare(
        rows + [f"__v{name}{n}(x)" for name in ("abs", "absss", "neg", "negss") for n in (2, 4)]
    )


def test_halves():
    rows = [
        "(p + q) - p",
        "p * q / q",
        "-p",
        "(u + v) - u",
        "u * v",
        "__hfma(p, q, r)",
        "__habs(p)",
    ]
    rows += [f"__h{name}(p, q)" for name in "add sub mul add_sat mul_sat max_nan min_nan".split()]
    rows += [f"__h{name}(p, q)" for name in "eq ne lt le gt ge equ neu ltu leu gtu geu".split()]
    rows += [f"h{name}(p)" for name in "ceil floor trunc rint".split()] + ["__hisinf(p)"]
    compare([f"float({row})" for row in rows], "double")


def test_directed_rounding():
    rows = []
    for way, (prefix, fma, x, y, z) in itertools.product(
        WAYS, [("f", "fmaf", *"fgh"), ("d", "fma", *"abc")]
    ):
        rows += [f"__{prefix}{name}_{way}({x}, {y})" for name in ("add", "sub", "mul", "div")]
        rows += [f"__{prefix}{name}_{way}({x})" for name in ("rcp", "sqrt")]
        rows.append(f"__{fma}_{way}({x}, {y}, {z})")
    compare(rows, "double")


@pytest.mark.parametrize(("suffix", "x", "y"), [("f", "f", "g"), ("", "a", "b")])
def test_the_exact_functions_of_the_math_library(suffix, x, y):
    kind = "float" if suffix else "double"
    rows = [
        f"{name}{suffix}({x})"
        for name in "fabs floor ceil trunc round rint nearbyint logb sqrt".split()
    ]
    rows += [f"{name}{suffix}({x}, {y})" for name in "fmod remainder fdim nextafter".split()]
    rows += [
        f"{name}{suffix}({x}, {by})" for name in ("ldexp", "scalbn") for by in ("i", "i % 400")
    ]
    rows += [f"scalbln{suffix}({x}, l)", f"{kind} whole, o = modf{suffix}({x}, &whole);"]
    rows += [f"int e; auto o = frexp{suffix}({x}, &e);", f"int o; frexp{suffix}({x}, &o);"]
    rows += [f"int o = 0; if (isfinite({x} / {y})) remquo{suffix}({x}, {y}, &o);"]
    compare(rows, "double")


@pytest.mark.parametrize(
    ("suffix", "x", "y", "tolerance"), [("f", "f", "g", 3e-5), ("", "a", "b", 1e-9)]
)
def test_the_other_functions_of_the_math_library(suffix, x, y, tolerance):
    names = "rsqrt cbrt rcbrt exp exp2 exp10 expm1 log log2 log10 log1p sin cos tan asin acos atan "
    names += "sinh cosh tanh asinh acosh atanh sinpi cospi erf erfc erfcx erfinv erfcinv normcdf "
    names += "normcdfinv lgamma tgamma cyl_bessel_i0 cyl_bessel_i1 j0 j1 y0 y1"
    rows = [f"{name}{suffix}({x})" for name in names.split()]
    rows += [f"{name}{suffix}({x}, {y})" for name in "pow atan2 hypot rhypot".split()]
    if nvrtc.getVersion() > (13, 0):  # until then, jn of a negative number was NaN
        rows += [f"{name}{suffix}(3, {x})" for name in ("jn", "yn")]
    rows += [f"{name}{suffix}({x}, {y}, 1)" for name in ("norm3d", "rnorm3d")]
    compare(rows, "double", tolerance)


def test_the_layout_of_every_vector_type():
    names = "char uchar short ushort int uint long ulong longlong ulonglong float double".split()
    kinds = [f"{name}{n}" for name in names for n in "1234"] + ["__half2", "__nv_bfloat162", "dim3"]
    rows = [f"{measure}({kind})" for kind in kinds for measure in ("sizeof", "alignof")]
    compare(rows + [f"struct S {{ char c; {kind} v; }}; auto o = sizeof(S);" for kind in kinds])


def instruction(opcode, result, *given):
    """`result` and each of `given` is a constraint, and those go on with an expression."""
    kind = {"f": "float", "d": "double", "r": "unsigned", "l": "long long", "h": "short"}[result]
    listed = ", ".join(f"%{i}" for i in range(len(given) + 1))
    inputs = ", ".join(f'"{x[0]}"({x[1:]})' for x in given)
    return f'{kind} o; asm("{opcode} {listed};" : "={result}"(o) : {inputs});'


def test_inline_ptx_on_integers():
    rows = []
    for kind, (c, a, b) in {"s32": "rij", "u32": "rxz", "s64": "llm", "u64": "llm"}.items():
        names = "add sub mul.lo mul.hi min max".split()
        rows += [instruction(f"{name}.{kind}", c, c + a, c + b) for name in names]
        rows += [
            instruction(f"{name}.{kind}", c, c + a, c + b, c + a) for name in ("mad.lo", "mad.hi")
        ]
        rows += [instruction(f"shr.{kind}", c, c + a, "rz & 127")]
        rows += [instruction(f"bfe.{kind}", c, c + a, "rz & 63", "rw & 63")]
    rows += [instruction(f"{name}.b32", "r", "rx") for name in ("not", "popc", "clz", "brev")]
    rows += [instruction(f"{name}.b32", "r", "rx", "rz") for name in ("and", "or", "xor", "shl")]
    triples = "prmt.b32", "shf.l.wrap.b32", "shf.r.clamp.b32"
    rows += [instruction(name, "r", "rx", "rz", "rw") for name in triples]
    rows += [instruction(f"mul.wide.{kind}", "l", "ri", "rj") for kind in ("s32", "u32")]
    rows += [instruction("bfi.b32", "r", "rx", "rz", "rw & 63", "rx & 63")]
    rows += [
        instruction(f"cvt.{way}i.{to}.f32", "r", "ff")
        for way in ("rn", "rz", "rm")
        for to in ("s32", "u8", "s16")
    ]
    rows += [instruction("cvt.sat.u8.s32", "r", "ri"), instruction("cvt.s64.s32", "l", "ri")]
    rows += [instruction("mov.b32", "r", "f1.5f"), 'int o; asm("mov.u32 %0, %%laneid;" : "=r"(o));']
    rows += ['long long o; asm("mov.b64 %0, {%1, %2};" : "=l"(o) : "r"(i), "r"(j));']
    rows += [
        'long long o; asm volatile("ld.global.nc.s64 %0, [%1+8];" : "=l"(o) : "l"(words + t));'
    ]
    compare(rows)


def test_inline_ptx_on_floats():
    rows = [
        instruction(f"{name}.f32", "f", "ff", "fg")
        for name in "add.rz add.ftz mul.rp mul.sat div.rn sub.rn max.NaN".split()
    ]
    rows += [
        instruction(f"{name}.f32", "f", "ff")
        for name in "abs neg sqrt.rn rcp.rm cvt.rmi.f32 cvt.sat.f32".split()
    ]
    rows += [
        instruction("fma.rn.f64", "d", "da", "db", "dc"),
        instruction("cvt.rz.f32.f64", "f", "da"),
    ]
    half = 'unsigned short s; asm("{}" : "=h"(s) : {}); float o = __ushort_as_half(s);'
    rows += [half.format(f"cvt.{way}.f16.f32 %0, %1;", '"f"(f)') for way in ("rn", "rz")]
    rows += [half.format("add.f16 %0, %1, %1;", '"h"(__half_as_ushort(p))')]
    compare(rows, "double")
    names = "ex2.approx.ftz lg2.approx rsqrt.approx tanh.approx rcp.approx.ftz".split()
    compare([instruction(f"{name}.f32", "f", "ff") for name in names], "double", 1e-5)
