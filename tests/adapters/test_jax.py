"""What is particular to JAX, sharding included."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import adbridge
import adbridge_jax
from adbridge import ArgumentError, RuleError, Spec
from frameworks import address, assert_close
from styles import difference, passed_in, ramp, square, weighted

P = jax.P
X, W = np.arange(16.0).reshape(8, 2) / 4, np.array([1.0, 2.0])


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def mesh_of(kind, shape=(4,), names=("i",)):
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices("cpu"))


def test_custom_vjp_object():
    f = adbridge_jax.custom_vjp(ramp, start=2)
    assert isinstance(f, jax.custom_vjp)
    gradient = jax.grad(lambda x: f(x, x).sum())
    assert_close((gradient(jnp.ones(2)), jax.jit(gradient)(jnp.ones(2))), ([3, 4], [3, 4]))


def test_no_copies_in_a_jitted_gradient():
    seen = []
    op = adbridge.op(out=lambda x: x)(lambda x, out: out.fill(1))
    op.pullback(lambda x, out: seen.extend([address(x.value), address(x.grad)]))
    x = jnp.ones(1000)
    grad = jax.jit(jax.grad(lambda x: op(x).sum()))(x).block_until_ready()
    assert seen == [address(x), address(grad)]


@pytest.mark.parametrize("sharded", [False, True])
def test_eager_call_does_not_compile_again(sharded, caplog):
    x = jax.device_put(X, NamedSharding(mesh_of(AxisType.Auto), P("i")) if sharded else None)
    gradient = jax.grad(lambda x: weighted(x, W).sum())
    gradient(x)
    with jax.log_compiles():
        assert_close(gradient(x), 2 * X * W)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(x)
        assert "Compiling" in caplog.text


def test_x64_off_never_narrows():
    wide = adbridge.op(out=lambda x: Spec(x.shape, "float64"), name="wide")(lambda x, out: None)
    with jax.enable_x64(False):
        x = jnp.ones(2)
        for f in wide, jax.jit(wide):
            with pytest.raises(RuleError, match=r"wide: .*would narrow"):
                f(x)
        with pytest.raises(ArgumentError, match=r"input 'y': .*would narrow float64"):
            ramp(x, W, start=0)


def test_numpy_input_is_not_borrowed():
    y = adbridge.convert(np.full(2, 3.0), "numpy", copy=True)  # aligned, so JAX could share it
    _, pull = jax.vjp(lambda x: passed_in(x, y), jnp.ones(2))
    y[...] = 5
    assert_close(pull(jnp.ones(2))[0], [9, 9])


def test_results_stay_on_their_device():
    first, second = jax.devices("cpu")[1:3]
    x = jax.device_put(W, second)
    assert ramp(x, 1.0, start=0).devices() == jax.grad(lambda x: square(x).sum())(x).devices()
    assert square(x).devices() == {second}
    assert not square(jnp.ones(2)).committed
    with pytest.raises(ArgumentError, match="'x' on cpu:2, 'y' on cpu:1"):
        ramp(x, jax.device_put(W, first), start=0)


def test_linear_transpose():
    transposed = jax.linear_transpose(difference, jnp.ones(3))
    assert_close(transposed(jnp.array([1.0, 0]))[0], [-2, 1, 0])
    with pytest.raises(RuleError, match="not linear"):
        jax.linear_transpose(square, jnp.ones(3))(jnp.ones(3))


def test_disable_jit():
    with jax.disable_jit():
        assert_close(jax.jit(jax.grad(square))(3.0), 6)


def recording():
    shapes = []

    @adbridge.op(out=lambda x, w: x, batched=("x",))
    def op(x, w):
        shapes.append(x.shape)
        return x * x * w

    @op.pullback
    def _(x, w, out):
        shapes.append(x.shape)
        return 2 * x.value * w.value * out.grad, (x.value**2 * out.grad).sum(0)

    return op, shapes


def gradients(f):
    return jax.value_and_grad(lambda x, w: (f(x, w) ** 2).sum(), (0, 1))


def expected(f=lambda x, w: x * x * w):
    return tuple(jax.tree.leaves(gradients(f)(X, W)))


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("check_vma", [False, True])
def test_shard_map(jit, check_vma):
    op, shapes = recording()
    specs = {"in_specs": (P("i"), P()), "out_specs": P("i")}
    f = gradients(jax.shard_map(op, mesh=mesh_of(AxisType.Auto), check_vma=check_vma, **specs))
    assert_close(jax.tree.leaves((jax.jit(f) if jit else f)(X, W)), expected())
    assert set(shapes) == {(2, 2)}


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("grid", [(4,), (2, 2)], ids=str)
@pytest.mark.slow
def test_batched_op_runs_on_each_shard(kind, jit, grid):
    op, shapes = recording()
    mesh = mesh_of(kind, grid, ("i", "j")[: len(grid)])
    x, w = jax.device_put((X, W), (NamedSharding(mesh, P("i")), NamedSharding(mesh, P())))
    f = gradients(lambda x, w: square(w) + op(x, w))
    with jax.set_mesh(mesh):
        found = jax.tree.leaves((jax.jit(f) if jit else f)(x, w))
        assert "all-gather" not in jax.jit(f).lower(x, w).compile().as_text()
    assert_close(found, expected(lambda x, w: w * w + x * x * w))
    assert set(shapes) == {(8 // grid[0], 2)}


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("spec", [P("i"), P(None, "j"), P("i", "j"), P(("i", "j"))], ids=str)
@pytest.mark.parametrize("set_mesh", [False, True])
@pytest.mark.slow
def test_any_sharding_gives_the_single_device_gradient(kind, spec, set_mesh):
    mesh = mesh_of(kind, (2, 2), ("i", "j"))
    x = jax.device_put(X, NamedSharding(mesh, spec))
    w = jax.device_put(W, NamedSharding(mesh, P()))
    for ours, native in [
        (lambda x, w: difference(weighted(x, w)), lambda x, w: (x[1:] ** 2 - 2 * x[:-1] ** 2) * w),
        (jax.vmap(passed_in, (0, None)), lambda x, w: x**3 * w),
    ]:
        with jax.set_mesh(mesh if set_mesh else None):
            found = jax.jit(gradients(ours))(x, w)
        assert_close(jax.tree.leaves(found), expected(native))


@pytest.mark.parametrize("keep", [lambda x, out: x[1:], lambda x, out: out], ids=["input", "out"])
def test_a_rule_that_keeps_xlas_memory_is_refused(keep):
    history = []

    @adbridge.op(out=lambda x, *, copies: x)
    def logged(x, out, *, copies):
        out[...] = 2 * x
        history.append(keep(x, out).copy() if copies else keep(x, out))
        (cycle := [x]).append(cycle)  # garbage is no fault

    run = jax.jit(lambda x, copies: logged(x, copies=copies), static_argnums=1)
    assert_close(run(jnp.ones(3), True), [2, 2, 2])
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"logged: it keeps one.*\.copy\(\)"):
        run(jnp.ones(3), False).block_until_ready()
