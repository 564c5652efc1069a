import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import adbridge
from adbridge import (
    RuleError,
    Spec,
    from_jax,
    from_torch,
    tape,
)
from adbridge.foreign import _graphs
from adbridge.testing import check_op
from frameworks import Torch, address, assert_close, host, python

X, Y = np.array([0.5, 1.0, 2.0]), np.array([3.0, -1.0, 0.25])
sources = pytest.mark.parametrize(
    ("bring", "xp"), [(from_torch, torch), (from_jax, jnp)], ids=["from_torch", "from_jax"]
)


def nested(xp):
    def f(state, index, *, power):
        x, (y,) = state["x"], state["rest"]
        return {"wave": xp.sin(x[index]) * y**power, "more": (xp.argmax(x), (x * y).sum())}

    return f


@sources
@pytest.mark.slow
def test_containers_and_three_orders(fw, bring, xp):
    op, (x, y, index) = bring(nested(xp)), fw.arrays(X, Y, [2, 2, 0])

    def loss(f):
        def of(t):
            result = f({"x": t * x, "rest": [y]}, index, power=2)
            return result["wave"].sum() * result["more"][1]

        return of

    ours, native, t = loss(op), loss(nested(fw.xp)), fw.array(0.7)
    for step in fw.grad, lambda f: lambda s: fw.jvp(f, (s,), (t,))[1], fw.grad:
        ours, native = step(ours), step(native)
        assert_close(ours(t), native(t))


@sources
@pytest.mark.slow
def test_passes_the_checker(bring, xp):
    check_op(bring(nested(xp)), {"x": X, "rest": [Y]}, np.array([2, 2, 0]), power=2)
    check_op(bring(lambda z: z * z * xp.conj(z)), X + 1j * Y)


def test_forward_runs_once_unless_compiled(fw):
    runs = []
    op = from_torch(lambda x: runs.append(1) or x.exp(), out=lambda x: x)
    _, pull = fw.vjp(op, fw.array(X))
    for _ in range(2):
        assert_close(pull(fw.array(Y))[0], Y * np.exp(X))
    replays = 2 if fw.device == "cuda" and fw.name != "tape" else fw.name == "jit"
    assert len(runs) == 1 + replays


def test_jax_simulator_trains_in_pytorch_and_runs_once():
    runs = []

    def simulate(drag):
        jax.debug.callback(lambda: runs.append(1))
        return jax.lax.scan(lambda v, _: (v * (1 - drag), None), 1.0, length=3)[0]

    op, drag = from_jax(simulate), torch.tensor(0.1, dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.SGD([drag], lr=0.2)
    for _ in range(200):
        optimiser.zero_grad()
        ((op(drag) - 0.8**3) ** 2).backward()
        optimiser.step()
    jax.effects_barrier()
    assert_close(drag, 0.2, 1e-6)
    assert len(runs) == 200


def test_one_forward_serves_a_jitted_gradient():
    runs = []
    op = from_torch(lambda x: runs.append(1) or x.sin(), out=lambda x: x)
    gradient = jax.jit(jax.grad(lambda x: (op(op(x)) ** 2).sum()))
    for count, x in enumerate([X, Y, X], 1):
        inner = np.sin(x)
        assert_close(
            gradient(jax.device_put(x, jax.devices("cpu")[0])), np.sin(2 * inner) * np.cos(x)
        )
        assert len(runs) == 2 * count


def test_a_graph_is_not_used_once_xla_has_moved_its_inputs():
    """A scan stacks each step's input, and uses the buffer that the forward saw again."""
    op = from_torch(torch.sin)

    def gradient(f):
        def loss(x):
            last, steps = jax.lax.scan(lambda x, _: (3 * f(x), x), x, length=4)
            return (last * steps).sum()

        return jax.jit(jax.grad(loss))(X)

    assert_close(gradient(op), gradient(jnp.sin))


def test_module_parameters_inside_jit_of_grad():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Tanh()
    ).double()
    op, batch = from_torch(model), np.stack([X, Y, X * Y])
    params = adbridge.convert(dict(model.named_parameters()), "jax", copy=True)
    found = jax.jit(jax.grad(lambda p: (op(jnp.array(batch), params=p) ** 3).sum()))(params)
    (model(torch.tensor(batch)) ** 3).sum().backward()
    for name, parameter in model.named_parameters():
        assert_close(found[name], parameter.grad)
    with pytest.raises(RuleError, match=r"no parameters \['typo'\]"):
        op(batch, params={"typo": X})


def test_dropout_gives_the_gradient_of_the_value_returned(fw):
    op, ones = from_torch(lambda x: torch.nn.functional.dropout(x, 0.5)), fw.array(np.ones(200))
    first, pull = fw.vjp(op, ones)
    second, _ = fw.vjp(op, ones)
    assert (host(first) != host(second)).any()
    state = torch.get_rng_state()
    assert_close(pull(ones)[0], first)
    assert torch.equal(state, torch.get_rng_state())
    assert_close(*fw.jvp(op, (ones,), (ones,)))

    def slope(x):  # 2 m² x for the mask m, so at 1 it equals its own derivative
        return fw.grad(lambda z: (op(z) ** 2).sum())(x)

    value, pull = fw.vjp(slope, ones)
    assert_close(pull(ones)[0], value)


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "inner",
    [lambda f: f, jax.jit, jax.vmap, jax.checkpoint, lambda f: lambda x: jax.lax.map(f, x)],
    ids=["plain", "jit", "vmap", "checkpoint", "scan"],
)
def test_dropout_under_checkpoint_is_not_drawn_again(outer, inner):
    op, ones = from_torch(lambda x: torch.nn.functional.dropout(x, 0.5)), jnp.ones((2, 200))

    def run(x):  # the second factor has no derivative, but is needed for the first's
        value, pull = jax.vjp(jax.checkpoint(inner(lambda x: op(x) ** 2 * op(ones[0]))), x)
        return value, pull(ones)[0]

    value, grad = outer(run)(ones)
    assert set(np.unique(value)) == {0, 8}
    assert_close(grad, 2 * value)


def test_dropout_under_vmap():
    op = from_torch(lambda x: torch.nn.functional.dropout(x, 0.5))
    value, pull = jax.vjp(jax.vmap(op), jnp.ones((2, 200)))
    assert (value[0] != value[1]).any()
    assert_close(pull(jnp.ones((2, 200)))[0], value)


def test_vmap_is_one_call_of_the_source():
    runs = []
    op = from_torch(lambda x, w: runs.append(1) or x @ w)
    op(X, Y), runs.clear()
    assert_close(jax.vmap(op, (0, None))(jnp.stack([X] * 50), Y), np.full(50, X @ Y))
    assert len(runs) <= 3  # one run, and the shape inference of the new call


@sources
@pytest.mark.slow
def test_residuals_are_freed_with_or_without_a_backward_pass(fw, bring, xp):
    op = bring(xp.exp)
    gc.collect()
    before = len(_graphs._graphs)
    for backward in False, True:
        value, pull = fw.vjp(op, fw.array(X))
        if backward:
            pull(value)
        del value, pull
        gc.collect()
        jnp.zeros(1).block_until_ready(), jax.device_put(X)  # JAX lets go of host memory lazily
        gc.collect()
        assert len(_graphs._graphs) == before


def test_memory_is_shared_where_it_can_be():
    seen = []
    op = from_torch(
        lambda x: (y := x * 2, seen.extend([address(x), address(y)]))[0], out=lambda x: x
    )
    value = tape.vjp(op, X)[0]
    assert seen == [address(X), address(value)]
    assert address(from_torch(lambda x: x)(X)) != address(X)
    assert "JAX's arrays are immutable" in adbridge.explain(from_jax(jnp.sin), torch.ones(2))


def test_source_cannot_write_to_its_inputs(fw):
    x = fw.array(X)
    with fw.raises(RuntimeError, "in-place"):
        host(from_torch(torch.relu_, out=lambda x: x)(x))
    with fw.raises(RuntimeError, "in-place"):
        host(fw.vjp(from_torch(lambda x: x.mul_(2)), x)[0])
    assert_close(x, X)


def test_shapes_that_need_data_or_disagree():
    with pytest.raises(Exception, match="give out="):
        from_torch(lambda x: x[: int(x[0])])(X)
    with pytest.raises(RuleError, match=r"result 0 is float64\[3\], but must be float64\[2\]"):
        from_jax(jnp.sin, out=lambda x: Spec(2, x.dtype))(X)
    branching = from_jax(lambda x: x * x if x[0] > 0 else x, out=lambda x: x)
    assert_close(tape.grad(lambda x: branching(x).sum())(X), 2 * X)
    with jax.enable_x64(False), pytest.raises(adbridge.ConversionError, match="narrow"):
        from_jax(jnp.sin)(X)


@sources
def test_under_torch_compile(bring, xp):
    op = bring(lambda d: {"y": d["z"] * xp.conj(d["z"])})
    z = Torch("cpu").array(X + 1j * Y).requires_grad_()
    f = torch.compile(lambda z: op({"z": z})["y"].real.sum(), backend="aot_eager", fullgraph=True)
    value = f(z)
    assert_close((value, *torch.autograd.grad(value, z)), (X @ X + Y @ Y, 2 * z))


def test_out_may_list_a_dict_in_another_order():
    op = from_torch(lambda x: {"a": x + 1, "b": x + 2}, out=lambda x: {"b": x, "a": x})
    assert_close(op(X)["a"], X + 1)


@pytest.mark.slow
def test_jax_inside_a_jax_callback_does_not_deadlock():
    script = """
import adbridge, faulthandler, jax, jax.numpy as jnp, numpy as np
faulthandler.dump_traceback_later(200, exit=True)
inner = adbridge.from_jax(lambda a: jnp.tanh(a @ a))
outer = adbridge.from_torch(lambda a: inner(a) * 2)
a = jnp.full((300, 300), 1e-3)
for f in inner, outer:
    step = jax.jit(jax.grad(lambda a: (f(a @ a + a) + f(a)).sum()))
    results = [step(a) for _ in range(10)]
    print(float(results[-1][0, 0]))
g = lambda a: jnp.tanh(a @ a)
print(float(jax.grad(lambda a: (g(a @ a + a) + g(a)).sum())(a)[0, 0]))
"""
    inner, outer, native = map(float, python("-c", script).stdout.split())
    assert_close(np.array([inner, outer / 2]), [native, native], 1e-4)


class Counting(torch.nn.Module):
    """Its result depends on a buffer that each call replaces."""

    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(2, dtype=torch.float64)
        self.register_buffer("calls", torch.zeros((), dtype=torch.float64))

    def forward(self, x):
        self.calls = self.calls + 1
        return self.norm(x) ** 3 * self.calls


def test_buffers_move_once_for_each_call(fw):
    layer, twin = Counting().to(fw.device), Counting()
    op, x = from_torch(layer), np.array([[1.0, 2], [3, 7], [-4, 0.5]])
    for _ in range(2):
        value, pull = fw.vjp(op, fw.array(x))
        found = host((value, *pull(fw.array(x))))
        expected, back = Torch("cpu").vjp(twin, torch.tensor(x))
        assert_close(found, (expected, *back(torch.tensor(x))))
        assert_close([*layer.buffers()], tuple(twin.buffers()))
