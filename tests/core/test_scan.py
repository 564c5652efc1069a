"""`scan` in each framework. The reference is the same step in a plain loop under PyTorch."""

import dataclasses
import io
import sys
import tracemalloc
import weakref
from collections import Counter
from functools import partial
from math import comb

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import adbridge
import adbridge_torch
from adbridge import tape
from adbridge._base import progress
from adbridge._base.binomial import Checkpoints
from frameworks import Jax, Jit, Tape, Torch, assert_close

RNG = np.random.default_rng(0)
STEPS, CARRY = 23, 2 * 5 * 8
U, W, XS = RNG.normal(size=5), RNG.normal(size=5), RNG.normal(size=(STEPS, 5))
ARGS, DIRECTIONS = (U, W, XS), tuple(RNG.normal(size=x.shape) for x in (U, W, XS))
BUDGETS = [2 * CARRY, 6 * CARRY, None]


@adbridge.op(out=lambda x: x)
def sine(x, *, out):
    np.sin(x, out=out)


@sine.pullback
def _(x, out):
    x.grad += np.cos(x.value) * out.grad


def stepper(xp, w, sin=None):
    def step(carry, x):
        u, v = carry["u"], carry["v"]
        new = (sin or xp.sin)(u * w + x) + 0.5 * v
        return {"v": u, "u": new}, (new[:2], (u * v).sum())

    return step


def plain_scan(step, init, xs, memory=None):
    ys = []
    for x in xs:
        init, y = step(init, x)
        ys.append(y)
    return init, tuple(map(torch.stack, zip(*ys, strict=True)))


def loss_by(xp, scan, memory=None, sin=None):
    def loss(u, w, xs):
        init = {"u": u, "v": xp.zeros_like(u)}
        final, (a, b) = scan(stepper(xp, w, sin), init, xs, memory=memory)
        return (final["u"] * final["v"]).sum() + (a * a).sum() + xp.cos(b).sum()

    return loss


reference = loss_by(torch, plain_scan)


def tensors(arrays, requires_grad=False):
    return tuple(torch.tensor(x, requires_grad=requires_grad) for x in arrays)


def gradients(f, arrays=ARGS):
    return torch.autograd.grad(f(*(args := tensors(arrays, True))), args)


def dot(xs, ys):
    return sum((x * y).sum() for x, y in zip(xs, ys, strict=True))


GRADIENTS = gradients(reference)
HESSIAN_PRODUCT = torch.autograd.functional.hvp(reference, tensors(ARGS), tensors(DIRECTIONS))[1]


@pytest.fixture(params=[Torch, Jax, Jit, Tape])
def framework(request):
    return request.param("cpu")


@pytest.fixture(params=[Jit, Tape])
def functional(request):
    return request.param("cpu")


@pytest.mark.parametrize("memory", BUDGETS)
def test_value_and_gradients(framework, memory):
    loss = loss_by(framework.xp, adbridge.scan, memory, sine)
    value, pull = framework.vjp(loss, *framework.arrays(*ARGS))
    assert_close(value, reference(*tensors(ARGS)))
    for _ in range(2):
        assert_close(pull(framework.array(1.0)), GRADIENTS)


@pytest.mark.parametrize("memory", BUDGETS[1:])
def test_forward_mode(framework, memory):
    loss = loss_by(framework.xp, adbridge.scan, memory)
    found = framework.jvp(loss, framework.arrays(*ARGS), framework.arrays(*DIRECTIONS))[1]
    assert_close(found, dot(GRADIENTS, tensors(DIRECTIONS)))


@pytest.mark.parametrize("order", ["reverse, reverse", "reverse, forward", "forward, reverse"])
def test_second_derivatives(functional, order):
    loss, every = loss_by(functional.xp, adbridge.scan, 4 * CARRY), (0, 1, 2)
    args, directions, slope = ARGS, DIRECTIONS, functional.grad(loss, every)
    if order == "reverse, forward":
        found = functional.jvp(slope, args, directions)[1]
    elif order == "reverse, reverse":
        found = functional.grad(lambda *x: dot(slope(*x), directions), every)(*args)
    else:
        found = functional.grad(lambda *x: functional.jvp(loss, x, directions)[1], every)(*args)
    assert_close(found, HESSIAN_PRODUCT, 1e-8)


def test_a_third_derivative(functional):
    def third(xp, scan, grad, u, w, xs):
        def f(scale):
            return loss_by(xp, scan, 3 * CARRY)(u, scale * w, xs[:6])

        return grad(grad(grad(f)))

    expected = third(torch, plain_scan, torch.func.grad, *tensors(ARGS))(torch.tensor(0.7).double())
    found = third(functional.xp, adbridge.scan, functional.grad, *ARGS)(float(torch.tensor(0.7)))
    assert_close(found, expected, 1e-8)


@pytest.mark.parametrize("memory", BUDGETS)
def test_a_second_derivative_in_pytorch(memory):
    loss = loss_by(torch, adbridge.scan, memory)
    found = torch.autograd.functional.vhp(loss, tensors(ARGS), tensors(DIRECTIONS))[1]
    assert_close(found, HESSIAN_PRODUCT, 1e-8)


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (None, None, 0)])
def test_a_gradient_through_vmap(framework, axes):
    args = [
        x if axis is None else np.stack([x, -x / 2]) for x, axis in zip(ARGS, axes, strict=True)
    ]
    loss = framework.vmap(loss_by(framework.xp, adbridge.scan, 8 * CARRY, sine), axes)
    found = framework.vjp(loss, *framework.arrays(*args))[1](framework.array(np.ones(2)))
    assert_close(found, gradients(lambda *x: torch.vmap(reference, axes)(*x).sum(), args))


def test_a_gradient_for_each_example(functional):
    slope = functional.grad(loss_by(functional.xp, adbridge.scan, 4 * CARRY), 1)
    found = functional.vmap(slope, (0, None, None))(np.stack([U, -U]), W, XS)
    assert_close(found, torch.stack([GRADIENTS[1], gradients(reference, (-U, W, XS))[1]]))


def test_a_hessian_in_jax():
    loss = loss_by(jnp, adbridge.scan, 4 * CARRY)
    expected = torch.func.hessian(reference, 1)(*tensors(ARGS))
    assert_close(jax.jit(jax.hessian(loss, 1))(*ARGS), expected, 1e-8)


def test_a_loop_in_a_loop(framework):
    def nested(step, init, xs, memory):
        def several(carry, xs):
            return adbridge.scan(step, carry, xs, memory=2 * CARRY)

        final, (a, b) = adbridge.scan(several, init, xs[:20].reshape(5, 4, 5), memory=memory)
        return final, (a.reshape(20, 2), b.reshape(20))

    pull = framework.vjp(loss_by(framework.xp, nested, 3 * CARRY), *framework.arrays(*ARGS))[1]
    assert_close(pull(framework.array(1.0)), gradients(lambda u, w, xs: reference(u, w, xs[:20])))


def test_checkpoints_inside_and_around():
    def scan(step, *args, **options):
        return tape.checkpoint(adbridge.scan)(tape.checkpoint(step), *args, **options)

    assert_close(tape.grad(loss_by(np, scan, 4 * CARRY), (0, 1, 2))(*ARGS), GRADIENTS)
    loss = loss_by(torch, adbridge.scan, 4 * CARRY)
    around = torch.utils.checkpoint.checkpoint
    assert_close(gradients(lambda *x: around(loss, *x, use_reentrant=False)), GRADIENTS)


@pytest.mark.parametrize("memory", [64, None])
def test_numbers_counters_and_dataclasses_in_the_carry(framework, memory):
    @dataclasses.dataclass
    class State:
        total: object
        count: object
        name: str = "state"

    def power(x):
        def step(state, _):
            return State((state.total + state.count) * x, state.count + 1), state.count

        final, counts = adbridge.scan(step, State(0.0, 1), length=9, memory=memory)
        assert (final.name, counts.shape) == ("state", (9,))
        return final.total

    value, pull = framework.vjp(power, framework.array(0.5))
    assert_close(value, np.float64(sum(k * 0.5 ** (10 - k) for k in range(1, 10))))
    slope = sum(k * (10 - k) * 0.5 ** (9 - k) for k in range(1, 10))
    assert_close(pull(framework.array(1.0))[0], np.float64(slope))


def test_complex_numbers(framework):
    def rotate(z):
        return adbridge.scan(lambda c, _: (c * z, None), z, length=6, memory=32)[0]

    z = np.array(0.6 + 0.9j)
    found = framework.vjp(rotate, framework.array(z))[1](framework.array(1 + 0j))[0]
    assert_close(found, 7 * (z if framework.conjugates else z.conj()) ** 6)


def test_no_steps(framework):
    u, w, xs = framework.arrays(U, W, XS[:0])
    final, (a, b) = adbridge.scan(stepper(framework.xp, w), {"u": u, "v": -u}, xs)
    assert_close(final["v"], -U)
    assert (a.shape, b.shape) == ((0, 2), (0,))


def test_numpy_arrays_go_with_any_framework():
    for xp, xs in (jnp, XS), (torch, XS):
        w = xp.asarray(W)
        found = adbridge.scan(lambda c, x: (c + w * x, None), w, xs)[0]  # noqa: B023
        assert_close(found, W + W * XS.sum(0))
    slope = jax.grad(lambda w: adbridge.scan(lambda c, x: (c + w * x, None), U, XS)[0].sum())(W)
    assert_close(slope, XS.sum(0))


@pytest.mark.parametrize("source", ["global", "generator", "numpy"])
def test_pytorch_draws_the_same_numbers_again(source):
    def run(memory):
        torch.manual_seed(0), np.random.seed(0)
        generator = torch.Generator().manual_seed(1) if source == "generator" else None

        def noise():
            if source == "numpy":
                return torch.from_numpy(np.random.rand(5))
            return torch.rand(5, generator=generator, dtype=torch.float64)

        u = torch.tensor(U, requires_grad=True)
        final, drawn = adbridge.scan(
            lambda c, _: (c * (r := noise()), r), u, length=40, memory=memory
        )
        final.sum().backward()
        assert_close(u.grad.log(), drawn.log().sum(0))
        return noise()

    assert torch.equal(run(120), run(None))


def test_jax_and_the_tape_draw_the_same_numbers_again():
    def in_jax(carry, _):
        key, own = jax.random.split(carry[1])
        return (carry[0] * (r := jax.random.uniform(own, 5, float)), key), r

    def on_tape(carry, _):
        return (carry[0] * (r := RNG.random(5)), None), r

    for module, step, key in (jax, in_jax, jax.random.key(0)), (tape, on_tape, None):

        def run(u, step=step, key=key):
            final, drawn = adbridge.scan(step, (u, key), length=40, memory=200)
            return final[0].sum(), drawn

        slope, drawn = module.grad(run, has_aux=True)(U)
        assert_close(np.log(slope), np.log(drawn).sum(0))


@pytest.mark.parametrize("kind", [Torch, Jit, Tape])
def test_steps_run_as_often_as_the_binomial_schedule_says(kind):
    """Four checkpoints reverse 70 steps, none of which is advanced more than four times."""
    framework, runs = kind("cpu"), []
    op = adbridge.op(out=lambda x: x, name=f"counting_{framework.name}")(
        lambda x: runs.append(1) or np.sin(x)
    )
    op.pullback(lambda x, out: np.cos(x.value) * out.grad)

    def run(u):
        return adbridge.scan(lambda c, _: (op(c), None), u, length=70, memory=5 * U.nbytes)[0]

    framework.vjp(run, framework.array(U))[1](framework.array(U))
    advanced = 4 * 70 - comb(4 + 4, 4 + 1)
    assert advanced <= len(runs) <= advanced + 70 + 5  # JAX advances its last segment again


FIELDS = [(None, 199, 230), (10 * 80_000, 2, 20)]
"""A budget, and the least and the most fields of 10,000 elements that may be alive at once."""


@pytest.mark.parametrize(("memory", "least", "most"), FIELDS)
def test_pytorch_keeps_no_more_fields_than_the_budget_holds(memory, least, most):
    alive, counts = weakref.WeakSet(), []

    def step(u, _):
        alive.add(u.untyped_storage())
        counts.append(len(alive))
        return u.sin(), u[:1]

    u = torch.ones(10_000, dtype=torch.float64, requires_grad=True)
    adbridge.scan(step, u, length=200, memory=memory)[1].sum().backward()
    assert least <= max(counts) <= most
    assert not alive


@pytest.mark.parametrize(("memory", "least", "most"), FIELDS)
def test_the_tape_keeps_no_more_fields_than_the_budget_holds(memory, least, most):
    def loss(u):
        return adbridge.scan(lambda u, _: (np.sin(u), u[:1]), u, None, 200, memory)[1].sum()

    tracemalloc.start()
    tape.grad(loss)(np.ones(10_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert least <= peak / 80_000 <= most + 10  # the operations themselves are all kept


def test_xla_needs_little_more_than_the_budget():
    def loss(u, w):
        step = lambda c, _: (jnp.sin(c * w), c[0])  # noqa: E731
        return adbridge.scan(step, u, length=2000, memory=40 * u.nbytes)[1].sum()

    u = jnp.ones(10_000)
    for f, factor in (jax.grad(loss, 1), 1), (jax.grad(lambda u, w: jax.grad(loss)(u, w).sum()), 3):
        compiled = jax.jit(f).lower(u, u).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < factor * 52 * u.nbytes


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.integers(1, 300), st.integers(2, 12), st.integers(1, 30))
def test_a_schedule_keeps_to_its_budget_and_is_optimal(length, carries, record):
    """A carry takes 10 bytes. Griewank and Walther give the least work for single steps."""
    checkpoints, advanced, recorded = Checkpoints(length, 10 * carries, 0), Counter(), set()
    checkpoints.measure(10, record)

    def run(start, last):
        recorded.clear()
        for at in range(start, last + 1):
            checkpoints.offer(at, lambda at=at: at)
            recorded.update([at] * (at >= checkpoints.first_recorded))
            advanced[at] += at not in recorded
        if len(recorded) > 1 and len(recorded) < length:
            assert 10 * len(checkpoints._stack) + record * len(recorded) <= 10 * carries
        assert len(checkpoints._stack) < carries

    run(0, length - 1)
    for at in reversed(range(length)):
        if at not in recorded:
            start, state = checkpoints.rewind(at)
            assert state == start
            run(start, at)
        assert at in recorded
    slots = carries - 1
    times = next(r for r in range(length + 1) if comb(slots + r, slots) >= length)
    least = times * length - comb(slots + times, slots + 1)
    assert (
        advanced.total() == least
        if 2 * record > 10 * slots < record * length - 10
        else advanced.total() <= least
    )


def test_pytorch_may_rebind_and_write_to_its_carry():
    def step(u, _):
        u += shift
        return u.sin(), None

    u, losses = torch.tensor(U, requires_grad=True), []
    for shift in 1.0, 2.0:  # noqa: B007
        losses.append(adbridge.scan(step, u, length=30, memory=160)[0].sum())
    found, expected = torch.autograd.grad(sum(losses), u)[0], 0
    assert_close(u, U)
    for shift in 1.0, 2.0:
        value, slope = U, 1
        for _ in range(30):
            value, slope = np.sin(value + shift), slope * np.cos(value + shift)
        expected += slope
    assert_close(found / torch.tensor(expected), np.ones(5))


def test_pytorch_may_take_a_gradient_in_a_step():
    def run(scan, k):
        def step(x, dt):
            (force,) = torch.autograd.grad((k * x**4).sum(), x, create_graph=True)
            return x - dt * force, (x,)

        return scan(step, k * 1, torch.full((20,), 0.01), memory=160)[0].sum()

    assert_close(
        gradients(lambda k: run(adbridge.scan, k), [W]),
        gradients(lambda k: run(plain_scan, k), [W]),
    )


def test_pytorch_repeats_a_step_under_the_same_autocast():
    def run(scan, w):
        with torch.autocast("cpu", torch.bfloat16):
            step = lambda c, x: ((c @ w).tanh().float() + x, (c,))  # noqa: E731
            return scan(step, w[0], torch.tensor(XS).float(), memory=80)[0].sum()

    w = [XS[:5].astype("f") / 2]
    assert_close(
        gradients(lambda w: run(adbridge.scan, w), w), gradients(lambda w: run(plain_scan, w), w)
    )


@pytest.mark.slow
def test_under_torch_compile():
    loss = torch.compile(loss_by(torch, adbridge.scan, 4 * CARRY), backend="aot_eager")
    assert_close(gradients(loss), GRADIENTS)


def test_torch_func_takes_a_loop_that_fits_and_refuses_another():
    assert_close(
        torch.func.grad(loss_by(torch, adbridge.scan), (0, 1, 2))(*tensors(ARGS)), GRADIENTS
    )
    with pytest.raises(adbridge.ArgumentError, match=r"torch\.func.*memory=1840\."):
        torch.func.grad(loss_by(torch, adbridge.scan, 4 * CARRY))(*tensors(ARGS))


@pytest.mark.parametrize("memory", [160, None])
def test_pytorch_notices_a_parameter_that_was_changed(memory):
    u, w = tensors([U, W], True)
    final = adbridge.scan(lambda c, _: ((c * w).sin(), None), u, length=30, memory=memory)[0]
    with torch.no_grad():
        w += 1e-12
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        final.sum().backward()


def test_pytorch_notices_a_step_that_does_something_else():
    u, generator = torch.tensor(U, requires_grad=True), np.random.default_rng(0)
    step = lambda c, _: (c * torch.from_numpy(generator.random(5)), None)  # noqa: E731
    with pytest.raises(adbridge.RuleError, match="did something else"):
        adbridge.scan(step, u, length=30, memory=160)[0].sum().backward()


def test_pytorch_refuses_to_repeat_a_write_to_an_outside_tensor():
    u, total = torch.tensor(U, requires_grad=True), torch.zeros(5, dtype=torch.float64)
    with pytest.raises(adbridge.RuleError, match="writes to a tensor of shape"):
        adbridge.scan(lambda c, _: (c.sin(), total.add_(c.detach())), u, length=30, memory=160)


def test_jax_refuses_to_repeat_an_effect():
    dropout = adbridge.from_torch(lambda x: torch.dropout(x, 0.5, True))

    def loss(u):
        return adbridge.scan(lambda c, _: (dropout(c), None), u, length=30, memory=160)[0].sum()

    with pytest.raises(adbridge.ArgumentError, match="has an effect"):
        jax.grad(loss)(jnp.asarray(U))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda c, xp: ({"a": [c["a"][0][:2]]}, None),
            r"carry\['a'\]\[0\] from float64\[5\] to float64\[2\]",
        ),
        (
            lambda c, xp: ({"a": [c["a"][0] > 0]}, None),
            r"carry\['a'\]\[0\] from float64\[5\] to bool\[5\]",
        ),
        (lambda c, xp: ({"a": []}, None), r"lost carry\['a'\]\[0\]"),
        (lambda c, xp: ({**c, "b": 1.0}, None), r"added carry\['b'\]"),
        (lambda c, xp: c, r"must return \(carry, y\), and gave a dict"),
    ],
)
def test_a_carry_that_changes_is_refused_at_the_first_step(framework, change, message):
    calls = []
    with pytest.raises(adbridge.ArgumentError, match=message):
        adbridge.scan(
            lambda c, _: calls.append(1) or change(c, framework.xp),
            {"a": [framework.array(U)]},
            length=9,
        )
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"length": 3, "memory": 95},
            r"two carries of 48 bytes, of which carry\[1\] has 40.*memory=96",
        ),
        ({"length": 3, "memory": "1G"}, "memory='1G'"),
        ({"length": -1}, "length=-1"),
        ({}, "give 'xs' or 'length'"),
        ({"xs": XS, "length": 3}, r"differ: \{'length': 3, 'xs': 23\}"),
        ({"xs": [1.0, 2.0]}, r"xs\[0\] has no leading axis"),
    ],
)
def test_bad_arguments(framework, options, message):
    with pytest.raises(adbridge.ArgumentError, match=message):
        adbridge.scan(lambda c, _: (c, None), framework.arrays(U[:1], U), **options)


def test_two_frameworks_are_refused():
    with pytest.raises(adbridge.ArgumentError, match="arrays of torch and jax"):
        adbridge.scan(lambda c, _: (c, None), torch.ones(2), jnp.ones(3))


@pytest.mark.parametrize("kind", [Torch, Tape])
def test_a_terminal_is_shown_both_passes(kind, monkeypatch):
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    stream.isatty, framework = lambda: True, kind("cpu")
    loss = loss_by(framework.xp, adbridge.scan, 4 * CARRY)
    framework.vjp(loss, *framework.arrays(*ARGS))[1](framework.array(1.0))
    text = stream.getvalue()
    assert "step 0 of 23" in text
    assert "steps to go" in text
    assert text.endswith(" \r")


@pytest.mark.parametrize("kind", [Torch, Tape])
def test_ctrl_c_in_the_backward_pass_loses_nothing(kind):
    framework, runs = kind("cpu"), 0

    @adbridge.op(out=lambda x: x, name=f"interrupted_{framework.name}")
    def sin(x):
        nonlocal runs
        if (runs := runs + 1) == STEPS + 9:
            raise KeyboardInterrupt
        return np.sin(x)

    sin.pullback(lambda x, out: np.cos(x.value) * out.grad)
    pull = framework.vjp(
        loss_by(framework.xp, adbridge.scan, 4 * CARRY, sin), *framework.arrays(*ARGS)
    )[1]
    with pytest.raises(KeyboardInterrupt):
        pull(framework.array(1.0))
    assert_close(pull(framework.array(1.0)), GRADIENTS)


def test_pytorch_notices_a_change_to_one_steps_own_parameter():
    shifts = [*tensors(XS, True)]
    step = lambda c, _: (((c[0] + shifts[c[1]]).sin(), c[1] + 1), None)  # noqa: E731
    (final, _), _ = adbridge.scan(step, (torch.tensor(U), 0), length=STEPS, memory=160)
    with torch.no_grad():
        shifts[7] += 1e-12
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        final.sum().backward()


def test_jax_casts_a_number_and_refuses_to_promote_an_array():
    init = jnp.float32(1), 0, 0.5
    final = adbridge.scan(lambda c, _: ((0.0, c[1] + c[0], c[2] * 2), None), init, length=3)[0]
    assert [(x.item(), x.dtype.name) for x in final] == [
        (0, "float32"),
        (1, "float32"),
        (4, "float64"),
    ]
    with pytest.raises(adbridge.ArgumentError, match=r"carry from int32\[\] to float"):
        adbridge.scan(lambda c, _: (c + 0.5, None), jnp.int32(0), length=3)


@pytest.mark.parametrize("backward", ["own", "derived"])
def test_steps_run_again_inside_their_launcher(backward):
    def on_a_gpu(x):
        assert x.is_cuda
        return x.sin() + torch.zeros(5, device="cuda")

    loss = loss_by(torch, adbridge.scan, 4 * CARRY, on_a_gpu)
    assert_close(gradients(adbridge_torch.launcher(loss, backward=backward)), GRADIENTS)


def test_an_unrolled_jax_loop_has_the_gradient_of_a_plain_one():
    """A short step with an op and a large carry is unrolled. The last segments are shorter."""
    u, w, xs = RNG.normal(size=4096), RNG.normal(size=4096), RNG.normal(size=(STEPS, 1))

    def loss(scan, sin, u, w):
        (u, _), ys = scan(lambda c, x: ((sin(c[0] * w + x) + c[1], c[0]), c[0][0]), (u, u), xs)
        return u.sum() + (ys * np.arange(STEPS)).sum()

    own = partial(loss, partial(adbridge.scan, memory=6 * u.nbytes), sine)
    sides = own, partial(loss, jax.lax.scan, jnp.sin)
    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1)))(u, w) for f in sides)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_close(a, b, 1e-6)
