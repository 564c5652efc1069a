"""Dataclasses, registered trees, static leaves and random keys."""

import dataclasses
import functools
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils import _pytree

import adbridge
from adbridge import ArgumentError, NoRuleError, RuleError, convert, from_jax, from_torch, tape
from adbridge.testing import check_op
from frameworks import assert_close, host, needs_a_recent_dynamo

X = np.array([0.5, 1.0, 2.0])


@dataclasses.dataclass(frozen=True, slots=True)
class Plain:
    x: Any
    power: int = 2
    name: str = "plain"


@dataclasses.dataclass
class Mutable:
    x: Any = None
    power: int = 2
    name: str = "mutable"


class Pair:
    def __init__(self, x, power=2, name="pair"):
        self.x, self.power, self.name = x, power, name


class OfJax(Pair):
    pass


class OfTorch(Pair):
    pass


jax.tree_util.register_pytree_node(
    OfJax, lambda p: ((p.x, p.name), p.power), lambda power, parts: OfJax(parts[0], power, parts[1])
)
_pytree.register_pytree_node(
    OfTorch, lambda p: ([p.x], [p.power, p.name]), lambda parts, rest: OfTorch(*parts, *rest)
)
kinds = pytest.mark.parametrize("kind", [Plain, Mutable, OfJax, OfTorch])
sources = pytest.mark.parametrize("bring", [from_torch, from_jax])


def raised(p):
    assert type(p.power) is int
    return type(p)(p.x**p.power, p.power + 1, p.name + "!")


@kinds
@sources
def test_results_come_back_in_their_own_types(fw, bring, kind):
    op, seen = bring(raised), []

    def f(x, power):
        seen.append(result := op(kind(x, power, "a")))
        return result.x.sum()

    for power in 2, 3:
        assert_close(
            fw.grad(functools.partial(f, power=power))(fw.array(X)), power * X ** (power - 1)
        )
        assert (type(seen[-1]), seen[-1].power, seen[-1].name) == (kind, power + 1, "a!")


@kinds
def test_convert_and_the_tape(kind):
    found = convert({"p": kind(X, 3), "note": "text"}, "torch")
    assert (type(found["p"]), type(found["p"].x), found["p"].power) == (kind, torch.Tensor, 3)
    grads = tape.grad(lambda p: raised(p).x.sum())(kind(X, 3))
    assert type(grads) is kind
    assert_close(grads.x, 3 * X**2)
    assert_close(tape.jvp(raised, (kind(X),), (kind(X),))[1].x, 2 * X * X)
    assert_close(tape.vmap(raised)(kind(X)).x, X * X)


@kinds
@sources
@needs_a_recent_dynamo
def test_under_torch_compile(bring, kind):
    op = bring(lambda p, *, other: kind(p.x * other.x))
    f = torch.compile(lambda x, other: op(kind(x), other=other).x.sum(), backend="aot_eager")
    for scale in 1, 2:
        x, y = (torch.tensor(scale * k * X, requires_grad=True) for k in (1, 3))
        assert_close(torch.autograd.grad(f(x, kind(y)), (x, y)), (y, x))


@pytest.mark.parametrize("kind", [Plain, Mutable, OfTorch])
def test_a_result_keeps_its_type_in_one_compiled_graph(kind):
    op = from_torch(lambda x: kind(x * x, 5))
    found = torch.compile(lambda x: op(x + 1), backend="aot_eager", fullgraph=True)(torch.tensor(X))
    assert (type(found), found.power) == (kind, 5)
    assert_close(found.x, (X + 1) ** 2)


def test_the_checker_takes_trees():
    check_op(from_torch(raised), Plain(X))


def test_a_float_in_a_dataclass_has_a_gradient_on_the_tape():
    assert tape.grad(lambda p: p.x**3)(Plain(2.0)).x == 12


def test_derived_attributes_follow_their_fields():
    @dataclasses.dataclass
    class Derived:
        x: Any

        def __post_init__(self):
            self.double = 2 * self.x

        @functools.cached_property
        def square(self):
            return self.x**2

    op, x = from_jax(lambda d: (d.double + d.square).sum()), torch.tensor(X, requires_grad=True)
    assert_close(torch.autograd.grad(op(Derived(x)), x)[0], 2 + 2 * X)
    assert_close((given := Derived(X)).square, X * X)
    assert_close(tape.grad(lambda d: d.square.sum())(given).x, 2 * X)


def test_an_object_that_hides_arrays_is_refused():
    hiding = types.SimpleNamespace(inner=[X])
    for attempt in [
        lambda: from_jax(lambda x, p: x)(X, hiding),
        lambda: from_torch(lambda x: (x, Pair(x)))(X),
        lambda: convert([X, hiding], "torch"),
        lambda: tape.grad(lambda p: p[0].sum())([X, hiding]),
        lambda: tape.vjp(lambda x: (x, Pair(x)), X),
    ]:
        with pytest.raises(adbridge.Error, match=r"\[1\] is a \w+ that holds arrays.*dataclass"):
            attempt()
    with pytest.raises(ArgumentError, match=r"'args\[1\]' must be a hashable"):
        from_jax(lambda x, s: x)(X, {1, 2})


def test_an_op_and_a_mesh_are_static_values():
    inner = from_torch(torch.nn.Linear(3, 1).double())
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), "rows")
    grads = tape.grad(lambda p: p[1](p[0]).sum())([X, inner, mesh])
    assert grads[1:] == [inner, mesh]


def test_static_results_belong_to_their_own_call():
    op = from_torch(lambda x: (x, len(x)))
    assert [op(X[:n])[1] for n in (1, 2, 1)] == [1, 2, 1]
    with pytest.raises(RuleError, match=r"result\[1\] is 0.5, but was 0.0.*return an array"):
        from_torch(lambda x: (x, x[0].item()), out=lambda x: (x, 0.0))(X)


def test_what_was_an_array_or_a_constant_still_is():
    class Table:
        sizes = np.array([2])

    @dataclasses.dataclass(eq=False)
    class Options:
        sizes: Any

    op = from_jax(lambda d, *, table: (d["x"][: table.sizes[0]] * d["rate"].astype(float), 1.5))
    for table in Table(), Options(Table.sizes):
        found = op({"x": torch.tensor(X), "rate": 2}, table=table)
        assert_close(tuple(map(torch.Tensor.detach, found)), (2 * X[:2], 1.5))


@pytest.mark.parametrize(
    "make", [jax.random.key, jax.random.PRNGKey, functools.partial(jax.random.key, impl="rbg")]
)
def test_keys_pass_through_and_compile_once(fw, make):
    traces = []

    def noisy(x, key):
        traces.append(1)
        return x * jax.random.normal(key, x.shape, x.dtype)

    op, counts = from_jax(noisy), []
    for seed in range(3):
        key = make(seed)
        found = fw.grad(lambda x, key=key: op(x, key=key).sum())(fw.array(X))
        assert_close(found, jax.random.normal(key, (3,), float))
        counts.append(len(traces))
    assert counts[0] == counts[-1]


@needs_a_recent_dynamo
def test_keys_come_back_as_keys_and_may_be_mapped():
    op, key = from_jax(lambda x, key: (x, jax.random.split(key))), jax.random.key(3)
    keys = jax.random.split(key)
    assert (op(torch.ones(1), key)[1] == keys).all()
    assert convert({"key": key}, "torch")["key"] == key
    draw = from_jax(lambda key: jax.random.uniform(key))
    assert_close(jax.jit(jax.vmap(draw))(keys), jax.vmap(jax.random.uniform)(keys))
    noise = from_jax(lambda x, key: x * jax.random.uniform(key))
    compiled = torch.compile(lambda x, key: noise(x, key) + 1, backend="aot_eager")
    for key in keys:
        assert_close(compiled(torch.tensor(X), key), X * jax.random.uniform(key) + 1)


def test_only_the_sources_constants_join_the_caller():
    op = from_jax(jnp.multiply)
    assert isinstance(op(torch.tensor(X), jnp.array(X)), torch.Tensor)
    with pytest.raises(ArgumentError, match="Use one framework"):
        jax.grad(lambda x: op(torch.tensor(X), x).sum())(X)
    with pytest.raises(ArgumentError, match="Use one framework"):
        from_torch(torch.mul)(jnp.array(X), torch.tensor(X, requires_grad=True))


def test_an_opaque_function_is_told_to_give_out():
    with pytest.raises(RuleError, match="give out="):
        from_torch(lambda x: torch.from_numpy(np.sin(x.detach().numpy())))(X)
    with pytest.raises(RuleError, match="give out="):
        from_jax(lambda x: x[x > 1])(X)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x.detach()
        return x * x

    @staticmethod
    def backward(ctx, g):
        return 2 * ctx.x * g


class SquareInBothModes(Square):
    @staticmethod
    def jvp(ctx, t):
        return 2 * ctx.x * t


def test_old_style_functions(fw):
    op, x = from_torch(Square.apply), fw.array(X)
    slope = fw.grad(lambda x: op(x).sum())
    assert_close(slope(x), 2 * X)
    with fw.raises(NoRuleError, "give it a `jvp`"):
        host(fw.jvp(op, (x,), (x,)))
    with fw.raises(NoRuleError, "setup_context"):
        host(fw.grad(lambda x: slope(x).sum())(x))
    if fw.name == "torch":  # its own forward mode is under way, and does not nest
        return
    dropped = from_torch(lambda x: SquareInBothModes.apply(torch.nn.functional.dropout(x)))
    value, tangent = fw.jvp(dropped, (ones := fw.array(np.ones(99)),), (ones,))
    assert_close(tangent, 2 * host(value))
