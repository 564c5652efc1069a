import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import sparse

import adbridge
import strict_cupy
from adbridge import ArgumentError, Banded, BlockDiagonal, NoRuleError, jacobian, prepare_jacobian
from adbridge.jacobians import SparsityError
from frameworks import assert_close, host
from styles import square

modes = pytest.mark.parametrize("mode", ["forward", "reverse"])
PAIRS = np.array([[1, 2, 0, 0], [3, 4, 0, 0], [0, 0, 5, 6], [0, 0, 7, 8]])


def mix(x, y, transpose=False):
    for p in range(2):
        a, b, o = 2 * p, 2 * p + 1, 4 * p
        y.flat[a] = (o + 1) * x.flat[a] + (o + 2 + transpose) * x.flat[b]
        y.flat[b] = (o + 3 - transpose) * x.flat[a] + (o + 4) * x.flat[b]


pairs = adbridge.op(out=lambda x: x)(lambda x, out: mix(x, out))
pairs.pullback(lambda x, out: mix(out.grad, x.grad, transpose=True))
pairs.pushforward(lambda x, out: mix(x.tangent, out.tangent))
CUDA_PAIRS = """__global__ void pairs(const double* x, double* y) {
  int p = threadIdx.x, a = 2 * p, b = 2 * p + 1, o = 4 * p;
  y[a] = (o + 1) * x[a] + (o + 2) * x[b], y[b] = (o + 3) * x[a] + (o + 4) * x[b];
}"""


def run(fw, f, x):
    return (jax.jit(f) if fw.name == "jit" else f)(x)


def densified(matrix):
    for name in "to_dense", "toarray", "todense":
        if hasattr(matrix, name):
            return getattr(matrix, name)()
    pytest.fail(f"{type(matrix)} is no sparse type")


@modes
@pytest.mark.parametrize("language", ["python", "cuda"])
@pytest.mark.slow
def test_pairs_kernel(fw, mode, language):
    op = pairs
    if language == "cuda":
        op = adbridge.cuda_kernel(CUDA_PAIRS, "pairs", out=lambda x: x, grid=1, block=2)
    x = fw.array([1.0, 2, 3, 4])
    found = run(fw, lambda x: jacobian(op, x, mode=mode), x)
    assert (type(found), found.dtype, found.device) == (type(x), x.dtype, x.device)
    assert_close(found, PAIRS)
    assert_close(
        run(fw, lambda x: jacobian(op, x, mode=mode), x.reshape(2, 2).T), PAIRS.reshape(2, 2, 2, 2)
    )
    assert_close(
        jacobian(op, x, mode=mode, sparsity=BlockDiagonal(2)), [PAIRS[:2, :2], PAIRS[2:, 2:]]
    )


@modes
@pytest.mark.slow
def test_shapes_and_chunks(fw, mode, monkeypatch):
    monkeypatch.setattr("adbridge.jacobians._jacobian._CHUNK", 25)
    x = np.arange(6.0).reshape(2, 3)
    for f in lambda x: (x * x).sum(0)[:, None] * x[0, :2], lambda x: (x**3).sum(), lambda x: x[:0]:
        assert_close(jacobian(f, fw.array(x), mode=mode), jax.jacfwd(f)(x))


def test_mode_follows_the_shape_and_the_rules(fw):
    runs = []

    @adbridge.op(out=lambda x: x)
    def forward_only(x):
        runs.append("forward")
        return 2 * x

    forward_only.pushforward(lambda x, out: 2 * x.tangent)
    x = fw.array([1.0, 2])
    assert_close(run(fw, lambda x: jacobian(lambda x: forward_only(x).sum(), x), x), [2, 2])
    assert_close(
        run(fw, lambda x: jacobian(lambda x: square(x[0] * fw.array([1.0, 2, 3])), x), x)[:, 0],
        [2, 8, 18],
    )
    assert prepare_jacobian(lambda x: x.sum(), x).mode == "reverse"
    assert prepare_jacobian(lambda x: x[:, None] * x, x).mode == "forward"
    with pytest.raises(NoRuleError, match="no pushforward"):
        jacobian(square, x, mode="forward")
    forward_only.pullback(lambda x, out: 2 * out.grad)
    runs.clear()
    assert_close(jacobian(forward_only, x, mode="reverse"), 2 * np.eye(2))
    assert runs == ["forward"]


def test_jacobian_is_differentiable(fw):
    assert_close(fw.grad(lambda x: jacobian(lambda z: z**3, x).sum())(fw.array([1.0, 2])), [6, 12])


def test_classic_torch_function():
    class Cube(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x**3)
        backward = staticmethod(lambda ctx, g: 3 * ctx.saved_tensors[0] ** 2 * g)

    assert_close(jacobian(Cube.apply, torch.tensor([1.0, 2])), np.diag([3, 12]))


def chain(x):
    """Row i reads i, i + 1 and i + 2."""
    return x[:-2] * x[1:-1] ** 2 - x[2:]


@modes
@pytest.mark.parametrize("form", ["scipy", "boolean", "banded", "detect"])
@pytest.mark.slow
def test_forms_of_sparsity(fw, mode, form):
    x = np.linspace(1, 2, 9)
    expected = np.asarray(jax.jacfwd(chain)(x))
    given = {
        "scipy": sparse.coo_matrix(expected),
        "boolean": fw.array(expected != 0),
        "banded": Banded(0, 2),
    }
    prepared = prepare_jacobian(chain, fw.array(0 * x), sparsity=given.get(form, form), mode=mode)
    assert prepared.passes == 3
    assert_close(densified(run(fw, prepared, fw.array(x))), expected)


@given(pattern=arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=9)))
def test_any_pattern(pattern):
    matrix = pattern * np.arange(1.0, pattern.size + 1).reshape(pattern.shape)
    x = np.ones(pattern.shape[1])
    for mode in "forward", "reverse":
        assert_close(
            jacobian(lambda x: matrix @ x**2, x, sparsity=pattern, mode=mode).toarray(), 2 * matrix
        )


def test_a_dense_row_is_taken_in_reverse():
    pattern = np.eye(50, dtype=bool)
    pattern[0] = True
    prepared = prepare_jacobian(lambda x: pattern @ x, np.ones(50), sparsity=pattern)
    assert (prepared.mode, prepared.passes) == ("reverse", 2)


@modes
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.slow
def test_an_omitted_entry_is_caught(fw, mode, dtype):
    far = fw.array(np.eye(9, dtype=dtype)[0])

    def f(x):  # entry (0, 3) would be folded into (0, 0), and at x = 0 it vanishes
        return x + far * x[3] ** 2

    for x in np.ones(9, dtype), np.zeros(9, dtype):
        with pytest.raises(SparsityError, match=r"(row 0|column 3) .* leaves out"):
            prepare_jacobian(f, fw.array(x), sparsity=Banded(1, 1), mode=mode)
    prepared = prepare_jacobian(
        lambda x: f(x * (x > 5)), fw.array(x), sparsity=Banded(1, 1), mode=mode
    )
    with fw.raises(SparsityError, "leaves out"):
        jax.block_until_ready(prepared(fw.array(x + 9)))


@modes
def test_an_entry_that_a_clamp_hid_from_detection_is_caught(fw, mode):
    order = fw.array([3, 2, 1, 0])
    prepared = prepare_jacobian(
        lambda x: x + x[order] * (x[order] > 0), -fw.array(np.ones(4)), sparsity="detect", mode=mode
    )
    assert prepared.pattern.nnz == 4
    with fw.raises(SparsityError, "leaves out"):
        jax.block_until_ready(
            (jax.jit(prepared) if fw.name == "jit" else prepared)(fw.array(np.ones(4)))
        )


def test_tridiagonal_of_a_million_takes_three_passes():
    n, passes = 1_000_000, []
    counted = adbridge.op(out=lambda x: x)(lambda x: x)
    counted.pushforward(lambda x, out: passes.append(1) or x.tangent)

    def f(x):
        padded = np.concatenate([[0.0], counted(x), [0.0]])
        return padded[:-2] + x**2 + 3 * padded[2:]

    x = np.linspace(1, 2, n)
    expected = sparse.diags_array([np.ones(n - 1), 2 * x, np.full(n - 1, 3.0)], offsets=[-1, 0, 1])
    prepared = prepare_jacobian(f, x, sparsity=expected)
    passes.clear()
    assert abs(prepared(x) - expected).max() < 1e-12
    assert len(passes) == 3 + 1  # and the test of the pattern
    with pytest.raises(ArgumentError, match="sparsity="):
        jacobian(f, x)


def test_nothing_is_read_on_the_host(monkeypatch):
    cupy, x = strict_cupy.install(monkeypatch), np.linspace(1, 2, 6)
    cupy.cuda.Device.mem_info = (0, 2**30)
    prepared = prepare_jacobian(lambda x: x**2, cupy.array(x), sparsity=BlockDiagonal(1))
    strict_cupy.host_reads.clear()
    found = jacobian(chain, cupy.array(x)), prepared(cupy.array(x), check=False)
    assert strict_cupy.host_reads == []
    assert_close(found, (jax.jacfwd(chain)(x), 2 * x[:, None, None]))


def test_bad_input(fw):
    x = fw.array(np.ones(4))
    for attempt, message in [
        (lambda: jacobian(square, [1.0]), "'x' is a list"),
        (lambda: jacobian(square, fw.array([1])), "'x' is int64"),
        (lambda: jacobian(lambda x: (x, x), x), r"f\(x\) is a tuple"),
        (lambda: jacobian(lambda x: x * 1j, x), r"f\(x\) is complex128"),
        (lambda: jacobian(lambda x, out: None, x), "adbridge.op"),
        (lambda: jacobian(square, x, mode="fwd"), "mode= is"),
        (lambda: jacobian(square, x, sparsity=np.eye(3)), "the Jacobian is 4 x 4"),
        (lambda: jacobian(square, x, sparsity=BlockDiagonal(3)), "do not tile"),
        (lambda: jacobian(square, x, sparsity="banded"), "'sparsity' is 'banded'"),
        (lambda: prepare_jacobian(square, x)(x[:2]), "Prepare it again"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            host(attempt())
    with pytest.raises(ArgumentError, match="outside jit"):
        jax.jit(lambda x: jacobian(square, x, sparsity="detect"))(jnp.ones(2))
