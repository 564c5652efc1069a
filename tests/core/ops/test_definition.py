"""Declaring ops: the registry, plug-ins, `explain` and pickling."""

import functools
import gc
import pickle
import textwrap
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import adbridge
import styles
from adbridge import DuplicateError, RuleError, Spec, registry
from frameworks import assert_close, python
from styles import difference, ramp, square

like_x = adbridge.op(out=lambda x, *_: x)
renamed = like_x(functools.partial(lambda x, *, k: x * k, k=3))


def define(module, options=""):
    source = f"import adbridge\n@adbridge.op(out=lambda x: x, {options})\ndef f(x): return x * K"
    scope = {"__name__": module, "K": len(module)}
    exec(compile(source, f"{module}.py", "exec"), scope)
    return scope["f"]


def test_names():
    assert registry.get("styles.ramp") is ramp
    assert "styles.square" in registry.names()
    with pytest.raises(KeyError, match=r"Did you mean 'styles\.ramp'"):
        registry.get("styles.rampe")


def test_explicit_names_collide_across_modules():
    first = define("one", "name='claimed'")
    with pytest.raises(DuplicateError, match=r"one\.py:2.*three\.py:2.*override=True"):
        define("three", "name='claimed'")
    assert registry.get("claimed") is first
    second = define("three", "name='claimed', override=True")
    assert registry.get("claimed") is second
    assert_close((first(np.ones(1)), second(np.ones(1))), ([3], [5]))


@pytest.mark.parametrize("options", ["", "name='cell.f'"])
def test_running_a_definition_again_makes_a_new_op(options):
    old, new = define("cell", options), define("cell", options)
    assert old is not new
    assert registry.get("cell.f") is new


def test_unused_op_is_freed():
    op = define("temporary")
    op(torch.ones(1, requires_grad=True))
    watched = weakref.ref(op)
    del op
    gc.collect()
    assert watched() is None


def test_second_pullback(fw):
    op = like_x(lambda x: x)
    op.pullback(lambda x, out: out.grad)
    gradient = fw.grad(lambda x: op(x))
    assert_close(gradient(fw.array(1.0)), 1)
    with pytest.raises(DuplicateError, match=r"test_definition\.py:\d+.*test_definition\.py:\d+"):
        op.pullback(lambda x, out: 2 * out.grad)
    op.pullback(override=True)(lambda x, out: 2 * out.grad)
    assert_close(gradient(fw.array(1.0)), 2)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: adbridge.op(lambda x: x), "needs the result's shape"),
        (lambda: adbridge.op(out=Spec(1, "f"))(lambda x: x), "out= must be a function"),
        (lambda: adbridge.op(out=len, strides="C")(lambda x: x), "strides= is"),
        (lambda: adbridge.op(out=len, devices=("gpu",))(lambda x: x), "devices= takes"),
        (lambda: adbridge.op(out=len, batched=("z",))(lambda x: x), "batched= is"),
        (lambda: adbridge.op(out=len, saved=len)(lambda x: x), "go together"),
        (lambda: like_x(lambda x, saved: x), "go together"),
        (lambda: like_x(lambda *, k: k), "at least one input"),
        (lambda: like_x(lambda x: x).pullback(lambda x: x), "parameter named `out`"),
        (lambda: like_x(lambda x, y: x).pullback(lambda x, out: x), r"takes the inputs \['x'\]"),
        (lambda: like_x(lambda x, y: x).pullback(lambda y, x, out: x), "in the order"),
        (lambda: like_x(lambda x: x).pullback(lambda x, out, *, k: x), r"takes \['k'\]"),
        (lambda: like_x(lambda x: x).pullback(reads=("z",))(lambda x, out: x), "reads= names"),
    ],
)
def test_bad_declaration(attempt, message):
    with pytest.raises(RuleError, match=message):
        attempt()


def test_linear_checks_its_pair():
    first = adbridge.op(out=lambda x: Spec(1, x.dtype))(lambda x: x[:1])
    with pytest.raises(RuleError, match="shaped like the other's first input"):
        adbridge.linear(first, first)(np.ones(3))


def test_pickle():
    for op in ramp, renamed, square.vjp_op.jvp_op:
        assert pickle.loads(pickle.dumps(op)) is op
    assert_close(pickle.loads(pickle.dumps(difference.T))(np.ones(1)), [-2, 1])
    with pytest.raises(pickle.PicklingError, match="top level"):
        pickle.dumps(like_x(lambda x: x))


def test_explain():
    x = torch.ones(2, 3)
    text = adbridge.explain(ramp, x, x, start=2)
    assert "styles.ramp(x: float32[2, 3], y: float32[2, 3]) -> float32[2, 3]" in text
    assert "adapter: torch (adbridge_torch)\ndevice: cpu" in text
    assert f"pullback: {styles.__file__}:" in text
    assert "pushforward: none\ncopies: none" in text
    text = adbridge.explain("styles.ramp", x.T, (x * 1j).conj().imag.T, start=2)
    assert "x: it is not C-contiguous" in text
    assert "y: PyTorch has negated it lazily" in text
    op = like_x(lambda x: x)
    op.pullback(consumes=True)(lambda x, out: out.grad)
    text = adbridge.explain(op, jnp.ones(2))
    assert "out: the kernel returns it" in text
    assert "out.grad: the pullback has consumes=True" in text


def test_entry_points_add_an_op_and_a_fourth_framework(tmp_path):
    (tmp_path / "toy-1.0.dist-info").mkdir()
    (tmp_path / "toy-1.0.dist-info/METADATA").write_text("Name: toy\nVersion: 1.0\n")
    (tmp_path / "toy-1.0.dist-info/entry_points.txt").write_text(
        "[adbridge.rules]\ntoy = toy\n[adbridge.adapters]\ntoy = toy:adapter\n"
    )
    source = """
        import numpy, adbridge
        from adbridge.adapter import Adapter, Buffers

        class Array:
            def __init__(self, data): self.data = data

        class Toy(Adapter):
            name = "toy"
            def owns(self, kind): return kind is Array
            def describe(self, x): return x.data.shape, x.data.dtype, "cpu"
            def apply(self, call, args):
                return [Array(y) for y in call.run([x.data for x in args], Buffers.plain(numpy))]

        adapter = Toy()
        double = adbridge.op(out=lambda x: x, name="double")(lambda x: 2 * x)
    """
    (tmp_path / "toy.py").write_text(textwrap.dedent(source))
    script = (
        "import adbridge, numpy; op = adbridge.registry.get('double'); import toy;"
        "print(op(toy.Array(numpy.ones(1))).data)"
    )
    assert python("-c", script, cwd=tmp_path).stdout.strip() == "[2.]"
