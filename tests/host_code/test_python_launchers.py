"""`adbridge_torch.launcher`, on Python that was written for a GPU."""

import copy
import math
import pickle
import sys
import threading

import cupy
import jax
import numpy as np
import pytest
import torch
import triton
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import adbridge
import host_kernels as theirs
from adbridge import tape
from adbridge.testing import check_op
from adbridge_torch import launcher
from frameworks import HAS_GPU, assert_close, python
from leaves import leaf, second
from referee import random


def test_autotuning_heuristics_and_a_grid_function_on_a_view():
    f, x = launcher(theirs.cube), leaf(11, 2)
    assert_close(f(x[:, 1]), x[:, 1] ** 3)
    assert gradcheck(lambda x: f(x[:, 1]), x, check_forward_ad=True)
    assert gradgradcheck(lambda x: f(x[:, 1]), x)


def test_a_buffer_that_pytorch_refills_between_launches():
    def f(x):
        total, workspace = 0, torch.empty_like(x, device="cuda:0")
        for i in range(3):
            workspace.copy_(x + i)
            total = total + theirs.product(workspace, workspace)
        return total

    x = leaf(4)
    assert_close(torch.autograd.grad(launcher(f)(x).sum(), x)[0], 6 * x + 6)


def test_a_function_keeps_its_own_backward_unless_that_is_derived():
    x = leaf(4)
    grads = [
        torch.autograd.grad(launcher(theirs.bound_at_import, backward=kind)(x, 10).sum(), x)[0]
        for kind in ("own", "derived")
    ]
    assert_close(tuple(grads), (3 * x * x + torch.tensor([0, 0, 10, 0]), 3 * x * x))


@pytest.mark.parametrize(
    "function", [theirs.SavesSlopes, theirs.OnceDifferentiable, theirs.Detaches]
)
def test_a_second_derivative_that_would_lack_terms_is_refused(function):
    x = leaf(4)
    with pytest.raises(adbridge.NoRuleError, match=f'{function.__name__}.*backward="derived"'):
        second(launcher(function), x)
    assert_close(second(launcher(function, backward="derived"), x), 6 * x)


class IgnoresStrides(theirs.SavesInput):
    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        theirs.product_kernel[(1,)](grad, 3 * x * x, found := torch.empty_like(x), len(x))
        return found


class RefusesStrides(IgnoresStrides):
    @staticmethod
    def backward(ctx, grad):
        assert grad.is_contiguous()
        return IgnoresStrides.backward(ctx, grad)


@pytest.mark.parametrize("function", [IgnoresStrides, RefusesStrides])
@pytest.mark.parametrize("w", [random(4, 2)[:, 0], random(1).expand(4)], ids=["gaps", "repeats"])
def test_a_backward_that_assumes_a_contiguous_cotangent_gets_one(function, w):
    x, f = leaf(4), launcher(function)
    assert_close(torch.autograd.grad(f(x), x, w)[0], 3 * x * x * w)
    assert_close(torch.func.vjp(f, x)[1](w)[0], 3 * x * x * w)


def test_check_op_finds_a_backward_that_ignores_strides():
    with pytest.raises(AssertionError, match="cotangent that is not contiguous"):
        check_op(launcher(IgnoresStrides), random(4))
    check_op(launcher(RefusesStrides), random(4))


def test_a_device_as_text():
    def f(x):
        texts = str(x.device), repr(x.device)  # pytest would take an assertion apart
        assert texts == ("cuda:0", "device(type='cpu')")
        return torch.ones(1, device=str(x.device)).to(x.device) + x

    assert launcher(f)(torch.ones(1)) == 2
    with pytest.raises(adbridge.RuleError, match="default_generators"):
        launcher(lambda: torch.cuda.default_generators[0].get_state())()


def test_one_that_has_all_terms_is_taken():
    x, f = leaf(4), launcher(theirs.SavesInput)
    assert_close(second(f, x), 6 * x)
    assert_close(
        torch.func.grad(lambda x: torch.func.grad(lambda x: f(x).sum())(x).sum())(x), 6 * x
    )


def test_torch_func_takes_a_first_derivative_of_any_and_refuses_the_second():
    x, first = random(4), torch.func.grad(lambda x: launcher(theirs.Detaches)(x).sum())
    assert_close(first(x), 3 * x * x)
    with pytest.raises(adbridge.NoRuleError, match='backward="derived"'):
        torch.func.grad(lambda x: first(x).sum())(x)


@pytest.mark.parametrize("backward", ["own", "derived"])
def test_results_made_from_a_shape_are_batched(backward):
    class Batches(theirs.SavesInput):
        generate_vmap_rule = True

    x, f = random(3, 4), launcher(Batches, backward=backward)
    assert_close(torch.vmap(torch.func.grad(lambda x: f(x).sum()))(x), 3 * x * x)


def test_a_number_may_be_printed_and_compared():
    def f(x):
        while (size := x.max().item()) < 100:
            x = theirs.cube(x)
        return x, f"{size:.1f}", size

    x = torch.tensor([2.0], requires_grad=True)
    y, text, size = launcher(f)(x)
    assert (text, 1 + size, torch.autograd.grad(y, x)[0]) == ("512.0", 513, 9 * 2**8)
    for use in (lambda n: x * n, lambda n: 1 / n, math.sqrt, lambda n: np.float32(2) * n):
        with pytest.raises(adbridge.NoRuleError, match="by `item`"):
            launcher(lambda x, use=use: use(x.item()))(x)


@pytest.mark.gpu
@pytest.mark.parametrize("backward", ["own", "derived"])
def test_on_a_gpu(backward):
    x = random(4).cuda().requires_grad_()
    assert_close(second(launcher(theirs.SavesInput, backward=backward), x), 6 * x)


def test_a_write_to_a_detached_alias():
    def f(x, keeps_original):
        alias = (y := torch.empty_like(x)).data
        y = y if keeps_original else alias
        theirs.product_kernel[(1,)](x, x, alias[:], len(x))
        return y

    x = leaf(4)
    assert gradcheck(launcher(f), (x, False))
    with pytest.raises(adbridge.NoRuleError, match="writes to 'y', which is another tensor's"):
        launcher(f)(x, True)


def test_a_derived_forward_keeps_every_term():
    class Cuts(theirs.SavesInput):
        @staticmethod
        def forward(x):
            with torch.inference_mode():
                half = theirs.cube(x.clone().detach_()) / 2
            return half + theirs.cube(x) / 2

    class Copies(theirs.SavesInput):
        @staticmethod
        def forward(x):
            return x * torch.tensor([x[0], x[1]])

    assert_close(second(launcher(Cuts, backward="derived"), x := leaf(2)), 6 * x)
    with pytest.raises(adbridge.NoRuleError, match=r"launchers\.py:\d+: `tensor` copies"):
        launcher(Copies, backward="derived")(x)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("f", [theirs.cube, theirs.bound_at_import])
def test_a_checkpoint_inside(f, use_reentrant):
    x = leaf(4)
    launcher(checkpoint)(lambda x: f(x.sin()), x, use_reentrant=use_reentrant).sum().backward()
    assert_close(x.grad, 3 * x.sin() ** 2 * x.cos())


@launcher
def decorated(x):
    return theirs.cube(x)


def test_it_is_pickled_by_public_names():
    stored = pickle.dumps([decorated, launcher(theirs.SavesSlopes, backward="derived")])
    assert b"adbridge_torch._" not in stored
    same, again = pickle.loads(stored)
    x = leaf(4)
    assert same is decorated
    assert_close(second(again, x), 6 * x)


class Cubes(torch.nn.Linear):
    def forward(self, x):
        return theirs.cube(x * self.bias) * (1 + self.training)


def test_a_module_shares_its_state_and_is_copied_whole():
    x, launched = random(4), launcher(layer := Cubes(1, 4).double())
    layer.eval()
    expected = (x * layer.bias) ** 3
    copies = copy.deepcopy(launched), pickle.loads(pickle.dumps(launched))
    torch.nn.init.ones_(layer.bias)
    assert_close([f(x) for f in (launched, *copies)], [x**3, expected, expected])
    assert [*launched.state_dict()] == ["weight", "bias"]


def test_a_forward_that_leaves_pytorch_cannot_be_derived():
    class Leaves(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.from_numpy(np.sin(x.detach().numpy()))

    with pytest.raises(adbridge.NoRuleError, match=r"launchers\.py:\d+: .*`numpy`"):
        launcher(Leaves, backward="derived")(leaf(4))


@pytest.mark.parametrize("number", [torch.Tensor.item, float, torch.Tensor.tolist])
def test_a_number_from_an_active_float_is_refused(number):
    f = launcher(lambda x: theirs.cube(x) * number(x.sum()))
    assert_close(f(x := random(4)), x**3 * x.sum())
    with pytest.raises(adbridge.NoRuleError, match="its derivative would be lost"):
        f(leaf(4))


@pytest.mark.parametrize("backward", ["own", "derived"])
@pytest.mark.slow
def test_on_to_jax_and_the_tape(backward):
    op, x = (
        adbridge.from_torch(launcher(theirs.bound_at_import, backward=backward)),
        random(3, 4).numpy(),
    )
    slope = jax.grad(lambda x: op(x).sum())
    assert_close(jax.jit(jax.vmap(slope))(x), 3 * x * x)
    assert_close(tape.grad(lambda x: op(x).sum())(x[0]), 3 * x[0] ** 2)
    if backward == "derived":
        assert_close(jax.jit(jax.jacfwd(slope))(x[0]), np.diag(6 * x[0]))


def test_code_that_reads_a_count_needs_out():
    mean = launcher(lambda x: theirs.cube(x).sum() / (x > 0).sum().item())
    x = np.array([[1.0, 2, -1], [3, -1, -1]])
    with pytest.raises(adbridge.Error, match="give out="):
        jax.jit(adbridge.from_torch(mean))(x[0])
    op = adbridge.from_torch(mean, out=lambda x: adbridge.Spec((), x.dtype))
    assert_close(jax.jit(jax.vmap(jax.grad(op)))(x), 3 * x * x / [[2], [1]])


def test_a_module_keeps_its_parameters():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(random(4, seed=1))

        def forward(self, x):
            return theirs.SavesSlopes.apply(x * self.weight)

    layer, x = Layer(), random(4)
    launcher(layer)(x).sum().backward()
    assert_close(layer.weight.grad, expected := 3 * x**3 * layer.weight**2)
    op, weight = adbridge.from_torch(launcher(layer)), layer.weight.detach().numpy()
    assert_close(tape.grad(lambda w: op(x.numpy(), params={"weight": w}).sum())(weight), expected)
    check_op(launcher(layer), x)


@pytest.mark.skipif(HAS_GPU, reason="PyTorch then finds a GPU anyway")
def test_outside_and_on_other_threads_pytorch_is_untouched():
    def state():
        x, apply = torch.ones(1), torch.autograd.Function.apply
        return (
            torch.cuda.is_available(),
            x.is_cuda,
            x.device.type == "cuda",
            torch.cuda.Stream,
            apply,
        )

    def patched():
        return (
            triton.JITFunction.run,
            torch.autograd.Function.apply.__code__,
            type(torch.cuda),
            [*sys.meta_path],
        )

    def inside():
        (thread := threading.Thread(target=lambda: seen.append(state()))).start()
        thread.join()
        assert state()[:3] == (True, True, True)
        raise KeyError

    seen, before = [], (state(), patched())
    with pytest.raises(KeyError):
        launcher(inside)()
    assert (seen[0], patched()) == (state(), patched()) == before


RAW = """extern "C" __global__ void k(const double* x, double* y, int n) {
  y[threadIdx.x] = x[threadIdx.x] * x[n];
}"""
MADE_OUTSIDE = cupy.RawKernel(RAW, "k")


@pytest.mark.parametrize("how", ["addresses", "arrays", "module"])
def test_cupys_raw_kernels(how):
    def f(x):
        y = torch.empty(3, dtype=x.dtype, device=x.device)
        if how == "addresses":
            MADE_OUTSIDE((1,), (3,), (x.data_ptr() + 8, y.data_ptr(), np.int32(3)))
        else:
            source = RAW.replace('extern "C"', "template <class double_>")
            module = cupy.RawModule(code=source, name_expressions=["k<int>"])
            kernel = MADE_OUTSIDE if how == "arrays" else module.get_function("k<int>")
            kernel = cupy.memoize(for_each_device=True)(lambda k=kernel: k)()
            with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
                kernel(grid=(1,), block=(3,), args=(cupy.asarray(x[1:]), cupy.from_dlpack(y), 3))
        return y

    x = leaf(5)
    assert_close(launcher(f)(x), x[1:4] * x[4])
    assert gradcheck(launcher(f), x, check_forward_ad=True)


def test_an_address_of_no_tensor_is_refused():
    with pytest.raises(adbridge.ArgumentError, match="'x' is not a tensor's memory"):
        launcher(lambda y: MADE_OUTSIDE((1,), (1,), (4096, y.data_ptr(), 0)))(random(1))


@pytest.mark.skipif(
    not hasattr(torch.overrides, "redispatch_function"), reason="this PyTorch is too old for it"
)
def test_a_custom_op_in_python():
    @torch.library.custom_op("adbridge_tests::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return theirs.cube(x * 1)

    cube.register_autograd(lambda ctx, grad: grad * 7)
    x = leaf(4)
    assert_close(launcher(cube)(x.detach()), x**3)
    assert torch.autograd.grad(launcher(cube)(x).sum(), x)[0].tolist() == [7] * 4
    assert_close(second(launcher(cube, backward="derived"), x), 6 * x)


def test_check_op_names_the_element_where_a_backward_is_wrong():
    x = random(4)
    check_op(launcher(theirs.SavesSlopes), x)
    with pytest.raises(
        AssertionError, match=r"SavesSlopes: .*own backward.* for 'x' at index \(2,\)"
    ):
        check_op(launcher(theirs.SavesSlopes), x.numpy(), 0.01)
    check_op(launcher(theirs.SavesSlopes), x, 0.01, atol=0.1)
    with pytest.raises(adbridge.ArgumentError, match="no backward of its own"):
        check_op(launcher(theirs.cube), x)


@pytest.mark.slow
def test_the_check_command_with_kernels_that_are_imported_inside(tmp_path):
    (tmp_path / "cases.py").write_text("""
import importlib, torch
from adbridge_torch import launcher

def cube(x, flaw):
    return importlib.import_module("host_kernels").SavesSlopes.apply(x, flaw)

checked = launcher(cube, samples=lambda: [(torch.rand(4), 0), (torch.rand(4), 1)])
""")
    with pytest.raises(
        AssertionError, match=r"(?s)ok +sample 1 of cube.*'x' at index \(2,\).*1 failed"
    ):
        python("-m", "adbridge", "check", "cases", cwd=tmp_path)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: launcher(theirs.cube, backward="mine"), "backward= is 'own' or 'derived'"),
        (lambda: launcher(theirs.cube, checked="yes"), "checked= is None, True or False"),
        (lambda: launcher(3), "takes a function or a Module"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises(adbridge.ArgumentError, match=message):
        make()
