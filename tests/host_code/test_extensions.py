"""`load_extension` and `load_inline`. The sources are in extension/, and are built once."""

import subprocess
import sys
import threading
from functools import cache, partial
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

import adbridge
from adbridge import tape
from adbridge.testing import check_op
from adbridge_torch import launcher, load_extension, load_inline
from frameworks import assert_close
from leaves import leaf, second
from referee import random

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="extensions load only on Linux")
SOURCES = [str(Path(__file__).parent / "extension" / name) for name in ("module.cpp", "kernels.cu")]
FLAGS = ["-O3", "--use_fast_math", "-gencode", "arch=compute_80,code=sm_80", "-Xptxas", "-v"]


@cache
def loaded():
    return load_extension("sample", SOURCES, extra_cuda_cflags=FLAGS)


@pytest.fixture
def ext():
    return loaded()


def in_place(ext, x):
    ext.in_place((y := x.clone())[1:3])
    return y


CASES = {
    "cube": (lambda e, x: e.cube(x=x), lambda x: x**3, [(4,)]),
    "a cooperative launch": (lambda e, x: e.together(x), lambda x: x * x.flip(0) ** 2, [(4,)]),
    "ATen between launches": (
        lambda e, x: e.between(x),
        lambda x: (x**3).sin().cumsum(0) ** 3,
        [(4,)],
    ),
    "temporaries in a struct": (
        lambda e, a, b: e.Scaler(b.T).apply(a.T),
        lambda a, b: (a * b).T,
        [(2, 3)] * 2,
    ),
    "pointer arithmetic": (
        lambda e, x: e.by_rows(x),
        lambda x: torch.cat([0 * x[:1], x[:-1] ** 3]),
        [(3, 4)],
    ),
    "a buffer that ATen refills": (
        lambda e, x: e.refills(x, torch.empty_like(x)),
        lambda x: 9 * x**3 + (2 * x + 1) ** 3,
        [(4,)],
    ),
    "a view in place": (in_place, lambda x: torch.cat([x[:1], x[1:3] ** 3, x[3:]]), [(4,)]),
    "a strided accessor": (lambda e, x: e.row_norms(x.T), lambda x: (x * x).sum(0), [(3, 2)]),
    "reinterpret_cast": (lambda e, x: e.twice(x), lambda x: 2 * x.flip(1), [(3, 2)]),
    "cudaMalloc": (
        lambda e, x: e.through_scratch(x),
        lambda x: torch.cat([0 * x[:1], x[1:] ** 3]),
        [(4,)],
    ),
    "from_blob": (lambda e, x: e.from_blob(x), lambda x: x[1:3] ** 3, [(4,)]),
    "__constant__": (
        lambda e, x, c: e.polynomial(x, c),
        lambda x, c: c[0] + x * (c[1] + x * c[2]),
        [(4,), (3,)],
    ),
    "an operator for CUDA": (lambda e, x: torch.ops.sample.cube(x), lambda x: x**3, [(4,)]),
    "an operator for all": (lambda e, a, b: torch.ops.sample.product(a, b), torch.mul, [(6,)] * 2),
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_derivatives(ext, case):
    function, reference, shapes = CASES[case]
    args = [leaf(*shape, seed=at) for at, shape in enumerate(shapes)]

    def f(*args):
        return function(ext, *args)

    with torch.no_grad():
        assert_close(f(*args), reference(*args))
    assert_close(f(*args), reference(*args))
    assert gradcheck(f, args, check_forward_ad=True)
    assert gradgradcheck(f, args, fast_mode=True)


@pytest.mark.parametrize(
    "case",
    [
        "pointer arithmetic",
        "temporaries in a struct",
        "cudaMalloc",
        "__constant__",
        "an operator for CUDA",
    ],
)
def test_on_to_jax(ext, case):
    function, reference, shapes = CASES[case]
    args = [random(2, *shape, seed=at) for at, shape in enumerate(shapes)]
    op, positions = adbridge.from_torch(lambda *xs: function(ext, *xs)), (*range(len(args)),)
    found = jax.jit(jax.vmap(jax.grad(lambda *xs: (op(*xs) ** 2).sum(), positions)))(
        *map(np.asarray, args)
    )
    expected = torch.vmap(torch.func.grad(lambda *xs: (reference(*xs) ** 2).sum(), positions))(
        *args
    )
    for pair in zip(found, expected, strict=True):
        assert_close(*pair)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_on_a_gpu(ext, case):
    function, reference, shapes = CASES[case]
    args = [random(*shape, seed=at).cuda().requires_grad_() for at, shape in enumerate(shapes)]
    assert_close(function(ext, *args), reference(*args))
    assert gradcheck(lambda *xs: function(ext, *xs), args, nondet_tol=1e-12)


def test_on_to_the_tape_and_under_torch_func(ext):
    x = random(3, 4)
    assert_close(tape.grad(lambda x: adbridge.from_torch(ext.cube)(x).sum())(x.numpy()), 3 * x * x)
    assert_close(torch.vmap(torch.func.grad(lambda x: ext.cube(x).sum()))(x), 3 * x * x)
    assert_close(torch.compile(lambda x: 2 * ext.cube(x), backend="eager")(x), 2 * x**3)


def test_a_constant_does_not_tie_a_step_of_training_to_the_last(ext):
    x, w = random(4), leaf(3)
    for _ in range(3):
        (found,) = torch.autograd.grad(ext.polynomial(x, w.exp()).sum(), w)
        assert_close(found, w.exp() * (x[:, None] ** torch.arange(3)).sum(0))


@given(
    st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(-2, 2), min_size=1, max_size=8),
    st.sampled_from([(0, 64), (0, 63), (1, 64), (0, 1), (30, 40)]),
    st.booleans(),
)
def test_cubs_sort_and_sum(keys, bits, is_signed):
    x, (low, high) = leaf(len(keys)), bits
    digits = [(key + is_signed * 2**63) % 2**high >> low for key in keys]
    terms = x[sorted(range(len(keys)), key=digits.__getitem__)]
    ys = loaded().sorted_sums(torch.tensor(keys), x, *bits, is_signed), terms.cumsum(0) - terms
    assert_close(*((y, torch.autograd.grad(y, x, x)[0]) for y in ys))


@settings(max_examples=150)
@given(st.lists(st.integers(0, 2), min_size=4, max_size=4), st.integers(5, 6), st.booleans())
def test_a_plan_is_used_again_only_where_it_holds(offsets, size, is_shared):
    x = random(size)
    y, (a, b, c, d) = x if is_shared else random(size, seed=1), offsets
    expected, version, launch = (
        y.clone(),
        y._version,
        partial(loaded().from_to, x[a:], b, y[c:], d, 2),
    )
    if max(a + b, c + d) + 2 > size:
        with pytest.raises(adbridge.OutOfBoundsError):
            launch()
    else:
        expected[c + d :][:2] = x[a + b :][:2] ** 3
        launch()
        assert y._version > version
    assert_close(y, expected)


VIEWS = [lambda x: x, lambda x: x[:], lambda x: x[:1], lambda x: x.T, lambda x: x[:, 0]]
"""All of these begin at one address, so the kernel cannot tell them apart."""


@settings(max_examples=200)
@given(
    st.tuples(*[st.sampled_from(VIEWS)] * 2),
    st.tuples(*[st.booleans()] * 2),
    st.integers(0, 1),
    st.booleans(),
    st.booleans(),
)
def test_a_wiring_is_used_again_only_where_it_holds(views, are_active, skip, is_shared, by_columns):
    def run(launch):
        leaves = [random(6, seed=at).requires_grad_(on) for at, on in enumerate(are_active)]
        x, y = (z.view(2, 3).T.clone() if by_columns else z.view(3, 2).clone() for z in leaves)
        launch(x, y := x if is_shared else y)
        loss = (y * random(3, 2, seed=5)).sum()
        if loss.requires_grad:
            loss.backward()
        return y.detach(), *(0 * z.detach() if z.grad is None else z.grad for z in leaves)

    def in_memory(x):
        return (x.T if by_columns else x).view(-1)

    def reference(x, y):
        in_memory(y)[3:5] = in_memory(x).clone()[skip:][:2] ** 3

    for _ in range(2):
        found = run(lambda x, y: loaded().from_to(views[0](x), skip, views[1](y), 3, 2))
        assert_close(found, run(reference))


def test_a_repeated_launch_still_sees_its_tensors_history(ext):
    for _ in range(2):
        ext.in_place(leaf(4).clone())
    with pytest.raises(adbridge.ArgumentError, match="a leaf"):
        ext.in_place(leaf(4))

    def through_an_alias(x, detach):
        y = torch.zeros_like(x)
        ext.from_to(x, 0, y.detach() if detach else y, 0, 4)
        return y

    for _ in range(2):
        assert gradcheck(launcher(through_an_alias), (leaf(4), False))
    with pytest.raises(adbridge.NoRuleError, match="detach"):
        launcher(through_an_alias)(leaf(4), True)


def test_dtypes_and_overloads(ext):
    x = torch.tensor([1.5, -2], dtype=torch.float16, requires_grad=True)
    ext.cube(x).sum().backward()
    assert x.grad.tolist() == [6.75, 12]
    assert ext.twice(x.float()).tolist() == [3, -4]
    assert "x to the third" in ext.cube.__doc__


def test_threads_call_it_at_once(ext):
    def work(x):
        for _ in range(20):
            ext.through_scratch(x).sum().backward()

    inputs = [leaf(4, seed=seed) for seed in range(3)]
    threads = [threading.Thread(target=work, args=[x]) for x in inputs]
    for method in "start", "join":
        for thread in threads:
            getattr(thread, method)()
    for x in inputs:
        assert_close(x.grad, 60 * x * x * torch.tensor([0, 1, 1, 1]))


def test_a_function_in_cpp_keeps_its_backward(ext):
    x = leaf(4)
    assert_close(torch.autograd.grad(ext.saves_input(x, 5).sum(), x)[0], 5 * x * x)
    assert_close(second(lambda x: ext.saves_input(x, 3), x), 6 * x)
    assert_close(second(launcher(lambda x: ext.saves_input(x, 5), backward="derived"), x), 6 * x)


@pytest.mark.parametrize("is_operator", [False, True])
def test_its_second_derivative_is_refused_where_it_would_lack_terms(ext, is_operator):
    f, x = torch.ops.sample.with_backward if is_operator else ext.saves_slopes, leaf(4)
    with pytest.raises(adbridge.NoRuleError, match=r'SavesSlopes.*backward="derived"'):
        second(f, x)
    assert_close(second(launcher(f, backward="derived"), x), 6 * x)


def test_a_function_in_cpp_gets_a_contiguous_cotangent(ext):
    x, w = leaf(4), random(4, 2)[:, 0]
    assert_close(torch.autograd.grad(ext.saves_input(x, 3), x, w)[0], 3 * x * x * w)


def test_check_op_compares_it_with_the_derived_one(ext):
    check_op(launcher(ext.saves_input), random(4), 3)
    with pytest.raises(AssertionError, match=r"args\[0\]"):
        check_op(launcher(ext.saves_input), random(4), 3.1)


@pytest.mark.parametrize(
    ("name", "message", "reference"),
    [
        ("times_item", r"item\(\)", lambda x: x**3 * x.sum()),
        ("times_first", r"shape \(4,\) through a raw pointer", lambda x: x**3 * x[0]),
        ("reads_result", "raw pointer", lambda x: x * x[1] ** 3),
        ("reads_after_aten", "raw pointer", lambda x: x * x[0]),
        ("reads_past_a_view", "raw pointer", lambda x: x * x[3]),
        ("reads_storage", "raw pointer", lambda x: x * x[0]),
        ("reads_scalar", r"item\(\)", lambda x: x * x[0]),
        ("iterates", "raw pointer", lambda x: 3 * x),
        ("copies_itself", "raw pointer", lambda x: x),
        ("to_host", "cudaMemcpy.*host's own memory", lambda x: x * x[0]),
        ("as_bytes", "keeps floats in 'y'", lambda x: x**9),
    ],
)
def test_a_gradient_is_never_lost_silently(ext, name, message, reference):
    x = leaf(4)
    for _ in range(2):  # a launch that is repeated takes a shorter way
        with pytest.raises(adbridge.NoRuleError, match=message):
            getattr(ext, name)(x)
    assert_close(getattr(ext, name)(x.detach()), reference(x))


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd])
def test_nor_under_a_transform_after_aten_has_written(ext, transform):
    with pytest.raises(adbridge.NoRuleError, match="raw pointer"):
        transform(ext.reads_after_aten)(random(4))


def test_a_later_call_may_refill_a_buffer(ext):
    x, buffer = leaf(4), random(4, seed=1)
    expected, y = buffer.clone(), torch.ops.sample.product(x, buffer)
    ext.refills(x.detach(), buffer)
    assert_close(torch.autograd.grad(y.sum(), x)[0], expected)


def test_a_tensor_for_a_number(ext):
    x = leaf(4)
    assert gradcheck(lambda x: ext.times_count(x, torch.tensor([3])), x)
    assert_close(ext.times_number(x, torch.tensor(2.0)), 2 * x**3)
    with pytest.raises((adbridge.NoRuleError, TypeError)):
        ext.times_number(x, x.sum())


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda e, x: e.cube(x[::2]), RuntimeError, "x must be contiguous"),
        (lambda e, x: e.cube(x.long()), RuntimeError, "not implemented for 'Long'"),
        (lambda e, x: e.by_rows(x.float().view(2, 2)), RuntimeError, "expected scalar type Double"),
        (lambda e, x: e.asserts(0), RuntimeError, r"module\.cpp:\d+: the assertion `n > 0` fails"),
        (lambda e, x: e.exits(), RuntimeError, "would end the process"),
        (lambda e, x: e.too_far(x), adbridge.OutOfBoundsError, r"kernels\.cu:\d+: thread 3.*'x'"),
        (lambda e, x: e.host_array(x), adbridge.ArgumentError, "'y' points to no tensor"),
        (lambda e, x: e.in_place(x.requires_grad_()), adbridge.ArgumentError, "a leaf"),
        (lambda e, x: e.with_cublas(x.float()), adbridge.CompileError, "calls cublasSscal"),
        (lambda e, x: e.with_thrust(x.float()), adbridge.CompileError, "calls thrust::sort"),
    ],
)
def test_bad_calls(ext, call, kind, message):
    with pytest.raises(kind, match=message):
        call(ext, x := random(4))
    assert torch.equal(x, random(4))
    assert_close(ext.cube(x), x**3)


def test_a_second_load_needs_no_compiler(ext):
    script = f"""
import torch, adbridge_torch, adbridge_torch._extensions.toolchain as toolchain
del toolchain._clang
ext = adbridge_torch.load_extension("sample", {SOURCES}, extra_cuda_cflags={FLAGS})
print(ext.cube(torch.tensor([2.0]).double()).item())"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "8.0\n"


INLINE = """
__global__ void scale(const float* x, float* y) { y[threadIdx.x] = FACTOR * x[threadIdx.x]; }
torch::Tensor scaled(torch::Tensor x) {
  auto y = torch::empty_like(x);
  scale<<<1, x.numel()>>>(x.data_ptr<float>(), y.data_ptr<float>());
  return y;
}"""


def test_several_processes_load_one_source_at_once(ext, tmp_path):
    script = f"""
import torch, adbridge_torch
ext = adbridge_torch.load_inline(
    "inline_one", "torch::Tensor scaled(torch::Tensor); // {tmp_path}", {INLINE!r}, verbose=True,
    functions={{"scaled": 'a "doc"'}}, extra_cuda_cflags=["-DFACTOR=3"],
)
slopes = torch.func.grad(lambda x: ext.scaled(x).sum())(torch.ones(2))
print(slopes.tolist(), ext.scaled.__doc__[-8:-1])"""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", script], **options) for _ in range(2)]
    printed, progress = zip(*(x.communicate() for x in processes), strict=True)
    assert printed == ('[3.0, 3.0] a "doc"\n',) * 2, progress
    assert "".join(progress).count("compiling cuda.cu") == 1


def test_a_changed_header_is_built_again(ext, tmp_path):
    (folder := tmp_path / 'mön "a" $b').mkdir()
    binding = 'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("scaled", &scaled); }'
    text = f'#include <torch/extension.h>\n#include "é.h"{INLINE}\n{binding}'
    (folder / "a.cu").write_text(text, "utf-8-sig", newline="\r\n")
    for factor in 2, 5:
        (folder / "é.h").write_text(f"#define FACTOR {factor}")
        assert load_extension("changes", folder / "a.cu").scaled(torch.ones(1)) == factor


def test_a_compile_error_shows_the_users_file_and_line(ext, tmp_path):
    (header := tmp_path / "my header.h").write_bytes(
        b"\xef\xbb\xbf// caf\xe9\r\n\r\nint f() { return nothing; }\r\n"
    )
    (source := tmp_path / "bad.cu").write_text('#include "my header.h"\n')
    with pytest.raises(adbridge.CompileError, match=r"my header\.h:3:\d+: error: .*'nothing'"):
        load_extension("bad", [source])
    header.unlink()
    with pytest.raises(adbridge.CompileError, match=r"bad\.cu:1:.*'my header\.h' file not found"):
        load_extension("bad", [source])


@pytest.mark.parametrize(
    ("load", "message"),
    [
        (lambda: load_extension("a b", SOURCES), "must be an identifier"),
        (lambda: load_extension("a", ["absent.cu"]), r"absent\.cu' is no file"),
        (lambda: load_extension("a", []), "is no file"),
        (lambda: load_extension("a", SOURCES, is_standalone=True), "is_standalone"),
        (lambda: load_inline("a", Path("a.cpp")), "use load_extension"),
        (lambda: load_inline("a", "", functions=['f"); evil("']), "no C\\+\\+ name"),
    ],
)
def test_bad_loads(load, message):
    with pytest.raises(adbridge.ArgumentError, match=message):
        load()
